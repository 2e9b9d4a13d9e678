"""Limits are read from files that the tests lay out as the kernel does."""

import mmap
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from torchprobe.common.memory_limits import MemoryLimits, oom_kills
from torchprobe.liveness.children import started_by
from torchprobe.liveness.host_memory import HostMemoryWatch
from torchprobe.liveness.identity import git_commit

MIB = 2**20


def lay_out(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n")


def version_2(used, own="/job/step", top="/"):
    return {
        "proc/self/cgroup": f"0::{own}",
        "proc/self/mountinfo": f"30 20 0:26 {top} /sys/fs/cgroup rw - cgroup2 cgroup2 rw",
        "sys/fs/cgroup/job/step/memory.max": "max",
        "sys/fs/cgroup/job/step/memory.events": "oom 3\noom_kill 2",
        "sys/fs/cgroup/job/memory.max": 1000 * MIB,
        "sys/fs/cgroup/job/memory.current": used + 300 * MIB,
        "sys/fs/cgroup/job/memory.stat": f"file {350 * MIB}\nactive_file {100 * MIB}\ninactive_file {200 * MIB}",
    }


def version_1_in_a_container(used):
    return {
        "proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/",
        "proc/self/mountinfo": "31 20 0:27 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
        "32 20 0:28 /docker/a /sys/fs/cgroup/memory ro master:9 - cgroup cgroup rw,memory",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 1000 * MIB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": used + 300 * MIB,
        "sys/fs/cgroup/memory/memory.stat": f"total_active_file {100 * MIB}\ntotal_inactive_file {200 * MIB}",
        "sys/fs/cgroup/memory/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 2",
    }


MACHINE = {"proc/meminfo": "MemTotal:  8388608 kB\nMemAvailable:  6291456 kB"}


@pytest.mark.parametrize(
    "files", [version_2(400 * MIB), version_2(400 * MIB, "/pod/job/step", "/pod"), version_1_in_a_container(400 * MIB)]
)
def test_the_closest_limit_without_the_page_cache(files):
    lay_out(MACHINE | files)
    watch = HostMemoryWatch(limits := MemoryLimits(Path.cwd()), lambda: 0)
    watch.sample([])
    limit = watch.latest.limit
    assert (limit.name, limit.used_bytes, limit.limit_bytes) == ("cgroup", 400 * MIB, 1000 * MIB)
    assert oom_kills(limits.oom_counter) == 2 and watch.latest.oom_kills == 0


def test_with_no_limit_of_its_own_a_job_has_the_machines():
    lay_out(MACHINE | version_1_in_a_container(0) | {"sys/fs/cgroup/memory/memory.limit_in_bytes": 2**63 - 4096})
    watch = HostMemoryWatch(MemoryLimits(Path.cwd()), lambda: 0)
    watch.sample([])
    assert (watch.latest.limit.name, watch.latest.limit.free_bytes) == ("machine", 6 * 2**30)


@pytest.mark.parametrize("is_ours", [True, False])
def test_one_warning_gives_the_steps_left(warnings, is_ours):
    lay_out(MACHINE | version_2(0))
    now, kept = {"step": 0}, []
    watch = HostMemoryWatch(MemoryLimits(Path.cwd()), lambda: now["step"])
    for now["step"] in range(0, 200, 10):
        kept.append(mmap.mmap(-1, 5 * MIB))  # new pages, where `bytes` may get some that are resident already
        kept[-1].write(b"x" * 5 * MIB * is_ours)
        lay_out(version_2((402 + now["step"]) * MIB))
        watch.sample([])
    expected = "host memory will run out in about 498 steps: the cgroup has used 502 MiB of 1,000 MiB"
    assert [expected in warning and "main process" in warning for warning in warnings()] == [True] * is_ours


FORKS = """
import os, sys
shared = b"x" * 100 * 2**20
for _ in range(3):
    if not os.fork():
        break
print(flush=True)
sys.stdin.read()
"""


def test_pages_that_workers_share_count_once():
    others = set(started_by({threading.get_native_id()}))
    with subprocess.Popen([sys.executable, "-c", FORKS], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        for _ in range(4):
            parent.stdout.readline()
        workers = list(set(started_by({threading.get_native_id()})) - others)
        watch = HostMemoryWatch(MemoryLimits(), lambda: 0)
        watch.sample(workers)
    assert len(workers) == 4 and 90 * MIB < watch.latest.workers_bytes < 150 * MIB


@pytest.mark.parametrize(
    "files",
    [
        {".git/HEAD": "a" * 40},
        {".git/HEAD": "ref: refs/heads/main", ".git/refs/heads/main": "a" * 40},
        {
            ".git": "gitdir: main/worktrees/x",
            "main/worktrees/x/HEAD": "ref: refs/heads/x",
            "main/worktrees/x/commondir": "../..",
            "main/packed-refs": f"# pack-refs\n{'b' * 40} refs/heads/y\n{'a' * 40} refs/heads/x",
        },
    ],
)
def test_the_commit_is_read_without_running_git(files):
    lay_out(files)
    os.mkdir("scripts")
    assert git_commit(Path("scripts").absolute()) == "a" * 40
