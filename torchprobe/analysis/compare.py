"""What changed between two runs, beyond their noise."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torchprobe.analysis.run.columns import MEMORY
from torchprobe.analysis.run.figures import Figures, elapsed_ms, parts_of
from torchprobe.analysis.run.timing import MIN_STEADY_STEPS
from torchprobe.common.frames import Frame
from torchprobe.common.units import format_bytes, format_ms
from torchprobe.errors import InputError
from torchprobe.rundir.files import FORMAT

Change = dict[str, Any]
Report = dict[str, Any]

MIN_CHANGE_MS = 0.5
"""Two processes that run the same code differ by this much in a step, whatever happens within each."""
MIN_CHANGE_BYTES = {"peak_bytes": 2**20, "allocated_bytes": 2**20, "reserved_bytes": 2**20, "rss_bytes": 64 * 2**20}
MIN_STEPS_OF_A_SIDE_STAGE = 20

_MEMORY_THAT_FAILS = ("peak_bytes", "rss_bytes")
_MODEL = ("forward", "backward", "optimizer")
_SAME_BATCH = 0.02  # a short last batch moves the mean by about this much


@dataclass(frozen=True)
class _Scale:
    """How the second run's steps are made comparable with the first's."""

    unit: str
    """What time is judged by: "sample", "token" or "step"."""
    before: float = 1
    after: float = 1
    """How many of that unit the whole job does in a step."""

    @property
    def ratio(self) -> float:
        return self.before / self.after


def compare_runs(before: Report, after: Report, threshold_percent: float) -> Report:
    """Total time, step time and memory can be regressions. The parts of the time explain them."""
    main = before["main_stage"] or "train"
    for run in (before, after):
        if run["stages"].get(main, {}).get("steady_steps", 0) < MIN_STEADY_STEPS or not run["per_step"]:
            raise InputError(f"{run['path']} has fewer than {MIN_STEADY_STEPS} {main} steps after warm-up to compare.")
    factor, scale = 1 + threshold_percent / 100, _scale(before, after)
    changes: list[Change] = []
    for stage, old in before["stages"].items():
        new = after["stages"].get(stage)
        if new and (stage == main or min(old["steady_steps"], new["steady_steps"]) >= MIN_STEPS_OF_A_SIDE_STAGE):
            ratio = scale.ratio if stage == main else _batch_ratio(old, new)
            changes += [{"stage": stage} | change for change in _stage_changes(old, new, factor, ratio)]
    steady = {change["verdict"] for change in changes if change["stage"] == main and change["name"].startswith("step")}
    totals = [{"stage": main} | change for change in _total_changes(before, after, factor, scale, steady)]
    if totals[0]["verdict"] == "better":  # slower steps have been paid for elsewhere
        changes = [change | {"regression": False} for change in changes]
    # A larger batch needs more memory, which is what its author chose.
    memory = _memory_changes(_peaks(before), _peaks(after), factor, can_fail=scale.ratio >= 1 - _SAME_BATCH)
    changes = [*totals, *changes, *memory]
    subjects: dict[str, Change] = {}
    for change in changes:
        if change["regression"]:
            subjects.setdefault(change["stage"] or change["name"], change)
    return {
        "format": FORMAT,
        "input": "comparison",
        "before": before["path"],
        "after": after["path"],
        "threshold_percent": threshold_percent,
        "judged_per": scale.unit,
        "regression": bool(subjects),
        "findings": [_finding(change, changes, before, after, scale) for change in subjects.values()],
        "notes": _notes(before, after, scale),
        "changes": changes,
    }


def _scale(before: Report, after: Report) -> _Scale:
    for key in ("samples", "tokens"):
        if all(run["per_step"].get(key, 0) >= 1 for run in (before, after)):
            return _Scale(key.removesuffix("s"), *(run["per_step"][key] * run["world_size"] for run in (before, after)))
    return _Scale("step")


def _batch_ratio(old: Figures, new: Figures) -> float:
    was, now = (stage["throughput"].get("samples_per_second", 0) * stage["step_ms"]["mean"] for stage in (old, new))
    return float(was / now) if was and now else 1


def _total_changes(before: Report, after: Report, factor: float, scale: _Scale, steady: set[str]) -> Iterator[Change]:
    """The total, and then each entry of the ledger. `steady` has the verdicts on the usual step."""
    old = before["per_step"]["ms"]
    new = {entry: ms * scale.ratio for entry, ms in after["per_step"]["ms"].items()}
    verdict = "same"
    for word, fast, slow in (("worse", old, new), ("better", new, old)):
        margin_ms = max(sum(fast.values()) * (factor - 1), MIN_CHANGE_MS)
        if sum(slow.values()) - sum(fast.values()) > margin_ms:
            # A busy spell adds to the model's time in some steps. It does not move the usual step or add a routine.
            outside_ms = sum(slow[entry] - fast[entry] for entry in slow if entry not in _MODEL)
            model_growth = max(sum(slow[e] for e in _MODEL) / max(sum(fast[e] for e in _MODEL), 1e-9), 1)
            outside_ms -= (model_growth - 1) * sum(fast[entry] for entry in fast if entry not in _MODEL)
            verdict = word if word in steady or outside_ms > margin_ms else "noise"
    was, now = (sum(ms.values()) / scale.before for ms in (old, new))
    yield _change(f"total per {scale.unit}", "ms", was, now, verdict, can_fail=True)
    for entry in old:
        if old[entry] or new[entry]:
            change = _change(
                f"{entry} per {scale.unit}", "ms", old[entry] / scale.before, new[entry] / scale.before, None
            )
            yield change | {"part": entry}


def _stage_changes(old: Figures, new: Figures, factor: float, ratio: float) -> Iterator[Change]:
    def verdict(was: list[float], now: list[float]) -> str:
        return _time_verdict(was, [ms * ratio for ms in now], factor)

    # The mean sees what the median cannot, such as a wait in every fourth step.
    for name, key in (("median", "p50"), ("mean", "mean")):
        judged = verdict(old["fifths_ms"][name], new["fifths_ms"][name])
        yield _change(f"step, {name}", "ms", old["step_ms"][key], new["step_ms"][key], judged, can_fail=True)
    old_parts, new_parts = parts_of(old), parts_of(new)
    absent = {"host_ms": 0, "device_ms": None, "fifths_ms": [0] * MIN_STEADY_STEPS}
    for name in {**old_parts, **new_parts}:
        was, now = old_parts.get(name, absent), new_parts.get(name, absent)
        judged = verdict(was["fifths_ms"], now["fifths_ms"])
        yield _change(name, "ms", elapsed_ms(was), elapsed_ms(now), judged) | {"phase": name}
    for key, rate in old["throughput"].items():
        if key in new["throughput"] and key != "mfu":
            yield _change(key.removesuffix("_per_second"), "per_second", rate, new["throughput"][key], None)


def _time_verdict(old: list[float], new: list[float], factor: float) -> str:
    """Each list has the figure in five stretches of its run, in ascending order."""

    def exceeds(fast: list[float], slow: list[float]) -> bool:
        return slow[2] > max(fast[2] * factor, fast[2] + MIN_CHANGE_MS)

    def clearly(fast: list[float], slow: list[float]) -> bool:
        # Noise only ever slows a run, so the best stretches are the truest. One bad stretch is forgiven.
        return slow[0] > max(fast[0] * factor, fast[-2])

    for verdict, fast, slow in (("worse", old, new), ("better", new, old)):
        if exceeds(fast, slow):
            return verdict if clearly(fast, slow) else "noise"
    return "same"


def _peaks(run: Report) -> dict[str, int]:
    return {key: max(stage["memory"].get(key, 0) for stage in run["stages"].values()) for key in MIN_CHANGE_BYTES}


def _memory_changes(old: dict[str, int], new: dict[str, int], factor: float, can_fail: bool) -> Iterator[Change]:
    for key, min_bytes in MIN_CHANGE_BYTES.items():
        low, high = sorted((old[key], new[key]))
        if low:
            verdict = (
                "same" if high <= max(low * factor, low + min_bytes) else "worse" if new[key] > old[key] else "better"
            )
            fails = can_fail and key in _MEMORY_THAT_FAILS
            yield {"stage": None} | _change(MEMORY[key], "bytes", old[key], new[key], verdict, fails)


def _change(name: str, unit: str, old: float, new: float, verdict: str | None, can_fail: bool = False) -> Change:
    return {
        "name": name,
        "unit": unit,
        "before": old,
        "after": new,
        "percent": (new / old - 1) * 100 if old >= 1e-9 else None,
        "verdict": verdict,
        "regression": can_fail and verdict == "worse",
    }


def _finding(change: Change, changes: list[Change], before: Report, after: Report, scale: _Scale) -> dict[str, Any]:
    if change["unit"] == "bytes":
        sizes = f"{format_bytes(change['before'])} to {format_bytes(change['after'])}"
        return {"kind": "regression", "message": f"Memory ({change['name']}) rose from {sizes}."}
    is_total = change is changes[0]
    subject = f"The total time per {scale.unit}" if is_total else f"The {change['stage']} step"
    message = f"{subject} went from {format_ms(change['before'])} to {format_ms(change['after'])}."
    found = {"kind": "regression", "stage": change["stage"]}
    key = "part" if is_total else "phase"
    parts = [own for own in changes if own["stage"] == change["stage"] and key in own and own["verdict"] != "same"]
    if worst := max(parts, key=lambda part: part["after"] - part["before"], default=None):
        message += f" The largest rise is in {worst[key]}: {format_ms(worst['after'] - worst['before'])}."
        found |= {"part": worst[key], "phase": worst[key]}
        if change["stage"] == changes[0]["stage"] and (line := _line_that_grew(before, after, worst[key], scale)):
            message += f" The line that grew is {Frame(line['file'], line['line'], '').short_name}."
            found |= {name: line[name] for name in ("file", "line", "function", "source") if name in line}
    return found | {"message": message}


def _line_that_grew(before: Report, after: Report, part: str, scale: _Scale) -> dict[str, Any] | None:
    """Edits move lines, so the function that grew is found first, and then its line with the least to match it."""
    if not before["lines"]:
        return None
    growth: dict[tuple[Any, ...], float] = defaultdict(float)
    own_lines = []
    for run, sign in ((before, -1), (after, scale.ratio)):
        own_lines = [line for line in run["lines"] if line.get("pause", line["phase"]) == part.replace("gap", "other")]
        for line in own_lines:
            for key in ((line["function"],), (line["function"], line["line"])):
                growth[key] += sign * line["seconds"] / run["per_step"]["steps"]
    return max(
        own_lines, key=lambda own: (growth[own["function"],], growth[own["function"], own["line"]]), default=None
    )


def _notes(before: Report, after: Report, scale: _Scale) -> list[str]:
    notes = [
        f"The runs differ in {noun}: {before[key] or 'CPU'}, then {after[key] or 'CPU'}."
        for key, noun in (("device", "device"), ("world_size", "ranks"))
        if before[key] != after[key]
    ]
    if abs(scale.ratio - 1) > _SAME_BATCH:
        notes.append(
            f"A step has {scale.before:,.0f} {scale.unit}s, then {scale.after:,.0f}. Verdicts are per {scale.unit}."
        )
    for run in (before, after):
        if scale.unit == "step" and "samples" not in run["per_step"]:
            notes.append(f"{run['path']} has no count of samples, so time is judged per step.")
        if not run["lines"]:
            notes.append(f"{run['path']} has no samples of lines, as in older runs, so no line can be named.")
    return notes
