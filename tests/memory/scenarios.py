"""What the CUDA tests' scripts share. Starting torch is slow, so a script holds several scenarios."""

from support import python, script

PRELUDE = """
    import contextlib, ctypes, gc, io, json, os, pathlib, pickle, sys, threading
    import torch
    import torchprobe as tp

    MIB = 1 << 20

    def take(mib):
        return torch.empty(int(mib * MIB), dtype=torch.uint8, device="cuda")

    def too_much():
        return torch.empty(1 << 42, dtype=torch.uint8, device="cuda")

    def cap():
        torch.cuda.set_per_process_memory_fraction(1024 * MIB / torch.cuda.get_device_properties(0).total_memory)

    def names(folder, pattern="*.pickle"):
        return sorted(path.name for path in pathlib.Path(folder).rglob(pattern))

    def trace(path, device=0):
        return pickle.loads(pathlib.Path(path).read_bytes())["device_traces"][device]

    def recording():
        return torch._C._cuda_isHistoryEnabled()

    def records_stacks():
        tensor = take(0.001)
        blocks = [block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"]]
        return any(block["address"] == tensor.data_ptr() and block["frames"] for block in blocks)

    @contextlib.contextmanager
    def stderr():
        with contextlib.redirect_stderr(io.StringIO()) as text:
            yield text

    caught = contextlib.suppress(torch.OutOfMemoryError)
"""


def run_on_cuda(source, **options):
    """The script asserts for itself."""
    return python(script(PRELUDE, source), cuda=True, **options)


def line_of(text):
    """The number of the line of the script that holds `text`."""
    with open("train.py") as lines:
        return next(number for number, line in enumerate(lines, 1) if text in line)
