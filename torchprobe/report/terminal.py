"""Lays a report out as plain text."""

from collections.abc import Iterable
from typing import Any

from rich.cells import cell_len

from torchprobe.common.units import printable

from .sections import Table


def render(headline: str, report: dict[str, Any], tables: Iterable[Table], healthy: str | None = None) -> str:
    blocks = [printable(headline)]
    for finding in report["findings"]:
        action = [f"  Next: {printable(finding['action'])}"] if finding.get("action") else []
        blocks.append("\n".join([f"{finding['kind']}: {printable(finding['message'])}", *action]))
    if healthy and not report["findings"]:
        blocks.append(healthy)
    blocks += [render_table(table) for table in tables if table.rows]
    blocks.append("\n".join(f"Note: {printable(note)}" for note in report["notes"]))
    return "\n\n".join(filter(None, blocks))


def render_table(table: Table) -> str:
    rows = [table.headers, *table.rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            " " * (width - cell_len(cell)) + cell if is_number else cell + " " * (width - cell_len(cell))
            for cell, width, is_number in zip(row, widths, table.is_number, strict=True)
        )
        for row in rows
    ]
    return "\n".join([table.title, *(f"  {line}".rstrip() for line in (*lines, *table.footnotes))])
