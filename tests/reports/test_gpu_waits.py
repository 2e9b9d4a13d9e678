"""Whether the GPU waits, and what the job sees of our looking."""

import pytest
from support import python, script, torchprobe
from synthetic_runs import gist, report_json

JOB = """
    import ctypes, sys, time, torch

    def keep_gpu_busy(milliseconds):
        if simulator := getattr(ctypes.CDLL(None), "cudasim_enqueue_us", None):
            simulator(milliseconds * 1000)
        else:
            torch.cuda._sleep(milliseconds * 1_700_000)  # cycles

    class Model(torch.nn.Linear):
        def forward(self, inputs):
            for work in sys.argv[1].split():
                keep_gpu_busy(int(work[3:])) if work.startswith("gpu") else time.sleep(int(work[4:]) / 1000)
            return super().forward(inputs)

    model, inputs = Model(4, 4).cuda(), torch.zeros(4, 4, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in torch.utils.data.DataLoader(range(60)):
        loss = model(inputs).sum()
        loss.backward()
        optimizer.step()
"""


def run(work, last_line):
    path = script(f"{JOB}        {last_line}\n")
    torchprobe("run", "--output", "run", path, work, cuda=True)
    return report_json("run"), len(path.read_text().splitlines())


@pytest.mark.cuda
@pytest.mark.parametrize("line", ["loss.item()", "bool(loss)", "torch.cuda.synchronize()"])
def test_a_sync_that_makes_host_and_gpu_take_turns(line):
    report, last = run("host20 gpu20", line)
    assert gist(report["findings"], "line", "count_per_step") == [("sync", last, pytest.approx(1))]
    [sync] = report["gpu"]["syncs"]
    assert 10 <= sync["saving_ms"] <= 25 and report["gpu"]["busy_share"] < 0.7


@pytest.mark.cuda
@pytest.mark.parametrize(("work", "line"), [("gpu60 host20", "loss.item()"), ("host15 gpu30", "pass")])
def test_a_gpu_that_is_kept_busy_gives_no_finding_with_or_without_a_sync(work, line):
    report, last = run(work, line)
    assert report["findings"] == [] and report["gpu"]["busy_share"] > 0.85
    assert [sync["line"] for sync in report["gpu"]["syncs"]] == [last] * (line != "pass")
    assert report["stages"]["train"]["phases"]["forward"]["limited_by"] == "gpu"
    assert sum(entry["share"] for entry in report["lines"] if entry["line"] == last) < 0.1


@pytest.mark.cuda
def test_a_host_that_cannot_keep_the_gpu_busy():
    report, _ = run("gpu2 host20", "pass")
    assert gist(report["findings"]) == [("host_bound",)]
    assert report["stages"]["train"]["phases"]["forward"]["limited_by"] == "host"


@pytest.mark.gpu
def test_watching_goes_together_with_cuda_graphs_and_forked_workers():
    path = script(
        """
        import torch
        model, inputs = torch.nn.Linear(64, 64).cuda(), torch.ones(8, 64, device="cuda")
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        for step in torch.utils.data.DataLoader(range(12)):
            model(inputs).sum().backward()
            optimizer.step()
            if step == 4:
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    doubled = inputs * 2
                graph.replay()
                print(doubled.sum().item())
            if step == 6:
                print(list(torch.utils.data.DataLoader(range(2), num_workers=1, multiprocessing_context="fork")))
            inputs.cpu()
        """
    )
    done = torchprobe("run", "--output", "run", "--inspect", "always", path)
    assert done.stdout == "1024.0\n[tensor([0]), tensor([1])]\n" and "synchroniz" not in done.stderr
    assert [sync["source"] for sync in report_json("run")["gpu"]["syncs"]] == ["inputs.cpu()"]


@pytest.mark.cuda
def test_the_job_sees_no_warning_and_keeps_its_own_settings():
    path = script(
        """
        import cProfile, pickle, sys, warnings, torch

        warnings.simplefilter("error")
        warnings.filterwarnings("default", "said once")
        warnings.filterwarnings("ignore", "Synchronization debug")
        model, filters = torch.nn.Linear(4, 4).cuda(), list(warnings.filters)
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in torch.utils.data.DataLoader(range(12)):
            loss = compiled(torch.zeros(4, device="cuda")).sum()
            loss.backward()
            optimizer.step()
            loss.item()
            warnings.warn("said once")
            pickle.dumps(warnings.filters)
            if step < 3:  # `catch_warnings` itself makes Python repeat its warnings
                continue
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                loss.item()
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                loss.item()
            print(caught)
            if step == 4:
                print(sys.getprofile(), torch.cuda.get_sync_debug_mode())
            if step == 5:
                print(list(torch.utils.data.DataLoader(range(2), num_workers=1, multiprocessing_context="fork")))
            if step == 6:
                with cProfile.Profile():
                    loss.item()
            if step == 11:
                torch.cuda.set_sync_debug_mode("warn")
                warnings.filterwarnings("ignore", "called a sync")
        print(torch.cuda.get_sync_debug_mode(), sys.getprofile(), len(warnings.filters))
        """
    )
    plain = python(path, cuda=True)
    watched = torchprobe("run", "--output", "run", "--inspect", "always", path, cuda=True)
    assert watched.stdout == plain.stdout
    assert watched.stderr.count("Warning") == plain.stderr.count("Warning") and "GPU syncs" not in watched.stderr
    assert report_json("run")["stages"]["train"]["steps"] >= 12
