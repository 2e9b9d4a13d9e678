"""Small jobs with a planted fault each, traced on a real GPU."""

import pytest
from support import made_once, python, script, torchprobe
from synthetic_runs import report_json, report_text

pytestmark = pytest.mark.gpu

JOBS = """
import sys, time, torch
from torch.profiler import profile, record_function

half = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
single = torch.randn(4096, 4096, device="cuda")
tiny = torch.zeros(16, device="cuda")
pageable = torch.ones(2**25)
pinned = pageable.pin_memory()

def seconds_of_healthy():
    torch.cuda.synchronize()
    start = time.perf_counter()
    healthy()
    torch.cuda.synchronize()
    return time.perf_counter() - start

def healthy():
    for _ in range(10):
        result = half @ half
    return result

def sync():
    total = healthy().sum()
    total.item()  # CULPRIT
    time.sleep(gpu_seconds / 2)

def slow_data():
    with record_function("data"):
        time.sleep(gpu_seconds * 3)
    healthy()

def pageable_copies():
    pageable.to("cuda")
    half @ half

def pinned_copies():
    for _ in range(4):
        pinned.to("cuda", non_blocking=True)
    half @ half

def small_kernels():
    for _ in range(500):
        tiny.add_(1)

def float32():
    for _ in range(4):
        single @ single

def tf32():
    torch.set_float32_matmul_precision("high")
    for _ in range(20):
        single @ single

gpu_seconds = min(seconds_of_healthy() for _ in range(3))
for job in (tiny.sum, healthy, sync, slow_data, pageable_copies, pinned_copies, small_kernels, float32, tf32):
    job()
    torch.cuda.synchronize()
    with profile(with_stack=job is sync, acc_events=True) as profiler:
        for _ in range(6):
            with record_function("step"):
                job()
    profiler.export_chrome_trace(f"{sys.argv[1]}/{job.__name__}.json")
"""


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    return made_once(
        tmp_path_factory, "gpu-traces", lambda folder: python(script(JOBS, name=folder / "jobs.py"), folder, fresh=True)
    )


@pytest.mark.parametrize(
    ("job", "first"),
    [
        ("healthy", None),
        ("tf32", None),
        ("sync", {"kind": "sync", "operator": "aten::item", "count": 6}),
        ("slow_data", {"kind": "host_bound", "cause": "data"}),
        ("pageable_copies", {"kind": "copy_bound", "direction": "host_to_device", "pageable": True}),
        ("pinned_copies", {"kind": "copy_bound", "direction": "host_to_device", "pageable": False}),
        ("small_kernels", {"kind": "host_bound", "cause": "launches", "kernels_per_step": 500}),
        ("float32", {"kind": "no_tensor_cores"}),
    ],
)
def test_the_planted_fault_comes_first(traces, job, first):
    report, text = report_json(traces / f"{job}.json"), report_text(traces / f"{job}.json")
    assert len(report["steps"]) == 6 and report["kernels"], text
    assert bool(report["findings"]) == bool(first), text
    assert not first or first.items() <= report["findings"][0].items(), text


def test_a_sync_is_followed_to_the_users_code(traces):
    found, lines = report_json(traces / "sync.json")["findings"][0], JOBS.splitlines()
    # Older versions of torch record only the line at which a function begins.
    assert found["file"].endswith("jobs.py")
    assert lines[found["line"] - 1].endswith("def sync():" if "function" in found else "# CULPRIT")


def test_a_runs_own_trace_leads_to_the_sync():
    job = script(
        """
        import time, torch
        model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(4))).cuda().bfloat16()
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        inputs = torch.randn(32768, 4096, device="cuda", dtype=torch.bfloat16)
        for _ in torch.utils.data.DataLoader(range(16)):
            loss = model(inputs).sum()
            loss.backward()
            optimizer.step()
            loss.item()
            time.sleep(0.01)
        """
    )
    torchprobe("run", "--trace", "10:14", "--trace-stacks", "--output=run", job, fresh=True)
    (trace,), text = report_json("run")["captures"], report_text("run")
    assert [step["step"] for step in trace["steps"]] == [10, 11, 12, 13], text
    found = trace["findings"][0]
    assert (found["kind"], found.get("operator")) == ("sync", "aten::item") and found["file"].endswith("train.py"), text
