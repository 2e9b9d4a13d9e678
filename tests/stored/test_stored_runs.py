"""Each folder here was written by the release that introduced its format. Never regenerate one."""

from pathlib import Path

import pandas
import pytest
from support import report, torchprobe

RUN = Path(__file__).with_name("format-1")


def test_a_run_of_format_1_opens_whole():
    found = report(RUN)
    train = found["stages"]["train"]
    assert not found["notes"] and (train["steps"], found["stages"]["validation"]["steps"]) == (32, 2)
    assert [(one["kind"], one["step"]) for one in found["findings"] if one["kind"] != "memory_growth"] == [
        ("leak", 31),
        ("stall", 20),
    ]
    assert train["spans"]["mine"]["count"] == 31 and "set-up" in found["outside_spans"]
    assert train["phases"]["backward"]["device_ms"] == pytest.approx(10, rel=0.05)
    assert (
        train["throughput"]["mfu"] == pytest.approx(0.097, rel=0.02)
        and train["memory"]["peak_bytes"] == 31 * 2**25 + 512
    )
    assert len(pandas.read_json(RUN / "rank0/steps.0.jsonl", lines=True)) == 34
    torchprobe("compare", RUN, RUN)


def test_a_snapshot_of_format_1_opens_whole():
    [leak] = report(RUN / "rank0/oom-train-31.pickle")["findings"]
    assert (leak["file"], leak["line"], leak["phase"], leak["bytes_per_step"]) == ("/job/train.py", 7, "forward", 2**25)
