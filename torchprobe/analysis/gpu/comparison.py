"""What changed between two captures or traces."""

from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from torchprobe.common.units import format_ns, printable
from torchprobe.rundir.files import FORMAT

from .account import IDLE, PARTS
from .blocks import OnRead
from .host import Host
from .known_names import STEP, short_kernel_name
from .model import Recording
from .reading import read_recording
from .steps import find_steps
from .summary import all_steps, hosts_and_accounts, within_steps
from .totals import kernel_totals, operator_totals, range_totals

MIN_SHARE_OF_A_CHANGE = 0.005
"""Of a step, or of the whole. Thousands of short operators differ by more than the threshold in any two runs."""
SAME_WORK_TOLERANCE = 0.05
MAX_NAME_IN_A_MESSAGE = 100

Change = dict[str, Any]
_Key = tuple[str, str, str]
"""What a figure is of ("range", "operator" or "kernel"), its name, and where its time is spent ("host" or "gpu")."""


@dataclass
class _Side:
    """One input's figures: for one step of one process where there are steps, and else in all. Parts are of one GPU."""

    path: Path
    kind: str
    gpus: set[str]
    notes: list[str]
    steps: int
    step_ns: list[int]
    """Of every step on every GPU."""
    whole_ns: float
    parts_ns: dict[str, float]
    counts_and_ns: dict[_Key, tuple[float, float]]


def compare_captures(before: Path, after: Path, threshold_percent: float, on_read: OnRead | None = None) -> Change:
    recordings = [read_recording(path, on_read) for path in (before, after)]
    without_steps = [str(one.path) for one in recordings if not _has_steps(one)]
    by_step, factor = not without_steps, 1 + threshold_percent / 100
    old, new = (_side(one, by_step) for one in recordings)
    notes = [f"{side.path}: {note}" for side in (old, new) for note in side.notes]
    notes += _differences(old, new)

    work_ratio = _work_ratio(old, new)
    comparable = by_step or abs(work_ratio - 1) <= SAME_WORK_TOLERANCE
    if not by_step:
        which = "Neither input has steps" if len(without_steps) > 1 else f"{without_steps[0]} has no steps"
        notes.append(f"{which}, so totals are compared. Ranges named `step` or `ProfilerStep#N` mark steps.")
    if not comparable:
        notes.append(
            f"The second input has {work_ratio:.2f} times as many calls of the same kernels or operators, so the two "
            "cover different amounts of work. The totals cannot show a regression, but the time of each call can."
        )
    whole = _change("step" if by_step else "span", "", "", old.whole_ns, new.whole_ns)
    whole["verdict"] = _verdict_on_the_whole(old, new, factor) if comparable else None
    whole["regression"] = whole["verdict"] == "worse"
    floor_ns = max(old.whole_ns, new.whole_ns) * MIN_SHARE_OF_A_CHANGE
    parts = [_change("part", part, "gpu", old.parts_ns[part], new.parts_ns[part]) for part in PARTS]
    for part in parts:
        part["verdict"] = _verdict(part["before"], part["after"], factor, floor_ns) if comparable else None
    parts = [part for part in parts if part["before"] or part["after"]]
    named = _named(old, new, factor, floor_ns, comparable)
    return {
        "format": FORMAT,
        "input": "comparison",
        "before": str(before),
        "after": str(after),
        "by": "step" if by_step else "total",
        "steps": [old.steps, new.steps] if by_step else None,
        "threshold_percent": threshold_percent,
        "regression": whole["regression"],
        "findings": [_finding(whole, parts, named)] if whole["regression"] else [],
        "notes": notes,
        "changes": [whole, *parts, *named],
    }


def _has_steps(recording: Recording) -> bool:
    """A process that used no GPU, such as a loader's worker, does not count where another did."""
    working = [process for process in recording.processes if len(process.work)] or recording.processes
    return any(len(find_steps(process, recording.names)) for process in working)


def _side(recording: Recording, by_step: bool) -> _Side:
    hosts, accounts = hosts_and_accounts(recording)
    steps = all_steps(hosts, accounts) if by_step else []
    step_ns = [step["duration_ns"] for step in steps]
    if by_step:
        whole_ns = median(step_ns)
        parts_ns = {part: sum(step.get(f"{part}_ns", 0) for step in steps) / len(steps) for part in PARTS}
        counts_and_ns = _by_name(within_steps(recording), divisor=sum(len(host.steps) for host in hosts))
    else:
        on_the_host = [end - start for start, end in (process.host_span() for process in recording.processes)]
        whole_ns = max([account.span_ns for account in accounts] or on_the_host, default=0)
        parts_ns = {part: sum(own.parts[part].total for own in accounts) / (len(accounts) or 1) for part in PARTS}
        counts_and_ns = _by_name(recording, divisor=1)
    gpus, step_count = {account.gpu.name for account in accounts}, len({step["step"] for step in steps})
    notes = [] if recording.is_whole else recording.notes
    return _Side(recording.path, recording.kind, gpus, notes, step_count, step_ns, whole_ns, parts_ns, counts_and_ns)


