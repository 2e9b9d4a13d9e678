"""Runs that are cut short, saved again by other tools, damaged or hostile."""

import codecs
import json
import os
from pathlib import Path

import pytest
from support import python, script
from synthetic_runs import report_json, steps, write_run

from torchprobe.analysis.run import columns, records
from torchprobe.errors import InputError

TABLE = Path("run/rank0/steps.0.jsonl")


def changed(change, count=50):
    write_run(steps(count))
    TABLE.write_bytes(change(TABLE.read_bytes()))
    return "run"


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"\n", b"\r"),
        lambda text: text.replace(b"\n", b"\n\n  \n"),
        lambda text: codecs.BOM_UTF8 + text,
        lambda text: text.rstrip(),
        lambda text: text.replace(b'{"format": 1', b'{"added later": [{}], "format": 1.0'),
        lambda text: text + text[:90],
        lambda text: text + bytes(4096),
    ],
    ids=["crlf", "cr", "blank lines", "bom", "no last newline", "new keys", "killed", "crashed node"],
)
def test_the_same_steps_give_the_same_report(change):
    assert report_json(changed(change)) == report_json(changed(bytes))


@pytest.mark.parametrize(
    "line",
    [
        b"garbage",
        b"[]",
        b"{}",
        b'{"format": 1, "stage": 3}',
        b"\xff\xfe",
        b"[" * 100_000,
        b'{"format": 1, "sta{"format',
    ],
    ids=lambda line: line[:20],
)
def test_a_damaged_line_is_skipped_and_counted(line):
    report = report_json(changed(lambda text: text.replace(b"\n", b"\n" + line + b"\n", 1)))
    assert report["stages"]["train"]["steps"] == 50
    assert report["notes"] == [f"Skipped 1 damaged line in {TABLE}."]


def test_a_table_longer_than_one_batch_loses_no_row():
    train = report_json(changed(lambda text: text[:-1], count=3000))["stages"]["train"]
    assert train["steps"] == train["spans"]["forward"]["count"] == 3000


@pytest.mark.parametrize("piece_bytes", [101, 997])
def test_no_row_is_lost_or_doubled_where_a_table_is_divided(monkeypatch, piece_bytes):
    whole = report_json(changed(bytes))["stages"]["train"]
    monkeypatch.setattr(records, "_PIECE_BYTES", piece_bytes)
    divided = report_json("run")["stages"]["train"]
    assert (divided["steps"], divided["step_ms"]) == (50, whole["step_ms"])


def test_several_processes_give_the_same_report_as_one():
    code = """
import pathlib, sys
from torchprobe.analysis.run import parallel, records
from torchprobe.report.commands import report
parallel.MIN_SHARED_BYTES, records._PIECE_BYTES = 0, 3000
report(pathlib.Path(sys.argv[1]), True, None)
"""
    for run in (write_run(steps(), name="one"), write_run(steps(), steps(data=40), steps(), name="three")):
        with open(run / "rank0/steps.0.jsonl", "a") as table:
            table.write("damage\n")
        shared, alone = json.loads(python("-c", code, run).stdout), report_json(run)
        assert (shared["findings"], shared["notes"]) == (alone["findings"], alone["notes"])
        assert shared["stages"]["train"]["ranks"] == alone["stages"]["train"]["ranks"]


@pytest.mark.parametrize("value", [None, "text", [1, {"a": None}], {"num_workers": "some"}, True])
def test_a_listeners_keys_may_hold_any_json_even_under_a_name_of_ours(value):
    run = [step | dict.fromkeys(("loss", "loader", "trial", "samples"), value) for step in steps(20)]
    report = report_json(write_run(run))
    assert (report["stages"]["train"]["steps"], report["notes"]) == (20, [])


def test_a_missing_attempt_file_or_an_empty_rank_is_no_failure():
    write_run(steps(), [])
    Path("run/rank0/attempt.0.json").unlink()
    Path("run/rank2").mkdir()
    os.mkfifo("run/rank2/steps.0.jsonl")
    [note] = report_json("run")["notes"]
    assert note.startswith("These are the steps of 1 of the job's 3 ranks.")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace(b'"format": 1', b'"format": 2'), "in format 2.*Upgrade"),
        (lambda text: text.decode().encode("utf-16"), "no record of format 1, as UTF-8 JSON"),
        (lambda text: text + b"x\n" * 5000, "more than 1,000 lines that are not records"),
    ],
)
def test_what_cannot_be_read_is_named(change, message):
    with pytest.raises(InputError, match=message):
        report_json(changed(change))


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "is empty"), (b"hello", "not a run directory, a memory"), (b'{"a": 1}', "Perfetto"), (b"\x1f\x8b?", "gzip")],
)
def test_a_file_of_another_kind_is_named(content, message):
    Path("input").write_bytes(content)
    with pytest.raises(InputError, match=message):
        report_json("input")


def test_paths_that_hold_no_run_are_named():
    os.mkfifo("pipe")
    for path, message in ((".", "no rank0 folder"), ("a\nb", r"a\\nb does not exist"), ("pipe", "not a regular file")):
        with pytest.raises(InputError, match=message):
            report_json(path)


def test_span_names_that_never_repeat_are_summed_past_a_limit(monkeypatch):
    monkeypatch.setattr(columns, "MAX_SPAN_NAMES", 10)
    run = [step | {"spans": {f"batch {step['step']}": [1, 5]}} for step in steps(50)]
    spans = report_json(write_run(run))["stages"]["train"]["spans"]
    assert len(spans) == 11 and sum(span["count"] for span in spans.values()) == 50 * 5


def test_limits_are_refused_in_little_memory_and_time():
    for name, size in (("long line", 2**32), ("huge", 2**34)):
        os.truncate(write_run(steps(), name=name) / "rank0/steps.0.jsonl", size)
    write_run([steps(1, stage=f"stage {number}")[0] for number in range(1001)], name="stages")
    reader = script(
        """
        import pathlib, resource, sys
        from torchprobe.errors import InputError
        from torchprobe.report.commands import report

        resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
        for path in sys.argv[1:]:
            try:
                report(pathlib.Path(path), True, None)
            except InputError as error:
                print(error)
        """
    )
    line, huge, stages = python(reader, "long line", "huge", "stages").stdout.splitlines()
    assert "limit of 16 MiB" in line and "limit of 8 GiB" in huge and "limit of 1,000 stages" in stages
