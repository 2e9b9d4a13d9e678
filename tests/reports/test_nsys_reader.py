import gzip
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import OUTSIDE_DATA, environment, script
from synthetic_captures import execute, write_export
from synthetic_runs import report_json, report_text, steps, write_run

from torchprobe.analysis.gpu import database, model
from torchprobe.errors import InputError


def by_name(report, *keys):
    return {entry["name"]: tuple(entry[key] for key in keys) for entry in report["ranges"]}


@pytest.mark.parametrize("name", ["mlp_5steps.sqlite", "ddp_nccl.sqlite"])
def test_captures_from_real_gpus_match_exactly(name):
    if not (OUTSIDE_DATA / name).exists():
        pytest.skip("needs the captures recorded on real GPUs")
    expected = json.loads((OUTSIDE_DATA / "expected.json").read_text())[name]
    report = report_json(OUTSIDE_DATA / name)
    found = {entry["name"]: entry for entry in report["ranges"]}
    assert report["kernels"] == expected["kernels"]
    for range_name, figures in expected["ranges"].items():
        assert {key: found[range_name][key] for key in figures} == figures


pids, times = st.sampled_from([7, 8]), st.integers(0, 40)


@given(
    st.lists(st.tuples(pids, st.sampled_from("abc"), times, times), max_size=8),
    st.lists(st.tuples(pids, st.none() | times, times, times), max_size=12),
)
def test_attribution_and_idle_time_agree_with_counting_one_by_one(spans, work):
    ranges = [(pid, name, start, start + length) for pid, name, start, length in spans]
    kernels = [(pid, "k", launch, start, start + length) for pid, launch, start, length in work]
    report = report_json(write_export(ranges, kernels))
    for name, figures in by_name(report, "count", "kernels", "kernel_ns").items():
        own = [entry for entry in ranges if entry[1] == name]
        inside = [
            end - start
            for pid, _, launch, start, end in kernels
            if launch is not None and any(owner == pid and opens <= launch <= closes for owner, _, opens, closes in own)
        ]
        assert figures == (len(own), len(inside), sum(inside))
    assert len(report["ranges"]) == len({name for _, name, _, _ in ranges})
    busy = {(pid, moment) for pid, _, _, start, end in kernels for moment in range(start, end)}
    assert sum(device["busy_ns"] for device in report["devices"]) == len(busy)


def test_top_kernels_idle_time_and_nccl():
    kernels = [(1, "gemm", 0, 100, 400), (1, "ncclDevKernel_AllReduce", 1, 300, 600), (1, "gemm", 2, 900, 1100)]
    report = report_json(write_export([(1, "step", 0, 10)], kernels, copies=[(1, 700, 800)]))
    assert [tuple(kernel.values()) for kernel in report["top_kernels"]] == [
        ("gemm", 2, 500),
        ("ncclDevKernel_AllReduce", 1, 300),
    ]
    assert (report["nccl_share"], report["idle_share"], report["findings"]) == (300 / 800, 200 / 1000, [])
    assert report["devices"][0]["exposed_nccl_ns"] == 200


def test_domains_are_resolved_in_each_process_and_the_window_is_no_range():
    domains = [(1, 1, "train"), (1, 2, "validation"), (2, 2, "train"), (2, 1, "torchprobe.window")]
    ranges = [(1, "step", 0, 9, 1), (1, "step", 10, 12, 2), (2, "step", 0, 9, 2), (2, "window", 0, 20, 1)]
    report = report_json(write_export(ranges, domains=domains))
    assert [(entry["domain"], entry["name"], entry["count"]) for entry in report["ranges"]] == [
        ("train", "step", 2),
        ("validation", "step", 1),
    ]


def test_an_unclosed_range_lasts_to_the_end_and_operators_are_summed():
    ranges = [(1, "open", 10, None), *((1, f"aten::mm, seq = {n}, op_id = {n}", n, n + 1) for n in (1, 20))]
    report = report_json(write_export(ranges, [(1, "k", 20, 50, 60), (1, "k", None, 0, 5)]))
    assert by_name(report, "count", "kernels", "host_ns") == {"open": (1, 1, 50), "aten::mm": (2, 1, 2)}
    assert "1 kernel whose launch" in report["notes"][0]


