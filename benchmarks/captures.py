"""What `torchprobe report` costs on a large Nsight export, beside `nsys stats`. The export is generated."""

import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from harness import seconds_of_command, side_by_side

REPORT = (sys.executable, "-m", "torchprobe", "report")

# The tables and columns of an export that either reader uses, and enough of the rest to make the rows as wide.
EXPORT_SCHEMA = f"""
    create table StringIds (id integer primary key, value text not null);
    create table NVTX_EVENTS (start integer, end integer, eventType integer, text text, globalTid integer,
        endGlobalTid integer, textId integer, domainId integer default 0);
    create table CUPTI_ACTIVITY_KIND_RUNTIME (start integer, end integer, globalTid integer, correlationId integer,
        eventClass integer default 0, nameId integer default 0, returnValue integer default 0, callchainId integer);
    create table CUPTI_ACTIVITY_KIND_KERNEL (start integer, end integer, deviceId integer, correlationId integer,
        globalPid integer, {", ".join(f"detail{n} integer default 128" for n in range(5))},
        demangledName integer, shortName integer,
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
                "deviceId, start, end, correlationId, globalPid, shortName, demangledName",
                "0, ?1, ?2, ?3, ?4, ?5, ?5",
                kernels,
            ),
        ):
            database.executemany(f"insert into {table} ({columns}) values ({values})", rows)
    return len(kernels)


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
        measure_export(Path(scratch))
