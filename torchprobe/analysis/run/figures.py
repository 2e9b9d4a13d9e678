"""The numbers that a report states for a stage: first for each rank, then for the job."""

from collections.abc import Callable, Iterable
from statistics import median
from typing import Any

import numpy as np

from .columns import COUNTS, EVENTS, GAP, MEMORY, PARTS, Array, SpanTotal, span_slot
from .finding import BLAME_ORDER
from .records import Row
from .timing import Timing, block_means, blocks, thinned

Figures = dict[str, Any]

WORST_STEPS = 10


def rank_figures(timing: Timing, about: Row, rank: int) -> Figures:
    steps, steady = timing.steps, timing.steady
    past_warm_up = timing.timed & ~timing.warm_up & ~steps.had("window") & ~steps.had("watched")
    times = timing.total[past_warm_up | steady]
    pace, sample = timing.pace, timing.sample
    percentiles = np.quantile(times, (0.5, 0.9, 0.99)).tolist()
    phases = {
        name: {
            "host_ms": _median(timing.host[part][sample]),
            "device_ms": float(timing.usual[part]) if timing.on_device else None,
            "queue_ms": _queue_ms(timing, name),
            "fifths_ms": _fifths(timing.elapsed[part][sample]),
        }
        for part, name in enumerate(PARTS)
        if timing.ran(part)
    }
    return {
        "rank": rank,
        "steps": len(steps),
        "steady_steps": int(steady.sum()),
        "first_step": int(steps["step"].min()),
        "last_step": int(steps["step"].max()),
        "seconds": float(timing.host.sum()) / 1e3,
        "step_ms": dict(zip(("p50", "p90", "p99"), percentiles, strict=True))
        | {"mean": _median(block_means(pace)), "max": float(times.max())},
        "fifths_ms": {"median": _fifths(timing.total[sample]), "mean": sorted(block_means(pace).tolist())},
        "gap": phases.pop(PARTS[GAP]),
        "phases": phases,
        "throughput": _throughput(timing, pace, about["peak_flops"]),
        "memory": {name: int(np.nanmax(steps.columns[name])) for name in MEMORY if _is_known(steps.columns.get(name))},
        "probe_ms": _probe_ms(timing, about["span_ns"] or 0),
        "window_steps": int(steps.had("window").sum()),
        "worst_steps": _worst_steps(timing, rank),
    }


def _is_known(column: Array | None) -> bool:
    return column is not None and not np.isnan(column).all()


def _median(values: Array) -> float:
    return float(np.median(thinned(values)))


def _queue_ms(timing: Timing, phase: str) -> float | None:
    if (column := timing.steps.columns.get(f"queue_ns.{phase}")) is None:
        return None
    queued = column[timing.sample]
    return _median(known) / 1e6 if len(known := queued[~np.isnan(queued)]) else None


def _fifths(values: Array) -> list[float]:
    """The median of each fifth of the run, in ascending order: how far the figure wanders within one run."""
    return sorted(map(_median, blocks(values)))


def _throughput(timing: Timing, pace: Array, peak_flops: float | None) -> Figures:
    seconds = np.maximum(block_means(pace), 1e-6) / 1e3
    rates = {
        f"{name}_per_second": _median(block_means(timing.steps[name][timing.steady]) / seconds)
        for name in COUNTS
        if name in timing.steps.columns
    }
    if peak_flops and "flops_per_second" in rates:
        rates["mfu"] = rates["flops_per_second"] / peak_flops
    return rates


def _probe_ms(timing: Timing, span_ns: float) -> float:
    """The Probe's cost in a steady step: what it measured of itself, and its spans at their measured price."""
    spans_a_step = sum(span.count for span in timing.steps.spans.values()) / len(timing.steps)
    # A window's closing is booked to the row after it.
    own_ns = np.where(np.roll(timing.steps.had("window"), 1), 0, timing.steps["probe_ns"])[timing.steady]
    return (_median(block_means(own_ns)) + spans_a_step * span_ns) / 1e6


def _worst_steps(timing: Timing, rank: int) -> list[Figures]:
    total, columns = timing.total * timing.timed, timing.steps.columns
    count = min(WORST_STEPS, int(timing.timed.sum()))
    usual = timing.usual
    worst = []
    for at in np.argpartition(total, -count)[-count:]:
        events = [name for name in EVENTS if f"events.{name}" in columns and columns[f"events.{name}"][at] > 0]
        if "gc_ns" in events and columns["events.gc_ns"][at] / 1e6 < total[at] / 10:
            events.remove("gc_ns")
        part = int((timing.elapsed[:, at] - usual).argmax())
        worst.append(
            {
                "step": int(columns["step"][at]),
                "rank": rank,
                "ms": float(total[at]),
                "part": PARTS[part],
                "part_ms": float(timing.elapsed[part, at]),
                "events": ["warm_up"] * bool(timing.warm_up[at]) + [name.removesuffix("_ns") for name in events],
            }
        )
    return worst


