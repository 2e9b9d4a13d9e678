import contextlib
import gc
import sys
import threading
import time
import traceback
import weakref
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from loops import Diary
from support import python, rows, script, wait_until

import torchprobe as tp
from torchprobe.recording import span_kinds, timeline
from torchprobe.recording.state import now
from torchprobe.recording.windows import WindowListener


@pytest.fixture
def clock(monkeypatch):
    """Time moves only when a test calls this."""
    ticks = [1]
    for module in (timeline, span_kinds):
        monkeypatch.setattr(module, "perf_counter_ns", lambda: ticks[0])
    return lambda ns: ticks.__setitem__(0, ticks[0] + ns)


@contextlib.contextmanager
def probing(**options):
    diary = Diary()
    with tp.Probe(output="run", listeners=[diary], **options) as probe:
        yield probe, diary


def test_phases_never_overlap_and_repeats_are_summed(clock):
    def batches():
        clock(1)
        yield

    with probing() as (probe, diary):
        for _ in probe.steps(batches()):
            with tp.span("optimizer"):
                clock(10)
                for _ in range(2):
                    with tp.span("closure"), tp.span("forward"):
                        clock(100)
                clock(10)
            clock(1000)
    [step] = diary.steps
    assert step.host_ns == {"data": 1, "optimizer": 20, "forward": 200}
    assert step.duration_ns == 1221 and step.spans["closure"] == [2, 200]


def test_a_nested_stage_is_taken_off_the_outer_step(clock):
    with probing() as (probe, diary), tp.step(), tp.span("forward"):
        clock(5)
        for _ in probe.steps(range(2), stage="validation"):
            clock(100)
        with tp.step():
            clock(5)
    assert [(step.stage, step.duration_ns) for step in diary.steps] == [("validation", 100)] * 2 + [("train", 10)]
    assert diary.steps[-1].host_ns == {"forward": 10}


def test_accumulation_makes_one_step_of_several_batches():
    with probing(start_step=100) as (probe, _):
        for _ in probe.steps(range(10), accumulate=4):
            tp.count(samples=8, tokens=torch.tensor(3))
    assert [(row["step"], row["samples"], row["tokens"]) for row in rows("run")] == [
        (100, 32, 12),
        (101, 32, 12),
        (102, 16, 6),
    ]


def test_a_sized_loader_keeps_its_length_and_gives_no_empty_step():
    with probing() as (probe, diary):
        loader = probe.steps([1, 2, 3])
        assert len(loader) == 3 and [*loader, *loader, *probe.steps([])] == [1, 2, 3] * 2
    assert diary.entries.count(("open", ("train", 3))) == 1 and ("open", ("train", 6)) not in diary.entries


def test_a_loader_that_is_longer_than_it_says_loses_nothing():
    class Modest(list):
        def __len__(self):
            return 1

    with probing() as (probe, diary):
        assert [batch for batch in probe.steps(Modest([1, 2, 3]))] == [1, 2, 3]  # noqa: C416
    assert diary.numbers() == [0, 1, 2]


def test_an_empty_step_gives_back_its_number_and_fires_its_window_once():
    with probing(trace="2:4") as (probe, diary):
        for _ in range(2):
            list(probe.steps(iter(range(2))))
    assert diary.numbers() == [0, 1, 2, 3]
    assert [path.name for path in Path("run/rank0").glob("trace*")] == ["trace-train-2-3.json"]


def test_a_step_left_by_break_closes():
    with probing() as (probe, diary):
        for _ in probe.steps(range(5)):
            break
        assert diary.numbers() == [0]
        held = iter(probe.steps(range(5)))
        next(held)
        also_held = iter(probe.steps(range(5)))
        next(also_held)
        assert diary.numbers() == [0, 1]
    assert diary.numbers() == [0, 1, 2]


def test_no_batch_is_kept_alive():
    with probing() as (probe, _):
        batches = iter(probe.steps(torch.ones(1) for _ in range(2)))
        batch = weakref.ref(next(batches))
        assert batch() is None


def test_an_exception_comes_through_and_is_reported_once():
    error = KeyError("mine")
    with pytest.raises(KeyError) as raised, probing() as (_, diary), tp.step(), tp.step("validation"):
        raise error
    assert raised.value is error and diary.errors == [error] and diary.numbers() == [0]


def test_other_threads_are_not_timed():
    def work():
        with tp.step("validation"), tp.span("forward"), tp.span("elsewhere"):
            pass

    with probing() as (_, diary), tp.step():
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    assert [(step.stage, step.spans, step.host_ns) for step in diary.steps] == [("train", {}, {})]


def test_what_happened_is_recorded():
    with probing() as (probe, _):
        for number in probe.steps(range(3)):
            if number == 1:
                gc.collect()
                with tp.span("save", domain="checkpoint"):
                    pass
        with tp.span("afterwards"):
            pass
    first, second, _ = rows("run")
    assert first["events"]["epoch_start"] == 1 and second["events"]["checkpoint"] == 1 and second["events"]["gc_ns"] > 0
    assert list(rows("run", "outside")[0]["spans"]) == ["afterwards"]


def test_pandas_reads_the_table_in_one_call():
    import pandas

    with probing() as (probe, _):
        list(probe.steps(range(3)))
    assert list(pandas.read_json("run/rank0/steps.0.jsonl", lines=True)["step"]) == [0, 1, 2]


