"""Sums by name, over all processes: ranges, operators, lines, kernels and copies."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from .host import Host, place_keys
from .intervals import NOTHING, Array, Tally, groups, without_overlap
from .model import DIRECTIONS, KERNEL, NO_NAME, PAGEABLE, PINNED, Names, Process, Recording, Work

SHAPES_OF_AN_OPERATOR = 5
TOP_LINES = 50

Figures = dict[str, Any]


def _launched_kernels(process: Process) -> Array:
    return np.flatnonzero((process.work.kind == KERNEL) & (process.work.call != NOTHING))


def _first_counted(label: Array, first: Array, after: Array) -> tuple[Array, Array]:
    """Cuts slices of one array so that those of one label do not overlap. Different labels leave each other alone."""
    shift = label * (int(after.max(initial=0)) + 1)
    first, after = first + shift, after + shift
    order, cut_first, cut_after = without_overlap(first, after)
    first[order], after[order] = cut_first, cut_after
    return first - shift, after - shift


def _kernels_within(label: Array, start: Array, end: Array, launched: Array, duration: Array) -> tuple[Array, Array]:
    """The number and time of the kernels launched in each interval. Intervals of one label count a kernel once."""
    # In order of launch, the kernels of an interval are one slice.
    order = np.argsort(launched, kind="stable")
    launched, time_before = launched[order], np.concatenate([[0], duration[order].cumsum()])
    first, after = _first_counted(label, np.searchsorted(launched, start), np.searchsorted(launched, end, side="right"))
    return after - first, time_before[after] - time_before[first]


def _time_counted_once(label: Array, start: Array, end: Array) -> Array:
    """The length of each interval, less what another of its label covers, as when an operator calls itself."""
    moments = np.sort(np.concatenate([start, end]))
    first, after = _first_counted(label, np.searchsorted(moments, start), np.searchsorted(moments, end))
    return np.asarray(moments[after] - moments[first])


def range_totals(processes: Sequence[Process], names: Names) -> list[Figures]:
    """A kernel counts towards the ranges that were open, on any thread of its process, when it was launched."""
    tally = Tally()
    for process in processes:
        ranges, work, kernels = process.ranges, process.work, _launched_kernels(process)
        _, label = np.unique(ranges.domain << 32 | ranges.name, return_inverse=True)
        within = _kernels_within(label, ranges.start, ranges.end, work.launched[kernels], work.duration[kernels])
        tally.add([ranges.name, ranges.domain], *within, ranges.duration)
    figures = [
        {"name": names[name], "domain": names[domain]}
        | dict(zip(("count", "kernels", "kernel_ns", "host_ns"), sums, strict=True))
        for (name, domain), sums in tally.items()
    ]
    return sorted(figures, key=lambda entry: (-entry["kernel_ns"], -entry["host_ns"]))


def operator_totals(hosts: Sequence[Host], names: Names) -> list[Figures]:
    """An operator's own time and kernels leave out those of the operators that it calls."""
    tally = Tally()
    for host in hosts:
        tally.add([host.process.operators.name, host.process.operators.shapes], *_operator_columns(host))
    keys = ("count", "self_ns", "total_ns", "kernels", "kernel_ns", "total_kernel_ns")
    by_name: dict[int, dict[int, Figures]] = defaultdict(dict)
    for (name, shapes), sums in tally.items():
        by_name[name][shapes] = dict(zip(keys, sums, strict=True))

    def largest_first(entries: list[Figures]) -> list[Figures]:
        return sorted(entries, key=lambda entry: (-entry["kernel_ns"], -entry["self_ns"]))

    operators = []
    for name, by_shapes in by_name.items():
        shaped = [{"shapes": names[shapes]} | entry for shapes, entry in by_shapes.items() if shapes != NO_NAME]
        summed = {key: sum(entry[key] for entry in by_shapes.values()) for key in keys}
        operators.append({"name": names[name], **summed, "shapes": largest_first(shaped)[:SHAPES_OF_AN_OPERATOR]})
    return largest_first(operators)


def _operator_columns(host: Host) -> list[Array]:
    process, operators = host.process, host.process.operators
    rows = _launched_kernels(process) if len(operators) else np.zeros(0, np.int64)
    thread, launched, duration = (
        process.launching_thread[rows],
        process.work.launched[rows],
        process.work.duration[rows],
    )
    total_ns, total_kernel_ns = np.zeros((2, len(operators)), np.int64)
    kernels_of = dict(groups(thread))
    for key, own in groups(operators.thread):
        name, start, end = operators.name[own], operators.start[own], operators.end[own]
        total_ns[own] = _time_counted_once(name, start, end)
        if (kernels := kernels_of.get(key)) is not None:
            total_kernel_ns[own] = _kernels_within(name, start, end - 1, launched[kernels], duration[kernels])[1]
    own_kernels, own_kernel_ns = np.zeros((2, len(operators) + 1), np.int64)  # NOTHING is the last position
    launcher = host.operators.row_at(thread, launched)
    np.add.at(own_kernels, launcher, 1)
    np.add.at(own_kernel_ns, launcher, duration)
    return [host.operators.own_time(), total_ns, own_kernels[:-1], own_kernel_ns[:-1], total_kernel_ns]


def line_totals(hosts: Sequence[Host], recording: Recording) -> list[Figures]:
    """The user's lines by the main thread's time in them, without the time in other lines that they call."""
    tally = Tally()
    for host in hosts:
        lines = host.process.lines
        on_main = lines.thread == host.main_thread
        tally.add([lines.name[on_main]], host.lines.own_time()[on_main])
    longest = sorted(tally.items(), key=lambda item: -item[1][1])[:TOP_LINES]
    return [
        place_keys(recording, NO_NAME, NO_NAME, NO_NAME, line) | {"host_ns": time} for (line,), (_, time) in longest
    ]


def kernel_totals(processes: Sequence[Process], names: Names) -> list[Figures]:
    tally = Tally()
    for process in processes:
        is_kernel = process.work.kind == KERNEL
        tally.add([process.work.name[is_kernel]], process.work.duration[is_kernel])
    figures: list[Figures] = [
        {"name": names[name] or "(unnamed)", "count": count, "kernel_ns": kernel_ns}
        for (name,), (count, kernel_ns) in tally.items()
    ]
    return sorted(figures, key=lambda entry: -entry["kernel_ns"])


def copy_totals(tables: Sequence[Work]) -> list[Figures]:
    tally = Tally()
    for work in tables:
        copies = work.take(np.isin(work.kind, list(DIRECTIONS)))
        by_memory = (copies.duration * (copies.host_memory == memory) for memory in (PAGEABLE, PINNED))
        tally.add([copies.kind], copies.bytes, copies.duration, *by_memory)
    return [
        {
            "direction": DIRECTIONS[kind],
            "count": count,
            "bytes": size,
            "copy_ns": copy_ns,
            "bytes_per_second": size * 1e9 / copy_ns if size > 0 and copy_ns > 0 else None,
            "pageable_ns": pageable_ns,
            "pinned_ns": pinned_ns,
        }
        for (kind,), (count, size, copy_ns, pageable_ns, pinned_ns) in sorted(tally.items())
    ]
