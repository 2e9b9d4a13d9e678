"""Loads a snapshot that a stranger may have written."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchprobe.analysis.safe_pickle import read_pickle


def read_snapshot[Result](path: Path, digest: Callable[[Any], Result]) -> Result:
    """What `digest` makes of the file's content."""
    return read_pickle(path, digest, "a memory snapshot")
