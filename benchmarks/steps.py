"""What each interface adds to a step. Every way has a process of its own, and they take turns."""

import os
import random
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from harness import SIMULATOR, TRACEML, has_gpu, print_row

LOOPS = str(Path(__file__).with_name("step_loops.py"))
PROCESSES, BLOCKS = 2, 10
"""Two processes of one program can differ by a few percent, so each way gets several."""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Loop:
    def __init__(self, launcher, way, device):
        pipe = f"pipe{random.getrandbits(32)}"
        os.mkfifo(f"{pipe}.asks"), os.mkfifo(f"{pipe}.answers")
        start = {
            "python": [sys.executable, LOOPS],
            "torchprobe": [sys.executable, "-m", "torchprobe", "run", LOOPS],
            "traceml": [
                sys.executable,
                TRACEML,
                "run",
                LOOPS,
                f"--aggregator-port={free_port()}",
                f"--master-port={free_port()}",
                "--args",
            ],
        }[launcher]
        simulator = [SIMULATOR] if device == "cuda" and not has_gpu() else []
        environment = {**os.environ, **({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})}
        self.process = subprocess.Popen([*simulator, *start, way, device, pipe], env=environment, stdout=sys.stderr)
        self.asks, self.answers = self.open_once_heard(f"{pipe}.asks"), open(f"{pipe}.answers")  # noqa: SIM115
        self.block()

    def open_once_heard(self, pipe):
        while self.process.poll() is None:
            with suppress(OSError):  # nobody is reading yet
                return open(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "w")
            time.sleep(0.1)
        sys.exit(f"{self.process.args} did not start")

    def block(self):
        print(file=self.asks, flush=True)
        return float(self.answers.readline())

    def close(self):
        self.asks.close()
        self.process.wait()


def added_to(bare, device, *ways):
    """For each `(launcher, way)`, samples of the time that it adds to a step of `bare`."""
    samples = [[] for _ in ways]
    for _ in range(PROCESSES):
        with ExitStack() as stack:
            baseline, *loops = (stack.enter_context(closing(Loop(*way, device))) for way in (("python", bare), *ways))
            before = baseline.block()
            for _ in range(BLOCKS):
                for loop, added in zip(loops, samples, strict=True):
                    seconds, after = loop.block(), baseline.block()
                    added.append(seconds - (before + after) / 2)
                    before = after
    return samples


def plain(device, where):
    ways = ("python", "marked"), ("python", "decorated"), ("torchprobe", "bare"), ("traceml", "traceml")
    marked, decorated, unedited, peer = added_to("bare", device, *ways)
    targets = (10, 5) if device == "cpu" else (10, 6)
    print_row(f"a step with four marked phases{where}", marked, "traceml-ai", peer, times=targets[0])
    print_row(f"a step under `torchprobe run`{where}", unedited, "traceml-ai", peer, times=targets[1])
    print_row(f"a step with `@tp.step` and `instrument`{where}", decorated, "traceml-ai", peer, times=2)
    [with_fabric] = added_to("fabric", device, ("python", "fabric+callback"))
    print_row(f"a Fabric step{where}", with_fabric, "traceml-ai in a plain loop", peer, times=2)


def lightning(device, where):
    callback, peer = added_to("lightning", device, ("python", "lightning+callback"), ("traceml", "lightning"))
    print_row(f"a Lightning step{where}", callback, "traceml-ai", peer, times=5 if device == "cpu" else 2)
    if device == "cpu":
        [empty] = added_to("lightning", device, ("python", "lightning+empty"))
        print_row("of which any Lightning callback costs", empty)
        ways = [("python", f"lightning+callback+{name}") for name in ("profiler", "simple")]
        profiler, simple = added_to("lightning+callback", device, *ways)
        print_row("`ProbeProfiler`, added to a step with the callback", profiler, "`SimpleProfiler`", simple, times=1.5)


for device in sys.argv[1:] or ("cpu", "cuda"):
    where = "" if device == "cpu" else ", on CUDA" + " (simulator: host side only)" * (not has_gpu())
    plain(device, where)
    lightning(device, where)
