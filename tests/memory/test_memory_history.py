"""When stacks are recorded, whose history it is, scheduled snapshots, the early warning and tensor cycles."""

import re
from pathlib import Path

import pytest
from scenarios import PRELUDE, line_of, run_on_cuda
from support import EXAMPLES, python, rows, script

from torchprobe.analysis.snapshot import analyse_snapshot

MIB = 1 << 20


@pytest.mark.cuda
def test_stacks_are_recorded_only_early_in_inspected_steps_and_after_growth():
    run_on_cuda("""
        cap()

        def recorded_steps(work, stage="train", inspect="never", **options):
            with tp.Probe(output="run", inspect=inspect, **options) as probe:
                kept, steps = [take(1)], []
                for step in probe.steps(range(40), stage):
                    steps += [step] if records_stacks() else []
                    work(step, kept)
            assert not recording()
            return steps

        first, steady = [0, 1, 2, 3, 4], lambda step, kept: take(8)
        assert recorded_steps(steady) == recorded_steps(steady, "validation") == first
        assert recorded_steps(steady, inspect="30") == [*first, 30]
        assert recorded_steps(steady, memory=False) == []
        assert recorded_steps(steady, memory=False, snapshot="20:22") == [20, 21]
        assert recorded_steps(steady, memory=tp.Memory(stacks="python")) == [*range(40)]
        with tp.watch_oom("out"):
            pass
        assert recorded_steps(lambda step, kept: kept.append(take(0.001))) == first
        assert recorded_steps(lambda step, kept: step == 20 and kept.append(take(8))) == [*first, *range(21, 31)]
        assert recorded_steps(lambda step, kept: take(900)) == first

        with tp.Probe(output="run") as probe, tp.watch_oom("out"):
            assert all([records_stacks() for _ in probe.steps(range(20))])
    """)


@pytest.mark.cuda
def test_the_users_history_is_left_alone():
    run_on_cuda("""
        from torch.cuda.memory import _record_memory_history, _snapshot
        untouched = dict(vars(torch.cuda.memory))

        def allocations():
            return [entry["size"] for entry in _snapshot()["device_traces"][0] if entry["action"] == "alloc"]

        def train(start_at):
            settings = tp.Memory(max_entries=7, reset_history=True)
            with tp.Probe(output="run", snapshot="25", memory=settings) as probe:
                for step in probe.steps(range(30)):
                    if step == start_at:
                        _record_memory_history(stacks="python")
                    with tp.watch_oom("out") if step == 27 else contextlib.nullcontext():
                        torch.empty(step + 1, dtype=torch.uint8, device="cuda")

        take(1)
        for start_at in (None, 3, 20):  # before the Probe, while it records, and while it does not
            if start_at is None:
                _record_memory_history(stacks="python")
            train(start_at)
            assert recording() and allocations() == [*range((start_at or 0) + 1, 31)], (start_at, allocations())
            _record_memory_history(None)
        assert vars(torch.cuda.memory) == untouched
    """)


@pytest.mark.cuda
def test_scheduled_snapshots_and_the_rows_of_steps():
    run_on_cuda("""
        cap()

        def train(folder, **options):
            torch.cuda.empty_cache()
            with tp.Probe(output=folder, **options) as probe:
                weights = torch.empty(40 * MIB, dtype=torch.uint8, device="cuda")
                for step in probe.steps(range(22)):
                    with tp.span("forward"):
                        output = torch.empty(12 * MIB, dtype=torch.uint8, device="cuda")
                    if step == 10:
                        take(600)
                    if step == 11:
                        take(700)
                    if step == 12:
                        with caught:
                            too_much()
                for _ in probe.steps(range(2), "validation"):
                    take(1)

        def count(path):
            return sum(entry["action"] == "alloc" for entry in trace(path))

        train("run", snapshot="20, validation 1")
        train("off", memory=False)
        train("other-rank", snapshot="3", ranks=[1])
        train("reset", snapshot="2:4", memory=tp.Memory(reset_history=True, flamegraph=False))
        train("short", snapshot="4", memory=tp.Memory(max_entries=5))
        assert (count("reset/rank0/snapshot-train-2.pickle"), count("reset/rank0/snapshot-train-3.pickle")) == (4, 1)
        assert len(trace("short/rank0/snapshot-train-4.pickle")) == 5
        assert names("run", "snapshot*.svg") == ["snapshot-train-20.svg", "snapshot-validation-1.svg"]
        assert names("reset", "*.svg") == names("other-rank", "snapshot*") == names("off") == []
    """)

    report = analyse_snapshot("run/rank0/snapshot-train-20.pickle")
    assert (report["findings"], report["stage"], report["step"]) == ([], "train", 20)
    assert [(holder["line"], holder["bytes"]) for holder in report["devices"][0]["holders"]] == [
        (line_of("weights = "), 40 * MIB),
        (line_of("output = "), 12 * MIB),
    ]
    assert report["devices"][0]["holders"][1]["phase"] == "forward"
    assert "survived 1 earlier" in report["devices"][0]["notes"][0]
    assert [row["step"] for row in rows("run") if "window" in row.get("events", {})] == [20, 1]
    for run in ("run", "off"):
        assert rows(run)[15]["allocated_bytes"] == 52 * MIB <= rows(run)[15]["reserved_bytes"]
        assert rows(run)[15]["peak_bytes"] >= 752 * MIB
        assert [row["step"] for row in rows(run) if "alloc_retry" in row.get("events", {})] == [11, 12]


