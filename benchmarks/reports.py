"""What `torchprobe report` costs on large inputs, as a whole process. The inputs are generated."""

import os
import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import orjson
from harness import print_row, seconds_of_command, side_by_side

REPORT = (sys.executable, "-m", "torchprobe", "report")
PHASE_NS = {"data": 1e6, "forward": 30e6, "backward": 60e6, "optimizer": 8e6}
DISTINCT_RANKS = 4

# The tables and columns of an export that either reader uses, and enough of the rest to make the rows as wide.
EXPORT_SCHEMA = f"""
    create table StringIds (id integer primary key, value text not null);
    create table NVTX_EVENTS (start integer, end integer, eventType integer, text text, globalTid integer,
        endGlobalTid integer, textId integer, domainId integer default 0);
    create table CUPTI_ACTIVITY_KIND_RUNTIME (start integer, end integer, globalTid integer, correlationId integer,
        eventClass integer default 0, nameId integer default 0, returnValue integer default 0, callchainId integer);
    create table CUPTI_ACTIVITY_KIND_KERNEL (start integer, end integer, deviceId integer, correlationId integer,
        globalPid integer, {", ".join(f"detail{n} integer default 128" for n in range(6))}, shortName integer,
        {", ".join(f"detail{n} integer default 128" for n in range(6, 34))});
"""


def write_export(path, steps=1000, layers=25, kernels_a_layer=20):
    """Training steps with a range for each phase and layer. Every launch has another API call beside it."""
    process, lengths = 4242 << 24, random.Random(0)
    ranges, calls, kernels, now = [], [], [], 0
    for _ in range(steps):
        step_start = now
        for phase, thread in (("forward", 1), ("backward", 2)):
            phase_start = now
            for layer in range(layers):
                layer_start = now
                for _ in range(kernels_a_layer):
                    now += 10_000
                    calls.append((now - 9000, now - 8000, process | thread, len(calls)))
                    calls.append((now - 7000, now - 2000, process | thread, len(calls)))
                    kernels.append(
                        (now, now + lengths.randrange(9000), len(calls) - 1, process, lengths.randrange(200))
                    )
                ranges.append((layer_start, now, f"{phase} layer {layer}", process | thread))
            ranges.append((phase_start, now, phase, process | 1))
        ranges.append((step_start, now, "step", process | 1))
    with closing(sqlite3.connect(path)) as database, database:
        database.executescript(EXPORT_SCHEMA)
        database.executemany("insert into StringIds values (?, ?)", ((n, f"kernel_{n}") for n in range(200)))
        for table, columns, values, rows in (
            ("NVTX_EVENTS", "eventType, start, end, text, globalTid", "59, ?, ?, ?, ?", ranges),
            ("CUPTI_ACTIVITY_KIND_RUNTIME", "start, end, globalTid, correlationId", "?, ?, ?, ?", calls),
            (
                "CUPTI_ACTIVITY_KIND_KERNEL",
                "deviceId, start, end, correlationId, globalPid, shortName",
                "0, ?, ?, ?, ?, ?",
                kernels,
            ),
        ):
            database.executemany(f"insert into {table} ({columns}) values ({values})", rows)
    return len(kernels)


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
    print_row(f"{name}, peak memory", list(peaks), show=lambda size: f"{size / 1e6:,.0f} MB", **memory_target)


def measure_export(folder):
    export = folder / "capture.sqlite"
    name = f"`report` on an nsys export of {write_export(export):,} kernels"

    def nsys_stats():
        start = time.perf_counter()
        command = ["nsys", "stats", "-r", "nvtx_gpu_proj_sum", export]
        printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        assert "forward layer 0" in printed, printed  # it exits with 0 when it skips a report
        return time.perf_counter() - start

    peer = (
        {"peer": "`nsys stats -r nvtx_gpu_proj_sum`", "theirs": nsys_stats, "times": 2} if shutil.which("nsys") else {}
    )
    side_by_side(name, lambda: seconds_of_command(*REPORT, export), rounds=3, **peer)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        # The runs come first: a child's peak memory starts from its parent's, which the export raises.
        measure_run(Path(scratch), 1, 1_000_000, rounds=3)
        for ranks in (64, 256, 1024):
            measure_run(Path(scratch), ranks, 10_000, rounds=1, at_most=2e9)
        measure_export(Path(scratch))
