"""Run directories with heartbeats of known contents, from a machine that is not this one."""

import os
import time
from pathlib import Path

import msgspec

from torchprobe.common.frames import Frame
from torchprobe.rundir.heartbeat import Heartbeat, Job, Place, Process


def place(line=10, step=40, phase="forward", **more):
    return Place(
        **{"stage": "train", "in_step": True, "frame": Frame("/job/train.py", line, "main")} | more,
        step=step,
        phase=phase,
    )


def write_beat(rank, world_size, age=0, clock_error=0, attempt=0, up=500, **fields):
    """`age` is in seconds, and `clock_error` is how far the host's clock is ahead."""
    own_now_us = int((time.time() - age + clock_error) * 1e6)
    defaults = {
        "job": Job("train.py", f"node{rank // 8}", own_now_us - up * 10**6, "c0ffee" * 6 + "0000"),
        "process": Process("another machine", 1000 + rank, 1, 0xA),
        "place": fields["hang"].place if "hang" in fields else place(),
        "idle_seconds": 240 if "hang" in fields else 0.01,
        "patience_seconds": 60,
        "train_step": 40,
        "step_seconds": 0.25,
        "traces_sigterm": True,
    }
    path = Path("run", f"rank{rank}", f"state.{attempt}.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(msgspec.json.encode(Heartbeat(1, world_size, time_us=own_now_us, **defaults | fields)))
    path.with_name(f"steps.{attempt}.jsonl").touch()
    os.utime(path, (time.time() - age,) * 2)
    return path
