"""Kineto traces as people have them: of any age, damaged, in folders, or not traces at all."""

import gzip
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import python, script, torchprobe
from synthetic_runs import compared, report_json, report_text
from synthetic_traces import FIRST_NS, MS, US, Job, busy_job, by_name

from torchprobe.analysis.gpu import blocks, model, trace_file
from torchprobe.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(params=[300, trace_file.PIECE_BYTES], ids=["in pieces", "at once"])
def any_piece_size(request, monkeypatch):
    monkeypatch.setattr(trace_file, "PIECE_BYTES", request.param)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", request.param)


def read(content, name="trace.json"):
    Path(name).write_bytes(content)
    return report_json(name)


def test_nanoseconds_are_exact():
    job = Job()
    job.event("kernel", "a", FIRST_NS, FIRST_NS + 1001, device=0)
    job.event("kernel", "b", FIRST_NS + 1002, FIRST_NS + 2005, device=0)
    report = report_json(job.write())
    assert (report["input"], report["span_ns"], report["idle_ns"], report["kernel_ns"]) == ("trace", 2005, 1, 2004)


def test_operators_have_own_and_total_time_kernels_and_shapes():
    job = Job()
    for size in (8, 8, 512):
        with job.operator("aten::linear", **{"Input Dims": [[size, 4], []]}), job.operator("aten::linear"):
            job.think(MS)
            job.launch(size * US)
    job.thread = 2
    job.event("cpu_op", "aten::relu", FIRST_NS, job.now)
    operators = by_name(report_json(job.write())["operators"])
    linear, mm = operators["aten::linear"], operators["aten::mm"]
    assert (linear["count"], linear["self_ns"], linear["total_ns"]) == (6, 3 * (MS + 400), job.now - FIRST_NS)
    assert (linear["kernel_ns"], linear["total_kernel_ns"], mm["kernel_ns"]) == (0, 528 * US, 528 * US)
    assert {entry["shapes"]: entry["count"] for entry in linear["shapes"]} == {"[[8, 4], []]": 2, "[[512, 4], []]": 1}
    assert operators["aten::relu"]["total_kernel_ns"] == 0


def test_a_range_has_the_kernels_that_the_autograd_thread_launched():
    job = Job()
    with job.inside("backward"):
        job.thread = 2
        job.launch(MS)
        job.thread = 1
    assert by_name(report_json(job.write())["ranges"])["backward"]["kernel_ns"] == MS


def old_categories(content):
    names = {"cpu_op": "Operator", "kernel": "Kernel", "cuda_runtime": "Runtime"}
    for new, old in names.items():
        content = content.replace(f'"{new}"'.encode(), f'"{old}"'.encode())
    content = content.replace(b'"user_annotation", "name": "Prof', b'"Operator", "name": "Prof')
    return content.replace(b'"tid": 1,', b'"tid": "1",').replace(b'"tid": 7,', b'"tid": "stream 7",')


def keys_sorted(content):
    return json.dumps(json.loads(content, parse_float=str), sort_keys=True, indent=1).encode()


SAME_TRACE = {
    "gzipped": gzip.compress,
    "with a byte order mark and CRLF": lambda content: b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n"),
    "with old categories": old_categories,
    "with sorted keys and quoted times": keys_sorted,
    "with control characters": lambda content: content.replace(b'"args": {}', b'"args": {"a": "\x00\x1b\t\n\xff"}'),
    "with a missing value": lambda content: content.replace(b'"args": {}', b'"args": {"Group": , "b": inf, "c": N/A}'),
    "with a Windows path": lambda content: content.replace(b'"args": {}', rb'"args": {"a": "C:\Users\x\\"}'),
    "with a last comma": lambda content: content.replace(b"}\n]", b"},\n]"),
    "with objects in args": lambda content: content.replace(b'"args": {}', b'"args": {"a": [{"name": 1}, {"id": 2}]}'),
    "with others' events": lambda content: content.replace(b"}\n]", b'}, {"ph": "C", "args": {"bytes": "x"}}, {}]'),
}


@pytest.mark.parametrize("change", SAME_TRACE.values(), ids=SAME_TRACE)
def test_a_trace_reads_the_same(change, any_piece_size):
    content = busy_job(rank=3).content()
    assert change(content) != content and read(change(content)) == read(content)


