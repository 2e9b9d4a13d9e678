"""What changed between two runs, beyond their noise."""

from collections.abc import Iterator
from typing import Any

from torchprobe.analysis.run.columns import MEMORY
from torchprobe.analysis.run.figures import Figures, elapsed_ms, parts_of
from torchprobe.analysis.run.timing import MIN_STEADY_STEPS
from torchprobe.common.units import format_bytes, format_ms
from torchprobe.errors import InputError
from torchprobe.rundir.files import FORMAT

Change = dict[str, Any]

MIN_CHANGE_MS = 0.5
"""Two processes that run the same code differ by this much, whatever happens within each."""
MIN_CHANGE_BYTES = {"peak_bytes": 2**20, "allocated_bytes": 2**20, "reserved_bytes": 2**20, "rss_bytes": 64 * 2**20}
MIN_STEPS_OF_A_SIDE_STAGE = 20

_MEMORY_THAT_FAILS = ("peak_bytes", "rss_bytes")


def compare_runs(before: dict[str, Any], after: dict[str, Any], threshold_percent: float) -> dict[str, Any]:
    """Compare two run reports. Only step time and memory can be regressions: the phases explain them."""
    if not 0 <= threshold_percent < 1e9:
        raise InputError(f"the threshold must be a percentage such as 10, not {threshold_percent}.")
    main = before["main_stage"] or "train"
    for run in (before, after):
        if run["stages"].get(main, {}).get("steady_steps", 0) < MIN_STEADY_STEPS:
            raise InputError(f"{run['path']} has fewer than {MIN_STEADY_STEPS} {main} steps after warm-up to compare.")
    factor = 1 + threshold_percent / 100
    changes: list[Change] = []
    for stage, old in before["stages"].items():
        new = after["stages"].get(stage)
        if new and (stage == main or min(old["steady_steps"], new["steady_steps"]) >= MIN_STEPS_OF_A_SIDE_STAGE):
            changes += [{"stage": stage} | change for change in _stage_changes(old, new, factor)]
    changes += _memory_changes(_peaks(before), _peaks(after), factor)
    regressions = [change for change in changes if change["regression"]]
    return {
        "format": FORMAT,
        "input": "comparison",
        "before": before["path"],
        "after": after["path"],
        "threshold_percent": threshold_percent,
        "regression": bool(regressions),
        "findings": [_finding(change, changes) for change in _one_per_subject(regressions)],
        "notes": [
            f"The runs differ in {noun}: {before[key] or 'CPU'}, then {after[key] or 'CPU'}."
            for key, noun in (("device", "device"), ("world_size", "ranks"))
            if before[key] != after[key]
        ],
        "changes": changes,
    }


def _stage_changes(old: Figures, new: Figures, factor: float) -> Iterator[Change]:
    # The mean sees what the median cannot, such as a wait in every fourth step.
    for name, key in (("median", "p50"), ("mean", "mean")):
        verdict = _time_verdict(old["fifths_ms"][name], new["fifths_ms"][name], factor)
        yield _change(f"step, {name}", "ms", old["step_ms"][key], new["step_ms"][key], verdict, can_fail=True)
    old_parts, new_parts = parts_of(old), parts_of(new)
    absent = {"host_ms": 0, "device_ms": None, "fifths_ms": [0] * MIN_STEADY_STEPS}
    for name in {**old_parts, **new_parts}:
        was, now = old_parts.get(name, absent), new_parts.get(name, absent)
        verdict = _time_verdict(was["fifths_ms"], now["fifths_ms"], factor)
        yield _change(name, "ms", elapsed_ms(was), elapsed_ms(now), verdict) | {"phase": name}
    for key, was in old["throughput"].items():
        if key in new["throughput"] and key != "mfu":
            yield _change(key.removesuffix("_per_second"), "per_second", was, new["throughput"][key], None)


def _time_verdict(old: list[float], new: list[float], factor: float) -> str:
    def exceeds(fast: list[float], slow: list[float]) -> bool:
        return slow[2] > max(fast[2] * factor, fast[2] + MIN_CHANGE_MS)

    def clearly(fast: list[float], slow: list[float]) -> bool:
        # Noise only ever slows a run, so the best fifths are the truest. One bad fifth is forgiven.
        return slow[0] > max(fast[0] * factor, fast[-2])

    for verdict, fast, slow in (("worse", old, new), ("better", new, old)):
        if exceeds(fast, slow):
            return verdict if clearly(fast, slow) else "noise"
    return "same"


def _peaks(run: dict[str, Any]) -> dict[str, int]:
    return {key: max(stage["memory"].get(key, 0) for stage in run["stages"].values()) for key in MEMORY}


def _memory_changes(old: dict[str, int], new: dict[str, int], factor: float) -> Iterator[Change]:
    for key, name in MEMORY.items():
        low, high = sorted((old[key], new[key]))
        if low:
            changed = high > max(low * factor, low + MIN_CHANGE_BYTES[key])
            verdict = "same" if not changed else "worse" if new[key] > old[key] else "better"
            yield {"stage": None} | _change(name, "bytes", old[key], new[key], verdict, key in _MEMORY_THAT_FAILS)


def _change(name: str, unit: str, old: float, new: float, verdict: str | None, can_fail: bool = False) -> Change:
    return {
        "name": name,
        "unit": unit,
        "before": old,
        "after": new,
        "percent": (new / old - 1) * 100 if old else None,
        "verdict": verdict,
        "regression": can_fail and verdict == "worse",
    }


def _one_per_subject(regressions: list[Change]) -> list[Change]:
    subjects: dict[str, Change] = {}
    for change in regressions:
        subjects.setdefault(change["stage"] or change["name"], change)
    return list(subjects.values())


def _finding(change: Change, changes: list[Change]) -> dict[str, Any]:
    if change["unit"] == "bytes":
        sizes = f"{format_bytes(change['before'])} to {format_bytes(change['after'])}"
        return {"kind": "regression", "message": f"Memory ({change['name']}) rose from {sizes}."}
    times = f"{format_ms(change['before'])} to {format_ms(change['after'])}"
    found = {
        "kind": "regression",
        "message": f"The {change['stage']} step went from {times}.",
        "stage": change["stage"],
    }
    phases = [c for c in changes if c["stage"] == change["stage"] and "phase" in c and c["verdict"] == "worse"]
    if worst := max(phases, key=lambda phase: phase["after"] - phase["before"], default=None):
        found["message"] += f" The largest rise is in {worst['name']}: {format_ms(worst['after'] - worst['before'])}."
        found["phase"] = worst["name"]
    return found
