"""Measures torchprobe and a peer in turns, and prints a row of the table.

Each benchmark is a script that calls `side_by_side`. `all.py` runs them, one process each.
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SIMULATOR = str(ROOT / "tests/cudasim/run")
TRACEML = str(Path(sys.executable).with_name("traceml"))
HEADER = "| path | torchprobe | peer | peer's cost | ratio | target |\n|---|---|---|---|---|---|"


def has_gpu():
    import torch

    return torch.cuda.is_available()


def on_simulator():
    return "libcudasim" in os.environ.get("LD_PRELOAD", "")


def restart_with_cuda():
    """Where there is no GPU, run the calling script again on the simulator."""
    if not has_gpu():
        os.execv(SIMULATOR, [SIMULATOR, sys.executable, *sys.argv])


def seconds_of(function, *args, **kwargs):
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start


def seconds_of_command(*command, **options):
    return seconds_of(subprocess.run, list(map(str, command)), check=True, capture_output=True, **options)


def duration(seconds):
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if abs(seconds) >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e9:.0f} ns"


def percent(fraction):
    return f"{fraction:+.1%}"


def summary(samples, show):
    """The median, and half the distance between the quartiles."""
    if len(samples) == 1:
        return show(samples[0])
    low, median, high = statistics.quantiles(samples, method="inclusive")
    return f"{show(median)} ± {show((high - low) / 2).lstrip('+')}"


def print_row(path, ours, peer="", theirs=None, times=None, at_most=None, show=duration):
    """`ours` and `theirs` are samples. The target is to be `times` cheaper, or to cost `at_most`."""
    cost = statistics.median(ours)
    ratio = statistics.median(theirs) / cost if theirs and cost > 0 else None
    target = ""
    if times:
        target = f"{times}x: {'met' if cost <= 0 or ratio >= times else 'MISSED'}"
    elif at_most is not None:
        target = f"at most {show(at_most)}: {'met' if cost <= at_most else 'MISSED'}"
    cells = path, summary(ours, show), peer, summary(theirs, show) if theirs else "", f"{ratio:.1f}x" if ratio else ""
    print("| " + " | ".join([*cells, target]) + " |", flush=True)


def side_by_side(path, ours, peer="", theirs=None, rounds=9, **target):
    """`ours` and `theirs` each return one measurement. They take turns, so that both meet the same noise."""
    samples = [(ours(), theirs() if theirs else None) for _ in range(rounds)]
    mine, others = map(list, zip(*samples, strict=True))
    print_row(path, mine, peer, others if theirs else None, **target)
