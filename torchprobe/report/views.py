"""What each kind of input hands to the `report` and `compare` commands."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class Views:
    report: dict[str, Any]
    """What `--json` prints. A comparison has the key `regression`, which decides the exit code."""
    text: Callable[[dict[str, Any]], str]
    """Given `report`."""
    html: Callable[[Path], str] | None = None
    """Given the folder that the page will lie in. A comparison has no page."""
