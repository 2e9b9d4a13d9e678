"""input_bound, straggler and memory_growth."""

import math
import random

import pytest
from synthetic_runs import findings, gist, steps, synchronised

MIB = 2**20
TINY = {"forward": 0.1, "backward": 0.2, "optimizer": 0.1, "other": 0.02}


def test_a_slow_dataset_is_input_bound():
    [found] = findings(steps(data=33.5))
    assert (found["kind"], found["phase"]) == ("input_bound", "data")
    assert found["share"] == pytest.approx(0.5, abs=0.02) and "num_workers" in found["action"]


def test_the_waits_of_a_sweeps_trials_add_up_to_one_finding():
    [found] = findings([step | {"trial": step["step"] // 20} for step in steps(600, data=33.5)])
    assert found["kind"] == "input_bound" and found["share"] == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("workers", [2, 4, 8])
@pytest.mark.parametrize("part", ["data", "gap"])
def test_workers_that_deliver_in_bursts_are_input_bound_and_no_stalls(workers, part):
    run = steps(120, data=0.1 if part == "data" else None)
    for step in run[::workers]:
        step[part] += 900
    assert gist(findings(run)) == [("input_bound",)]


@pytest.mark.parametrize("usual", [{"data": 3, **TINY}, {"data": 40, "backward": 400}, {"data": None, "gap": 2}])
def test_a_short_or_minor_wait_is_healthy(usual):
    assert findings(steps(**usual)) == []


@pytest.mark.parametrize(
    ("loader", "advice"),
    [
        ({"num_workers": 4, "persistent_workers": False}, "persistent_workers=True"),
        ({"num_workers": 4, "persistent_workers": True}, "make epochs longer"),
        ({"num_workers": 0}, "sampler"),
    ],
)
def test_a_wait_at_the_start_of_each_epoch_gets_advice_that_fits_the_loader(loader, advice):
    run = steps(noise=0)
    for step in run[::5]:
        step.update(data=301, events={"epoch_start": 1}, loader=loader)
    [found] = findings(run)
    assert found["kind"] == "epoch_start" and advice in found["action"]
    assert found["share"] == pytest.approx(19 * 300 / (20 * 300 + 3451), abs=0.01)


def test_input_bound_says_how_many_workers_would_keep_up():
    run = steps(data=100, noise=0)
    run[0].update(events={"epoch_start": 1}, loader={"num_workers": 2})
    [found] = findings(run)
    assert found["num_workers"] == 2 and "from 2 to about 8" in found["action"]


@pytest.mark.parametrize("part", ["data", "forward", "other", "gap"])
def test_a_part_that_keeps_growing_is_one_drift_on_the_rank_that_has_it(part):
    growing = [step | {part: 1 + step["step"]} for step in steps(seed=1)]
    [found] = findings(*synchronised([steps(), growing]))
    assert (found["kind"], found["rank"], found["phase"]) == ("drift", 1, part.replace("gap", "other"))


def test_a_machine_that_gets_busier_is_no_drift():
    run = steps()
    for step in run:
        step.update(
            {part: step[part] * (1 + step["step"] / 30) for part in ("data", "forward", "backward", "optimizer")}
        )
    assert findings(run) == []


def test_allocator_retries_in_every_step_are_one_finding():
    assert gist(findings([step | {"events": {"alloc_retry": 2}} for step in steps()]), "count") == [
        ("alloc_retry", 194)
    ]


def test_a_loader_with_one_batch_is_still_judged():
    run = [step | {"events": {"epoch_start": 1}} for step in steps(data=60)]
    assert gist(findings(run)) == [("input_bound",)]


@pytest.mark.parametrize(("exposed", "expected"), [(0, []), (40, [("input_bound",)])])
def test_on_a_gpu_only_the_exposed_wait_counts(exposed, expected):
    device = {"data": exposed, "forward": 40, "backward": 60 - exposed, "other": 0}
    assert gist(findings([step | {"device": device} for step in steps(data=65)])) == expected


@pytest.mark.parametrize(("gpu_ms", "expected"), [(100, []), (40, [("input_bound",)])])
def test_on_a_gpu_the_time_between_steps_counts_only_when_the_queue_is_empty(gpu_ms, expected):
    assert gist(findings([step | {"device": {"other": gpu_ms}} for step in steps(data=None, gap=65)])) == expected


@pytest.mark.parametrize("world_size", [2, 3, 8])
@pytest.mark.parametrize("part", ["data", "forward", "optimizer", "other"])
def test_the_straggler_is_the_slow_rank_and_not_those_that_wait(world_size, part):
    ranks = [steps(seed=rank, noise=0.2, **({part: 60} if rank == 1 else {})) for rank in range(world_size)]
    assert gist(findings(*synchronised(ranks)), "rank", "phase") == [("straggler", 1, part)]


@pytest.mark.parametrize("world_size", [2, 4])
@pytest.mark.parametrize("part", ["data", "other", "optimizer"])
def test_ranks_may_wait_in_forward_as_for_ddps_buffers(world_size, part):
    ranks = [steps(seed=rank, **({part: 60} if rank == 0 else {})) for rank in range(world_size)]
    assert gist(findings(*synchronised(ranks, "forward")), "rank", "phase") == [("straggler", 0, part)]


def test_a_rank_whose_workers_cannot_keep_up_is_a_straggler():
    slow = steps(seed=1)
    for step in slow[::4]:
        step["data"] += 200
    assert gist(findings(*synchronised([steps(), slow])), "rank", "phase") == [("straggler", 1, "data")]


def test_every_rank_of_a_slow_node_and_two_unrelated_stragglers_are_named():
    node = synchronised([steps(seed=rank, forward=40 if rank >= 4 else 10) for rank in range(8)])
    assert {found["rank"] for found in findings(*node)} == {4, 5, 6, 7}
    usual = {2: {"data": 50}, 5: {"forward": 45}}
    mixed = synchronised([steps(seed=rank, **usual.get(rank, {})) for rank in range(8)])
    assert gist(findings(*mixed), "rank", "phase") == [("straggler", 2, "data"), ("straggler", 5, "forward")]


def test_a_slow_backward_shows_when_ranks_do_not_wait_for_each_other():
    found = findings(steps(), steps(backward=70), steps(seed=2))
    assert gist(found, "rank", "phase") == [("straggler", 1, "backward")]


def test_a_slow_dataset_on_every_rank_is_one_input_bound_finding():
    assert gist(findings(*synchronised([steps(seed=rank, data=50) for rank in range(4)]))) == [("input_bound",)]


def with_memory(key, mib_at, count=120):
    return [step | {key: int(mib_at(step["step"]) * MIB)} for step in steps(count)]


@pytest.mark.parametrize(("key", "memory"), [("allocated_bytes", "device"), ("rss_bytes", "host")])
@pytest.mark.parametrize(
    "mib_at",
    [
        lambda step: 500 + step,
        lambda step: 500 + step + random.Random(step).uniform(0, 10),
        lambda step: 500 + step // 10 * 10,
        lambda step: 500 + max(step - 55, 0),
    ],
)
def test_a_leak_is_memory_growth(key, memory, mib_at):
    [found] = findings(with_memory(key, mib_at))
    assert (found["kind"], found["memory"]) == ("memory_growth", memory)
    assert found["bytes_per_step"] == pytest.approx(MIB, rel=0.15)


@pytest.mark.parametrize("key", ["allocated_bytes", "rss_bytes"])
@pytest.mark.parametrize(
    "mib_at",
    [
        lambda step: 500 + 300 * (step > 60) + 200 * (step > 100),
        lambda step: 900 - 400 * math.exp(-step / 25),
        lambda step: 500 + 5 * (step % 40),
        lambda step: 500 + 5 * (step % 60),
        lambda step: 500 + random.Random(step).uniform(0, 400),
        lambda step: 500 + step / 2048,
    ],
    ids=["jumps", "a cache fills", "freed each epoch", "freed once", "batches vary", "a scalar a step"],
)
def test_memory_that_does_not_keep_growing_is_healthy(key, mib_at):
    assert findings(with_memory(key, mib_at)) == []


def test_growth_says_when_the_device_will_be_full():
    [found] = findings(with_memory("allocated_bytes", lambda step: 405 + step), device_bytes=1024 * MIB)
    assert "within 500 more steps" in found["message"]
