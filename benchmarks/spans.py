"""What one span costs: with nothing listening, timed by a Probe, and inside a window of a real nsys."""

import shutil
import subprocess
import sys
from contextlib import nullcontext

import nvtx
from harness import seconds_of, side_by_side
from lightning.pytorch.profilers import SimpleProfiler

import torchprobe as tp

CALLS, ROUNDS = 20_000, 41
UNDER_NSYS = "nsys" in sys.argv


def each(loop, *args):
    """A measurement of one turn of `loop`, less that of an empty loop."""
    return lambda: (seconds_of(loop, CALLS, *args) - seconds_of(empty, CALLS)) / CALLS


def empty(calls):
    for _ in range(calls):
        pass


def ours(calls):
    for _ in range(calls):
        with tp.span("work"):
            pass


def ours_with_options(calls):
    for _ in range(calls):
        with tp.span("work", domain="mine", color="green"):
            pass


def ours_with_payload(calls):
    for index in range(calls):
        with tp.span("work", payload=index):
            pass


def our_marks(calls):
    for _ in range(calls):
        tp.mark("here")


def annotated(calls):
    for _ in range(calls):
        with nvtx.annotate("work"):
            pass


def annotated_with_options(calls):
    for _ in range(calls):
        with nvtx.annotate("work", domain="mine", color="green"):
            pass


def annotated_with_payload(calls):
    for index in range(calls):
        with nvtx.annotate("work", payload=index):
            pass


def their_marks(calls):
    for _ in range(calls):
        nvtx.mark("here")


def calling(calls, function):
    for _ in range(calls):
        function()


def nothing():
    pass


def in_steps(calls, probe, spans_a_step):
    for _ in probe.steps(range(calls // spans_a_step)):
        ours(spans_a_step)


def simply_profiled(calls):
    profiler = SimpleProfiler()
    for _ in range(calls):
        with profiler.profile("work"):
            pass


def against_nvtx(where, times):
    pairs = {
        "span": (each(ours), each(annotated)),
        "span with a domain and colour": (each(ours_with_options), each(annotated_with_options)),
        "span with a payload": (each(ours_with_payload), each(annotated_with_payload)),
        "decorated call": (each(calling, tp.span(nothing)), each(calling, nvtx.annotate()(nothing))),
        "mark": (each(our_marks), each(their_marks)),
    }
    for name, (mine, theirs) in pairs.items():
        peer = "`nvtx.mark`" if name == "mark" else "`nvtx.annotate`"
        with tp.capture() if UNDER_NSYS else nullcontext():
            side_by_side(
                f"{name}, {where}",
                mine,
                peer,
                theirs,
                11 if UNDER_NSYS else ROUNDS,
                times={"span": times, "span with a payload": UNDER_NSYS and 1}.get(name),
            )


if UNDER_NSYS:
    against_nvtx("under nsys", 2)
else:
    against_nvtx("nothing listening", 2)
    with tp.Probe() as probe:
        for spans in (100, 10_000):
            name = f"span, timed and recorded, {spans:,} a step"
            side_by_side(
                name, each(in_steps, probe, spans), "`SimpleProfiler.profile`", each(simply_profiled), ROUNDS, times=3
            )
    if nsys := shutil.which("nsys"):
        profile = [nsys, "profile", "-t", "nvtx", "-s", "none", "--cpuctxsw=none", sys.executable, __file__, "nsys"]
        printed = subprocess.run(profile, check=True, capture_output=True, text=True).stdout
        print(*(line for line in printed.splitlines() if line.startswith("|")), sep="\n")
