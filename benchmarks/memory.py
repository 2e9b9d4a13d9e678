"""What watching memory costs a step, how long an out-of-memory error takes to save, and a snapshot to report on."""

import itertools
import os
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext, suppress

import torch
from harness import on_simulator, percent, print_row, restart_with_cuda, seconds_of, seconds_of_command, side_by_side
from torch import nn

import torchprobe as tp

restart_with_cuda()
HOST_ONLY = " (simulator: host side only)" if on_simulator() else ""
WARM_STEPS, STEPS_PER_TURN = 150, 300

layer = nn.TransformerEncoderLayer(128, 4, 256, batch_first=True)
model = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False).cuda()
optimizer = torch.optim.AdamW(model.parameters())
batch = torch.randn(8, 32, 128, device="cuda")


def step(span=nullcontext):
    with span("forward"):
        loss = model(batch).sum()
    with span("backward"):
        loss.backward()
    with span("optimizer"):
        optimizer.step()
        optimizer.zero_grad()


@contextmanager
def pytorch_history(**settings):
    torch.cuda.memory._record_memory_history(**settings)
    yield
    torch.cuda.memory._record_memory_history(None)


def mean_step(steps, span=nullcontext):
    """Each time runs from the end of one step to the end of the next, so it holds all that a Probe does."""
    began = time.perf_counter()
    for _ in itertools.islice(steps, STEPS_PER_TURN):
        step(span)
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / STEPS_PER_TURN


def launch_bound_step(rounds=31):
    """A mean over whole runs, so that it includes inspected steps, with 85% of the GPU taken."""
    free, total = torch.cuda.mem_get_info()
    ballast = torch.empty(max(int(free - 0.15 * total), 0), dtype=torch.uint8, device="cuda")

    def probed(**options):
        with tp.Probe(**options) as probe:
            steps = iter(probe.steps(itertools.count()))
            for _ in itertools.islice(steps, WARM_STEPS):
                step(tp.span)
            return mean_step(steps, tp.span)

    def recorded():
        with pytorch_history(max_entries=100_000):
            return mean_step(itertools.count())

    ways = probed, lambda: probed(memory=tp.Memory(stacks="python")), recorded
    bare, added = [mean_step(itertools.count())], [[] for _ in ways]
    for turn in range(rounds):
        for way, shares in list(zip(ways, added, strict=True))[: 1 if turn % 10 else None]:
            seconds = way()
            bare.append(mean_step(itertools.count()))
            shares.append(seconds / statistics.mean(bare[-2:]) - 1)
    name = f"launch-bound step of {statistics.median(bare) * 1000:.1f} ms with 85% of the GPU taken"
    peer = "PyTorch's default memory history"
    print_row(f"{name}, default Probe{HOST_ONLY}", added[0], peer, added[2], at_most=0.02, show=percent)
    print_row(f"{name}, while stacks are recorded{HOST_ONLY}", added[1], peer, added[2], show=percent)
    del ballast
    torch.cuda.empty_cache()


def memory_by_category():
    """The time that one step gains when it is the one whose memory is split into categories."""
    from torch.distributed._tools.mem_tracker import MemTracker  # it imports what `oom_to_disk` must not find ready

    def added(block):
        return seconds_of(block) - seconds_of(step)

    def inspected(memory):
        with tp.Probe(inspect="6", memory=memory, stats="never") as probe:
            steps = iter(probe.steps(itertools.count()))
            for _ in itertools.islice(steps, 6):
                step()
            return seconds_of(lambda: (next(steps), step(), next(steps)))

    def ours():
        return inspected(memory=True) - inspected(memory=False)  # other inspectors work in that step too

    def tracked():
        tracker = MemTracker()
        tracker.track_external(model, optimizer)
        with tracker:
            step()

    side_by_side("memory by category, for one step", ours, "`MemTracker`", lambda: added(tracked), rounds=7, times=10)


def entries_per_step():
    with pytorch_history(stacks="python"):
        step()
        return len(torch.cuda.memory._snapshot()["device_traces"][0])


def run_out_of_memory():
    with suppress(torch.OutOfMemoryError):
        torch.empty(1 << 42, dtype=torch.uint8, device="cuda")


def train(entries):
    for _ in range(entries // ENTRIES_PER_STEP + 1):
        step()


def time_first_oom(way, entries):
    """Our files are on the disk once the block has ended."""
    with tp.watch_oom("oom") if way == "ours" else pytorch_history():
        train(int(entries))
        began = time.perf_counter()
        run_out_of_memory()
        if way != "ours":
            torch.cuda.memory._dump_snapshot("theirs.pickle")
    print(time.perf_counter() - began)


def oom_to_disk(entries):
    """A job runs out of memory once, so each sample is a new process, with nothing imported or cached for it."""

    def sample(way):
        return float(subprocess.check_output([sys.executable, __file__, way, str(entries)]))

    name = f"OOM to snapshot and diagnosis on disk, {entries:,} entries"
    peer = "`_dump_snapshot`, default history"
    side_by_side(name, lambda: sample("ours"), peer, lambda: sample("theirs"), rounds=5, times=4)


def report_on_snapshot(entries, stacks, times):
    """The file is PyTorch's own, and ends in an error, so that the report has the whole diagnosis to make."""
    with pytorch_history(stacks=stacks, max_entries=entries):
        train(entries)
        run_out_of_memory()
        torch.cuda.memory._dump_snapshot("dump.pickle")
    plain = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    side_by_side(
        f"`report` on a snapshot of {os.path.getsize('dump.pickle') / 1e6:.1f} MB, {entries:,} entries",
        lambda: seconds_of_command(sys.executable, "-m", "torchprobe", "report", "dump.pickle", env=plain),
        "`_memory_viz stats`",
        lambda: seconds_of_command(sys.executable, "-m", "torch.cuda._memory_viz", "stats", "dump.pickle", env=plain),
        rounds=5,
        times=times,
    )


step()
ENTRIES_PER_STEP = entries_per_step()
if sys.argv[1:]:
    time_first_oom(*sys.argv[1:])
else:
    launch_bound_step()
    memory_by_category()
    oom_to_disk(38_000)
    report_on_snapshot(20_000, "all", times=3)
    report_on_snapshot(100_000, "python", times=1)
    report_on_snapshot(1_000_000, "python", times=1)
