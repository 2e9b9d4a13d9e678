"""What `torchprobe report` costs on large Kineto traces, as a whole process. The traces are generated.

The peer is Holistic Trace Analysis. It brings JupyterLab along, so install it in an environment of its own, and
set HTA_PYTHON to that environment's Python.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from itertools import count
from pathlib import Path

from harness import print_row

REPORT = (sys.executable, "-m", "torchprobe", "report")
HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1])
print(analysis.get_temporal_breakdown(visualize=False), analysis.get_gpu_kernel_breakdown(visualize=False))
"""
OPERATORS_A_PHASE = 400
KERNEL = "void at::native::vectorized_elementwise_kernel<4, at::native::Functor{}<float>, at::detail::Array<char*, 3> >"
KERNEL_ARGUMENTS = (
    '"queued": 0, "device": 0, "context": 1, "stream": 7, "registers per thread": 32, "shared memory": 0, '
    '"blocks per SM": 14.5, "warps per SM": 58.1, "grid": [1568, 1, 1], "block": [128, 1, 1], '
    '"est. achieved occupancy %": 91'
)


def event(category, name, owner, start, length, arguments):
    return (
        f'  {{\n    "ph": "X", "cat": "{category}", "name": "{name}", "pid": {owner[0]}, "tid": {owner[1]},\n'
        f'    "ts": {start // 1000}.{start % 1000:03}, "dur": {length / 1000:.3f},\n'
        f'    "args": {{\n      {arguments}\n    }}\n  }},\n'
    )


def flow(end, number, owner, moment):
    return (
        f'  {{\n    "ph": "{end}", "id": {number}, "pid": {owner[0]}, "tid": {owner[1]}, "ts": {moment / 1000:.3f},\n'
        '    "cat": "ac2g", "name": "ac2g"\n  },\n'
    )


def write_trace(path, size):
    """Training steps in Kineto's layout. Each launch has three operators around it and another call beside it."""
    path.parent.mkdir()
    lengths, numbers, now, gpu = random.Random(0), count(1), 4_458_676_388_068_751, (0, 7)
    with path.open("w") as file:
        file.write('{"schemaVersion": 1, "distributedInfo": {"rank": 0}, "traceEvents": [\n')
        for step in count():
            step_start = now
            for phase, thread in (("forward", (4242, 4242)), ("backward", (4242, 4250))):
                phase_start = now
                for _ in range(OPERATORS_A_PHASE):
                    number, kind = next(numbers), lengths.randrange(200)
                    ids = f'"External id": {number}, "correlation": {number}'
                    shapes = f'"External id": {number}, "Input Dims": [[64, {kind}], []], "Input type": ["float", ""]'
                    for depth in range(3):
                        name = f"aten::operator_{kind}_{depth}"
                        file.write(event("cpu_op", name, thread, now + depth * 1000, 30_000 - depth * 2000, shapes))
                    other = f'"External id": {number}, "correlation": {next(numbers)}'
                    kernel = (gpu, now + 20_000, 1000 + lengths.randrange(38_000), f"{ids}, {KERNEL_ARGUMENTS}")
                    file.write(
                        event("cuda_runtime", "cudaStreamIsCapturing", thread, now + 5000, 1000, other)
                        + event("cuda_runtime", "cudaLaunchKernel", thread, now + 10_000, 8000, ids)
                        + flow("s", number, thread, now + 10_000)
                        + event("kernel", KERNEL.format(kind), *kernel)
                        + flow("f", number, gpu, now + 20_000)
                    )
                    now += 40_000
                file.write(event("user_annotation", phase, (4242, 4242), phase_start, now - phase_start, '"a": 0'))
            name = f"ProfilerStep#{step}"
            file.write(event("user_annotation", name, (4242, 4242), step_start, now - step_start, '"a": 0'))
            if file.tell() >= size:
                break
        file.write(f'  {{"name": "Record Window End", "ph": "i", "pid": "", "tid": "", "ts": {now // 1000}}}\n]}}')
    return path


def seconds_and_peak_bytes(*command):
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, f"{command} failed"
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def megabytes(size):
    return f"{size / 1e6:,.0f} MB"


def measure(folder, size, rounds, hta_python=None, **memory_target):
    trace = write_trace(folder / str(size) / "trace.json", size)
    commands = [(*REPORT, trace), *([(hta_python, "-c", HTA, trace.parent)] if hta_python else [])]
    samples = [[seconds_and_peak_bytes(*command) for command in commands] for _ in range(rounds)]
    name = f"`report` on a trace of {megabytes(size)}"
    for column, (row, times, options) in enumerate(
        [(name, 3, {}), (f"{name}, peak memory", 1, {"show": megabytes, **memory_target})]
    ):
        ours, theirs = ([turn[side][column] for turn in samples] for side in (0, -1))
        peer = {"peer": "HTA: load, temporal and kernel breakdown", "theirs": theirs, "times": times}
        print_row(row, ours, **(peer if hta_python else {}), **options)
    trace.unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), 50_000_000, rounds=3, hta_python=os.environ.get("HTA_PYTHON"))
        measure(Path(scratch), 250_000_000, rounds=1)
        measure(Path(scratch), 1_000_000_000, rounds=1, at_most=2e9)
