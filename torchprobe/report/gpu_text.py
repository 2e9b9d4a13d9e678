"""The report on a capture or trace, and the comparison of two, for a terminal."""

from typing import Any

from torchprobe.analysis.gpu.known_names import short_kernel_name
from torchprobe.common.units import counted, format_ns

from . import gpu_tables
from .gpu_words import PARTS
from .sections import Table, left_out
from .terminal import render

CHANGES_OF_A_KIND = 15

_VERDICTS = {None: "", "same": "", "noise": "within noise", "more_calls": "more calls", "fewer_calls": "fewer calls"}


def capture_text(report: dict[str, Any], shown: int = 10) -> str:
    """`shown` is the most rows in a table."""
    tables = [*gpu_tables.account_tables(report, shown), *gpu_tables.name_tables(report, shown)]
    headline = f"{report['path']}: {gpu_tables.setting(report)}"
    return render(headline, report, tables, gpu_tables.without_findings(report))


def capture_comparison_text(report: dict[str, Any]) -> str:
    def amounts(change: dict[str, Any]) -> list[str]:
        percent = "" if change["percent"] is None or change["verdict"] == "gone" else f"{change['percent']:+,.1f}%"
        verdict = "REGRESSION" if change["regression"] else _VERDICTS.get(change["verdict"], change["verdict"])
        return [format_ns(change["before"]), format_ns(change["after"]), percent, verdict]

    def named_row(change: dict[str, Any]) -> list[str]:
        is_kernel, old_count, new_count = change["what"] == "kernel", change["count_before"], change["count_after"]
        each = ""
        if change["before"] and new_count and old_count != new_count:
            each = f"{change['after'] / new_count / (change['before'] / old_count) - 1:+,.1%}"
        return [
            short_kernel_name(change["name"]) if is_kernel else change["name"],
            "" if is_kernel else {"gpu": "GPU", "host": "host"}[change["spent_on"]],
            " to ".join(dict.fromkeys(f"{round(count, 1):,.10g}" for count in (old_count, new_count))),
            each,
            *amounts(change),
        ]

    whole, *changes = report["changes"]
    headers = [">before", ">after", ">change", "verdict"]
    rows = [["step, median" if report["steps"] else "span", *amounts(whole)]]
    rows += [[PARTS[change["name"]], *amounts(change)] for change in changes if change["what"] == "part"]
    tables = [
        Table(
            "In each step" if report["steps"] else "On each GPU" if len(rows) > 1 else "In all",
            ["figure", *headers],
            rows,
        )
    ]
    for what in ("range", "operator", "kernel"):
        named = [change for change in changes if change["what"] == what]
        rows = [named_row(change) for change in named[:CHANGES_OF_A_KIND]]
        columns = [what, "time on", ">calls", ">each call", *headers]
        tables.append(Table(f"{what.title()}s that changed", columns, rows, left_out(len(named), CHANGES_OF_A_KIND)))

    headline = f"{report['before']} against {report['after']}"
    if report["steps"]:
        headline += f", by step: {counted(report['steps'][0], 'step')} against {report['steps'][1]:,}"
    else:
        headline += ", by totals, for lack of steps"
    healthy = f"No regression past {report['threshold_percent']:g}%." if whole["verdict"] else None
    return render(headline, report, tables, healthy)
