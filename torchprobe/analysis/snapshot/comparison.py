"""Two snapshots side by side: which lines hold more memory in the second."""

from collections import Counter
from pathlib import PurePosixPath
from typing import Any

from torchprobe.rundir.files import FORMAT
from torchprobe.rundir.memory_records import CATEGORIES

_Key = tuple[str, int | None, str | None]


def compare_snapshots(before: dict[str, Any], after: dict[str, Any], threshold_percent: float) -> dict[str, Any]:
    """Each is a report on a snapshot. Devices are summed, so two ranks can be compared."""
    totals = {key: _pair(before, after, key) for key in ("allocated_bytes", "peak_bytes", "reserved_bytes")}
    grown = [pair["after"] > pair["before"] * (1 + threshold_percent / 100) for pair in totals.values()]
    return {
        "format": FORMAT,
        "input": "snapshot",
        "threshold_percent": threshold_percent,
        "regression": any(grown[:2]),
        **totals,
        "categories": {
            category: {
                side: sum(device["categories"][category] for device in report["devices"])
                for side, report in (("before", before), ("after", after))
            }
            for category in CATEGORIES
        },
        "lines": _changed_lines(before, after, "holders"),
        "peak_lines": _changed_lines(before, after, "peak_holders"),
    }


def _pair(before: dict[str, Any], after: dict[str, Any], key: str) -> dict[str, int]:
    return {
        "before": sum(device[key] for device in before["devices"]),
        "after": sum(device[key] for device in after["devices"]),
    }


def _changed_lines(before: dict[str, Any], after: dict[str, Any], table: str) -> list[dict[str, Any]]:
    """The line that grew most comes first."""
    sizes: tuple[Counter[_Key], Counter[_Key]] = Counter(), Counter()
    places = {}
    for report, side in zip((before, after), sizes, strict=True):
        for holder in (holder for device in report["devices"] for holder in device[table]):
            # Two checkouts of one project differ in their folders.
            name = PurePosixPath(holder["file"].replace("\\", "/")).name if holder["file"] else holder["label"]
            key = name, holder["line"], holder["function"]
            side[key] += holder["bytes"]
            places[key] = {field: holder[field] for field in ("file", "line", "function", "label")}
    rows = [
        {**place, "before_bytes": sizes[0][key], "after_bytes": sizes[1][key], "change_bytes": change}
        for key, place in places.items()
        if (change := sizes[1][key] - sizes[0][key])
    ]
    return sorted(rows, key=lambda row: -row["change_bytes"])
