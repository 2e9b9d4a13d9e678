"""Shows on stderr how much of a large run has been read."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torchprobe.common.units import format_bytes

MIN_BYTES = 64 * 2**20
WIDTH = 30


@contextmanager
def progress_bar(total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Gives the function to call with each amount read. A log gets a line for each tenth instead of a moving bar."""
    moving = sys.stderr.isatty()
    read = shown = 0

    def advance(size: int) -> None:
        nonlocal read, shown
        read += size
        percent = min(read * 100 // max(total_bytes, 1), 100)
        if total_bytes >= MIN_BYTES and percent >= shown + (1 if moving else 10):
            shown = percent if moving else percent // 10 * 10
            bar = f"Reading {format_bytes(total_bytes)} [{'#' * (WIDTH * percent // 100):<{WIDTH}}] {percent}%"
            print(bar, end="\r" if moving else "\n", file=sys.stderr, flush=True)

    try:
        yield advance
    finally:
        if moving and shown:
            print(file=sys.stderr)
