"""Each planted error gets its main cause and its line: under a Probe, under `watch_oom`, and from a plain dump."""

from functools import cache
from pathlib import Path

import planted_leaks
import planted_mixed
import planted_others
import planting
import pytest
from support import python

from torchprobe.analysis.snapshot import analyse_snapshot

pytestmark = pytest.mark.cuda

CASES = [
    pytest.param(module, name, way, id=f"{name}-{way}")
    for module in (planted_leaks, planted_others, planted_mixed)
    for name, case in planting.cases_in(module).items()
    for way in case.ways
]


@pytest.fixture(scope="module")
def report_on(tmp_path_factory):
    @cache
    def folder_of(module):
        folder = tmp_path_factory.mktemp(module.__name__)
        # One batch runs on a larger device, so that it is the memory fraction which refuses.
        size = 8192 if module is planted_mixed else 1024
        python(
            planting.__file__, module.__name__, *planting.WAYS, cuda=True, cwd=folder, env={"CUDASIM_MEMORY_MB": size}
        )
        return folder

    def report(module, name, way):
        (snapshot,) = Path(folder_of(module), way, name).rglob("*.pickle")
        return analyse_snapshot(snapshot)

    return report


@pytest.mark.parametrize(("module", "name", "way"), CASES)
def test_cause_and_line(report_on, module, name, way):
    case, report = getattr(module, name), report_on(module, name, way)
    main, (device,) = report["findings"][0], report["devices"]

    assert main["kind"] == case.cause
    if lines := planting.blamed_lines(case):
        assert main["file"] == module.__file__
        assert main["line"] in lines
    assert sum(holder["bytes"] for holder in device["holders"]) == device["allocated_bytes"]
    if case.cause == "working_set":
        assert main["lasting_bytes"] + main["activation_bytes"] + main["other_bytes"] == device["allocated_bytes"]


@pytest.mark.parametrize("way", planting.WAYS)
def test_a_leak_gives_its_bytes_per_step(report_on, way):
    assert report_on(planted_leaks, "leak_that_starts_late", way)["findings"][0]["bytes_per_step"] == 24 << 20
    assert report_on(planted_mixed, "every_fifth_step", way)["findings"][0]["bytes_per_step"] == 12 << 20
    assert "autograd graph" in report_on(planted_leaks, "graph_retained", way)["findings"][0]["action"]


@pytest.mark.parametrize("way", planting.WAYS)
def test_a_working_set_is_split(report_on, way):
    report = report_on(planted_others, "gradients_do_not_fit", way)
    main, weights = report["findings"][0], 40 * 2048 * 2049 * 4

    assert main["phase"] == "backward"
    assert main["lasting_bytes"] == pytest.approx(weights, rel=0.05)
    assert main["other_bytes"] > 10 * main["activation_bytes"]
    assert [holder["phase"] for holder in report["devices"][0]["holders"][:2]] == ["setup", "backward"]


def test_unmarked_equal_blocks_are_left_undecided(report_on):
    marked, unmarked = (report_on(planted_others, "equal_blocks_in_one_step", way) for way in ("probe", "watch"))

    assert marked["findings"][0]["certain"]
    assert not unmarked["findings"][0]["certain"]
    assert "if each was a step, it is a leak" in unmarked["findings"][0]["message"]


def test_a_lesser_cause_follows_the_main_one(report_on):
    findings = report_on(planted_others, "long_batch_after_a_small_leak", "probe")["findings"]

    assert [finding["kind"] for finding in findings] == ["working_set", "leak"]
