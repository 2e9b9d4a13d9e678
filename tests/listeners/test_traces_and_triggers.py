import json
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
from loops import MODEL, UNEDITED, during
from support import rows, running, script, torchprobe, wait_until

import torchprobe as tp

pytestmark = pytest.mark.filterwarnings("ignore")


def train(steps, between=lambda step: None, **options):
    with tp.Probe(output="run", **options) as probe:
        for step in probe.steps(range(steps)):
            with tp.span("forward"), tp.span("mine"):
                torch.ones(3).sum()
            between(step)


def traces():
    return sorted(path.name for path in Path("run/rank0").glob("trace-*"))


def test_a_trace_holds_its_steps_with_our_spans():
    train(8, trace=tp.Trace("2:4,7", record_shapes=True))
    assert traces() == ["trace-train-2-3.json", "trace-train-7.json"]
    events = json.loads(Path("run/rank0", traces()[0]).read_text())["traceEvents"]
    counts = Counter(event.get("name") for event in events)
    assert [counts[name] for name in ("step", "data", "forward", "mine", "aten::ones")] == [2] * 5
    assert [[3], []] in [event["args"].get("Input Dims") for event in events if event.get("name") == "aten::sum"]


def test_a_profiler_that_is_running_keeps_its_events(warnings):
    with torch.profiler.profile() as mine:
        train(5, trace="2")
    assert sum(event.name == "aten::sum" for event in mine.events()) == 5
    assert not traces() and "skipped" in warnings()[0]


@pytest.mark.parametrize("first", range(5))
def test_a_scheduled_profiler_gets_its_steps_wherever_our_window_falls(first):
    with torch.profiler.profile(schedule=torch.profiler.schedule(wait=2, warmup=1, active=2, repeat=1)) as mine:
        train(6, lambda _: mine.step(), trace=f"{first}:{first + 2}")
    assert sum(event.name == "aten::sum" for event in mine.events()) == 2


def test_a_trace_that_would_never_close_is_cut_short_once(warnings):
    train(250, trace="always")
    assert traces() == ["trace-train-0-99.json"] and "at most 100 steps" in warnings()[0]


def test_a_window_on_a_step_that_never_comes_leaves_no_trace():
    with tp.Probe(output="run", trace="3") as probe:
        list(probe.steps(iter(range(3))))
    assert not traces()


def test_slow_steps_get_a_capped_number_of_windows():
    train(60, lambda step: time.sleep(0.8 * (step % 10 == 9)), trace="slow")
    assert len(traces()) == 3 and "trace-train-10-12.json" in traces()


def test_a_trigger_asks_a_live_job_for_a_trace():
    path = script(MODEL, during("time.sleep(0.02)"), UNEDITED.replace("(12)", "(20_000)"))
    assert "no training steps" in torchprobe("trigger", ".", code=2).stderr
    with running("-m", "torchprobe", "run", "--output=run", path):
        wait_until(lambda: len(rows("run")) > 20)
        assert "--capture triggered" in torchprobe("trigger", "run", "--capture", code=2).stderr
        first = int(torchprobe("trigger", "run").stdout.split(".")[0].split()[-1])
        assert wait_until(traces) == [f"trace-train-{first}-{first + 2}.json"]