def job_figures(ranks: list[Figures], spans: dict[str, SpanTotal]) -> Figures:
    """Times are the median rank's, counts and memory the largest, and throughput the sum."""

    def each(key: str) -> list[Any]:
        return [rank[key] for rank in ranks]

    step_ms = _merged(each("step_ms"), median) | {"max": max(times["max"] for times in each("step_ms"))}
    throughput = _merged(each("throughput"), sum)
    if "mfu" in throughput:
        throughput["mfu"] /= sum("mfu" in rates for rates in each("throughput"))
    phases = _merged(each("phases"), median)
    probe_ms = median(each("probe_ms"))
    return {
        **{key: max(each(key)) for key in ("steps", "steady_steps", "window_steps", "last_step", "seconds")},
        "first_step": min(each("first_step")),
        "step_ms": step_ms,
        "fifths_ms": _merged(each("fifths_ms"), median),
        "phases": {name: phases[name] for name in PARTS if name in phases},
        "gap": _merged(each("gap"), median),
        "spans": span_figures(spans),
        "throughput": throughput,
        "memory": _merged(each("memory"), max),
        "probe": {"ms_per_step": probe_ms, "share": probe_ms / max(step_ms["mean"] + probe_ms, 1e-6)},
        "worst_steps": _worst_of_job(step for steps in each("worst_steps") for step in steps),
        "ranks": [
            {"rank": rank["rank"], "steps": rank["steps"], "step_ms": rank["step_ms"]["p50"]}
            | {"parts_ms": {name: elapsed_ms(part) for name, part in parts_of(rank).items()}}
            for rank in ranks
        ],
    }


def parts_of(stage: Figures) -> dict[str, Figures]:
    return {**stage["phases"], PARTS[GAP]: stage["gap"]}


def elapsed_ms(part: Figures) -> float:
    return float(part["host_ms"] if part["device_ms"] is None else part["device_ms"])


def _merged(values: list[Any], combine: Callable[[list[Any]], Any]) -> Any:
    """Combine figures of one shape leaf by leaf, leaving out the ranks that lack one."""
    present = [value for value in values if value is not None]
    if not present:
        return None
    if isinstance(present[0], dict):
        keys = dict.fromkeys(key for value in present for key in value)
        return {key: _merged([value.get(key) for value in present], combine) for key in keys}
    if isinstance(present[0], list):
        longest = max(map(len, present))
        return [combine(list(column)) for column in zip(*(v for v in present if len(v) == longest), strict=True)]
    return combine(present)


def _worst_of_job(candidates: Iterable[Figures]) -> list[Figures]:
    by_step: dict[int, list[Figures]] = {}
    for candidate in candidates:
        by_step.setdefault(candidate["step"], []).append(candidate)
    worst = []
    for rivals in by_step.values():
        # A step is as long on the ranks that wait as on the one that they wait for.
        longest = max(rival["ms"] for rival in rivals)
        close = (rival for rival in rivals if rival["ms"] >= 0.8 * longest)
        worst.append(min(close, key=lambda rival: (BLAME_ORDER.index(PARTS.index(rival["part"])), -rival["ms"])))
    return sorted(worst, key=lambda step: -step["ms"])[:WORST_STEPS]


def keep_largest_spans(job: dict[str, SpanTotal], rank: dict[str, SpanTotal]) -> None:
    """Spans are given per rank, like steps: each as on the rank that ran it most, and then longest."""
    for name, total in rank.items():
        slot = span_slot(job, name)
        if (total.count, total.total_ns) > (slot.count, slot.total_ns):
            vars(slot).update(vars(total))


def span_figures(spans: dict[str, SpanTotal]) -> Figures:
    return {
        name: {
            "count": min(int(span.count), 2**62),
            "total_ms": span.total_ns / 1e6,
            "mean_ms": span.total_ns / 1e6 / span.count,
            "worst_ms": span.worst_ns / 1e6,
            "worst_step": span.worst_step,
        }
        for name, span in sorted(spans.items(), key=lambda entry: -entry[1].total_ns)
        if span.count >= 1
    }
