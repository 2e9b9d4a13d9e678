"""Traces in Kineto's format, written by a toy host that launches work on a toy GPU with one queue."""

import gzip
import json
from contextlib import contextmanager
from pathlib import Path

US = 1000
MS = 1000 * US
FIRST_NS = 1_712_195_495_519_689_047  # too large for a float to hold to the nanosecond
LATENCY_NS = 3 * US
A100 = {"id": 0, "name": "NVIDIA A100", "computeMajor": 8}
BF16_GEMM, FLOAT32_GEMM = "ampere_bf16_s16816gemm_bf16_128x128_nn", "ampere_sgemm_128x64_nn"
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"


def microseconds(ns):
    return f"{ns // 1000}.{ns % 1000:03}"


class Job:
    """`now` is the host's clock, and `gpu_free` is when the GPU will have done all that it was given."""

    def __init__(self, gpu=A100, **distributed):
        self.header = {"schemaVersion": 1, "deviceProperties": [gpu]}
        self.header |= {"distributedInfo": distributed} if distributed else {}
        self.now = self.gpu_free = FIRST_NS
        self.thread, self.correlation, self.events = 1, 100, []

    def event(self, category, name, start, end, **args):
        pid, tid = (0, 7) if "device" in args else (4242, self.thread)
        self.events.append(
            f'{{"ph": "X", "cat": "{category}", "name": {json.dumps(name)}, "pid": {pid}, "tid": {tid},\n'
            f' "ts": {microseconds(start)}, "dur": {microseconds(end - start)}, "args": {json.dumps(args)}}}'
        )

    @contextmanager
    def inside(self, name, category="user_annotation", **args):
        start = self.now
        self.now += 100
        yield
        self.now += 100
        self.event(category, name, start, self.now, **args)

    def operator(self, name, **args):
        return self.inside(name, "cpu_op", **args)

    def steps(self, count=4, first=10):
        for number in range(first, first + count):
            with self.inside(f"ProfilerStep#{number}"):
                yield number

    def think(self, ns):
        self.now += ns

    def _call(self, name, until):
        self.event("cuda_runtime", name, self.now, until, correlation=self.correlation)
        self.now, self.correlation = until, self.correlation + 1

    def _run(self, category, name, ns, device=0, **args):
        start = max(self.gpu_free, self.now + LATENCY_NS)
        self.gpu_free = start + ns
        self.event(category, name, start, self.gpu_free, device=device, correlation=self.correlation, **args)

    def launch(self, ns, name=BF16_GEMM, operator="aten::mm", **args):
        with self.operator(operator):
            self._run("kernel", name, ns, **args)
            self._call("cudaLaunchKernel", self.now + 2 * US)

    def copy(self, ns, route="HtoD (Pinned -> Device)", size=2**20):
        self._run("gpu_memcpy", f"Memcpy {route}", ns, bytes=size)
        self._call("cudaMemcpyAsync", self.gpu_free if "Pageable" in route else self.now + 2 * US)

    def sync(self, call="cudaStreamSynchronize"):
        self._call(call, max(self.now, self.gpu_free) + 2 * US)

    def item(self):
        with self.operator("aten::item"), self.operator("aten::_local_scalar_dense"):
            self.copy(2 * US, "DtoH (Device -> Pageable)", size=4)
            self.sync()

    def content(self):
        events = ",\n".join(self.events)
        return f' {json.dumps(self.header)[:-1]},\n"traceEvents": [\n{events}\n],"traceName": "t"}}'.encode()

    def write(self, name="trace.json"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(gzip.compress(self.content()) if name.endswith(".gz") else self.content())
        return Path(name)


def busy_job(kernel_ns=5 * MS, steps=4, **options):
    job = Job(**options)
    for _ in job.steps(steps):
        with job.inside("forward"):
            job.launch(kernel_ns)
        job.launch(MS, "adam_kernel", "aten::_fused_adam_")
    return job


def by_name(entries):
    return {entry["name"]: entry for entry in entries}


def kinds(report):
    return [finding["kind"] for finding in report["findings"]]
