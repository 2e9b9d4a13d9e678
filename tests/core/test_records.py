"""What reaches the rows, and which steps a listener hears."""

import contextlib
import gc
import json
import time
from collections import UserDict, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from loops import Diary
from support import python, rows, script, wait_until
from torch.utils.data import DataLoader

import torchprobe as tp
from torchprobe.events import NEVER
from torchprobe.recording.state import now


def test_an_odd_fact_costs_only_itself(warnings):
    class Facts(tp.Listener):
        def on_step_end(self, step):
            history.append(step.number)
            step.facts.update(a=np.float32(0.5), b=torch.tensor(2), c={0: np.int64(1)}, history=history)
            step.facts.update({"huge": 10**30, "step": "mine"} if step.number == 1 else {})

    history = []
    with tp.Probe(output="run", listeners=[Facts()]) as probe:
        list(probe.steps(range(3)))
    assert [(row["step"], row["a"], row["b"], row["c"]) for row in rows("run")] == [
        (n, 0.5, 2, {"0": 1}) for n in range(3)
    ]
    assert rows("run")[0]["history"] == [0] and len(warnings()) == 2


@pytest.mark.parametrize("name", ["forward", "mine"])
@pytest.mark.parametrize("options", [None, {}, {"disable": True}, {"listeners": [Diary()]}])
def test_a_span_works_with_exit_stack(name, options):
    with contextlib.ExitStack() as outer:
        if options is not None:
            outer.enter_context(tp.Probe(output="run", **options))
            outer.enter_context(tp.step())
        with pytest.raises(KeyError), contextlib.ExitStack() as stack:
            stack.enter_context(tp.span(name))
            raise KeyError
    assert [row["spans"][name][0] for row in rows("run")] == [1] * (options is not None and "disable" not in options)


def test_each_error_is_reported_though_it_may_get_an_earlier_ones_id():
    def fail(text):
        raise RuntimeError(text)

    class Texts(tp.Listener):
        def on_error(self, error):
            heard.append(str(error))

    heard = []
    with pytest.raises(RuntimeError), tp.Probe(listeners=[Texts()]):
        with contextlib.suppress(RuntimeError), tp.step():
            fail("caught")
        fail("fatal")
    assert heard == ["caught", "fatal"]


def test_the_step_that_an_error_leaves_says_so():
    with pytest.raises(KeyError), tp.Probe(output="run") as probe:
        for step in probe.steps(range(5)):
            if step == 2:
                raise KeyError
    assert ["error" in row.get("events", {}) for row in rows("run")] == [False, False, True]


def test_an_inner_loop_of_the_same_stage_joins_the_step():
    with tp.Probe(output="run") as probe:
        for _ in enumerate(probe.steps(range(3))):
            for _ in probe.steps(range(2)):
                pass
            with tp.span("optimizer"):
                pass
    assert [(row["step"], row["spans"]["optimizer"][0]) for row in rows("run")] == [(0, 1), (1, 1), (2, 1)]


def test_rows_account_for_all_the_time_and_place_each_pause():
    with tp.Probe(output="run") as probe:
        for step in probe.steps(iter(range(200))):
            with tp.span("forward"):
                step == 3 and gc.collect()
            if step == 5:
                list(probe.steps(range(2), stage="validation"))
        torch.save({}, "after.pt")
        time.sleep(0.05)
    steps, last = rows("run"), rows("run", "outside")[-1]
    total_ns = sum(row.get("duration_ns", 0) + row["gap_ns"] + row["probe_ns"] for row in [*steps, last])
    start_us = json.loads(Path("run/rank0/attempt.0.json").read_text())["start_us"]
    assert total_ns == pytest.approx((last["end_us"] - start_us) * 1000, abs=2000)
    assert steps[3]["pauses_ns"]["gc"]["forward"] > steps[3]["host_ns"]["forward"] / 2
    assert last["gap_ns"] >= 50e6 + last["pauses_ns"]["checkpoint"]["gap"]


def test_a_step_that_never_ends_keeps_a_short_tape_and_true_totals(monkeypatch):
    monkeypatch.setattr("torchprobe.recording.run.TICK_SECONDS", 0.01)
    with tp.Probe(output="run"), tp.step() as step, tp.span("optimizer"):
        for _ in range(10_000):
            with tp.span("forward"):
                pass
        wait_until(lambda: not now.active.taping_thread or len(step.tape) < 5000)  # another thread sees the length
        with tp.span("forward"):
            pass
        assert len(step.tape) < 5000 and step.phase == "optimizer"
    [row] = rows("run")
    assert row["spans"]["forward"] == [10_001, row["host_ns"]["forward"]]
    assert row["spans"]["optimizer"] == [1, sum(row["host_ns"].values())]


