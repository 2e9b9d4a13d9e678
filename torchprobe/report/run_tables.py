"""The tables of a run's report."""

from typing import Any

from torchprobe.analysis.run.columns import MEMORY
from torchprobe.analysis.run.figures import Figures, parts_of
from torchprobe.common.units import counted, format_bytes, format_ms, format_rate, format_share
from torchprobe.events import PHASES

from .sections import Table, left_out

MAX_STAGES = 8
MAX_RANKS = 16

_LIMITS: dict[str | None, str] = {"gpu": "the GPU", "host": "the host"}
_RATE_UNITS = {"samples_per_second": "samples", "tokens_per_second": "tokens", "flops_per_second": "FLOP"}


def part_label(name: str) -> str:
    return "between steps" if name == "gap" else name


def setting(report: dict[str, Any]) -> str:
    """Such as "2 ranks on CPU, torch 2.9.0"."""
    parts = [f"{counted(report['ranks'], 'rank')} on {report['device'] or _device_kind(report)}"]
    parts += [f"torch {report['versions']['torch']}"] if "torch" in report["versions"] else []
    parts += [f"{report['attempts']} attempts"] if report["attempts"] > 1 else []
    return ", ".join(parts)


def _device_kind(report: dict[str, Any]) -> str:
    return "GPU" if any(stage["gap"]["device_ms"] is not None for stage in report["stages"].values()) else "CPU"


def rates(stage: Figures) -> list[str]:
    throughput = stage["throughput"]
    found = [format_rate(throughput[key], unit) for key, unit in _RATE_UNITS.items() if key in throughput]
    return found + ([f"MFU {format_share(throughput['mfu'])}"] if "mfu" in throughput else [])


def healthy_words(report: dict[str, Any]) -> str | None:
    """What to say where there are no findings. None where that would claim too much."""
    if not report["stages"] or report["state"] not in (None, "finished", "running"):
        return None
    if any(capture["findings"] for capture in report.get("captures", ())):
        return "No findings in the steps. The captures and traces below have some."
    return "No findings so far." if report["state"] == "running" else "No findings."


def step_time_table(report: dict[str, Any]) -> Table:
    rows = [
        [
            name,
            f"{stage['steps']:,}",
            *(format_ms(stage["step_ms"][key]) for key in ("p50", "p90", "p99", "max")),
            ", ".join(rates(stage)),
        ]
        for name, stage in list(report["stages"].items())[:MAX_STAGES]
    ]
    footnotes = left_out(len(report["stages"]), MAX_STAGES)
    if main := report["stages"].get(report["main_stage"]):
        cost = f"{format_ms(main['probe']['ms_per_step'])} a step ({format_share(main['probe']['share'])})"
        windows = f", outside the {counted(main['window_steps'], 'step')} of its windows" * bool(main["window_steps"])
        footnotes.append(f"The Probe itself cost {cost}{windows}.")
    headers = ["stage", ">steps", ">median", ">p90", ">p99", ">max", "throughput"]
    return Table("Step time, after warm-up", headers, rows, footnotes)


def phase_tables(report: dict[str, Any]) -> list[Table]:
    tables = []
    for name, stage in list(report["stages"].items())[:MAX_STAGES]:
        rows = [
            [
                part_label(phase),
                format_ms(part["host_ms"]),
                "" if part["device_ms"] is None else format_ms(part["device_ms"]),
                _LIMITS.get(part.get("limited_by"), ""),
            ]
            for phase, part in parts_of(stage).items()
        ]
        footnotes = []
        if report["gpu"] and name == report["main_stage"]:
            footnotes.append(f"The GPU has work for {format_share(report['gpu']['busy_share'])} of a step.")
        headers = ["phase", ">host", ">on the GPU's clock", "limited by"]
        tables.append(Table(f"Phases of a median {name} step", headers, rows, footnotes))
    return tables


def worst_steps_table(report: dict[str, Any], shown: int) -> Table:
    rows = [
        [
            str(step["step"]),
            str(step["rank"]) if report["world_size"] > 1 else "",
            format_ms(step["ms"]),
            part_label(step["part"]),
            format_ms(step["part_ms"]),
            ", ".join(event.replace("_", " ") for event in step["events"]),
        ]
        for step in report["stages"].get(report["main_stage"], {}).get("worst_steps", [])[:shown]
    ]
    return Table("Slowest steps", [">step", ">rank", ">time", "slowest part", ">its time", "events"], rows)


def rank_table(report: dict[str, Any]) -> Table:
    stage = report["stages"].get(report["main_stage"])
    if not stage or len(stage["ranks"]) < 2:
        return Table("Ranks", [], [])
    ranks, parts = stage["ranks"], list(parts_of(stage))
    busiest = sorted(ranks, key=lambda rank: rank["parts_ms"].get("backward", 0) - sum(rank["parts_ms"].values()))
    rows = [
        [str(rank["rank"]), f"{rank['steps']:,}", format_ms(rank["step_ms"])]
        + [format_ms(rank["parts_ms"].get(part, 0)) for part in parts]
        for rank in (ranks if len(ranks) <= MAX_RANKS else busiest[:MAX_RANKS])
    ]
    title = "Ranks" if len(ranks) <= MAX_RANKS else "The ranks that take longest outside backward"
    headers = [">rank", ">steps", ">step", *(f">{part_label(part)}" for part in parts)]
    return Table(title, headers, rows, left_out(len(ranks), MAX_RANKS))


def span_table(report: dict[str, Any], shown: int) -> Table:
    by_stage = [(stage, figures["spans"]) for stage, figures in report["stages"].items()]
    spans = [(stage, name, span) for stage, own in by_stage for name, span in own.items() if name not in PHASES]
    spans += [("no step", name, span) for name, span in report["outside_spans"].items()]
    rows = [
        [
            name,
            stage,
            f"{span['count']:,}",
            format_ms(span["mean_ms"]),
            format_ms(span["total_ms"]),
            "" if span["worst_step"] is None else f"{span['worst_step']} ({format_ms(span['worst_ms'])})",
        ]
        for stage, name, span in sorted(spans, key=lambda entry: -entry[2]["total_ms"])[:shown]
    ]
    headers = ["span", "stage", ">count", ">mean", ">total", "worst step"]
    return Table("Spans, by host time", headers, rows, left_out(len(spans), shown))


def memory_lines(report: dict[str, Any]) -> list[str]:
    """What fills the GPU, and what would fit. The first two are enough for a summary."""
    if not report["gpu_memory"]:
        return []
    from .snapshot_run import gpu_memory_lines

    return gpu_memory_lines(report["gpu_memory"])


def memory_tables(report: dict[str, Any]) -> list[Table]:
    stages = report["stages"].values()
    highest = {name: max((s["memory"].get(key, 0) for s in stages), default=0) for key, name in MEMORY.items()}
    rows = [[name, format_bytes(size)] for name, size in highest.items() if size]
    rows += [["GPU size", format_bytes(report["device_bytes"])]] if report["device_bytes"] else []
    tables = [Table("Memory", ["memory", ">highest"], rows, memory_lines(report))]
    if report["gpu_memory"]:
        from .snapshot_run import gpu_memory_tables

        tables += gpu_memory_tables(report["gpu_memory"])
    return tables
