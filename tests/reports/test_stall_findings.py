import random

import pytest
from synthetic_runs import USUAL, findings, gist, report_json, steps, synchronised, write_run

from torchprobe.analysis.run.outliers import MIN_EXCESS_MS


def slowed(run, number, part, ms=2000, **keys):
    step = next(step for step in run if step["step"] == number and step["stage"] == "train")
    step[part] += ms
    step.update(keys)
    return run


@pytest.mark.parametrize("part", ["data", "forward", "backward", "optimizer", "other"])
@pytest.mark.parametrize(("count", "number"), [(6, 4), (10, 3), (100, 57), (100, 99)])
def test_one_stall_is_the_only_finding(part, count, number):
    assert gist(findings(slowed(steps(count), number, part)), "step", "phase") == [("stall", number, part)]


def test_a_stall_between_hand_marked_steps_does_not_make_the_run_input_bound():
    found = findings(slowed(steps(30, data=None, gap=1), 17, "gap"))
    assert gist(found, "step", "phase", "between_steps") == [("stall", 17, "other", True)]


def test_a_stall_in_an_input_bound_run_is_a_second_finding():
    assert gist(findings(slowed(steps(data=50), 40, "forward")), "step") == [("input_bound", None), ("stall", 40)]


@pytest.mark.parametrize(
    ("keys", "cause", "words"),
    [
        ({"events": {"gc_ns": 1.9e9}}, "gc", "garbage collector took 1.90 s"),
        ({"events": {"gc_ns": 1e6}}, "unknown", "No collection"),
        ({"events": {"compile": 1}}, "compile", "torch.compile"),
        ({"events": {"alloc_retry": 1}}, "alloc_retry", "emptied its cache"),
        ({"spans": {"model": [1, 2.01e9], "attention": [4, 1.99e9]}}, "span", "'attention'"),
    ],
)
def test_the_likely_cause(keys, cause, words):
    [stall] = findings(slowed(steps(), 57, "forward", **keys))
    assert stall["cause"] == cause and words in stall["message"] and stall["action"]


def test_irregular_stalls_are_listed_longest_first_up_to_a_limit():
    run, numbers = steps(3000), random.Random(1).sample(range(10, 3000, 3), 14)
    for order, number in enumerate(numbers):
        slowed(run, number, "forward", 3000 - 100 * order)
    found = findings(run)
    assert [stall["step"] for stall in found] == numbers[:10]
    assert "4 shorter stalls" in found[-1]["message"]


def test_consecutive_slow_steps_are_one_stall():
    [stall] = findings(slowed(slowed(slowed(steps(), 40, "data"), 41, "data"), 42, "data"))
    assert stall["step"] == 40 and "up to step 42" in stall["message"]


def test_warm_up_and_early_compilation_are_not_stalls():
    run = slowed(slowed(steps(), 0, "data", 9000), 1, "backward")
    assert findings(slowed(run, 6, "forward", events={"compile": 1})) == []


def test_a_step_that_our_own_window_slowed_is_not_a_stall():
    assert findings(slowed(steps(), 57, "forward", events={"window": 1})) == []


@pytest.mark.parametrize(("part", "event"), [("other", "checkpoint"), ("gap", "checkpoint"), ("data", "epoch_start")])
def test_one_checkpoint_or_epoch_start_is_a_stall_if_it_takes_much_of_the_run(part, event):
    assert gist(findings(slowed(steps(), 57, part, events={event: 1})), "cause") == [("stall", event)]
    assert findings(slowed(steps(1000), 57, part, events={event: 1})) == []


def test_compiling_for_an_epochs_short_last_batch_is_not_a_stall():
    run = slowed(steps(), 39, "forward", events={"compile": 1})
    run[40]["events"] = {"epoch_start": 1}
    assert findings(run) == []


def test_a_stall_is_found_on_the_first_step_of_an_epoch():
    run = steps()
    for number in range(0, 100, 20):
        slowed(run, number, "data", 30, events={"epoch_start": 1})
    assert gist(findings(slowed(run, 60, "data")), "step") == [("stall", 60)]


@pytest.mark.parametrize(("count", "first", "period"), [(200, 20, 20), (120, 50, 50), (700, 99, 100)])
def test_work_that_the_loop_does_again_and_again_is_one_cost(count, first, period):
    run, lengths = steps(count, data=None), random.Random(0)
    for number in range(first, count, period):
        slowed(run, number, "gap", lengths.uniform(700, 1200))
    assert gist(findings(run), "between_steps") == [("slow_line", True)]
    assert gist(findings(slowed(run, 73, "gap", 5000)), "step") == [("slow_line", None), ("stall", 73)]


def test_pauses_that_take_little_of_the_time_are_a_note():
    run = steps(2000, noise=0)
    for number in range(500, 2000, 500):
        slowed(run, number, "other", 900)
    report = report_json(write_run(run))
    assert report["findings"] == []
    assert report["notes"] == ["3 steps paused for about 900 ms outside the marked phases. That is 3.8% of the time."]


