"""The report on a snapshot, for a terminal."""

from typing import Any

from torchprobe.common.units import counted, format_bytes, printable

_HOLDERS_AT_FAILURE, _HOLDERS = 5, 12


def render(report: dict[str, Any]) -> str:
    failed_first = sorted(report["devices"], key=lambda device: not device["oom"])
    parts = ["\n".join(_device_lines(report, device)) for device in failed_first]
    return "\n\n".join(parts) or "The snapshot holds no GPU memory."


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
    if not oom:
        reserved = f"{format_bytes(device['reserved_bytes'])} in {counted(device['segments'], 'segment')}"
        peak = f"{format_bytes(device['peak_bytes'])} allocated, over the last {device['entries']:,} allocator events"
        totals = [("Reserved", f"{reserved}: {allocated} allocated, {cached} cached")]
        return [*totals, ("Peak", peak)] if device["entries"] > 1 else totals
    request = format_bytes(oom["request_bytes"]) if oom["request_bytes"] else "an unknown size"
    if oom["file"]:
        request += f" at {oom['file']}:{oom['line']} in {oom['function']}"
    memory = f"{allocated} allocated, {cached} cached but unusable"
    if oom["total_bytes"] is not None:
        memory = f"{format_bytes(oom['total_bytes'])}: {memory}, {format_bytes(oom['outside_bytes'])} outside PyTorch"
    memory += f", {format_bytes(oom['free_bytes'])} free"
    if oom["capacity_bytes"] != oom["total_bytes"]:
        memory += f"; capped at {format_bytes(oom['capacity_bytes'])}"
    return [("Request", request), ("Device", memory)]


def _device_lines(report: dict[str, Any], device: dict[str, Any]) -> list[str]:
    rows = facts(device)
    findings = [finding for finding in report["findings"] if finding["device"] == device["device"]]
    for finding in findings:
        if finding is findings[0]:
            label = "Cause" if finding["certain"] else "Likely"
            rows += [(label, f"{finding['kind']}: {finding['message']}"), ("Try", finding["action"])]
        else:
            rows.append(("Also", f"{finding['kind']}: {finding['message']}"))
    holders = _holder_lines(device["holders"], _HOLDERS_AT_FAILURE if device["oom"] else _HOLDERS)
    rows += [("" if at else "Held by", line) for at, line in enumerate(holders)]
    rows += [("Note", note) for note in device["notes"]]
    return [printable(headline(report, device)), *(f"  {label:<9}{printable(text)}" for label, text in rows)]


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
    return f"{where}, through {printable(holder['via'], 60)}" if holder["via"] else where