@pytest.mark.cuda
def test_steady_growth_gives_one_early_warning():
    done = run_on_cuda("""
        import collections, random
        cap()
        sizes, queue = random.Random(1), collections.deque(maxlen=4)

        def train(name, work, steps=60):
            print("RUN", name, file=sys.stderr)
            with tp.Probe(output=name) as probe:
                kept = [take(1)]
                for step in probe.steps(range(steps)):
                    work(step, kept)

        train("leak", lambda step, kept: kept.append(take(10)))
        train("slow", lambda step, kept: kept.append(take(1 / 64)), steps=1500)
        train("uneven", lambda step, kept: kept.__setitem__(0, take(sizes.randint(1, 200))), steps=300)
        train("jumps", lambda step, kept: step in (3, 30) and kept.append(take(100)))
        train("queue", lambda step, kept: queue.append(take(20)))
    """)

    said = dict(part.split("\n", 1) for part in done.stderr.split("RUN ")[1:])
    assert {name: text.count("torchprobe: GPU memory grows") for name, text in said.items()} == {
        "leak": 1,
        "slow": 1,
        "uneven": 0,
        "jumps": 0,
        "queue": 0,
    }
    assert "10.0 MiB each train step, 50.0 MiB so far. At this rate it runs out in about 96 steps" in said["leak"]
    assert "16.0 KiB each train step" in said["slow"]


@pytest.mark.cuda
def test_cycles_that_hold_cuda_tensors_are_reported():
    done = run_on_cuda("""
        class Batch:
            pass

        def with_cycle():
            batch = Batch()
            batch.outputs = {"logits": take(12), "batch": batch}
            batch.view = batch.outputs["logits"][:4]

        def with_kept_error():
            activations = take(16)
            try:
                raise ValueError
            except ValueError as error:
                kept = error

        def harmless():
            loop = [torch.zeros(100)]
            loop.append(loop)
            take(1)

        gc.garbage.append("the user's")
        for work, enabled in ((with_cycle, True), (with_kept_error, False), (harmless, True)):
            gc.enable() if enabled else gc.disable()
            with contextlib.suppress(KeyError), tp.Probe(output=work.__name__, memory=tp.Memory(cycles=True)):
                for step in range(3):
                    with tp.step():
                        work()
                with tp.step():
                    raise KeyError
            assert (gc.get_debug(), gc.garbage, gc.isenabled()) == (0, ["the user's"], enabled)
            assert torch.cuda.memory_allocated() == 0
    """)

    (cycle,), (frames,) = (Path(run).rglob("cycle*.txt") for run in ("with_cycle", "with_kept_error"))
    assert "12.0 MiB of CUDA tensors" in cycle.read_text()
    assert "['batch'] -> Batch" in cycle.read_text()
    assert "16.0 MiB" in frames.read_text()
    assert "frame of with_kept_error" in frames.read_text()
    assert "local activations -> Tensor" in frames.read_text()
    assert done.stderr.count("a reference cycle") == 2


@pytest.mark.cuda
def test_the_example_names_its_leak():
    done = python(EXAMPLES / "leak.py", cuda=True, code=1)

    line = next(
        at for at, text in enumerate((EXAMPLES / "leak.py").read_text().splitlines(), 1) if "# the leak" in text
    )
    assert done.stderr.index("GPU memory grows") < done.stderr.index(f"leak: leak.py:{line} keeps")


def test_a_snapshot_schedule_without_cuda_says_so():
    source = """
        with tp.Probe(snapshot="1", memory=tp.Memory(cycles=True)) as probe:
            for _ in probe.steps(range(3)):
                pass
        assert not torch.cuda.is_initialized()
    """

    assert python(script(PRELUDE, source)).stderr.count("memory snapshots need CUDA") == 1


@pytest.mark.cuda
def test_the_warning_allows_for_the_steps_own_peak():
    done = run_on_cuda("""
        cap()
        kept = []
        with caught, tp.Probe(output="run", inspect="2") as probe:
            for step in probe.steps(range(100)):
                take(600)
                torch.cuda.empty_cache()
                kept.append(take(20))
                torch.cuda.reset_peak_memory_stats()  # as a job does that logs each step's peak
        print(step)
    """)

    left = int(re.search(r"100 MiB so far. At this rate it runs out in about (\d+) steps", done.stderr)[1])
    assert 6 + left == pytest.approx(int(done.stdout), abs=1)
