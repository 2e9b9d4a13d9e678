"""The report on a snapshot, as one HTML file."""

from functools import partial
from pathlib import Path
from typing import Any

from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from torchprobe.analysis.snapshot.device import Snapshot
from torchprobe.analysis.snapshot.pictures import CACHED, EARLIER, Pictures, SegmentRow, Timeline, pictures
from torchprobe.analysis.snapshot.reader import read_snapshot
from torchprobe.analysis.snapshot.summary import summarise
from torchprobe.common.units import format_bytes

from .charts import ALERT, COLORS, GREY, chart
from .flamegraph import flamegraph
from .snapshot_text import facts, headline
from .templating import render_page

_MAX_HOLDERS = 50
_MAX_DEVICES = 16
_MIB = 2**20

# From the longest-lived up, so that the layers of the timeline lie still.
_PHASE_COLORS = {
    EARLIER: GREY,
    "setup": COLORS[4],
    "optimizer": COLORS[3],
    "other": COLORS[6],
    "data": COLORS[0],
    "backward": COLORS[2],
    "forward": COLORS[1],
    CACHED: "#fbe3e3",
}


def render(path: str | Path) -> str:
    report, drawn = read_snapshot(Path(path), _digest)
    devices = [_device(report, device, picture) for device, picture in zip(report["devices"], drawn, strict=False)]
    return render_page("snapshot.html", title=Path(path).name, report=report, devices=devices, shown=_MAX_HOLDERS)


def _digest(raw: Any) -> tuple[dict[str, Any], list[Pictures]]:
    snapshot = Snapshot(raw)
    return summarise(snapshot), [pictures(device) for device in snapshot.devices[:_MAX_DEVICES]]


def _device(report: dict[str, Any], device: dict[str, Any], drawn: Pictures) -> dict[str, Any]:
    timeline, rows = drawn.timeline, drawn.segments
    return {
        **device,
        "headline": headline(report, device),
        "facts": facts(device),
        "timeline": timeline and chart(partial(_draw_timeline, timeline, bool(device["oom"])), "Memory over time"),
        "flamegraph": Markup(flamegraph(drawn.stacks, "allocated")),
        "segments_shown": len(rows),
        "segment_map": rows and chart(partial(_draw_segments, rows), "Segments", height=1.1 + 0.11 * len(rows)),
    }


def _color(phase: str) -> str:
    return _PHASE_COLORS.get(phase, _PHASE_COLORS["other"])


def _draw_timeline(timeline: Timeline, failed: bool, axes: Axes) -> None:
    phases = [phase for phase in _PHASE_COLORS if any(timeline.phases.get(phase, ()))]
    if layers := [[level / _MIB for level in timeline.phases[phase]] for phase in phases]:
        axes.stackplot(timeline.positions, layers, labels=phases, colors=list(map(_color, phases)), step="post")
    reserved = [level / _MIB for level in timeline.reserved]
    axes.step(timeline.positions, reserved, where="post", color="#1f2328", linewidth=1, label="reserved")
    if failed:
        axes.axvline(timeline.positions[-1], color=ALERT, label="out of memory")
    axes.set(xlabel="allocator events", ylabel="MiB", xlim=(0, None), ylim=(0, None))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), reverse=True)


def _draw_segments(rows: list[SegmentRow], axes: Axes) -> None:
    for at, row in enumerate(rows):
        bars, start = [], 0
        for _, size in row.stretches:
            bars.append((start / row.size, size / row.size))
            start += size
        axes.broken_barh(bars, (at - 0.4, 0.8), facecolors=[_color(phase) for phase, _ in row.stretches])
    axes.set_yticks(range(len(rows)), [format_bytes(row.size) for row in rows], fontsize=6.5)
    axes.set(xlim=(0, 1), ylim=(len(rows) - 0.5, -0.5), xticks=[])
    present = {phase for row in rows for phase, _ in row.stretches}
    handles = [Patch(color=color, label=phase) for phase, color in _PHASE_COLORS.items() if phase in present]
    axes.legend(handles=handles, loc="lower left", bbox_to_anchor=(0, 1), ncols=len(_PHASE_COLORS))
