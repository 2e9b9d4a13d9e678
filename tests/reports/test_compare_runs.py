import pytest
from support import ROOT
from synthetic_runs import compared, steps, write_run

from torchprobe.errors import InputError


def compare(before, after, **options):
    return compared(write_run(before, name="before"), write_run(after, name="after"), **options)


def verdicts(comparison):
    return {change["name"]: change["verdict"] for change in comparison["changes"]}


def test_a_slower_phase_is_a_regression_and_is_named():
    regression, comparison = compare(steps(), steps(seed=1, forward=16))
    assert regression and [found["phase"] for found in comparison["findings"]] == ["forward"]
    assert (verdicts(comparison)["forward"], verdicts(comparison)["backward"]) == ("worse", "same")
    assert "REGRESSION" in compared("before", "after", as_json=False)[1]


def test_the_threshold_decides_and_a_faster_run_passes():
    assert not compare(steps(), steps(forward=16), threshold=25)[0]
    regression, comparison = compared("after", "before")
    assert not regression and verdicts(comparison)["step, median"] == "better"


@pytest.mark.parametrize("seed", range(10))
def test_two_noisy_runs_of_the_same_code_pass(seed):
    assert not compare(steps(60, seed, noise=0.4), steps(60, seed + 100, noise=0.4))[0]


def test_a_busy_spell_or_a_stall_is_not_a_regression():
    after = steps(30) + steps(70, first=30, backward=50)
    after[60]["data"] = 5000
    regression, comparison = compare(steps(), after)
    assert not regression and verdicts(comparison)["step, median"] == "noise"


def test_a_wait_in_every_fourth_step_is_a_regression():
    after = steps()
    for step in after[::4]:
        step["data"] += 100
    assert compare(steps(), after)[0]


@pytest.mark.parametrize(("key", "fails"), [("peak_bytes", True), ("rss_bytes", True), ("reserved_bytes", False)])
def test_more_memory(key, fails):
    regression, comparison = compare(*([step | {key: size} for step in steps()] for size in (4 << 30, 5 << 30)))
    assert regression == fails and comparison["changes"][-1]["percent"] == 25


def with_checkpoints(ms):
    run = steps()
    for step in run[10::10]:
        step.update(other=step["other"] + ms, pauses_ns={"checkpoint": {"other": ms * 1e6}}, events={"checkpoint": 1})
    return run


def test_slower_checkpoints_or_evaluation_are_a_regression_though_the_usual_step_is_the_same():
    regression, comparison = compare(with_checkpoints(50), with_checkpoints(1000))
    assert regression and [found["part"] for found in comparison["findings"]] == ["checkpoint"]
    assert verdicts(comparison)["step, median"] == "same"
    evaluating = [steps() + steps(10, stage="validation", forward=ms) for ms in (10, 200)]
    assert [found["part"] for found in compare(*evaluating)[1]["findings"]] == ["evaluation"]


def test_time_is_judged_per_sample():
    def batches(size, **times):
        return [step | {"samples": size, "peak_bytes": size << 25} for step in steps(**times)]

    regression, comparison = compare(batches(32), batches(64, forward=16, backward=32))
    assert not regression and verdicts(comparison)["total per sample"] == "better"
    assert compare(batches(32), batches(16, forward=8, backward=16))[0]


def test_an_older_run_says_what_it_lacks():
    stored = ROOT / "tests/stored/format-1"
    regression, comparison = compared(stored, stored)
    assert not regression and any("no samples of lines" in note for note in comparison["notes"])


def test_runs_that_cannot_be_compared_are_refused():
    with pytest.raises(InputError, match="after has fewer than 5 train steps"):
        compare(steps(), steps(4))
    with pytest.raises(InputError, match="nowhere does not exist"):
        compared("before", "nowhere")
    with pytest.raises(InputError, match="threshold"):
        compared("before", "before", threshold=float("nan"))
