"""`compare` on two captures or traces, and the page of one."""

import re
from pathlib import Path

import pytest
from synthetic_captures import execute, write_export
from synthetic_runs import compared, report_json, report_text, steps, write_run
from synthetic_traces import MS, US, Job, busy_job

from torchprobe.errors import InputError


def verdicts(report):
    return {(change["what"], change["name"]): change["verdict"] for change in report["changes"]}


def test_traces_of_different_lengths_are_compared_by_step():
    regression, report = compared(busy_job().write("a.json"), busy_job(steps=9).write("b.json.gz"))
    assert not regression and (report["by"], report["steps"]) == ("step", [4, 9])
    assert set(verdicts(report).values()) == {"same"}


def test_what_changed_came_and_went():
    job = Job()
    for _ in job.steps(first=500):
        with job.inside("forward"):
            job.launch(8 * MS)
        with job.inside("clip"):
            job.launch(MS, "norm_kernel", "aten::norm")
    before, after = busy_job().write("a.json"), job.write("b.json")
    regression, report = compared(before, after)
    assert regression and "The step went from 6.00 ms to 9.00 ms" in report["findings"][0]["message"]
    expected = {
        ("range", "forward"): "worse",
        ("range", "clip"): "new",
        ("operator", "aten::mm"): "worse",
        ("operator", "aten::_fused_adam_"): "gone",
        ("kernel", "adam_kernel"): "gone",
        ("kernel", "norm_kernel"): "new",
    }
    assert expected.items() <= verdicts(report).items()
    assert "REGRESSION" in compared(before, after, as_json=False)[1]
    assert not compared(after, before)[0] and not compared(before, after, threshold=60)[0]


def test_steps_that_vary_as_much_as_they_changed_are_noise():
    for name, lengths in (("a.json", (4, 5, 5, 9, 9)), ("b.json", (4, 4, 7, 9, 9))):
        job = Job()
        for length, _ in zip(lengths, job.steps(5), strict=True):
            job.launch(length * MS)
        job.write(name)
    regression, report = compared("a.json", "b.json")
    assert not regression and verdicts(report)["step", "step"] == "noise"


@pytest.mark.parametrize(
    ("count", "length", "regression", "verdict"),
    [(10, 200, True, "worse"), (20, 100, False, "more_calls"), (5, 200, False, "worse")],
)
def test_without_steps_a_longer_capture_is_no_regression(count, length, regression, verdict):
    def capture(name, count, length):
        return write_export([], [(1, "k", 0, n * length * US, (n + 1) * length * US) for n in range(count)], name=name)

    found, report = compared(capture("a.sqlite", 10, 100), capture("b.sqlite", count, length))
    assert (found, report["by"], verdicts(report)["kernel", "k"]) == (regression, "total", verdict)
    assert "Neither input has steps" in report["notes"][0]


def test_a_captures_steps_are_numbered_by_their_payload():
    ranges = [(1, "step", n * MS, (n + 1) * MS, 1) for n in range(3)] + [(1, "step", MS, MS + US, 2)]
    path = write_export(ranges, domains=[(1, 1, "train"), (1, 2, "validation")])
    execute(path, "alter table NVTX_EVENTS add int64Value; update NVTX_EVENTS set int64Value = 40 + start / 1000000")
    assert [(step["step"], step["duration_ns"]) for step in report_json(path)["steps"]] == [
        (40, MS),
        (41, MS),
        (42, MS),
    ]


def test_a_run_is_not_compared_with_a_trace():
    with pytest.raises(InputError, match=r"is a run and .* is a capture or trace"):
        compared(write_run(steps()), busy_job().write())


def test_the_page_shows_a_typical_step_with_the_host_above_the_gpu():
    job = Job()
    for number in job.steps(3):
        with job.inside('<b title="x">'):
            job.launch({10: 1, 11: 90, 12: 5}[number] * MS, "<script>gemm")
            job.item()
        job.think(3 * MS)
    report_text(job.write(), "page.html")
    page = Path("page.html").read_text()
    timeline = page[page.index("Timeline of step 12") :]
    in_order = ("<b>Host", "&lt;b title=", "aten::item", "<b>GPU", "&lt;script&gt;gemm")
    assert re.search(".*".join(in_order), timeline, re.DOTALL)
    assert "idle: after a sync" in page and "<script" not in page and "<b title" not in page
