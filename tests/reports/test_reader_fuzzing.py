"""Whatever the files hold, a reader gives a report or one line. FUZZ_EXAMPLES sets how many are tried."""

import json
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic_captures import write_export
from synthetic_runs import compared, report_json, report_text, steps, write_run, write_samples

from torchprobe.analysis.run.progress import latest_progress
from torchprobe.errors import InputError
from torchprobe.report.summary import closing_summary

pytestmark = pytest.mark.filterwarnings("error")

numbers = st.sampled_from([0, -1, 1, 2e9, 2**31, 2**53, 2**63 - 1, -(2**63), 1e24, 1e308, 5e-324]) | st.floats()
scalars = numbers | st.none() | st.text(max_size=5) | st.sampled_from(["train", "7", "nan", "inf"])
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner))
places = st.integers(0, 2**20)
byte_changes = st.lists(st.tuples(places, st.integers(0, 4), st.binary(max_size=4)), min_size=1, max_size=6)


def reads_or_refuses(path, html=None):
    try:
        report, text = report_json(path), report_text(path, html)
    except InputError as error:
        assert str(error).isprintable()
    else:
        assert report["format"] == 1 and text.replace("\n", "").isprintable()


def full_run():
    shutil.rmtree("run", ignore_errors=True)
    extras = {"device": {"forward": 9, "other": 1}, "events": {"gc_ns": 5}, "samples": 8, "flops": 1e9}
    train = [step | extras | {"allocated_bytes": step["step"] << 22, "rss_bytes": 1 << 30} for step in steps(12)]
    train[8]["device"] = {"forward": 3000}
    train[6] |= {"pauses_ns": {"gc": {"other": 5}}, "loader": {"num_workers": 2}, "events": {"epoch_start": 1}}
    write_run(train[:5], peak_flops=1e12)
    write_run(train[3:] + steps(2, stage="validation"), train, attempt=1, peak_flops=1e12, device_bytes=1 << 30)
    Path("run/rank0/outside.1.jsonl").write_text('{"format": 1, "spans": {"setup": [1, 5]}}\n')
    stacks = [[("train.py", 3, "main"), ("train.py", line, "log")] for line in (7, 8)]
    samples = [(1_700_000_000_000_000 + 9000 * n, ("forward", None)[n % 2], n % 2, 9) for n in range(12)]
    write_samples(Path("run"), stacks, samples)
    sync = {"stack": 0, "part": "other", "count": 1, "wait_ns": 9e6}
    for name, row in {
        "rank0/syncs.0": {
            "stage": "train",
            "step": 7,
            "busy_ns": {"other": 1},
            "idle_ns": {"forward": 9},
            "syncs": [sync],
        },
        "rank0/compiles.0": {
            "start_us": 1,
            "duration_ns": 5,
            "code": 0,
            "guard": "x",
            "frame": ["a", 1, "f"],
            "hit_limit": True,
        },
        "rank1/outside.1": {"end_us": 1.8e15, "gap_ns": 5, "probe_ns": 5, "pauses_ns": {"gc": {"gap": 3}}},
    }.items():
        Path(f"run/{name}.jsonl").write_text(json.dumps({"format": 1} | row) + "\n")
    return sorted(Path("run").glob("*/*"))


def slots(container):
    for key in range(len(container)) if isinstance(container, list) else container:
        yield container, key
        if isinstance(container[key], list | dict):
            yield from slots(container[key])


def change_values(changes):
    files = full_run()
    for file_at, slot_at, in_every_row, value in changes:
        file = files[file_at % len(files)]
        rows = [json.loads(line) for line in file.read_text().splitlines()]
        for row in rows if in_every_row else [rows[slot_at % len(rows)]]:
            container, key = (found := list(slots(row)))[slot_at % len(found)]
            container[key] = value
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def change_bytes(file, changes):
    content = bytearray(file.read_bytes())
    for place, removed, added in changes:
        content[place % len(content) : place % len(content) + removed] = added
    file.write_bytes(content)


value_changes = st.lists(st.tuples(places, places, st.booleans(), numbers | values), min_size=1, max_size=4)


@given(value_changes)
def test_any_value_in_a_run(changes):
    change_values(changes)
    reads_or_refuses("run")
    for read in (latest_progress, closing_summary, lambda run: compared(run, run, as_json=False)):
        with suppress(InputError):
            read(Path("run"))


@settings(max_examples=settings().max_examples // 20)
@given(value_changes)
def test_any_value_on_a_runs_page(changes):
    change_values(changes)
    reads_or_refuses("run", "page.html")


@given(places, byte_changes)
def test_any_bytes_in_a_run(file_at, changes):
    files = full_run()
    change_bytes(files[file_at % len(files)], changes)
    reads_or_refuses("run")


def full_export():
    kernels = [(1, "gemm", 2, 10, 20), (1, "ncclKernel", 4, 15, 40), (2, "gemm", 3, 10, 30)]
    return write_export(
        [(1, "a", 0, 5, 1), (1, "b", 3, None), (2, "a", 0, 9)], kernels, [(1, 50, 60)], [(1, 1, "train")]
    )


@given(st.lists(st.tuples(places, places, scalars | st.binary(max_size=3)), min_size=1, max_size=4))
def test_any_value_in_an_export(changes):
    with closing(sqlite3.connect(full_export())) as database, database:
        database.execute("pragma synchronous = off")
        listing = "select t.name, c.name from sqlite_master t, pragma_table_info(t.name) c where not c.pk"
        columns = database.execute(listing).fetchall()
        for column_at, row_at, value in changes:
            table, column = columns[column_at % len(columns)]
            database.execute(f"update {table} set {column} = ? where rowid = ?", (value, 1 + row_at % 3))
    reads_or_refuses("capture.sqlite", "page.html")


@given(st.lists(st.tuples(places, st.integers(-120, 120), st.integers(0, 255)), min_size=1, max_size=6), st.booleans())
def test_any_bytes_in_an_export(changes, cut_short):
    content = bytearray(full_export().read_bytes())
    for page, offset, byte in changes:  # a page's header is at its start, and its rows are at its end
        content[(page * 4096 + offset) % len(content)] = byte
    Path("capture.sqlite").write_bytes(content[: changes[0][0] % len(content)] if cut_short else content)
    reads_or_refuses("capture.sqlite")
