"""The charts of a run's page. Each is None when the run has nothing for it."""

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from torchprobe.analysis.run.columns import GAP, MEMORY, PARTS
from torchprobe.analysis.run.finding import where
from torchprobe.analysis.run.job import RunAnalysis
from torchprobe.analysis.run.series import MAX_POINTS
from torchprobe.common.units import format_ms, printable

from .charts import ALERT, COLORS, GREY, chart
from .run_tables import part_label

MAX_HEAT_ROWS = 128

_PART_COLORS = (*COLORS[:4], GREY, "#dde1e6")


def _rank_to_show(analysis: RunAnalysis, *kinds: str) -> int:
    named = (found.get("rank") for found in analysis.report["findings"] if found["kind"] in kinds)
    return next((rank for rank in named if rank in analysis.series), min(analysis.series))


def _label_steps(axes: Axes, analysis: RunAnalysis, rank: int | None = None) -> None:
    label = f"{printable(analysis.report['main_stage'], 40)} step"
    axes.set_xlabel(label + (f", on rank {rank}" if rank is not None and len(analysis.series) > 1 else ""))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.ticklabel_format(axis="x", style="plain")


def _legend(axes: Axes) -> None:
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1.02), ncols=len(PARTS) + 1, handlelength=1.2)


def step_chart(analysis: RunAnalysis) -> Markup | None:
    if not analysis.series:
        return None
    rank = _rank_to_show(analysis, "straggler", "stall")
    series = analysis.series[rank]
    tops = series.parts_ms.cumsum(axis=0)
    # Warm-up and stalls would flatten every other step, so they run off the top.
    ceiling = 1.6 * float(np.quantile(tops[-1], 0.9, method="lower")) or 1
    stalls = sorted(
        (found for found in analysis.report["findings"] if found["kind"] == "stall" and "ms" in found),
        key=lambda found: found["step"],
    )

    def draw(axes: Axes) -> None:
        for part, times, top, color in zip(PARTS, series.parts_ms, tops, _PART_COLORS, strict=True):
            if times.any():
                shown, below = np.minimum(top, ceiling), np.minimum(top - times, ceiling)
                axes.stairs(shown, series.edges, baseline=below, fill=True, color=color, label=part_label(part))
        if (cut_off := tops[-1] > ceiling).any():
            middles = (series.edges[:-1] + series.edges[1:])[cut_off] / 2
            label = f"cut off, up to {format_ms(float(tops[-1].max()))}"
            axes.plot(middles, [ceiling] * len(middles), "^", color=ALERT, markersize=5, clip_on=False, label=label)
        for row, stall in enumerate(stalls):
            leftwards = stall["step"] > series.edges[0] + 0.85 * (series.edges[-1] - series.edges[0])
            axes.axvline(stall["step"] + 0.5, color=ALERT, linewidth=0.8, linestyle=":")
            axes.annotate(
                f"step {stall['step']}: {format_ms(stall['ms'])}",
                (stall["step"] + 0.5, ceiling * (0.94 - 0.08 * (row % 4))),
                xytext=(-7 if leftwards else 7, 0),
                textcoords="offset points",
                ha="right" if leftwards else "left",
                color=ALERT,
            )
        averaged = f", mean of {series.steps_per_point:,} steps" if series.steps_per_point > 1 else ""
        axes.set(xlim=(series.edges[0], series.edges[-1] + 0.01), ylim=(0, ceiling), ylabel=f"ms{averaged}")
        _label_steps(axes, analysis, rank)
        if tops.any():
            _legend(axes)

    return chart(draw, "Step time by phase")


def rank_chart(analysis: RunAnalysis) -> Markup | None:
    if len(analysis.series) < 2:
        return None
    ranks, all_series = list(analysis.series), list(analysis.series.values())
    straggler = next((found for found in analysis.report["findings"] if found["kind"] == "straggler"), None)
    if straggler:
        part = GAP if straggler.get("between_steps") else PARTS.index(straggler["phase"])
        what, times = where(part), [s.parts_ms[part] for s in all_series]
    else:  # ranks mostly wait for each other in backward
        what, times = "outside backward", [s.own_work_ms for s in all_series]
    first, last = min(s.edges[0] for s in all_series), max(s.edges[-1] for s in all_series)
    columns = int(np.clip(last - first, 1, MAX_POINTS))
    steps = first + (np.arange(columns) + 0.5) * (last - first) / columns
    heat = np.array(
        [
            np.pad(ms, 1, constant_values=np.nan)[np.searchsorted(s.edges, steps, "right")]
            for s, ms in zip(all_series, times, strict=True)
        ]
    )
    # The slowest of each group, so that one slow rank in a thousand still shows.
    group = -(-len(ranks) // MAX_HEAT_ROWS)
    heat = np.fmax.reduceat(heat, np.arange(0, len(ranks), group))
    typical = [np.median(ms) for ms in times]
    ceiling = float(max(1.2 * max(typical), 2 * np.median(typical))) or 1

    def draw(axes: Axes) -> None:
        extent = (first, last + 0.01, len(heat) - 0.5, -0.5)
        image = axes.imshow(heat, aspect="auto", interpolation="none", cmap="YlOrRd", clim=(0, ceiling), extent=extent)
        axes.figure.colorbar(image, label=f"ms {what}", pad=0.01, extend="max")
        ticks = range(0, len(heat), -(-len(heat) // 8))
        axes.set_yticks(ticks, [str(ranks[tick * group]) for tick in ticks])
        axes.set_ylabel("rank" if group == 1 else f"rank, slowest of each {group}")
        _label_steps(axes, analysis)

    return chart(draw, f"Time {what}, by rank and step", height=min(1.6 + 0.08 * len(heat), 4))


def memory_chart(analysis: RunAnalysis) -> Markup | None:
    if not analysis.series:
        return None
    rank = _rank_to_show(analysis, "memory_growth")
    series = analysis.series[rank]

    def draw(axes: Axes) -> None:
        for name, sizes in series.memory.items():
            known = ~np.isnan(sizes)
            marker = "." if known.sum() < 20 else None
            axes.plot(series.edges[:-1][known], sizes[known] / 2**20, marker=marker, label=MEMORY[name])
        axes.set(xlim=(series.edges[0], series.edges[-1] + 0.01), ylabel="MiB")
        axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
        _label_steps(axes, analysis, rank)
        _legend(axes)

    return chart(draw, "Memory by step", height=2.2) if series.memory else None
