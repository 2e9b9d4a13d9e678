"""A snapshot comes from a stranger: each gives a report or one clear line, and runs nothing."""

import copy
import gzip
import json
import os
import pickle
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_snapshots import block, leaking, saved, segment, snapshot

from torchprobe.analysis.safe_pickle import MAX_BYTES
from torchprobe.analysis.snapshot import analyse_snapshot
from torchprobe.analysis.snapshot.device import Snapshot
from torchprobe.analysis.snapshot.pictures import pictures
from torchprobe.analysis.snapshot.reader import read_snapshot
from torchprobe.analysis.snapshot.summary import summarise
from torchprobe.errors import InputError
from torchprobe.report import snapshot_text
from torchprobe.report.flamegraph import flamegraph
from torchprobe.rundir.memory_context import KEY, Context, Failure, Moment, Trend

WHOLE = pickle.dumps(leaking(3), 4)


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def refusal(path):
    with pytest.raises(InputError) as raised:
        analyse_snapshot(path)
    assert str(raised.value).isprintable()
    return str(raised.value)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty or cut off"),
        (WHOLE[:-40], "cut off"),
        (gzip.compress(WHOLE)[:-40], "cut off"),
        (b"\x1f\x8b" + WHOLE, "damaged"),
        (b"PK\x03\x04 a checkpoint", "not a pickle"),
        (b'{"segments": []}', "not a pickle"),
        ({"weights": [1.0]}, "pickle of something else"),
        (snapshot([{"address": "here"}]), "not laid out like one"),
        (snapshot([], **{KEY: '{"format": 99}'}), "needs a newer torchprobe"),
        (snapshot([RunsCode()]), "would run code (posix.mkdir)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_or_cut_off_file_gets_one_line(content, reason):
    assert reason in refusal(saved(content))
    assert not Path("ran").exists()


def test_what_is_no_file_or_too_large_is_refused_unread():
    os.mkfifo("pipe")
    with open("huge.pickle", "wb") as file:
        file.truncate(MAX_BYTES + 1)

    assert "No such file" in refusal("missing.pickle")
    assert "not a regular file" in refusal("pipe")
    assert "more than 4.00 GiB" in refusal("huge.pickle")
    assert "times its size" in refusal(saved(gzip.compress(bytes(50 << 20))))


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    "content",
    [
        b"\x80\x04Nr\xff\xff\xff\x7f.",
        b"\x80\x04})" + b"\x85" * 1_000_000 + b"Ns.",
        b"\x80\x04}" + (b")" + b"2\x86" * 80 + b"Ns") * 2 + b".",
        snapshot([segment(0, *[block(1)] * 30_000)] * 30_000),
    ],
    ids=["memo of 32 GB", "nested a million deep", "equal keys of 2**80 items", "one list shared over and over"],
)
def test_a_small_file_cannot_take_much_memory_or_time(content, capfd):
    assert "far more memory, time or nesting" in refusal(saved(content))
    assert capfd.readouterr().err == ""


def digest(raw):
    read = Snapshot(raw)
    return summarise(read), [pictures(device) for device in read.devices]


def assert_report_or_one_line(content):
    try:
        report, drawn = read_snapshot(saved(content), digest)
    except InputError as error:
        assert str(error).isprintable()
    else:
        assert json.loads(json.dumps(report, allow_nan=False)) == report
        assert snapshot_text.render(report).encode()
        assert all(flamegraph(picture.stacks, "allocated").encode() for picture in drawn)


@given(st.lists(st.tuples(st.integers(0, len(WHOLE) - 1), st.integers(0, 255)), min_size=1, max_size=4))
def test_fuzzed_bytes(changes):
    content = bytearray(WHOLE)
    for at, value in changes:
        content[at] = value
    assert_report_or_one_line(bytes(content))


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


ODD_VALUES = st.sampled_from(
    [None, True, 0, -1, 1, 1 << 62, 1 << 200, 0.5, float("nan"), "", "oom", "alloc", "segment_free", "\ud800", [], {}]
)


@given(st.lists(st.tuples(st.integers(0, 10_000), ODD_VALUES), min_size=1, max_size=3), st.booleans())
def test_fuzzed_values(changes, ours):
    content = leaking(3)
    if ours:
        moments = [Moment(8 * step, "train", step, "forward") for step in range(4)]
        failure = Failure(moments[-1], 0, 1 << 20, 1 << 30, 1 << 30, 0, [], True)
        trends = {"train": Trend(range(0, 1 << 28, 1 << 25))}
        content[KEY] = json.loads(Context(0, moments[-1], failure, moments, trends).to_json())
    for choice, value in changes:
        holder, key = (found := list(places(content)))[choice % len(found)]
        holder[key] = copy.copy(value)
    if ours:
        content[KEY] = json.dumps(content[KEY])
    assert_report_or_one_line(content)
