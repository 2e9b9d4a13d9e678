"""The tables of the report on a capture or trace."""

from typing import Any

from torchprobe.analysis.gpu.host import describe_line
from torchprobe.analysis.gpu.known_names import STEP, short_kernel_name
from torchprobe.common.units import counted, format_bytes, format_ns, format_share

from .gpu_words import CAUSES, PARTS
from .sections import Table, left_out

MAX_DEVICES = 16
PLACES_OF_A_CAUSE = 3
MIN_SHARE_SHOWN = 0.001
"""Of the span. Smaller waits are left to --json."""

Report = dict[str, Any]

_PLACE_HEADERS = ("call", "operator", "line", "range")


def setting(report: Report) -> str:
    steps = len({step["step"] for step in report["steps"]})
    ranks = len({device["rank"] for device in report["devices"]})
    parts = sorted({device["name"] for device in report["devices"] if device["name"]})
    parts += [counted(ranks, "rank")] * (ranks > 1) + [counted(steps, "step")] * (steps > 0)
    if report["input"] == "nsys":
        parts.append(counted(sum(entry["count"] for entry in report["ranges"]), "NVTX range"))
    else:
        parts.append(counted(sum(entry["count"] for entry in report["operators"]), "operator"))
    if report["kernels"]:
        parts.append(f"{counted(report['kernels'], 'kernel')} taking {format_ns(report['kernel_ns'])}")
    return ", ".join(parts)


def without_findings(report: Report) -> str | None:
    """The answer when no entry is large enough for a finding."""
    if report["span_ns"] > 0:
        return (
            f"No findings. The GPU computes for {format_share(report['compute_ns'] / report['span_ns'])} of the time."
        )
    own_ns = sum(entry["self_ns"] for entry in report["operators"])
    slowest = [
        f"{entry['name']} ({format_share(entry['self_ns'] / (own_ns or 1))})" for entry in report["operators"][:3]
    ]
    return f"The slowest operators, by their share of all operators' time: {', '.join(slowest)}." if slowest else None


def account_tables(report: Report, shown: int) -> list[Table]:
    """Where the GPUs' time went."""
    return [
        _account(report, "GPU time, from first work to last", report["devices"], max(shown, MAX_DEVICES)),
        _account(report, "Steps", report["steps"], shown),
        _idle(report),
        _syncs(report, shown),
        _copies(report),
        _collectives(report),
        _arrivals(report, shown),
    ]


def name_tables(report: Report, shown: int) -> list[Table]:
    """The ranges, lines, operators and kernels that took it."""
    kernels = [
        [short_kernel_name(entry["name"]), *_on_gpu(report, entry["count"], entry["kernel_ns"])]
        for entry in report["top_kernels"][:shown]
    ]
    lines = [[describe_line(entry), format_ns(entry["host_ns"])] for entry in report["lines"][:shown]]
    return [
        _ranges(report, shown),
        Table("Your lines", ["line", ">host time"], lines),
        *_operators(report, shown),
        Table("Top kernels", ["kernel", ">count", ">kernel time", ">share"], kernels),
    ]


def _time(nanoseconds: int) -> str:
    return format_ns(nanoseconds) if nanoseconds else ""


def _on_gpu(report: Report, count: int, kernel_ns: int) -> list[str]:
    share = format_share(kernel_ns / (report["kernel_ns"] or 1))
    return [f"{count:,}", format_ns(kernel_ns), share] if report["kernels"] else [""] * 3


def _owner(entry: dict[str, Any]) -> list[str]:
    """The cells under rank, pid and GPU."""
    rank, pid = (entry["rank"], None) if entry["rank"] is not None else (None, entry["pid"])
    return ["" if number is None else str(number) for number in (rank, pid, entry["device"])]


def _account(report: Report, title: str, entries: list[dict[str, Any]], shown: int) -> Table:
    of_steps = entries is report["steps"]
    one_owner = len({tuple(_owner(entry)) for entry in entries}) == 1
    parts = [part for part in PARTS if report[f"{part}_ns"]]
    rows = [
        [
            *([""] * 3 if of_steps and one_owner else _owner(entry)),
            str(entry.get("step", "")),
            format_ns(entry["duration_ns" if of_steps else "span_ns"]),
            f"{entry['kernels']:,}" if "kernels" in entry else "",
            *(format_share(entry[f"{part}_ns"] / (entry["span_ns"] or 1)) for part in parts),
        ]
        for entry in entries[:shown]
    ]
    headers = [">rank", ">pid", ">GPU", ">step", ">time", ">kernels", *(f">{PARTS[part]}" for part in parts)]
    return Table(title, headers, rows, left_out(len(entries), shown))


def _is_shown(report: Report, nanoseconds: int) -> bool:
    return bool(nanoseconds >= report["span_ns"] * MIN_SHARE_SHOWN > 0)


def _place(entry: dict[str, Any]) -> list[str]:
    """The cells under _PLACE_HEADERS."""
    return [entry.get("call", ""), entry.get("operator", ""), describe_line(entry), entry.get("range", "")]