def test_a_bare_list_of_events(any_piece_size):
    assert read(f"[{','.join(busy_job().events)}]".encode())["kernels"] == 8
    legacy = b'[{"name": "addmm", "ph": "X", "ts": 5.5, "dur": 2.25, "tid": 1, "pid": "CPU functions", "args": {}}]'
    assert read(legacy)["operators"][0]["self_ns"] == 2250


def test_quotes_in_a_name_are_mended_and_a_hopeless_event_is_counted(any_piece_size):
    content = busy_job().content().replace(b"forward", b'say "hi"').replace(b'"adam_kernel", ', b'"adam" ! ', 1)
    report = read(content)
    assert by_name(report["ranges"])["say 'hi'"]["count"] == 4
    assert report["kernels"] == 7 and "Left out 1 damaged event" in report["notes"][0]


def test_a_kernel_that_was_given_no_time_is_left_out():
    job = busy_job()
    job.event("kernel", "lost", 0, 0, device=0)
    assert report_json(job.write())["span_ns"] == 24 * MS


@pytest.mark.parametrize("pack", [bytes, lambda content: gzip.compress(content, compresslevel=0)])
def test_a_trace_cut_anywhere_gives_what_is_there_or_the_cause(pack, any_piece_size):
    content, counts = pack(busy_job().content()), []
    for size in range(1, len(content) - 1, 97):
        try:
            report = read(content[:size])
        except InputError as error:
            assert not counts and ("cut short" in str(error) or size < 300)
        else:
            assert "cut short" in report["notes"][0] and not any(found["certain"] for found in report["findings"])
            counts.append(report["kernels"])
    assert counts == sorted(counts) and counts[-1] == 8


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"model": "gpt", "layers": [1, 2]}', "has no traceEvents"),
        (b'{"format": 1, "step": 0}\n{"format": 1, "step": 1}\n', "give the run's folder"),
        (b"[1, 2, 3]", "not a trace"),
        (b'{"traceEvents": []}', "no operator, range or kernel"),
        (
            b'{"traceEvents": [{"ph": "X", "cat": "v8", "name": "gc", "ts": 1, "dur": 1}]}',
            "no operator, range or kernel",
        ),
        (b'{"traceEvents": [{"ph": "X", "x": ' + b"[" * 1_000_000, "nested too deeply"),
        (b"[" + b"0," * 2**20, "without a new event"),
        (b'{"a": "' + b"x" * 2**21, "without a new event"),
        (b"[" + b'{"ph": ?},' * 3000, "too damaged"),
        ('{"traceEvents": []}'.encode("utf-16"), "UTF-16"),
        (gzip.compress(b"[") + gzip.compress(b'{"ph": "M"},' * 2**16) * 1000, "no operator, range or kernel"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_json_is_refused(content, message, monkeypatch):
    monkeypatch.setattr(trace_file, "MAX_EVENT_BYTES", 2**20)
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("module", "limit", "message"),
    [(model, "MAX_ROWS", "3 events"), (model, "MAX_NAMES", "3 range names"), (blocks, "MAX_BYTES", "0 GiB")],
)
def test_limits(monkeypatch, module, limit, message):
    monkeypatch.setattr(module, limit, 3)
    with pytest.raises(InputError, match=f"limit of {message}"):
        report_json(busy_job().write())


@pytest.mark.parametrize("name", ["traces/rank{}_trace.json", "traces/rank{}/t.json.gz", "traces/trace-rank{}.json"])
def test_a_folder_has_a_gpu_for_each_rank_and_notes_what_it_cannot_read(name):
    for rank in (2, 10, 1):
        busy_job().write(name.format(rank))
    Path(name.format(1)).write_bytes(b"")
    report = report_json("traces")
    assert [device["rank"] for device in report["devices"]] == [2, 10]
    assert report["kernels"] == 16 and name.format(1) in report["notes"][0]


def test_windows_of_one_worker_are_one_rank():
    for name in ("host_77.1700000001", "host_77.1700000009", "host_78.1700000002"):
        busy_job().write(f"log/{name}.pt.trace.json")
    assert [device["rank"] for device in report_json("log")["devices"]] == [0, 0, 1]


