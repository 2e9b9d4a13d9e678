"""Run programs as a user would, and read what they leave."""

import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import textwrap
import time
from collections import namedtuple
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
EXAMPLES = ROOT / "examples"
OUTSIDE_DATA = ROOT.parent / "shared" / "data"

Range = namedtuple("Range", "name domain start end payload color category pid")


def lacking(what):
    """Skip for want of a tool, except in CI, which installs them all."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


@cache
def has_gpu():
    import torch

    return torch.cuda.is_available()


def command(*args, cuda=False):
    """The command line for Python with `args`; with `cuda`, on the simulator unless there is a GPU."""
    simulator = [str(ROOT / "tests/cudasim/run")] if cuda and not has_gpu() else []
    return [*simulator, sys.executable, *map(str, args)]


def environment(extra=None):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TORCHPROBE_")}
    return {**inherited, "OMP_NUM_THREADS": "1", **{name: str(value) for name, value in (extra or {}).items()}}


def python(*args, cuda=False, env=None, code=0, timeout=400, **options):
    """Run Python in the test's own folder and check its exit code, unless `code` is None."""
    done = subprocess.run(
        command(*args, cuda=cuda), env=environment(env), capture_output=True, text=True, timeout=timeout, **options
    )
    assert code is None or done.returncode == code, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def torchprobe(*args, **options):
    return python("-m", "torchprobe", *args, **options)


def script(*sources, name="train.py"):
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(textwrap.dedent(source) for source in sources))
    return path


def report(path):
    return json.loads(torchprobe("report", path, "--json").stdout)


def rows(run, table="steps", rank=0):
    files = sorted(Path(run, f"rank{rank}").glob(f"{table}.*.jsonl"))
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def export(capture):
    database = Path(capture).with_suffix(".sqlite")
    if not database.exists():
        nsys = [shutil.which("nsys"), "export", "-t", "sqlite", "-o", database, capture]
        subprocess.run(nsys, check=True, capture_output=True)
    return database


def nvtx_ranges(capture):
    """Every range and mark in an Nsight report, in order of start. A mark's end is None."""
    query = """
        with named as (select *, globalTid >> 24 as process from NVTX_EVENTS)
        select coalesce(e.text, s.value), d.text, e.start, e.end, coalesce(e.int64Value, e.doubleValue), e.color,
               coalesce(c.text, e.category), e.process & 0xFFFFFF
        from named e
        left join StringIds s on s.id = e.textId
        left join named d on d.eventType = 75 and d.domainId = e.domainId and d.process = e.process
        left join named c
            on c.eventType = 33 and c.domainId = e.domainId and c.category = e.category and c.process = e.process
        where e.eventType in (34, 59, 60) order by e.start"""
    with closing(sqlite3.connect(export(capture))) as database:
        return [Range(*row) for row in database.execute(query)]


@contextmanager
def running(*args, cuda=False, env=None):
    """Python in the background, in a session of its own, with its stderr in `stderr.txt`."""
    with open("stderr.txt", "w") as stderr:
        process = subprocess.Popen(
            command(*args, cuda=cuda), env=environment(env), stderr=stderr, start_new_session=True
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def wait_until(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return result


def warnings_in(stderr):
    """torchprobe's lines on stderr, other than its summary and its announcements of files."""
    ours = [line.partition("torchprobe: ")[2] for line in stderr.splitlines() if "torchprobe: " in line]
    return [line for line in ours if not re.search(r"^[\d,]+ \w+ steps?\b|ready[.,]", line)]
