"""What `torchprobe report` costs on large inputs, as a whole process. The inputs are generated."""

import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import orjson
from harness import print_row

REPORT = (sys.executable, "-m", "torchprobe", "report")
PHASE_NS = {"data": 1e6, "forward": 30e6, "backward": 60e6, "optimizer": 8e6}
DISTINCT_RANKS = 4


def write_rank(folder, steps, seed):
    """A rank on a GPU: both tables, with memory and samples in every row."""
    folder.mkdir(parents=True)
    jitter, now_ns = random.Random(seed).uniform, time.time_ns()
    with (folder / "steps.0.jsonl").open("wb") as host, (folder / "device.0.jsonl").open("wb") as device:
        for step in range(steps):
            phases = {name: int(ns * jitter(0.9, 1.1)) for name, ns in PHASE_NS.items()}
            key, duration = {"format": 1, "stage": "train", "step": step}, sum(phases.values()) + 300_000
            times = {"start_us": now_ns // 1000, "duration_ns": duration, "gap_ns": 9000, "probe_ns": 15_000}
            spans = {"host_ns": phases, "spans": {name: [1, ns] for name, ns in phases.items()}}
            memory = dict.fromkeys(("allocated_bytes", "reserved_bytes", "peak_bytes", "rss_bytes"), 2**33)
            host.write(orjson.dumps(key | times | spans | memory | {"samples": 32}) + b"\n")
            device.write(orjson.dumps(key | {"device_ns": phases | {"other": 300_000}}) + b"\n")
            now_ns += duration + 24_000


def write_run(directory, ranks, steps):
    """Most ranks are hard links to a few, which spares the disk and not the reader."""
    for rank in range(ranks):
        folder = directory / f"rank{rank}"
        if rank < DISTINCT_RANKS:
            write_rank(folder, steps, seed=rank)
        else:
            shutil.copytree(directory / f"rank{rank % DISTINCT_RANKS}", folder, copy_function=os.link)
    return directory


def seconds_and_peak_bytes(run):
    start = time.perf_counter()
    with subprocess.Popen([*REPORT, run], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, f"report failed on {run}"
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def measure_run(folder, ranks, steps, rounds, **memory_target):
    run = write_run(folder / f"{ranks}x{steps}", ranks, steps)
    seconds, peaks = zip(*(seconds_and_peak_bytes(run) for _ in range(rounds)), strict=True)
    name = f"`report` on a run of {ranks:,} x {steps:,} steps"
    print_row(name, list(seconds))
    print_row(
        f"{name}, peak memory of a process", list(peaks), show=lambda size: f"{size / 1e6:,.0f} MB", **memory_target
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure_run(Path(scratch), 1, 1_000_000, rounds=3)
        measure_run(Path(scratch), 1024, 10_000, rounds=1, at_most=2e9)
