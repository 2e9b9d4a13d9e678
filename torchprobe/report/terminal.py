"""Lays a report out as plain text."""

import io
from collections.abc import Iterable
from typing import Any

import rich.table
from rich.console import Console

from torchprobe.common.units import printable

from .sections import Table


def render(
    headline: str,
    report: dict[str, Any],
    tables: Iterable[Table],
    healthy: str | None = None,
    lead: Table | None = None,
) -> str:
    """`healthy` stands in for the findings when there are none, and the table `lead` comes before them."""
    blocks = [printable(headline), render_table(lead) if lead and lead.rows else ""]
    for finding in report["findings"]:
        source = [f"  Line: {printable(finding['source'])}"] if finding.get("source") else []
        action = [f"  Next: {printable(finding['action'])}"] if finding.get("action") else []
        blocks.append("\n".join([f"{finding['kind']}: {printable(finding['message'])}", *source, *action]))
    if healthy and not report["findings"]:
        blocks.append(healthy)
    blocks += [render_table(table) for table in tables if table.rows]
    blocks.append("\n".join(f"Note: {printable(note)}" for note in report["notes"]))
    return "\n\n".join(filter(None, blocks))


def render_table(table: Table) -> str:
    grid = rich.table.Table(box=None, pad_edge=False)
    for header, is_number in zip(table.headers, table.is_number, strict=True):
        grid.add_column(header, justify="right" if is_number else "left", no_wrap=True)
    for row in table.rows:
        grid.add_row(*row)
    # Cells hold users' text, which must not be read as markup, and a row is never folded to fit a terminal.
    text = io.StringIO()
    plain: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False, "color_system": None}
    Console(file=text, width=10_000, height=1, force_jupyter=False, **plain).print(grid)
    lines = (*text.getvalue().splitlines(), *table.footnotes)
    return "\n".join([table.title, *(f"  {line}".rstrip() for line in lines)])
