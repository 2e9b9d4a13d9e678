"""Finished files appear whole, and never replace another."""

import itertools
import os
import re
from collections.abc import Callable
from pathlib import Path

FORMAT = 1
RUNS_FOLDER = "torchprobe-runs"
TRIGGERS_FOLDER = "triggers"


def safe_name(text: str) -> str:
    """`text` as part of a file name."""
    return re.sub(r"[^\w.+-]+", "_", text)[:80]


def save_new(path: Path, write: Callable[[Path], object]) -> Path:
    """Have `write` fill a hidden file, then name it `path`, or `name.2.ext` and so on if that is taken."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        write(partial)
        numbered = (path.with_stem(f"{path.stem}.{copy}") for copy in itertools.count(2))
        free = next(name for name in itertools.chain([path], numbered) if not name.exists())
        return partial.rename(free)
    finally:
        partial.unlink(missing_ok=True)
