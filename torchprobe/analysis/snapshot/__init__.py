"""PyTorch memory snapshots: who holds the memory, and why it ran out."""

from pathlib import Path
from typing import Any

from .device import Snapshot
from .summary import summarise


def analyse_snapshot(path: str | Path) -> dict[str, Any]:
    """The report on a snapshot file. Raises `InputError` if it cannot be read."""
    from .reader import read_snapshot  # a job that writes snapshots has no use for its imports

    return read_snapshot(Path(path), _analyse)


def _analyse(raw: Any) -> dict[str, Any]:
    return summarise(Snapshot(raw))