def test_a_trace_of_our_own_names_the_slowest_operators():
    job = script(
        """
        import torch
        model = torch.nn.Linear(512, 512)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for batch in torch.utils.data.DataLoader(torch.randn(14, 512, 512), batch_size=None):
            model(batch).sum().backward()
            optimizer.step()
        """
    )
    torchprobe("run", "--trace", "10:13", "--trace-stacks", "--trace-shapes", "--output=run", job)
    (trace,) = Path("run/rank0").glob("trace-*")
    report = report_json(trace)
    assert [step["step"] for step in report["steps"]] == [10, 11, 12]
    assert {key: by_name(report["operators"])[key]["count"] for key in ("aten::addmm", "aten::mm")} == {
        "aten::addmm": 3,
        "aten::mm": 3,
    }
    assert "[512, 512]" in by_name(report["operators"])["aten::addmm"]["shapes"][0]["shapes"]
    assert {Path(line["file"]).name for line in report["lines"]} == {"train.py"}
    assert "The slowest operators" in report_text(trace) and "aten::addmm" in report_text(trace)
    assert "The slowest operators" in report_text("run", "page.html")
    assert "Timeline of step 1" in Path("page.html").read_text()


def test_a_trace_with_stacks_gives_the_users_lines_and_none_of_ours():
    job = script(
        """
        import time, torch, torchprobe
        def wait():
            time.sleep(0.01)
        with torch.profiler.profile(with_stack=True) as profiler, torchprobe.span("ours"):
            torch.ones(3).sum()
            wait()
        profiler.export_chrome_trace("stacks.json")
        """
    )
    python(job)
    lines = report_json("stacks.json")["lines"]
    assert {Path(line["file"]).name for line in lines} == {"train.py"}
    # Older versions of torch give the line of the `def`.
    assert sum(line["host_ns"] for line in lines if line["line"] in (3, 4)) >= 9 * MS


def varied_job():
    job = Job(rank=0, world_size=2)
    for _ in job.steps(2):
        with job.inside("data"), job.inside("a.py(1): f", "python_function", CallFrom="a.py:2"):
            job.copy(MS)
        with job.operator("aten::mm", **{"Input Dims": [[2]], "Call stack": "a.py(1): f"}):
            job.launch(MS, "ampere_sgemm")
        job.launch(MS, "ncclKernel_AllReduce")
        job.item()
        job.think(3 * MS)
    return job


def reads_or_refuses(path):
    try:
        report_json(path)
        text = report_text(path, "page.html") + compared(path, varied_job().write("good.json"), as_json=False)[1]
    except InputError as error:
        assert str(error).isprintable()
    else:
        assert text.replace("\n", "").isprintable() and "<script" not in Path("page.html").read_text()


places = st.integers(0, 2**20)
numbers = st.sampled_from([0, -1, 1, 2**31, 3.9e15, -3.9e15, 9e11, 2**63, 10**40, 1e308]) | st.floats()
texts = st.sampled_from(["step", "kernel", "gpu_memcpy", "cpu_op", "7", "NaN", "1e999999", "<script>\x1b", "\ud800"])
values = st.recursive(
    numbers | texts | st.none(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=3,
)


@given(st.lists(st.tuples(places, places, numbers | texts | values), min_size=1, max_size=6))
def test_any_value_in_a_trace(changes):
    trace = json.loads(varied_job().content())
    events = trace["traceEvents"]
    objects = [*events, *(event["args"] for event in events if event["args"])]
    objects += [trace, trace["distributedInfo"], *trace["deviceProperties"]]
    for object_at, key_at, value in changes:
        changed = objects[object_at % len(objects)]
        changed[list(changed)[key_at % len(changed)]] = value
    Path("folder").mkdir(exist_ok=True)
    Path("folder/trace.json").write_text(json.dumps(trace))
    varied_job().write("folder/other.json")
    reads_or_refuses("folder" if changes[0][0] % 2 else "folder/trace.json")


@given(st.lists(st.tuples(places, st.integers(0, 40), st.binary(max_size=4)), min_size=1, max_size=6), st.booleans())
def test_any_bytes_in_a_trace(changes, packed):
    content = bytearray(gzip.compress(varied_job().content(), mtime=0) if packed else varied_job().content())
    for place, removed, added in changes:
        content[place % len(content) : place % len(content) + removed] = added
    Path("trace.json").write_bytes(content)
    reads_or_refuses("trace.json")
