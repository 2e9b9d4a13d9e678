"""Snapshots of every generation and shape give the right totals, holders and reports."""

import gzip
import json
import re
import xml.etree.ElementTree as ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_snapshots import MIB, block, entry, frames, free, leaking, oom, saved, segment, snapshot
from support import OUTSIDE_DATA, python

from torchprobe.analysis.snapshot import analyse_snapshot
from torchprobe.analysis.snapshot.growth import steady_growth, trend_growth
from torchprobe.common.frames import OWN_FOLDERS
from torchprobe.report import snapshot_html, snapshot_text, snapshot_views
from torchprobe.report.flamegraph import flamegraph
from torchprobe.rundir.memory_context import Trend

TORCH = "/env/lib/python3.12/site-packages/torch/nn/modules/linear.py"


def analysed(content):
    return analyse_snapshot(saved(content))


@pytest.mark.parametrize("name", ["legacy_history", "no_trace", "train_small", "expandable_xl_fwd"])
def test_snapshots_from_real_gpus(name):
    if not OUTSIDE_DATA.exists():
        pytest.skip("needs the snapshots recorded on real GPUs")
    path = OUTSIDE_DATA / f"{name}.pickle"
    expected = json.loads((OUTSIDE_DATA / "expected.json").read_text())[path.name]

    report = analyse_snapshot(path)

    (device,) = report["devices"]
    assert {key: device[key] for key in expected} == expected
    assert sum(holder["bytes"] for holder in device["holders"]) == device["allocated_bytes"] <= device["peak_bytes"]
    assert all(holder["file"] is None or holder["file"].startswith("/home/user/") for holder in device["holders"])
    assert (
        sum(device["categories"].values())
        == sum(row["bytes"] for row in device["peak_holders"])
        == device["peak_bytes"]
    )
    assert report["findings"] == []
    assert analysed(gzip.compress(path.read_bytes())) == report
    assert len(snapshot_html.render(path)) < 1_000_000


@pytest.mark.parametrize(
    ("stack", "chosen"),
    [
        (
            [
                ("??", 0),
                ("Blas.cpp", 0),
                ("/src/Python/ceval.c", 9),
                (TORCH, 1),
                ("/me/model.py", 2),
                ("/me/run.py", 3),
            ],
            2,
        ),
        (
            [
                (r"C:\env\Lib\site-packages\torch\nn\functional.py", 1),
                (r"C:\Python\Lib\contextlib.py", 2),
                (r"D:\a.py", 3),
            ],
            3,
        ),
        ([(f"{OWN_FOLDERS[0]}blocks.py", 1), ("/usr/lib/python3.11/runpy.py", 2), ("<ipython-input-3>", 3)], 3),
        ([("/tmp/torchinductor_me/ab/cab.py", 1), ("<eval_with_key>.5", 2), ("/me/torch/train.py", 3)], 3),
        ([("/src/pytorch/torch/optim/adam.py", 1), ("/env/site-packages/zoo/gpt.py", 2), ("/me/run.py", 3)], 3),
        ([(TORCH, 1), ("/env/site-packages/zoo/gpt.py", 2), ("/env/bin/zoo-train", 3)], 2),
    ],
)
def test_the_holder_is_the_users_own_line(stack, chosen):
    report = analysed(snapshot([segment(0, block(4, frames(*stack)))]))

    assert report["devices"][0]["holders"][0]["line"] == chosen


def test_devices_are_kept_apart():
    here = frames(("a.py", 1))
    segments = [
        segment(0, block(4), free(6)),
        segment(0, block(8, here), block(2, state="active_pending_free"), device=2),
    ]

    report = analysed(snapshot(segments, [], [entry("snapshot", 0, 0)], [oom(500, here)]))

    totals = [(device["device"], device["allocated_bytes"], device["reserved_bytes"]) for device in report["devices"]]
    assert totals == [(0, 4 * MIB, 10 * MIB), (2, 8 * MIB, 10 * MIB)]
    assert [(finding["kind"], finding["device"]) for finding in report["findings"]] == [("oversized_request", 2)]
    assert snapshot_text.render(report).startswith("CUDA ran out of memory on device 2")


