"""The tables on where a run's time went: the ledger, the lines and the waits for the GPU."""

from typing import Any

from torchprobe.common.frames import Frame
from torchprobe.common.units import format_ms, format_share

from .sections import Table

MIN_SHOWN_SHARE = 0.005

_LABELS = {"startup": "start-up", "gc": "garbage collection", "probe": "torchprobe"}


def entry_label(entry: str) -> str:
    return _LABELS.get(entry, entry)


def on_rank(report: dict[str, Any]) -> str:
    return f" on rank {report['wall_rank']}" if report["world_size"] > 1 else ""


def wall_shares(report: dict[str, Any]) -> dict[str, float]:
    """Of the whole wall time, start-up included."""
    return {entry: seconds / report["wall_seconds"] for entry, seconds in report["wall"].items() if seconds > 0}


def ledger_table(report: dict[str, Any]) -> Table:
    after_startup = report["wall_seconds"] - report["wall"]["startup"]
    rows = [
        [
            entry_label(entry),
            format_ms(report["wall"][entry] * 1e3),
            format_share(share),
            "" if entry == "startup" or after_startup <= 0 else format_share(report["wall"][entry] / after_startup),
        ]
        for entry, share in wall_shares(report).items()
    ]
    title = f"Where the {format_ms(report['wall_seconds'] * 1e3)} went{on_rank(report)}"
    return Table(title, ["part", ">time", ">of all", ">after start-up"], rows)


def line_name(line: dict[str, Any]) -> str:
    return Frame(line["file"], line["line"], line["function"]).short_name


def _line_cells(line: dict[str, Any]) -> list[str]:
    return [f"{line_name(line)} {line['function']}", line.get("source", ""), line.get("call", "")]


def line_table(report: dict[str, Any], shown: int) -> Table:
    rows = [
        [format_share(line["share"]), entry_label(line.get("pause", line["phase"])), *_line_cells(line)]
        for line in report["lines"][:shown]
        if line["share"] >= MIN_SHOWN_SHARE
    ]
    footnotes = ["On a GPU, the time that the host spends waiting for a busy GPU belongs to no line."] * bool(
        report["gpu"]
    )
    title = f"Lines{on_rank(report)}, by share of the time after start-up"
    return Table(title, [">share", "part", "line", "code", "calling"], rows, footnotes)


def worker_table(report: dict[str, Any], shown: int) -> Table:
    rows = [
        [format_share(line["share"]), *_line_cells(line)]
        for line in report["worker_lines"][:shown]
        if line["share"] >= MIN_SHOWN_SHARE
    ]
    return Table("Lines in loader workers, by share of their working time", [">share", "line", "code", "calling"], rows)


def sync_table(report: dict[str, Any], shown: int) -> Table:
    syncs = report["gpu"]["syncs"] if report["gpu"] else []
    rows = [
        [
            f"{sync['count_per_step']:,.4g}",
            *(format_ms(sync[key]) for key in ("wait_ms", "saving_ms")),
            sync["phase"],
            *_line_cells(sync)[:2],
        ]
        for sync in syncs[:shown]
    ]
    return Table(
        "Lines that wait for the GPU, in a step", [">count", ">wait", ">could save", "part", "line", "code"], rows
    )
