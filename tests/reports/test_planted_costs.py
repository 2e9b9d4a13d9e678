"""Each planted cost gets its finding and its line, and the remedy wins back at least half of the share."""

import json
from pathlib import Path

import pytest
from support import python, running_ranks, script, torchprobe
from synthetic_runs import compared, gist, report_json, report_text

JOBS = Path(__file__).with_name("planted_jobs.py")


def planted(name, path=JOBS):
    return next(n for n, line in enumerate(path.read_text().splitlines(), 1) if line.endswith(f"# PLANTED {name}"))


def run(job, *arguments):
    name = "-".join((job, *arguments))
    done = torchprobe("run", "--output", name, JOBS, job, *arguments)
    return report_json(name), json.loads(Path(f"{name}.json").read_text()), done.stderr


@pytest.mark.parametrize(
    ("job", "kind", "advice"),
    [
        ("logging", "slow_line", "background thread"),
        ("epoch_end", "slow_line", "background thread"),
        ("spread_out", "slow_line", "less often"),
        ("checkpoint", "checkpoint", "Save every"),
        ("gc", "gc", "Remove that gc.collect()"),
        ("drift", "drift", "history"),
        ("transform", "input_bound", "num_workers from 1"),
        ("epoch_start", "epoch_start", "persistent_workers=True"),
        ("recompile", "recompile", "dynamic=True"),
    ],
)
def test_a_planted_cost(job, kind, advice):
    report, seconds, summary = run(job)
    [found] = report["findings"]
    assert found["kind"] == kind and advice in found["action"] and f"{kind}: " in summary
    if job == "recompile":
        assert "size mismatch" in found["guard"] and found["hit_limit"] and report["wall"]["compile"] >= 1.6
    else:
        assert (found["file"], found["line"]) == (str(JOBS), planted(job))
    assert sum(report["wall"].values()) == pytest.approx(report["wall_seconds"])
    assert report["wall_seconds"] - report["wall"]["startup"] >= 0.9 * seconds

    _, remedied_seconds, _ = run(job, "remedied")
    assert 1 - remedied_seconds / seconds >= found["share"] / 2
    if job in ("logging", "checkpoint"):
        regression, comparison = compared(f"{job}-remedied", job)
        assert regression and comparison["findings"][0]["line"] == planted(job)


def test_a_stall_gets_the_line_at_which_it_was():
    report, _, _ = run("stall")
    assert gist(report["findings"], "step", "line", "source") == [("stall", 29, planted("stall"), "time.sleep(1)")]


def test_evaluation_that_nothing_marks_is_no_fault():
    path = script(
        """
        import time, torch, torchprobe as tp

        class Model(torch.nn.Module):
            def forward(self, seconds):
                time.sleep(seconds)

        with tp.Probe(output="run"):
            for step in range(40):
                with tp.step():
                    Model()(0.01)
                if step % 10 == 5:
                    Model()(0.5)
        """
    )
    python(path)
    report = report_json("run")
    assert report["findings"] == [] and report["notes"][0].startswith("4 steps paused")


def test_a_job_without_steps_has_its_ledger_and_lines_and_is_told_what_to_mark():
    path = script(
        """
        import time, torch, torchprobe as tp
        with tp.Probe(output="run"):
            time.sleep(0.5)
            time.sleep(2), "password=hunter2"  # PLANTED wait
        """
    )
    summary = python(path).stderr
    report = report_json("run")
    assert (report["lines"][0]["line"], report["lines"][0]["source"]) == (planted("wait", path), 'time.sleep(2), "…"')
    assert report["lines"][0]["share"] == pytest.approx(0.8, abs=0.1) and report["wall"]["other"] >= 2.5
    assert "probe.steps" in summary and f"train.py:{planted('wait', path)}" in summary
    text = report_text("run", "page.html") + Path("page.html").read_text()
    assert "hunter2" not in text and not any(b"sleep" in file.read_bytes() for file in Path("run/rank0").iterdir())
    path.write_text(path.read_text())
    assert "source" not in report_json("run")["lines"][0]


@pytest.mark.parametrize("phase", ["data", "forward"])
def test_under_fsdp_the_straggler_gets_its_line(phase):
    path = script(
        """
        import sys, time, torch, torch.distributed as dist
        from torch.distributed.fsdp import fully_shard

        dist.init_process_group("gloo")
        is_slow_in = sys.argv[1] if dist.get_rank() == 1 else None

        class Layer(torch.nn.Linear):
            def forward(self, inputs):
                time.sleep(0.05 if is_slow_in == "forward" and self is model[0] else 0.005)  # PLANTED forward
                return super().forward(inputs)

        class Samples(list):
            def __getitem__(self, index):
                time.sleep(0.05 if is_slow_in == "data" else 0)  # PLANTED data
                return torch.zeros(4)

        model, mesh = torch.nn.Sequential(Layer(4, 4), Layer(4, 4)), dist.device_mesh.init_device_mesh("cpu", (2,))
        for part in (*model, model):
            fully_shard(part, mesh=mesh)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in torch.utils.data.DataLoader(Samples(range(30))):
            model(batch).sum().backward()
            optimizer.step()
        dist.destroy_process_group()
        """
    )
    with running_ranks(2, "-m", "torchprobe", "run", "--output=run", path, phase) as ranks:
        assert [rank.wait() for rank in ranks] == [0, 0]
    report = report_json("run")
    assert gist(report["findings"], "rank", "phase", "line") == [("straggler", 1, phase, planted(phase, path))]
    assert report["wall_rank"] == 1
