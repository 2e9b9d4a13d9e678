"""The report on a snapshot, as one HTML file."""

from functools import partial
from pathlib import Path
from typing import Any

from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from torchprobe.analysis.snapshot.device import Snapshot
from torchprobe.analysis.snapshot.pictures import BETWEEN_STEPS, CACHED, Pictures, SegmentRow, Timeline, pictures
from torchprobe.analysis.snapshot.reader import read_snapshot
from torchprobe.analysis.snapshot.summary import summarise
from torchprobe.common.units import format_bytes, printable
from torchprobe.rundir.memory_records import ACTIVATIONS, GRADIENTS, OPTIMIZER_STATE, OTHER, PARAMETERS, TEMPORARIES

from .charts import ALERT, COLORS, GREY, chart
from .flamegraph import flamegraph
from .snapshot_text import advice, facts, headline
from .templating import render_page

_MAX_HOLDERS = 50
_MAX_DEVICES = 16
_MIB = 2**20

# From the longest-lived up, so that the layers of the timeline lie still.
_COLORS = {
    BETWEEN_STEPS: "#6e7781",
    PARAMETERS: COLORS[4],
    OPTIMIZER_STATE: COLORS[3],
    OTHER: GREY,
    GRADIENTS: COLORS[2],
    ACTIVATIONS: COLORS[1],
    TEMPORARIES: COLORS[0],
    CACHED: "#fbe3e3",
}


def render(path: str | Path) -> str:
    return render_page("snapshot.html", title=Path(path).name, **_content(Path(path)))


def oom_evidence(path: str | Path) -> Markup:
    """The devices that ran out of memory, as a section for another page."""
    content = _content(Path(path))
    content["devices"] = [device for device in content["devices"] if device["oom"]]
    return Markup(render_page("snapshot_devices.html", title="", **content))


def _content(path: Path) -> dict[str, Any]:
    report, drawn = read_snapshot(path, _digest)
    devices = [_device(report, device, picture) for device, picture in zip(report["devices"], drawn, strict=False)]
    return {"report": report, "devices": devices, "shown": _MAX_HOLDERS}


def _digest(raw: Any) -> tuple[dict[str, Any], list[Pictures]]:
    snapshot = Snapshot(raw)
    return summarise(snapshot), [pictures(device) for device in snapshot.devices[:_MAX_DEVICES]]


def _device(report: dict[str, Any], device: dict[str, Any], drawn: Pictures) -> dict[str, Any]:
    timeline, rows = drawn.timeline, drawn.segments
    return {
        **device,
        "headline": headline(report, device),
        "facts": facts(device) + _advice_rows(report, device),
        "holders": device["holders" if device["oom"] else "peak_holders"],
        "timeline": timeline and chart(partial(_draw_timeline, timeline, bool(device["oom"])), "Memory over time"),
        "flamegraph": Markup(flamegraph(drawn.stacks, "allocated")),
        "segments_shown": len(rows),
        "segment_map": rows and chart(partial(_draw_segments, rows), "Segments", height=1.1 + 0.11 * len(rows)),
    }


def _advice_rows(report: dict[str, Any], device: dict[str, Any]) -> list[tuple[str, str]]:
    main = next((finding for finding in report["findings"] if finding["device"] == device["device"]), None)
    if not main:
        return []
    kept = [("Kept by", main["kept_by_description"])] if "kept_by" in main else []
    return [*kept, ("Try", advice(main)), *(("Or", advice(other)) for other in main["other_remedies"])]


def _draw_timeline(timeline: Timeline, failed: bool, axes: Axes) -> None:
    names = [name for name in _COLORS if any(timeline.categories.get(name, ()))]
    if layers := [[level / _MIB for level in timeline.categories[name]] for name in names]:
        axes.stackplot(timeline.places, layers, labels=names, colors=[_COLORS[name] for name in names], step="post")
    if timeline.reserved:
        reserved = [level / _MIB for level in timeline.reserved]
        axes.step(timeline.places, reserved, where="post", color="#1f2328", linewidth=1, label="reserved")
    if failed:
        axes.axvline(1, color=ALERT, label="out of memory")
    axes.set_xticks(
        [place for place, _ in timeline.ticks], [printable(label, 40) for _, label in timeline.ticks], ha="left"
    )
    axes.set(ylabel="MiB", xlim=(0, 1.005), ylim=(0, None))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), reverse=True)


def _draw_segments(rows: list[SegmentRow], axes: Axes) -> None:
    for at, row in enumerate(rows):
        bars, start = [], 0
        for _, size in row.stretches:
            bars.append((start / row.size, size / row.size))
            start += size
        axes.broken_barh(bars, (at - 0.4, 0.8), facecolors=[_COLORS[name] for name, _ in row.stretches])
    axes.set_yticks(range(len(rows)), [format_bytes(row.size) for row in rows], fontsize=6.5)
    axes.set(xlim=(0, 1), ylim=(len(rows) - 0.5, -0.5), xticks=[])
    present = {name for row in rows for name, _ in row.stretches}
    handles = [Patch(color=color, label=name) for name, color in _COLORS.items() if name in present]
    axes.legend(handles=handles, loc="lower left", bbox_to_anchor=(0, 1), ncols=len(_COLORS))