def _by_name(recording: Recording, divisor: int) -> dict[_Key, tuple[float, float]]:
    figures: dict[_Key, tuple[float, float]] = {}

    def add(key: _Key, count: int, time_ns: int) -> None:
        old_count, old_ns = figures.get(key, (0, 0))
        figures[key] = old_count + count / divisor, old_ns + time_ns / divisor

    names, processes = recording.names, recording.processes
    operators = operator_totals([Host(process, recording) for process in processes], names)
    operator_names = {entry["name"] for entry in operators}
    ranges = [entry for entry in range_totals(processes, names) if entry["name"] not in operator_names]
    for what, entries, host_key in (("range", ranges, "host_ns"), ("operator", operators, "self_ns")):
        for entry in entries:
            if not STEP.match(entry["name"]):
                add((what, entry["name"], "host"), entry["count"], entry[host_key])
                add((what, entry["name"], "gpu"), entry["count"], entry["kernel_ns"])
    for entry in kernel_totals(processes, names):
        add(("kernel", entry["name"], "gpu"), entry["count"], entry["kernel_ns"])
    return figures


def _differences(old: _Side, new: _Side) -> list[str]:
    notes = []
    if old.kind != new.kind:
        notes.append(
            "One input is a capture and the other a trace. They name kernels differently, and cost differently."
        )
    if bool(old.gpus) != bool(new.gpus):
        notes.append(f"Only {(old if old.gpus else new).path} has GPU work.")
    elif old.gpus != new.gpus and "" not in old.gpus | new.gpus:
        notes.append(f"The GPUs differ: {', '.join(sorted(old.gpus))}, then {', '.join(sorted(new.gpus))}.")
    return notes


def _work_ratio(old: _Side, new: _Side) -> float:
    """How many times as often the second input calls what both have. A change to the code moves few of the ratios."""
    shared = old.counts_and_ns.keys() & new.counts_and_ns.keys()
    return median([new.counts_and_ns[key][0] / old.counts_and_ns[key][0] for key in shared] or [1])


def _verdict(old: float, new: float, factor: float, floor: float = 0) -> str:
    if new > max(old * factor, old + floor):
        return "worse"
    return "better" if old > max(new * factor, new + floor) else "same"


def _verdict_on_the_whole(old: _Side, new: _Side, factor: float) -> str:
    verdict = _verdict(old.whole_ns, new.whole_ns, factor)
    fast, slow = (old, new) if verdict == "worse" else (new, old)
    # The medians count as different only if each lies outside the middle half of the other input's steps.
    if verdict != "same" and slow.step_ns:
        low, high = sorted(slow.step_ns)[len(slow.step_ns) // 4], sorted(fast.step_ns)[-1 - len(fast.step_ns) // 4]
        return verdict if low > fast.whole_ns and high < slow.whole_ns else "noise"
    return verdict


def _change(what: str, name: str, spent_on: str, old: float, new: float) -> Change:
    return {
        "what": what,
        "name": name or what,
        "spent_on": spent_on or None,
        "unit": "ns",
        "before": old,
        "after": new,
        "percent": (new / old - 1) * 100 if old else None,
        "regression": False,
    }


def _named(old: _Side, new: _Side, factor: float, floor_ns: float, comparable: bool) -> list[Change]:
    """The ranges, operators and kernels that changed, came or went, the largest difference first."""
    changes = []
    for key in {**old.counts_and_ns, **new.counts_and_ns}:
        (old_count, old_ns), (new_count, new_ns) = (side.counts_and_ns.get(key, (0, 0)) for side in (old, new))
        if old_count and new_count:
            verdict = _verdict(old_ns, new_ns, factor, floor_ns)
            if not comparable:
                by_count = verdict if verdict == "same" else "more_calls" if new_count > old_count else "fewer_calls"
                verdict = _verdict(old_ns, new_ns * old_count / new_count, factor, floor_ns)
                verdict = by_count if verdict == "same" else verdict
        else:
            verdict = "new" if new_count else "gone"
        if verdict != "same" and (old_ns or new_ns):
            counts = {"count_before": old_count, "count_after": new_count, "verdict": verdict}
            changes.append(_change(*key, old_ns, new_ns) | counts)
    return sorted(changes, key=lambda change: -abs(change["after"] - change["before"]))


def _finding(whole: Change, parts: list[Change], named: list[Change]) -> dict[str, Any]:
    def rise(change: Change) -> float:
        return float(change["after"] - change["before"])

    subject = "The step" if whole["what"] == "step" else "The same work"
    message = f"{subject} went from {format_ns(whole['before'])} to {format_ns(whole['after'])}."
    part = max(parts, key=rise, default=None)
    if part and rise(part) > 0:
        message += f" On the GPU, {part['name'].replace('_', ' ')} time rose most, by {format_ns(rise(part))}."
    # When the GPU is busier, the host's time rises too, but only because it waits.
    spent_on = "gpu" if part and part["name"] != IDLE else "host"
    for what in ("range", "operator", "kernel"):
        rises = [c for c in named if (c["what"], c["spent_on"]) == (what, spent_on) and rise(c) > 0]
        if worst := max(rises, key=rise, default=None):
            name = printable(
                short_kernel_name(worst["name"]) if what == "kernel" else worst["name"], MAX_NAME_IN_A_MESSAGE
            )
            message += f" The {what} that rose most is {name}, by {format_ns(rise(worst))}."
    return {"kind": "regression", "message": message}