@pytest.mark.parametrize(
    ("batch", "counts"),
    [
        (torch.ones(3, 5), {"samples": 3}),
        ((torch.ones(3, 5), torch.ones(3), "text"), {"samples": 3}),
        (namedtuple("Pair", "x y")(torch.ones(3, 5), torch.ones(3)), {"samples": 3}),
        ({"input_ids": torch.ones(3, 5), "pixels": torch.ones(7, 2)}, {"samples": 3, "tokens": 15}),
        (UserDict(input_ids=torch.ones(3, 5)), {"samples": 3, "tokens": 15}),
        ((torch.ones(9, 3), torch.ones(3)), {}),
        (torch.ones(5), {}),
        ("text", {}),
    ],
)
def test_throughput_comes_from_shapes_where_they_are_clear(batch, counts):
    with tp.Probe(output="run") as probe:
        for index, _ in enumerate(probe.steps([batch] * 2)):
            index and tp.count(samples=100)
    found = [{key: row[key] for key in ("samples", "tokens") if key in row} for row in rows("run")]
    assert found == [counts, counts | {"samples": 100}]


def test_a_loaders_settings_come_with_its_first_batch_and_bound_the_batchs_size():
    time_first = DataLoader(torch.ones(4, 9), batch_size=2, collate_fn=lambda samples: torch.stack(samples, 1))
    with tp.Probe(output="run") as probe:
        list(probe.steps(time_first))
    first, second = rows("run")
    assert first["loader"]["batch_size"] == 2 and first["loader"]["num_workers"] == 0 and "loader" not in second
    assert "samples" not in first


def test_a_listener_hears_only_the_steps_that_it_asks_for():
    class Sparse(Diary):
        def next_step(self, stage, number):
            return NEVER if stage != "train" else -(-number // 7) * 7

    sparse = Sparse()
    with tp.Probe(listeners=[sparse], start_step=1) as probe:
        list(probe.steps(range(30))), list(probe.steps(range(3), "validation"))
    assert [(step.stage, step.number) for step in sparse.steps] == [("train", n) for n in (7, 14, 21, 28)]


class Inspector(tp.Listener):
    def __init__(self, seconds=0):
        self.seconds, self.numbers, self.spent = seconds, [], []

    def on_inspect_start(self, step):
        started = time.perf_counter()
        time.sleep(self.seconds)
        self.numbers.append(step.number)
        self.spent.append(time.perf_counter() - started)


def test_inspectors_take_turns_within_a_hundredth_of_the_time():
    inspectors, started = [Inspector(0.0005), Inspector(0.0005)], time.perf_counter()
    with tp.Probe(output="run", listeners=inspectors) as probe:
        for step in probe.steps(range(10**6)):
            time.sleep(0.001)
            if step > 200 and all(len(inspector.numbers) > 5 for inspector in inspectors):
                break
    # Each is paid for by the wait that follows it, so the last is not yet.
    spent = sum(sum(inspector.spent[inspector.early_inspections : -1]) for inspector in inspectors)
    assert spent < 0.01 * (time.perf_counter() - started)
    numbers = inspectors[0].numbers + inspectors[1].numbers
    assert len(set(numbers)) == len(numbers)
    assert set(numbers) <= {row["step"] for row in rows("run") if "inspected" in row.get("events", {})}


@pytest.mark.parametrize(("schedule", "numbers"), [("3:5, 8", [3, 4, 8]), ("never", [])])
def test_the_inspect_option_names_the_steps(schedule, numbers):
    inspectors = [Inspector(), Inspector()]
    with tp.Probe(inspect=schedule, listeners=inspectors) as probe:
        list(probe.steps(range(10)))
    assert [inspector.numbers for inspector in inspectors] == [numbers] * 2


def test_a_closed_probe_gives_its_report_and_shows_it():
    with tp.Probe() as probe:
        list(probe.steps(range(4)))
        with pytest.raises(Exception, match="close it first"):
            probe.report()
    assert probe.report()["stages"]["train"]["steps"] == 4 and "&lt;svg" in probe._repr_html_()


def test_every_public_name_has_help():
    assert all(len(getattr(tp, name).__doc__ or "") > 20 for name in tp.__all__)
    assert all(f"{option}:" in tp.Probe.__doc__ for option in tp.Probe.__init__.__kwdefaults__)


def test_a_later_probe_is_not_charged_with_the_time_of_an_earlier_one():
    source = """
        import time, torch, torchprobe as tp
        def run(seconds):
            with tp.Probe() as probe:
                for _ in probe.steps(range(2)): time.sleep(seconds)
            return probe
        run(0.5)
        began = time.time()
        time.sleep(0.2)
        report = run(0).report()
        assert 0.2 <= report["wall"]["startup"] <= report["wall_seconds"] < time.time() - began + 0.5
        print(report["job"]["start_us"] / 1e6 - began)
    """
    assert abs(float(python(script(source)).stdout)) < 0.5
