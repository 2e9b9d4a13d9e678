"""`torchprobe status` on 1,024 ranks, from the start of the command to its end."""

import subprocess
import sys
import time
from functools import partial

from harness import ROOT, side_by_side

from torchprobe.rundir.collectives import Collectives, Group, Operation
from torchprobe.rundir.heartbeat import Hang, HostMemory, Limit

sys.path.append(str(ROOT / "tests/liveness"))
from made_heartbeats import place, write_beat

RANKS = 1024
MEMORY = HostMemory(2**33, 2**32, Limit("cgroup", 2**37, 2**39), Limit("/dev/shm", 2**30, 2**36))


def hang_of(rank):
    """Rank 700 is stuck in its loader, and the others wait for it."""
    if rank == 700:
        return Hang(place(9, phase="data"), collectives=Collectives({"0": Group("default_pg", "0-1023", 0, 80)}))
    waiting = Collectives({"0": Group("default_pg", "0-1023", 0, 81, 81)}, [Operation("0", 81, "all_reduce")])
    return Hang(place(phase="backward", activity="backward"), collectives=waiting)


def status_seconds(is_hung):
    for rank in range(RANKS):
        path = write_beat(rank, RANKS, memory=MEMORY, **{"hang": hang_of(rank)} if is_hung else {})
        for name in (".frozen.0.txt", ".sigterm.0.txt", "attempt.0.json"):
            path.with_name(name).touch()
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "torchprobe", "status", "run"], capture_output=True, text=True)
    assert done.stdout.startswith("hung" if is_hung else "running"), done.stderr
    return time.perf_counter() - start


for name, is_hung in (("running", False), ("hung", True)):
    side_by_side(f"`status` on {RANKS:,} ranks, {name}", partial(status_seconds, is_hung), rounds=5, at_most=1)