def _idle(report: Report) -> Table:
    def row(cause: str, entry: dict[str, Any]) -> list[str]:
        return [cause, format_ns(entry["idle_ns"]), format_share(entry["idle_ns"] / report["span_ns"]), *_place(entry)]

    rows = []
    for entry in report["idle"]:
        if _is_shown(report, entry["idle_ns"]):
            places = [place for place in entry["places"] if any(_place(place)) and _is_shown(report, place["idle_ns"])]
            rows += [row(CAUSES[entry["cause"]], entry), *(row("", place) for place in places[:PLACES_OF_A_CAUSE])]
    return Table("Why the GPU was idle", ["cause", ">idle", ">share", *_PLACE_HEADERS], rows)


def _syncs(report: Report, shown: int) -> Table:
    syncs = [sync for sync in report["syncs"] if _is_shown(report, sync["blocked_ns"])]
    rows = [
        [f"{sync['count']:,}", format_ns(sync["blocked_ns"]), format_ns(sync["idle_ns"]), *_place(sync)]
        for sync in syncs[:shown]
    ]
    return Table("Syncs", [">count", ">host waited", ">GPU idle", *_PLACE_HEADERS], rows, left_out(len(syncs), shown))


def _copies(report: Report) -> Table:
    rows = [
        [
            entry["direction"].replace("_", " "),
            f"{entry['count']:,}",
            format_bytes(entry["bytes"]) if entry["bytes"] else "",
            format_ns(entry["copy_ns"]),
            f"{format_bytes(entry['bytes_per_second'])}/s" if entry["bytes_per_second"] else "",
            _time(entry["pageable_ns"]),
        ]
        for entry in report["copies"]
    ]
    return Table("Copies", ["direction", ">count", ">size", ">time", ">bandwidth", ">of it pageable"], rows)


def _collectives(report: Report) -> Table:
    rows = [
        [entry["name"], f"{entry['count']:,}", format_ns(entry["kernel_ns"]), format_ns(entry["exposed_ns"])]
        for entry in report["collectives"]
    ]
    return Table("Collectives", ["collective", ">count", ">kernel time", ">with nothing beside it"], rows)


def _arrivals(report: Report, shown: int) -> Table:
    rows = [
        [*_owner(entry), f"{entry['last']:,} of {entry['collectives']:,}", format_ns(entry["others_waited_ns"])]
        for entry in report["arrivals"][:shown]
    ]
    headers = [">rank", ">pid", ">GPU", ">came last", ">others waited"]
    return Table("Arrival at collectives", headers, rows, left_out(len(report["arrivals"]), shown))


def _ranges(report: Report, shown: int) -> Table:
    """Operators and numbered steps have tables of their own."""
    operators = {entry["name"] for entry in report["operators"]}
    ranges = [
        entry
        for entry in report["ranges"]
        if entry["name"] not in operators and not ((step := STEP.match(entry["name"])) and step[2] and report["steps"])
    ]
    rows = [
        [
            entry["name"] or "(unnamed)",
            entry["domain"],
            f"{entry['count']:,}",
            format_ns(entry["host_ns"]),
            *_on_gpu(report, entry["kernels"], entry["kernel_ns"]),
        ]
        for entry in ranges[:shown]
    ]
    headers = ["range", "domain", ">count", ">host time", ">kernels", ">kernel time", ">share"]
    return Table("Ranges", headers, rows, left_out(len(ranges), shown))


def _operators(report: Report, shown: int) -> list[Table]:
    def table(title: str, entries: list[dict[str, Any]], key: str) -> Table:
        rows = [
            [
                entry["name"],
                entry["shapes"] if isinstance(entry["shapes"], str) else "",
                f"{entry['count']:,}",
                *(format_ns(entry[column]) for column in ("self_ns", "total_ns")),
                *(_time(entry[column]) for column in ("kernel_ns", "total_kernel_ns")),
            ]
            for entry in sorted(entries, key=lambda entry: -entry[key])[:shown]
            if entry[key]
        ]
        headers = ["operator", "input shapes", ">count", ">own host", ">total host", ">own GPU", ">total GPU"]
        return Table(title, headers, rows)

    operators = report["operators"]
    by_shapes = [{"name": entry["name"]} | shaped for entry in operators for shaped in entry["shapes"]]
    on_gpu = any(entry["kernel_ns"] for entry in operators)
    tables = [
        table("Operators by own GPU time", operators, "kernel_ns"),
        table("Operators by own host time", operators, "self_ns"),
        table("Operators by total time", operators, "total_kernel_ns" if on_gpu else "total_ns"),
        table("Operators by input shapes", by_shapes, "kernel_ns" if on_gpu else "self_ns"),
    ]
    if operators and not by_shapes and report["input"] == "trace":
        tables[2].footnotes.append("For input shapes, trace with --trace-shapes, or record_shapes=True.")
    return tables