def test_a_bare_list_of_segments_and_an_empty_snapshot():
    assert analysed([segment(0, block(4))])["devices"][0]["allocated_bytes"] == 4 * MIB
    assert snapshot_text.render(analysed(snapshot([]))) == "The snapshot holds no GPU memory."
    assert "no GPU memory" in snapshot_html.render(saved(snapshot([])))


@pytest.mark.parametrize("dropped", range(0, 30, 3))
def test_a_wrapped_ring_still_shows_the_whole_leak(dropped):
    content = leaking()
    del content["device_traces"][0][:dropped]

    (finding,) = analysed(content)["findings"]

    assert (finding["kind"], finding["line"], finding["bytes_per_step"]) == ("leak", 7, 100 * MIB)
    assert finding["bytes"] == 800 * MIB


def test_a_history_too_short_to_decide_says_so():
    content = leaking()
    del content["device_traces"][0][:-3]

    (finding,) = analysed(content)["findings"]

    assert not finding["certain"]
    assert "too short to rule out a leak" in finding["message"]


def test_rewinding_through_expandable_segments():
    here = frames(("a.py", 1))
    trace = [entry("alloc", 20, 60, here), oom(90, here)]
    trace += [entry("free_requested", 20, 60), entry("free_completed", 20, 60), entry("segment_unmap", 20, 80)]
    trace += [entry("segment_map", 20, 20), entry("alloc", 20, 10, frames(("a.py", 2)))]
    now = segment(0, block(20), block(10), free(10), is_expandable=True)

    (device,) = analysed(snapshot([now], trace))["devices"]

    assert (device["reserved_bytes"], device["segments"]) == (100 * MIB, 1)
    assert [(holder["line"], holder["bytes"]) for holder in device["holders"]] == [(1, 60 * MIB), (None, 20 * MIB)]
    assert device["holders"][1]["label"] == "(older than the history)"


@pytest.mark.parametrize(
    ("extra", "settings", "advice"),
    [
        ({}, {}, "expandable_segments:True"),
        ({}, {"expandable_segments": True}, "Allocate long-lived"),
        ({"is_expandable": True}, {}, "Allocate long-lived"),
        ({"stream": 7}, {}, "one stream"),
    ],
)
def test_the_advice_on_fragmentation_fits_the_settings(extra, settings, advice):
    segments = [segment(20 * at, block(4), free(16), **extra) for at in range(10)]

    (finding,) = analysed(snapshot(segments, [oom(50)], allocator_settings=settings))["findings"]

    assert (finding["kind"], finding["bytes"], finding["largest_piece_bytes"]) == ("fragmentation", 160 * MIB, 16 * MIB)
    assert advice in finding["action"]
    assert ("expandable_segments" in finding["action"]) == (not extra and not settings)


def test_the_pool_of_a_cuda_graph_is_not_fragmentation():
    segments = [segment(20 * at, block(4), free(16), segment_pool_id=(1, 0)) for at in range(10)]

    (finding,) = analysed(snapshot(segments, [oom(50)]))["findings"]

    assert (finding["kind"], finding["remedy"], finding["frees_bytes"]) == ("working_set", "share_pool", 160 * MIB)


def one_step(activation_mib):
    """Weights, then a forward and a backward pass. Only the weights and their gradients are left at the end."""
    build = frames((TORCH, 1, "_apply"), ("/me/train.py", 2))
    forward = frames((TORCH, 5, "forward"), ("/me/train.py", 3))
    backward = frames(("/env/site-packages/torch/autograd/__init__.py", 3, "backward"), ("/me/train.py", 4))
    trace = [entry("alloc", 0, 10, build), entry("alloc", 30, activation_mib, forward), entry("alloc", 20, 1, backward)]
    trace += [entry("alloc", 10, 10), entry("free_requested", 30, activation_mib), entry("free_requested", 20, 1)]
    return snapshot([segment(0, block(10, build), block(10), free(180))], trace)


