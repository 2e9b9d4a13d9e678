"""The report on a snapshot, for a terminal."""

from typing import Any

from torchprobe.common.units import counted, format_bytes, printable

_LINES_AT_FAILURE = 14
"""With the line that names the file, a diagnosis then has fifteen."""
_FEWEST_HOLDERS, _HOLDERS_AT_FAILURE, _HOLDERS = 3, 5, 12
_MODULES = 4
_CHANGED_LINES = 10


def render(report: dict[str, Any], only_failed: bool = False) -> str:
    failed_first = sorted(report["devices"], key=lambda device: not device["oom"])
    parts = ["\n".join(_device_lines(report, device)) for device in failed_first if device["oom"] or not only_failed]
    notes = "".join(f"\n  {'Note':<9}{note}" for note in report["notes"])
    return "\n\n".join(parts) + notes or "The snapshot holds no GPU memory."


def made_of(categories: dict[str, int]) -> str:
    ranked = sorted(categories.items(), key=lambda item: -item[1])
    return ", ".join(f"{category} {format_bytes(size)}" for category, size in ranked if size)


def largest_modules(modules: list[dict[str, Any]]) -> str:
    return ", ".join(f"{printable(row['module'], 60)} {format_bytes(row['bytes'])}" for row in modules[:_MODULES])


def headline(report: dict[str, Any], device: dict[str, Any]) -> str:
    oom = device["oom"]
    text = f"CUDA ran out of memory on device {device['device']}" if oom else f"Memory on device {device['device']}"
    if report["rank"] is not None:
        text += f" of rank {report['rank']}"
    if report["step"] is not None:
        text += f", {'in' if oom else 'after'} {report['stage']} step {report['step']}"
    return text + (f" ({oom['phase']})" if oom and oom["phase"] else "")


def facts(device: dict[str, Any]) -> list[tuple[str, str]]:
    oom = device["oom"]
    allocated, cached = format_bytes(device["allocated_bytes"]), format_bytes(device["cached_bytes"])
    parts = [("Made of", made_of(device["categories"]))] if any(device["categories"].values()) else []
    if device["modules"]:
        parts.append(("Modules", f"activations of {largest_modules(device['modules'])}"))
    if not oom:
        reserved = f"{format_bytes(device['reserved_bytes'])} in {counted(device['segments'], 'segment')}"
        peak = f"{format_bytes(device['peak_bytes'])} allocated, over the last {device['entries']:,} allocator events"
        totals = [("Reserved", f"{reserved}: {allocated} allocated, {cached} cached")]
        return [*totals, ("Peak", peak), *parts] if device["entries"] > 1 else [*totals, *parts]
    request = format_bytes(oom["request_bytes"]) if oom["request_bytes"] else "an unknown size"
    if oom["file"]:
        request += f" at {oom['file']}:{oom['line']} in {oom['function']}"
    memory = f"{allocated} allocated, {cached} cached but unusable"
    if oom["total_bytes"] is not None:
        memory = f"{format_bytes(oom['total_bytes'])}: {memory}, {format_bytes(oom['outside_bytes'])} outside PyTorch"
    memory += f", {format_bytes(oom['free_bytes'])} free"
    if oom["capacity_bytes"] != oom["total_bytes"]:
        memory += f"; capped at {format_bytes(oom['capacity_bytes'])}"
    return [("Request", request), ("Device", memory), *parts]


def _device_lines(report: dict[str, Any], device: dict[str, Any]) -> list[str]:
    rows = facts(device)
    findings = [finding for finding in report["findings"] if finding["device"] == device["device"]]
    for finding in findings:
        if finding is findings[0]:
            label = "Cause" if finding["certain"] else "Likely"
            rows.append((label, f"{finding['kind']}: {finding['message']}"))
            rows += [("Kept by", finding["kept_by_description"])] if "kept_by" in finding else []
            rows.append(("Try", advice(finding)))
            rows += [("Or", advice(other)) for other in finding["other_remedies"][:1]]
        else:
            rows.append(("Also", f"{finding['kind']}: {finding['message']}"))
    if device["oom"]:
        room = _LINES_AT_FAILURE - len(rows) - len(device["notes"]) - 2  # the headline, and the other lines' sum
        holders = _holder_lines(device["holders"], min(max(room, _FEWEST_HOLDERS), _HOLDERS_AT_FAILURE))
    else:
        holders = _holder_lines(device["peak_holders"], _HOLDERS)
    title = "Held by" if device["oom"] or device["peak_bytes"] == device["allocated_bytes"] else "At peak"
    rows += [("" if at else title, line) for at, line in enumerate(holders)]
    if title != "Held by":
        left = _holder_lines(device["holders"], _FEWEST_HOLDERS)
        rows += [("" if at else "At end", line) for at, line in enumerate(left)]
    rows += [("Note", note) for note in device["notes"]]
    return [printable(headline(report, device)), *(f"  {label:<9}{printable(text)}" for label, text in rows)]


def advice(remedy: dict[str, Any]) -> str:
    amount = format_bytes(remedy["frees_bytes"])
    return f"{remedy['action']} " + (f"{amount} must go." if remedy["remedy"] == "combine" else f"Frees {amount}.")


def comparison_text(comparison: dict[str, Any]) -> str:
    def change(before: int, after: int) -> str:
        return f"{format_bytes(before)} -> {format_bytes(after)}"

    lines = ["Memory grew." if comparison["regression"] else "Memory did not grow."]
    lines += [
        f"  {key.capitalize():<10}{change(**comparison[f'{key}_bytes'])}" for key in ("allocated", "peak", "reserved")
    ]
    moved = [f"{name} {change(**pair)}" for name, pair in comparison["categories"].items() if len({*pair.values()}) > 1]
    lines += [f"  {'Made of':<10}{', '.join(moved)}"] if moved else []
    at_peak = comparison["peak_lines"] if comparison["peak_lines"] != comparison["lines"] else []
    for title, rows in (("Lines that changed", comparison["lines"]), ("Lines that changed at the peak", at_peak)):
        largest = sorted(rows, key=lambda row: -abs(row["change_bytes"]))[:_CHANGED_LINES]
        lines += [f"{title}:"] if rows else []
        for row in (row for row in rows if row in largest):
            signed = f"{'+' if row['change_bytes'] > 0 else ''}{format_bytes(row['change_bytes'])}"
            lines.append(f"  {signed:>10}  {_where(row)}, {change(row['before_bytes'], row['after_bytes'])}")
    return "\n".join(lines)


def _holder_lines(holders: list[dict[str, Any]], shown: int) -> list[str]:
    rows = [(holder["bytes"], holder["count"], holder["phase"] or "", _where(holder)) for holder in holders[:shown]]
    if rest := holders[shown:]:
        size, count = (sum(holder[key] for holder in rest) for key in ("bytes", "count"))
        rows.append((size, count, "", counted(len(rest), "other line")))
    width = max((len(counted(row[1], "block")) for row in rows), default=0)
    return [
        f"{format_bytes(size):>9}  {counted(count, 'block'):<{width}}  {phase:<9}  {where}"
        for size, count, phase, where in rows
    ]


def _where(holder: dict[str, Any]) -> str:
    where = printable(holder["label"], 60)
    if holder["function"]:
        where += f" in {printable(holder['function'], 40)}"
    return f"{where}, through {printable(holder['via'], 60)}" if holder.get("via") else where