def test_rows_reach_the_disk_while_the_next_step_hangs():
    with probing(), tp.step("validation"):
        with tp.step():
            pass
        deadline = time.monotonic() + 60
        while not rows("run") and time.monotonic() < deadline:
            time.sleep(0.05)
        assert len(rows("run")) == 1


def test_no_steps_and_an_unreached_window_are_said(warnings):
    with tp.Probe():
        pass
    assert "no steps" in warnings()[0] and not list(Path().iterdir())
    with probing(trace="10:13") as (probe, _):
        list(probe.steps(range(3)))
    assert "never reached: the job ran train steps 0 to 2" in warnings()[1]


def test_probes_in_a_row_or_nested_keep_their_own_steps():
    with tp.Probe() as outer:
        list(outer.steps(range(1)))
        with tp.Probe() as inner, tp.step():
            pass
        list(outer.steps(range(1)))
    with tp.Probe() as later:
        list(later.steps(range(3)))
    assert [len(rows(probe.directory)) for probe in (outer, inner, later)] == [2, 1, 3]


def test_a_rerun_cell_closes_the_probe_that_it_left():
    for _ in range(3):
        probe = tp.Probe(output="run")
        list(probe.steps(range(2)))
        assert now.probes == [probe]
    probe.close()
    probe.close()
    assert len(list(Path("run/rank0").glob("attempt.*.json"))) == 3
    assert not [callback for callback in gc.callbacks if "torchprobe" in repr(callback)]
    wait_until(lambda: not [frame for frame in sys._current_frames().values() if _runs_ours(frame)], seconds=30)


def _runs_ours(frame):
    return any(outer.f_code.co_filename.endswith("common/threads.py") for outer, _ in traceback.walk_stack(frame))


def test_a_bare_step_starts_a_probe_that_closes_at_exit():
    source = """
        import torchprobe as tp
        @tp.step
        def train(): pass
        @tp.step(stage="validation")
        def validate(): pass
        train(), train(), validate()
    """
    done = python(script(source))
    [run] = Path("torchprobe-runs").iterdir()
    assert [(row["stage"], row["step"]) for row in rows(run)] == [("train", 0), ("train", 1), ("validation", 0)]
    assert "torchprobe report" in done.stderr.splitlines()[-1]


def test_importing_and_constructing_do_nothing():
    source = """
        import gc, os, signal, sys, threading
        import torchprobe as tp
        assert "torch" not in sys.modules
        import torch
        def world():
            patched = torch.nn.Module.__call__, torch.autograd.backward, torch.save, sys.excepthook
            handlers = [signal.getsignal(number) for number in signal.valid_signals()]
            return os.listdir(), threading.active_count(), list(gc.callbacks), handlers, patched, dict(os.environ)
        before = world()
        import torchprobe.adapters.plain
        tp.Probe(capture="1", trace="2", snapshot="3", ranges=True), tp.watch_oom("dumps"), tp.capture(), tp.step()
        assert world() == before and not torch.cuda.is_initialized()
    """
    assert python(script(source), fresh=True).stderr == ""


class Stop(Exception):
    pass


class WindowDiary(WindowListener):
    kind = "stats"

    def __init__(self):
        self.entries = []

    def open(self, window):
        self.entries.append("open")

    def close(self, window):
        self.entries.append("close")


STAGES = st.sampled_from(["train", "validation"])
PROGRAMS = st.recursive(
    st.sampled_from([("pass",), ("raise", Stop), ("raise", KeyboardInterrupt), ("break",)]),
    lambda inner: st.one_of(
        st.tuples(st.just("span"), st.sampled_from(["a", "b", "forward", "backward"]), inner),
        st.tuples(st.just("step"), STAGES, inner),
        st.tuples(st.just("loop"), STAGES, st.integers(0, 3), st.booleans(), st.integers(1, 2), inner),
        st.tuples(st.just("then"), inner, inner),
        st.tuples(st.sampled_from(["catch", "capture"]), inner),
    ),
    max_leaves=8,
)


def perform(probe, program):
    """Returns whether to break out of the loop."""
    match program:
        case ("raise", kind):
            raise kind
        case ("span" | "step" as block, name, body):
            with getattr(tp, block)(name):
                return perform(probe, body)
        case ("loop", stage, length, sized, accumulate, body):
            for _ in probe.steps(range(length) if sized else iter(range(length)), stage, accumulate):
                if perform(probe, body):
                    break
        case ("then", first, second):
            return perform(probe, first) or perform(probe, second)
        case ("catch", body):
            with contextlib.suppress(Stop):
                return perform(probe, body)
        case ("capture", body):
            with tp.capture():
                return perform(probe, body)
    return program == ("break",)


@given(PROGRAMS, st.sampled_from(["always", "1:3", "every 2, validation 0"]))
def test_whatever_opens_closes_once_and_in_order(program, schedule):
    diary, windows = Diary(), WindowDiary()
    probe = tp.Probe(stats=schedule, listeners=[diary, windows])
    with contextlib.suppress(Stop, KeyboardInterrupt), probe:
        perform(probe, program)

    stacks = {str: [], tuple: []}
    for action, what in diary.entries:
        if action == "open":
            stacks[type(what)].append(what)
        else:
            assert stacks[type(what)].pop() == what
    assert stacks == {str: [], tuple: []} and not now.windows
    assert windows.entries == ["open", "close"] * (len(windows.entries) // 2)
    for stage, total in Counter(step.stage for step in diary.steps).items():
        assert diary.numbers(stage) == list(range(total))
    assert all(0 <= sum(step.host_ns.values()) <= step.duration_ns for step in diary.steps)
