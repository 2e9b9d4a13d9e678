"""Runs planted out-of-memory errors on a device of 1 GiB. Usage: planting.py MODULE WAY...

Each case takes a function that turns an iterable into steps. `# blame` marks each line that is a right answer.
"""

import ctypes
import gc
import importlib
import inspect
import sys
from contextlib import contextmanager
from pathlib import Path

import torch

import torchprobe as tp

MIB = 1 << 20
CAPACITY = 1024 * MIB
WAYS = ("probe", "watch", "dump")

_taken = []


def planted(cause, ways=WAYS):
    """`ways` leaves out those that lack the evidence: a plain dump has no device size, and only a Probe has steps."""

    def mark(case):
        case.cause, case.ways = cause, ways
        return case

    return mark


def cases_in(module):
    return {name: case for name, case in vars(module).items() if hasattr(case, "cause")}


def blamed_lines(case):
    lines, first = inspect.getsourcelines(case)
    return [number for number, line in enumerate(lines, first) if line.rstrip().endswith("# blame")]


def take_outside_pytorch(mib):
    """Leave PyTorch `mib` less than the 1 GiB, as another process would."""
    size = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - CAPACITY + mib * MIB
    pointer = ctypes.c_void_p()
    assert ctypes.CDLL(None).cudaMalloc(ctypes.byref(pointer), ctypes.c_size_t(size)) == 0
    _taken.append(pointer)


def cap_device(capacity=CAPACITY):
    torch.cuda.set_per_process_memory_fraction(capacity / torch.cuda.get_device_properties(0).total_memory)


def unmarked(batches, stage=None):
    return batches


@contextmanager
def probe(folder):
    with tp.Probe(output=folder, stats="never") as running:
        yield running.steps


@contextmanager
def watch(folder):
    with tp.watch_oom(folder):
        yield unmarked


@contextmanager
def dump(folder):
    torch.cuda.memory._record_memory_history(stacks="python", max_entries=100_000)
    try:
        yield unmarked
    finally:
        gc.collect()
        torch.cuda.empty_cache()
        folder.mkdir(parents=True)
        torch.cuda.memory._dump_snapshot(folder / "oom.pickle")
        torch.cuda.memory._record_memory_history(None)


def run(case, way, folder):
    with way(folder) as steps:
        try:
            with torch.device("cuda"):
                case(steps)
        except torch.OutOfMemoryError:
            pass
        else:
            raise AssertionError(f"{case.__name__} did not run out of memory")
    clean_up()


def clean_up():
    while _taken:
        ctypes.CDLL(None).cudaFree(_taken.pop())
    torch.zeros(1, device="cuda", requires_grad=True).sum().backward()  # the engine lets go of a pass that failed
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.memory_reserved() == 0


def main(module, *ways):
    torch.backends.cudnn.enabled = False
    cap_device()
    cases = cases_in(importlib.import_module(module))
    torch.optim.SGD([torch.zeros(1)]).step()  # its first use imports half of torch
    gc.freeze()
    for way in ways:
        for name, case in cases.items():
            if way in case.ways:
                run(case, globals()[way], Path(way, name))


if __name__ == "__main__":
    importlib.import_module("planting").main(*sys.argv[1:])
