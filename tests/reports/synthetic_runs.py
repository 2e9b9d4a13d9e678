"""Run directories with known contents, and the commands that read them, called in this process."""

import contextlib
import io
import json
import random
from pathlib import Path

from torchprobe.report import commands

USUAL = {"data": 1, "forward": 10, "backward": 20, "optimizer": 3, "other": 0.5, "gap": 0.01}


def steps(count=100, seed=0, noise=0.05, stage="train", first=0, **usual):
    """Steps as dicts of milliseconds for each part. A part that is None does not run."""
    jitter = random.Random(seed).lognormvariate
    parts = {name: ms for name, ms in (USUAL | usual).items() if ms is not None}
    return [
        {"stage": stage, "step": number, **{name: ms * jitter(0, noise) for name, ms in parts.items()}}
        for number in range(first, first + count)
    ]


def synchronised(ranks, waits_in="backward"):
    """Make every rank wait for the slowest at a collective in `waits_in`, as DDP does."""
    order = ["gap", "data", "other", "forward", "backward", "optimizer"]
    before, after = order[: order.index(waits_in) + 1], order[order.index(waits_in) + 1 :]
    late = [0] * len(ranks)
    for together in zip(*([step for step in rank if step["stage"] == "train"] for rank in ranks), strict=True):
        arrivals = [
            behind + step.get("probe", 0) + sum(step.get(part, 0) for part in before)
            for behind, step in zip(late, together, strict=True)
        ]
        for step, arrival in zip(together, arrivals, strict=True):
            step[waits_in] += max(arrivals) - arrival
        late = [sum(step.get(part, 0) for part in after) for step in together]
    return ranks


def write_run(*ranks, name="run", attempt=0, start_us=None, **about):
    """A step may also have `device` (milliseconds by part), `probe` (milliseconds) and any key of the format."""
    start_us = start_us or 1_700_000_000_000_000 + attempt * 10**10
    for rank, own in enumerate(ranks):
        folder = Path(name, f"rank{rank}")
        folder.mkdir(parents=True, exist_ok=True)
        facts = {"format": 1, "rank": rank, "world_size": len(ranks), "host": "node", "span_ns": 500} | about
        (folder / f"attempt.{attempt}.json").write_text(json.dumps(facts))
        rows, device_rows, clock_ns = [], [], start_us * 1000
        for step in own:
            rest = dict(step)
            ns = {part: round(rest.pop(part) * 1e6) for part in (*USUAL, "probe") if part in rest}
            gap, probe, other = (ns.pop(part, 0) for part in ("gap", "probe", "other"))
            duration = sum(ns.values()) + other
            clock_ns += gap + probe
            if device := rest.pop("device", None):
                device_ns = {part: round(ms * 1e6) for part, ms in device.items()}
                device_rows.append({"format": 1, "stage": step["stage"], "step": step["step"], "device_ns": device_ns})
            spans = {phase: [1, elapsed] for phase, elapsed in ns.items()} | rest.pop("spans", {})
            times = {"start_us": clock_ns // 1000, "duration_ns": duration, "gap_ns": gap, "probe_ns": probe}
            rows.append({"format": 1, **times, "host_ns": ns, "spans": spans, **rest})
            clock_ns += duration
        for table, content in (("steps", rows), ("device", device_rows)):
            if content or table == "steps":
                (folder / f"{table}.{attempt}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in content))
    return Path(name)


def write_samples(run, stacks, samples, rank=0):
    """`stacks` are lists of (file, line, function), outermost first. A sample is (at_us, phase, stack, ms)."""
    frames = list(dict.fromkeys(frame for stack in stacks for frame in stack))
    numbered = {
        "frames": dict(enumerate(frames)),
        "stacks": {n: list(map(frames.index, s)) for n, s in enumerate(stacks)},
    }
    at_us, phases, numbers, lengths = zip(*samples, strict=True)
    places = list(dict.fromkeys(phases))
    row = {
        "start_us": at_us[0],
        "places": [["train", phase] for phase in places],
        "after_us": [us - at_us[0] for us in at_us],
        "weight_us": [ms * 1000 for ms in lengths],
        "cpu_percent": [100] * len(samples),
        "stack": numbers,
        "place": list(map(places.index, phases)),
        "flags": [0] * len(samples),
        "workers_us": {0: 5},
    }
    for table, content in (("stacks", numbered), ("samples", row)):
        (run / f"rank{rank}/{table}.0.jsonl").write_text(json.dumps({"format": 1} | content) + "\n")
    return run


def sampled_run(stacks, count=50, name="run", **usual):
    """A run with one sample in the `other` of each step, which takes the `stacks` in turn."""
    run = write_run(steps(count, noise=0, **usual), name=name)
    starts = [json.loads(line)["start_us"] for line in (run / "rank0/steps.0.jsonl").read_text().splitlines()]
    return write_samples(run, stacks, [(us + 1, None, n % len(stacks), 10) for n, us in enumerate(starts)])


def _printed(command, *args):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        result = command(*args)
    return result, out.getvalue()


def report_text(path, html=None):
    return _printed(commands.report, Path(path), False, html and Path(html))[1]


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def report_json(path):
    return json.loads(_printed(commands.report, Path(path), True, None)[1], parse_constant=_refuse)


def compared(before, after, threshold=10, as_json=True):
    regression, out = _printed(commands.compare, Path(before), Path(after), threshold, as_json)
    return regression, json.loads(out, parse_constant=_refuse) if as_json else out


def findings(*ranks, **about):
    return report_json(write_run(*ranks, **about))["findings"]


def gist(found, *keys):
    return [(finding["kind"], *(finding.get(key) for key in keys)) for finding in found]
