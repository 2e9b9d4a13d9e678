"""Finding a slow line: what it costs, and how near the share comes to the truth, beside three other profilers.

The job's step has 2 ms of pure Python between operators, and the job times that line itself. The cost is the time
that a step takes beyond that of the same job with no profiler. Each job is forked from this process.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path

import torch
import torch._dynamo  # an optimizer imports it, which must not fall into a job's time
from harness import percent, print_row

import torchprobe as tp
from torchprobe.report.run_views import views

WARM_UP = 5
ROUNDS_BY_STEPS = {500: 5, 5000: 3}
PY_SPY = shutil.which("py-spy") or shutil.which("py-spy", path=Path(sys.executable).parent)


def planted():
    return sum([number * number for number in range(40_000)])


def train(steps):
    """The seconds of each step, and the planted line's true share of them."""
    model = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(12)))
    optimizer, inputs = torch.optim.SGD(model.parameters(), 0.001), torch.randn(32, 128)
    ends, spent = [time.perf_counter()], 0
    for _ in steps:
        hidden = model[:6](inputs)
        began = time.perf_counter()
        planted()
        spent += time.perf_counter() - began
        model[6:](hidden).sum().backward()
        optimizer.step()
        ends.append(time.perf_counter())
    return (ends[-1] - ends[WARM_UP]) / (len(ends) - 1 - WARM_UP), spent / (ends[-1] - ends[0])


# Each gives the steps to loop over, and afterwards puts the share that it found into `found`.
@contextmanager
def nothing(found, count):
    yield range(count)


@contextmanager
def torchprobe(found, count):
    with tp.Probe(output="run") as probe:
        yield probe.steps(range(count))
    lines = views(Path("run")).report["lines"]
    found.append(sum(line["share"] for line in lines if line["line"] == planted.__code__.co_firstlineno + 1))


@contextmanager
def py_spy(found, count):
    command = [PY_SPY, "record", "--pid", str(os.getpid()), "--format", "raw", "--output", "stacks.txt"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as spy:
        spy.stdout.readline()  # it has attached
        yield range(count)
        spy.send_signal(2)
        spy.stdout.read()
    stacks = [line.rpartition(" ") for line in Path("stacks.txt").read_text().splitlines() if ";train (" in line]
    found.append(sum(int(count) for stack, _, count in stacks if "planted" in stack) / sum(int(s[2]) for s in stacks))


@contextmanager
def pyinstrument(found, count):
    from pyinstrument import Profiler

    with Profiler() as profiler:
        yield range(count)
    records = profiler.last_session.frame_records
    in_line = sum(seconds for stack, seconds in records if any(frame.startswith("planted") for frame in stack))
    found.append(in_line / sum(seconds for _, seconds in records))


@contextmanager
def torch_profiler(found, count):
    with torch.profiler.profile(with_stack=True) as profiler:
        yield range(50)  # it keeps every call in memory
    profiler.export_chrome_trace("trace.json")
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    planted_us, all_us = (
        sum(e["dur"] for e in events if e["name"].endswith(f": {name}")) for name in ("planted", "train")
    )
    found.append(planted_us / all_us)


def measure(profiler, count):
    """The seconds of a step, and the share that was found. With no profiler that is the true share."""
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        found = []
        with profiler(found, count) as steps:
            seconds, true_share = train(steps)
    return seconds, found[0] if found else true_share


def in_a_fork(profiler, count):
    with get_context("fork").Pool(1) as pool:
        return pool.apply(measure, (profiler, count))


def compare(peers, count):
    jobs = nothing, torchprobe, *peers.values()
    rounds = [{job: in_a_fork(job, count) for job in jobs} for _ in range(ROUNDS_BY_STEPS[count])]
    plain_seconds, true_share = (statistics.median(results[nothing][at] for results in rounds) for at in (0, 1))
    costs = {job: [results[job][0] / plain_seconds - 1 for results in rounds] for job in jobs}
    errors = {job: [abs(results[job][1] - true_share) for results in rounds] for job in jobs}
    for name, peer in peers.items():
        row = f"time added to {count:,} steps of {plain_seconds * 1000:.1f} ms"
        print_row(row, costs[torchprobe], name, costs[peer], times=2, show=percent)
    for name, peer in peers.items():
        row = f"error in the line's share of {true_share:.0%}, {count:,} steps"
        print_row(row, errors[torchprobe], name, errors[peer], at_most=0.1, show=points)


def points(fraction):
    return f"{100 * fraction:.1f} points"


if __name__ == "__main__":
    torch.set_num_threads(1)
    peers = {"`torch.profiler(with_stack=True)`": torch_profiler}
    peers |= {"py-spy, 100 Hz": py_spy} if PY_SPY else {}
    peers |= {"pyinstrument": pyinstrument} if find_spec("pyinstrument") else {}
    for count in ROUNDS_BY_STEPS:
        compare(peers, count)