def test_a_snapshot_with_no_error_explains_its_peak():
    report = analysed(one_step(100))

    (device,) = report["devices"]
    sizes = {"parameters": 10, "gradients": 10, "optimizer": 0, "activations": 100, "temporaries": 1, "other": 0}
    assert device["categories"] == {category: mib * MIB for category, mib in sizes.items()}
    assert [(row["line"], row["bytes"] // MIB) for row in device["peak_holders"]] == [(3, 100), (4, 11), (2, 10)]
    assert re.search(r"At peak +100 MiB .* train.py:3", snapshot_text.render(report))


def test_two_snapshots_are_compared_by_line():
    small, large = saved(one_step(100), "small.pickle"), saved(one_step(150), "large.pickle")

    grown, shrunk = snapshot_views.comparison(small, large, 5), snapshot_views.comparison(large, small, 5)

    assert (grown.report["regression"], shrunk.report["regression"]) == (True, False)
    assert [(row["line"], row["change_bytes"]) for row in grown.report["peak_lines"]] == [(3, 50 * MIB)]
    assert "+50.0 MiB  train.py:3" in grown.text(grown.report)


def test_devices_that_are_far_out_of_balance_get_a_remark():
    def notes(mib):
        return analysed(snapshot([segment(0, block(mib)), segment(0, block(400), device=1)]))["notes"]

    assert notes(420) == []
    assert "device 0 peaks at 900 MiB, and device 1 at 400 MiB" in notes(900)[0]


def test_the_advice_keeps_the_jobs_own_allocator_settings():
    segments = [segment(20 * at, block(4), free(16)) for at in range(10)]
    settings = {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:512"}

    (finding,) = analysed(snapshot(segments, [oom(50)], allocator_settings=settings))["findings"]

    assert finding["action"].startswith("Add expandable_segments:True to")


def test_names_stay_text_everywhere():
    nasty = "</svg><script>alert(1)</script>\x1b[2J\n$\\frac{\ud800{{7*7}}.py"
    path = saved(leaking(file=nasty))
    report = analyse_snapshot(path)

    text, page = snapshot_text.render(report), snapshot_html.render(path)
    drawing = ElementTree.fromstring(flamegraph({((nasty, True),): 10}, nasty))

    assert "\x1b" not in text
    assert all(line.startswith("  ") for line in text.splitlines()[1:])
    assert json.dumps(report, ensure_ascii=False).encode()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert {element.tag.split("}")[1] for element in drawing.iter()} == {"svg", "g", "rect", "text", "title"}


def test_the_page_has_every_part_and_fetches_nothing():
    page = snapshot_html.render(saved(leaking()))

    assert all(part in page for part in ("Memory over time", "Holders", "Flame graph", "Segments", "train.py:7"))
    assert not re.search(r"""(src|href)=["'](?!#|data:)|url\((?!#)""", page)


def test_the_text_report_imports_nothing_heavy():
    source = f"""
import sys
from torchprobe.analysis.snapshot import analyse_snapshot
from torchprobe.report.snapshot_text import render
render(analyse_snapshot({str(saved(leaking()))!r}))
print(*sorted({{"torch", "numpy", "matplotlib", "jinja2", "rich"}} & set(sys.modules)))
"""
    assert python("-c", source).stdout.strip() == ""


@given(st.integers(0, 50), st.integers(4, 50), st.integers(1, 10**9), st.integers(1, 6))
def test_growth_is_found_however_late_and_sparse(flat, rises, size, gap):
    levels = [7] * (flat + 1) + [7 + size * (step // gap + 1) for step in range(rises * gap)]

    assert steady_growth(levels) == (flat + 1, rises, rises * size, size / gap)
    assert steady_growth(levels + levels[-1:] * (3 * gap)) is None
    assert steady_growth([*levels, 7]) is None


def test_a_trend_is_bounded_and_sees_growth_slower_than_its_recent_steps():
    trend = Trend()
    for step in range(100_000):
        trend.add(step // 5000 * MIB)

    assert len(trend.sample) + len(trend.recent) <= 512
    assert trend_growth(trend).per_step == pytest.approx(MIB / 5000, rel=0.1)
