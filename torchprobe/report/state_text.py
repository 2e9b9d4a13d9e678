"""The line that leads every summary, report and page of a run: its state, and what it was."""

import time
from typing import Any

from torchprobe.analysis.state.wording import clauses, duration
from torchprobe.common.units import counted, printable

_SHORT_COMMIT = 10


def state_lines(report: dict[str, Any]) -> list[str]:
    """None for a run that has no record of its state."""
    job = report["job"]
    if not report["state"]:
        return []
    hosts = f" and {counted(job['hosts'] - 1, 'other host')}" if job["hosts"] > 1 else ""
    what = clauses(
        f"{job['script'] or 'a script'} on {job['host']}{hosts}",
        f"started {time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(job['start_us'] / 1e6))}",
        f"{'ran' if job['has_ended'] else 'up'} for {duration(job['seconds'])}",
        f"commit {job['commit'][:_SHORT_COMMIT]}" if job["commit"] else "",
        "" if job["exit_code"] is None else f"exit code {job['exit_code']}",
    )
    return [printable(f"{report['state']}: {what}")]
