"""Each planted fault gets its finding, and the account adds up."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import OUTSIDE_DATA
from synthetic_captures import execute, write_export
from synthetic_runs import report_json, report_text
from synthetic_traces import ALL_REDUCE, FIRST_NS, FLOAT32_GEMM, MS, US, Job, busy_job, by_name, kinds

from torchprobe.analysis.gpu.account import PARTS


def assert_adds_up(report):
    for entry in (*report["devices"], *report["steps"]):
        assert sum(entry[f"{part}_ns"] for part in PARTS) == entry["span_ns"]
    for device in report["devices"]:
        assert sum(device["idle_causes_ns"].values()) == device["idle_ns"]
    assert sum(entry["exposed_ns"] for entry in report["collectives"]) == report["exposed_nccl_ns"]


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("ddp_a100.json.gz", ["host_bound"]),
        ("resnet_v100.json.gz", ["no_tensor_cores"]),
        ("recsys_a100.json.gz", ["exposed_communication"]),
        ("rocm_mi250.json.gz", ["host_bound"]),
        ("two_ranks/rank0.json.gz", ["host_bound", "exposed_communication"]),
        ("two_ranks/rank1.json.gz", ["host_bound", "exposed_communication"]),
        ("copy_bound_h100.sqlite.gz", ["copy_bound"]),
        ("change_before.sqlite.gz", []),
        ("change_after.sqlite.gz", ["sync"]),
    ],
)
def test_files_from_real_gpus_match_exactly(name, verdict):
    if not (OUTSIDE_DATA / name).exists():
        pytest.skip("needs the traces recorded on real GPUs")
    expected = json.loads((OUTSIDE_DATA / "expected.json").read_text())[name]
    report = report_json(OUTSIDE_DATA / name)
    if copies := expected.pop("host_to_device", None):
        assert copies | {"direction": "host_to_device"} == {
            key: report["copies"][0][key] for key in (*copies, "direction")
        }
    assert {key: report[key] for key in expected} == expected
    assert kinds(report) == verdict
    assert_adds_up(report)


def test_a_busy_gpu_has_no_findings_even_with_a_sync_in_each_step():
    job = Job()
    for _ in job.steps():
        job.launch(20 * MS)
        job.item()
    assert "No findings. The GPU computes for 100%" in report_text(job.write())
    assert report_json("trace.json")["syncs"][0]["count"] == 4


@pytest.mark.parametrize(("copy_ms", "verdict"), [(12, []), (20, ["copy_bound"])])
def test_a_gpu_that_mostly_computes_is_left_alone(copy_ms, verdict):
    job = Job()
    job.copy(copy_ms * MS)
    job.launch((100 - copy_ms) * MS)
    assert kinds(report_json(job.write())) == verdict


def test_many_small_kernels():
    job = Job()
    for _ in job.steps():
        with job.inside("forward"):
            for _ in range(50):
                job.think(20 * US)
                job.launch(2 * US)
    (found,) = report_json(job.write())["findings"]
    assert (found["kind"], found["cause"], found["range"]) == ("host_bound", "launches", "forward")
    assert (found["kernels_per_step"], found["median_kernel_ns"]) == (50, 2 * US)
    assert found["share"] == pytest.approx(0.91, abs=0.01)


@pytest.mark.parametrize("fetch", ["data", "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"])
def test_a_wait_for_data_is_not_blamed_on_the_sync_before_it(fetch):
    job = Job()
    for _ in job.steps():
        with job.inside(fetch):
            job.think(5 * MS)
        job.launch(10 * MS)
        job.item()
    (found,) = report_json(job.write())["findings"]
    assert (found["kind"], found["cause"], found["range"]) == ("host_bound", "data", fetch)
    assert "num_workers" in found["action"]


def test_a_thread_that_prefetches_is_not_blamed():
    job = Job()
    for _ in job.steps():
        job.launch(MS)
        with job.inside("logging"):
            job.think(5 * MS)
    job.thread = 2
    job.event("user_annotation", "data", FIRST_NS, job.now)
    job.event("cuda_runtime", "cudaEventSynchronize", FIRST_NS, job.now, correlation=5)
    (found,) = report_json(job.write())["findings"]
    assert (found["cause"], found["range"]) == ("host", "logging")


@pytest.mark.parametrize(("host_ms", "verdict"), [(5, ["sync"]), (50, ["host_bound", "sync"])])
def test_a_sync_costs_at_most_what_the_host_waited_in_it(host_ms, verdict):
    job = Job()
    for _ in job.steps():
        job.launch(10 * MS)
        with job.inside("metrics"):
            job.item()
        for _ in range(3):
            job.sync("cudaDeviceSynchronize")
        job.think(host_ms * MS)
    report = report_json(job.write())
    assert kinds(report) == verdict
    found = report["findings"][-1]
    assert (found["operator"], found["range"], found["count"]) == ("aten::item", "metrics", 4)
    assert report["devices"][0]["idle_causes_ns"]["sync"] == pytest.approx(3 * min(host_ms, 10) * MS, rel=0.01)
    assert "--trace-stacks" in found["action"]
    assert_adds_up(report)


def test_a_slow_call_on_an_idle_gpu_is_not_a_sync():
    job = Job()
    job.launch(MS)
    job.think(2 * MS)
    job.event("cuda_runtime", "cudaFree", job.now, job.now + 500 * MS, correlation=1)
    job.think(500 * MS)
    job.launch(MS)
    (found,) = report_json(job.write())["findings"]
    assert (found["kind"], found["call"]) == ("host_bound", "cudaFree")


@pytest.mark.parametrize(
    ("called_from", "place"),
    [({"CallFrom": "train.py:40"}, {"line": 40}), ({}, {"line": 30, "function": "train"})],
)
def test_a_finding_names_the_innermost_of_the_users_own_code(called_from, place):
    job = Job()
    with job.inside("train.py(30): train", "python_function"):
        for _ in job.steps():
            job.launch(5 * MS)
            with (
                job.inside("torchmetrics/metric.py(5): compute", "python_function", **called_from),
                job.inside("contextlib.py(9): inner", "python_function", CallFrom="torch/_tensor.py:7"),
            ):
                job.item()
            job.think(5 * MS)
    (found,) = report_json(job.write())["findings"]
    assert {key: found[key] for key in ("file", "line", "function") if key in found} == {"file": "train.py", **place}
    assert f"train.py:{place['line']}" in found["message"] and "--trace-stacks" not in found["action"]


@pytest.mark.parametrize(
    ("route", "direction", "pageable"),
    [
        ("HtoD (Pageable -> Device)", "host_to_device", True),
        ("HtoD (Pinned -> Device)", "host_to_device", False),
        ("HtoD (Host -> Device)", "host_to_device", None),
        ("DtoH (Device -> Pageable)", "device_to_host", True),
        ("PtoP (Device -> Device)", "device_to_device", None),
    ],
)
def test_copies(route, direction, pageable):
    job = Job()
    for _ in job.steps():
        with job.operator("aten::to"):
            job.copy(8 * MS, route, size=80_000_000)
        job.launch(2 * MS)
    report = report_json(job.write())
    (found,), (copies,) = report["findings"], report["copies"]
    assert (found["kind"], found["direction"], found["pageable"]) == ("copy_bound", direction, pageable)
    assert (found["share"], found["operator"]) == (pytest.approx(0.8, abs=0.01), "aten::to")
    assert (copies["count"], copies["bytes"], copies["copy_ns"]) == (4, 320_000_000, 32 * MS)
    assert copies["bytes_per_second"] == 1e10


def test_a_capture_gets_the_same_findings_as_a_trace():
    kernels = [(1, "Kernel2", n * MS, n * MS, n * MS + 300 * US) for n in range(4)]
    path = write_export([], kernels, [(1, n * MS + 300 * US, (n + 1) * MS) for n in range(4)])
    columns = {"MEMCPY": "bytes = 7 copyKind = 1 srcKind = 0 dstKind = 2", "KERNEL": "demangledName = 99"}
    for table, values in columns.items():
        for column in values.replace(" = ", "=").split():
            execute(path, f"alter table CUPTI_ACTIVITY_KIND_{table} add {column.replace('=', ' default ')}")
    execute(path, "insert into StringIds values (99, 'void cutlass::Kernel2<cutlass_80_simt_sgemm_128x256>(Params)')")
    report = report_json(path)
    assert [(found["kind"], found["share"]) for found in report["findings"]] == [
        ("copy_bound", 0.7),
        ("no_tensor_cores", 0.3),
    ]
    assert report["findings"][0]["pageable"] and report["copies"][0]["bytes"] == 28


def test_communication_that_compute_hides_is_no_finding():
    job = busy_job()
    job.event("kernel", ALL_REDUCE, FIRST_NS + MS, job.gpu_free, device=0)
    report = report_json(job.write())
    assert report["nccl_ns"] > 20 * MS and report["exposed_nccl_ns"] == 0 and not report["findings"]


def test_the_rank_that_arrives_last_is_found_without_a_common_clock():
    for rank in range(12):
        job = Job(rank=rank, world_size=12)
        job.now = job.gpu_free = job.now + rank * 700 * MS
        for _ in job.steps():
            with job.inside("data"):
                job.think(6 * MS * (rank == 10))
            job.launch(3 * MS)
            job.launch(MS if rank == 10 else 7 * MS, ALL_REDUCE)
            with job.inside("nccl:all_to_all"):
                job.launch(MS // 2, "ncclDevKernel_SendRecv")
            job.sync()
        job.write(f"ranks/host_{99 - rank}.pt.trace.json.gz")
    report = report_json("ranks")
    assert [device["rank"] for device in report["devices"]] == list(range(12))
    assert {found["kind"]: found["rank"] for found in report["findings"]} == {
        "exposed_communication": 10,
        "host_bound": 10,
    }
    assert list(by_name(report["collectives"])) == ["all_reduce", "all_to_all"]
    assert report["arrivals"][0]["others_waited_ns"] == 24 * MS
    assert_adds_up(report)


@pytest.mark.parametrize(
    ("gpu", "major", "kernel", "advice"),
    [
        ("NVIDIA A100", 8, FLOAT32_GEMM, "TF32"),
        ("NVIDIA H100", 9, "sm80_xmma_gemm_f32f32_f32f32_f32_tn_n_tilesize64x256x8_ffma", "TF32"),
        ("Tesla V100", 7, "volta_scudnn_128x64_relu_small_nn_v1", "GradScaler"),
        ("AMD Instinct", 9, "Cijk_Ailk_Bjlk_SB_Bias_MT64x64x16_MI16x16x4x1", "bfloat16"),
        ("NVIDIA H100", 9, "sm90_xmma_gemm_f32f32_tf32f32_f32_tn_n_tilesize128x128x32", None),
        ("NVIDIA A100", 8, "void cutlass::Kernel<cutlass_80_tensorop_s1688gemm_64x64_16x6_tn_align4>", None),
        ("Tesla V100", 7, "volta_fp16_sgemm_fp16_128x32_nn", None),
        ("Tesla P100", 6, "maxwell_sgemm_128x64_nn", None),
        ("GeForce GTX 1660", 7, "volta_sgemm_128x64_nn", None),
    ],
)
def test_float32_matrix_kernels(gpu, major, kernel, advice):
    job = Job({"id": 0, "name": gpu, "computeMajor": major})
    job.launch(10 * MS, kernel)
    findings = report_json(job.write())["findings"]
    assert [(found["kind"], advice in found["action"]) for found in findings] == [("no_tensor_cores", True)] * bool(
        advice
    )


def test_start_up_and_a_gpu_that_was_only_touched_cause_no_finding():
    job = Job()
    job.copy(50 * MS)
    job.think(900 * MS)
    for _ in job.steps():
        job.launch(20 * MS)
        job.launch(US, device=1)
    report = report_json(job.write())
    assert report["idle_share"] > 0.8 and not report["findings"]
    assert "about the steps" in report["notes"][-1]


def test_a_step_ends_when_the_gpu_has_done_its_work():
    job = busy_job()
    with job.inside("ProfilerStep#14"):
        pass  # `profiler.step()` leaves this one behind
    steps = report_json(job.write())["steps"]
    assert [(step["step"], step["kernels"], step["compute_ns"]) for step in steps] == [
        (number, 2, 6 * MS) for number in range(10, 14)
    ]
    assert [step["duration_ns"] for step in steps[1:]] == [6 * MS] * 3


WORK = {
    "compute": ("kernel", "gemm"),
    "host_to_device": ("gpu_memcpy", "Memcpy HtoD (Pageable -> Device)"),
    "device_to_host": ("gpu_memcpy", "Memcpy DtoH (Device -> Pageable)"),
    "exposed_nccl": ("kernel", ALL_REDUCE),
}
ON_THE_HOST = {"data": "user_annotation", "step": "user_annotation", "cudaFree": "cuda_runtime", "aten::mm": "cpu_op"}


@given(st.lists(st.tuples(st.sampled_from([*WORK, *ON_THE_HOST]), st.integers(0, 40), st.integers(0, 15)), max_size=16))
def test_the_account_agrees_with_counting_moment_by_moment(events):
    job, tick, moments = Job(), 20 * US, {}
    events = [("compute", 20, 1), *events]
    for order, (what, start, length) in enumerate(events):
        times = (FIRST_NS + start * tick, FIRST_NS + (start + length) * tick)
        if what in WORK:
            job.event(*WORK[what], *times, device=0, correlation=order // 2)
            for moment in range(start, start + length):
                moments[moment] = min(moments.get(moment, what), what, key=PARTS.index)
        else:
            job.event(ON_THE_HOST[what], what, *times, correlation=order // 2)
    report = report_json(job.write())
    assert {part: report[f"{part}_ns"] for part in WORK} == {
        part: list(moments.values()).count(part) * tick for part in WORK
    }
    assert_adds_up(report)
    assert all(0 < found["share"] <= 1 for found in report["findings"])
