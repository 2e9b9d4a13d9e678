import json
import os
import time
from pathlib import Path

import pytest
from synthetic_runs import report_json, report_text, steps, write_run

from torchprobe.analysis.run.progress import latest_progress
from torchprobe.report import summary
from torchprobe.report.summary import closing_summary


def test_counts_are_per_rank_and_times_are_medians_of_the_steady_state():
    run = [step | {"spans": {"layer": [3, 6e6]}} for step in steps(40, noise=0)]
    run[0]["forward"] = run[20]["forward"] = 5000
    run[20]["events"] = {"window": 1}
    report = report_json(write_run(run + steps(7, stage="validation"), run))
    train = report["stages"]["train"]
    assert report["format"] == 1 and report["findings"] == []
    assert (train["steps"], report["stages"]["validation"]["steps"]) == (40, 7)
    assert (train["spans"]["layer"]["count"], train["spans"]["layer"]["mean_ms"]) == (120, 2)
    host_ms = {name: phase["host_ms"] for name, phase in train["phases"].items()}
    assert host_ms == pytest.approx({"data": 1, "forward": 10, "backward": 20, "optimizer": 3, "other": 0.5})
    assert {phase["device_ms"] for phase in train["phases"].values()} == {None}
    assert train["step_ms"]["max"] == pytest.approx(34.51)
    assert {step["step"]: step["events"] for step in train["worst_steps"][:2]} == {0: ["warm_up"], 20: ["window"]}


def test_device_times_come_from_the_steps_that_have_them():
    run = steps(40)
    for step in run[:15]:
        step["device"] = {"forward": 70, "other": 1}
    phases = report_json(write_run(run))["stages"]["train"]["phases"]
    assert (phases["forward"]["device_ms"], phases["data"]["device_ms"]) == (70, 0)


def test_throughput_sums_the_ranks_and_leaves_out_validation():
    train = [step | {"samples": 64, "tokens": 6400, "flops": 5e12} for step in steps(noise=0, backward=35.5, gap=0)]
    train[50:50] = [step | {"samples": 999} for step in steps(30, stage="validation")]
    for step in train[::25]:
        step["gap"] = 300  # validation that nothing marks
    throughput = report_json(write_run(train, train, peak_flops=400e12))["stages"]["train"]["throughput"]
    expected = {"samples_per_second": 2560, "tokens_per_second": 256_000, "flops_per_second": 200e12, "mfu": 0.25}
    assert throughput == pytest.approx(expected)
    text = report_text(write_run(train, name="no peak"))
    assert "100 TFLOP/s" in text and "set the option peak_flops" in text


def test_the_report_states_what_the_probe_cost():
    run = write_run([step | {"probe": 0.018} for step in steps()], span_ns=500)
    assert report_json(run)["stages"]["train"]["probe"]["ms_per_step"] == pytest.approx(0.020)
    assert "The Probe itself cost 20.0 µs a step (0.1%)" in report_text(run)


def test_the_latest_attempt_counts_and_has_its_own_warm_up():
    first, second = steps(60, forward=10), steps(60, first=40, forward=10)
    first[50]["forward"] = second[0]["forward"] = 3000
    write_run(first)
    report = report_json(write_run(second, attempt=1))
    train = report["stages"]["train"]
    assert (report["attempts"], train["steps"], train["spans"]["forward"]["count"]) == (2, 100, 100)
    assert report["findings"] == []


@pytest.mark.parametrize(
    ("second", "first_step", "expected"),
    [
        ({"job": "a"}, 0, 60),
        ({"job": "b"}, 50, 90),
        ({"job": "b"}, 0, 100),
        ({"job": "a", "start_us": 1_700_000_000_100_000}, 0, 100),
    ],
    ids=["elastic restart", "resumed job", "another job", "hogwild"],
)
def test_only_a_restart_replaces_steps(second, first_step, expected):
    write_run(steps(60), job="a")
    train = report_json(write_run(steps(40, first=first_step), attempt=1, **second))["stages"]["train"]
    assert train["steps"] == train["spans"]["forward"]["count"] == expected


def test_the_trials_of_a_sweep_are_reported_apart():
    run = []
    for trial, forward in enumerate((10, 30, 50, 70, 900)):
        own = [
            step | ({"trial": trial} if trial else {}) for step in steps(20, noise=0, first=len(run), forward=forward)
        ]
        own[0]["gap"], own[0]["backward"] = 5000, 2000
        run += own
    report = report_json(write_run(run))
    medians = {name: round(stage["step_ms"]["p50"] - 24.51) for name, stage in report["stages"].items()}
    assert medians == {"train": 10} | {f"train (trial {n})": ms for n, ms in enumerate((30, 50, 70, 900), 1)}
    assert report["findings"] == []