@pytest.mark.parametrize("kind", ["gc", "checkpoint"])
@pytest.mark.parametrize("is_timed", [True, False], ids=["timed", "only events, as in older runs"])
def test_pauses_that_recur_are_one_finding_on_the_rank_that_has_them(kind, is_timed):
    run = steps(200, noise=0)
    events = {"events": {"gc_ns": 1.5e9} if kind == "gc" else {"checkpoint": 1}}
    for number in (50, 100, 150):
        slowed(run, number, "other", 1500, **events, **({"pauses_ns": {kind: {"other": 1.5e9}}} if is_timed else {}))
    report = report_json(write_run(*synchronised([steps(200, noise=0), run])))
    assert gist(report["findings"], "rank") == [(kind, 1)] and report["wall_rank"] == 1
    assert report["findings"][0]["share"] == pytest.approx(4.5 / 11.4, abs=0.01)
    assert report["wall"][kind] == pytest.approx(4.5)


def test_an_ordinary_full_collection_is_not_a_stall_on_any_rank():
    assert findings(*synchronised([steps(), slowed(steps(), 57, "data", 600, events={"gc_ns": 5.9e8})])) == []


def test_a_spell_in_which_every_phase_is_slow_is_a_busy_machine_and_one_such_step_may_be_a_stall():
    run = steps(300)
    for number, factor in ((40, 30), (120, 60), (121, 50), (122, 60)):
        run[number].update({part: run[number][part] * factor for part in ("forward", "backward", "optimizer")})
    assert findings(*synchronised([[dict(step) for step in run], steps(300)])) == []
    slowed(slowed(run, 200, "forward", 1000), 200, "backward", 2000)
    assert gist(findings(run, name="alone"), "step", "cause") == [("stall", 200, "spread")]


def test_a_change_of_pace_is_not_a_stall():
    assert findings(steps(77) + steps(60, first=77, forward=900) + steps(50, first=137)) == []


@pytest.mark.parametrize("seed", range(10))
def test_a_noisy_machine_gives_no_findings(seed):
    """The machine takes the cores away for spells of several steps. Many of them are over the stall threshold."""
    ranks, chance = [steps(300, seed * 4 + rank, noise=0.5) for rank in range(1 + seed % 4)], random.Random(seed)
    for _ in range(8):
        run, first, factor = chance.choice(ranks), chance.randrange(295), chance.uniform(3, 30)
        for step in run[first : first + chance.randint(2, 5)]:
            step.update({part: step[part] * factor for part in USUAL})
    assert sum(sum(map(step.get, USUAL)) > 35 + MIN_EXCESS_MS for run in ranks for step in run) >= 5
    assert findings(*synchronised(ranks)) == []


@pytest.mark.parametrize("world_size", [2, 5])
@pytest.mark.parametrize("waits_in", ["backward", "forward"])
@pytest.mark.parametrize("part", ["data", "optimizer", "other"])
def test_a_stall_under_ddp_is_one_finding_on_the_rank_that_caused_it(world_size, waits_in, part):
    ranks = [steps(seed=rank) for rank in range(world_size)]
    slowed(ranks[1], 57, part)
    found = findings(*synchronised(ranks, waits_in))
    assert gist(found, "step", "rank", "phase") == [("stall", 57, 1, part)]


def test_a_stall_that_looks_alike_on_every_rank_names_one_only_on_evidence():
    assert gist(findings(*synchronised([steps(), slowed(steps(), 57, "backward")])), "rank") == [("stall", None)]
    collecting = slowed(steps(), 57, "backward", events={"gc_ns": 2e9})
    assert gist(findings(*synchronised([steps(), collecting])), "rank") == [("stall", 1)]


def test_a_rank_that_waited_is_not_blamed_when_the_others_rows_are_missing():
    assert gist(findings(slowed(steps(), 57, "backward"), steps(20)), "rank") == [("stall", None)]


def test_waiting_for_a_rank_that_captures_or_validates_alone_is_not_a_stall():
    zero, one = steps(seed=0), steps(seed=1)
    zero[41]["probe"] = 1500
    synchronised([zero, one])
    zero[88:88] = steps(50, stage="validation")
    slowed(one, 88, "backward", 50 * 34.5)
    assert findings(zero, one) == []


def test_on_a_gpu_a_host_that_waits_for_its_queue_has_not_stalled():
    run = steps(forward=1, backward=1, optimizer=1)
    for step in run:
        step["device"] = {"data": 0, "forward": 30, "backward": 60, "optimizer": 10, "other": 0}
    slowed(run, 37, "other", 37 * 95)
    slowed(run, 70, "gap", 33 * 95)
    assert findings(run) == []
    run[80]["device"]["forward"] += 2000
    assert gist(findings(run), "step", "phase") == [("stall", 80, "forward")]