def test_a_report_with_no_ranges_gives_the_versions():
    text = report_text(execute(write_export(), "drop table NVTX_EVENTS; drop table CUPTI_ACTIVITY_KIND_KERNEL"))
    assert "nsys 2026.1.0; nvtx here is 0." in text


@pytest.mark.parametrize("name", ["wrong.pickle", "a b?mode=rw#%41';.sqlite", "packed.gz"])
def test_an_export_is_known_by_its_content_and_left_alone(name):
    content = write_export([(1, "forward", 0, 5)]).read_bytes()
    Path("in").mkdir()
    Path("in", name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    assert by_name(report_json(Path("in", name)), "count") == {"forward": (1,)}
    assert os.listdir("in") == [name]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("update CUPTI_ACTIVITY_KIND_KERNEL set start = null", "lacks a time"),
        ("alter table NVTX_EVENTS drop column globalTid", "no such column: globalTid"),
        ("alter table NVTX_EVENTS add column slow as (zeroblob(1e9))", "computed columns"),
        (
            ";".join(
                f"drop table {name}" for name in ("StringIds", "META_DATA_EXPORT", "NVTX_EVENTS", database.KERNELS)
            ),
            "not an export",
        ),
    ],
)
def test_a_wrong_database_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        report_json(execute(write_export([(1, "a", 0, 1)], [(1, "k", 0, 1, 2)]), change))


def test_an_endless_view_is_never_read():
    endless = "with recursive n(i) as (select 1 union all select i + 1 from n) select i as start from n"
    path = execute(write_export(), f"drop table NVTX_EVENTS; create view NVTX_EVENTS as {endless}")
    assert report_json(path)["ranges"] == []


@pytest.mark.parametrize(
    ("module", "limit", "words"), [(database, "MAX_ROWS", "rows in NVTX_EVENTS"), (model, "MAX_NAMES", "range names")]
)
def test_limits(monkeypatch, module, limit, words):
    monkeypatch.setattr(module, limit, 2)
    with pytest.raises(InputError, match=f"limit of 2 {words}"):
        report_json(write_export([(1, name, 0, 1) for name in "abc"]))


def test_a_gzip_bomb_is_refused():
    Path("bomb.gz").write_bytes(gzip.compress(write_export().read_bytes()) + gzip.compress(bytes(2**24)) * 1000)
    with pytest.raises(InputError, match="unpacks to more than the limit"):
        report_json("bomb.gz")


@pytest.fixture(scope="module")
def real_capture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("capture")
    job = script(
        """
        import nvtx
        for step in range(3):
            with nvtx.annotate("'; drop table NVTX_EVENTS; --", domain="train", payload=step):
                nvtx.end_range(nvtx.start_range("forward", domain="train"))
        """,
        name=folder / "job.py",
    )
    nsys = ["nsys", "profile", "-t", "nvtx", "-s", "none", "--cpuctxsw=none", "-o", folder / "real"]
    subprocess.run([*nsys, sys.executable, job], env=environment({"TMPDIR": folder}), check=True, capture_output=True)
    return folder / "real.nsys-rep"


@pytest.mark.nsys
def test_a_real_report_with_only_nvtx(real_capture):
    report = report_json(shutil.copy(real_capture, "-o 100%p.bin"))
    assert by_name(report, "count", "kernels") == {"'; drop table NVTX_EVENTS; --": (3, 0), "forward": (3, 0)}
    assert os.listdir() == ["-o 100%p.bin"]


@pytest.mark.nsys
def test_a_runs_report_includes_its_captures_and_notes_the_bad_ones(real_capture, monkeypatch):
    folder = write_run(steps()) / "rank0"
    (folder / "rank0-train-9-9.nsys-rep.gz").write_bytes(gzip.compress(real_capture.read_bytes()))
    (folder / "rank0-train-10-12.nsys-rep").write_bytes(real_capture.read_bytes()[:2000])
    before = os.listdir(folder)
    report = report_json("run")
    assert [by_name(capture, "count")["forward"] for capture in report["captures"]] == [(3,)]
    assert "nsys cannot export run/rank0/rank0-train-10-12.nsys-rep" in report["notes"][0]
    assert os.listdir(folder) == before

    monkeypatch.setenv("PATH", "")
    assert "needs nsys on PATH" in report_text("run")