def test_the_ledger_adds_up_from_the_start_of_the_process_to_its_end():
    run = [step | {"probe": 0.49} for step in steps(noise=0) + steps(10, noise=0, stage="validation")]
    run[0].update(forward=3010, pauses_ns={"compile": {"forward": 3e9}})
    run[50].update(gap=200.01, pauses_ns={"checkpoint": {"gap": 150e6}, "gc": {"gap": 50e6}})
    write_run(run, start_us=10**15, process_start_us=10**15 - 4 * 10**6)
    ending = {"format": 1, "end_us": 10**15 + 8.05e6, "gap_ns": 1e9, "pauses_ns": {"checkpoint": {"gap": 4e8}}}
    Path("run/rank0/outside.0.jsonl").write_text(json.dumps(ending))
    report = report_json("run")
    phases = {"data": 0.1, "forward": 1, "backward": 2, "optimizer": 0.3, "other": 0.651, "evaluation": 0.345}
    pauses = {"checkpoint": 0.55, "compile": 3, "gc": 0.05}
    assert report["wall"] == pytest.approx({"startup": 4, **phases, **pauses, "probe": 0.054}, abs=0.002)
    assert report["wall_seconds"] == pytest.approx(12.05) and report["findings"] == []


def test_on_a_gpu_the_ledger_charges_the_phases_that_the_host_waited_for():
    device = {"data": 0, "forward": 30, "backward": 60, "optimizer": 10, "other": 0}
    run = [
        step | {"device": device}
        for step in steps(noise=0, data=1, forward=2, backward=3, optimizer=1, other=93, gap=0)
    ]
    wall = report_json(write_run(run))["wall"]
    assert {part: wall[part] for part in device} == pytest.approx({part: ms / 10 for part, ms in device.items()})


def test_a_run_that_never_trains_is_judged_on_its_longest_stage():
    report = report_json(write_run(steps(5, stage="test") + steps(50, stage="predict", data=80)))
    assert [(found["kind"], found["stage"]) for found in report["findings"]] == [("input_bound", "predict")]


@pytest.mark.parametrize("count", range(6))
def test_a_run_of_very_few_steps_says_so(count):
    text = report_text(write_run(steps(count)), "page.html")
    assert ("steady state is not judged" if count else "No step has been recorded") in text
    assert closing_summary(Path("run")).endswith("Next: torchprobe report run") == bool(count)


def test_a_ranks_folder_and_the_folder_of_runs_are_understood():
    newest = write_run(steps(10), steps(12), name="torchprobe-runs/a")
    older = write_run(steps(20), name="torchprobe-runs/b")
    for path in (older / "rank0", older / "rank0/steps.0.jsonl"):
        os.utime(path, (1, 1))
    assert report_json("torchprobe-runs")["path"] == str(newest)
    assert report_json(newest / "rank1")["stages"]["train"]["ranks"][0]["rank"] == 1


def test_the_closing_summary_is_short_and_ends_with_the_next_command():
    run = write_run([step | {"samples": 8} for step in steps(noise=0, data=66.49)], name="my run").absolute()
    assert closing_summary(run).splitlines() == [
        "10.0 s: data 66%, forward 10%, backward 20%, optimizer 3.0%",
        "  100 train steps, median 100 ms, 80.0 samples/s",
        "  input_bound: The loop waits for data for 66.5 ms of each 100 ms step (66% of the time).",
        "  Next: torchprobe report 'my run'",
    ]


def test_the_closing_summary_reads_only_the_ends_of_a_few_ranks(monkeypatch):
    monkeypatch.setattr(summary, "TAIL_BYTES", 8 * 30_000)
    run = write_run(*[steps(400)] * 12)
    for rank, damage in ((0, b'{"format": 2}\n'), (11, b"")):
        table = run / f"rank{rank}/steps.0.jsonl"
        table.write_bytes(damage + table.read_bytes() if damage else b'{"format": 2}\n')  # refused if it were read
    text = closing_summary(run)
    assert text.startswith("the last ") and "From 8 of 12 ranks" in text


def test_latest_progress_looks_past_a_long_validation():
    start_us = int((time.time() - 100) * 1e6)
    ranks = [steps(count, noise=0, backward=85.49) + steps(300, stage="validation") for count in (200, 202)]
    progress = latest_progress(write_run(*ranks, start_us=start_us, profiler_attached=True))
    assert (progress.step, progress.profiler_attached) == (201, True)
    assert progress.seconds_per_step == pytest.approx(0.1, rel=0.01) and progress.age_seconds >= 79.7


def test_latest_progress_is_none_until_the_newest_attempt_has_trained():
    write_run(steps())
    assert latest_progress(write_run([], attempt=1)) is None
