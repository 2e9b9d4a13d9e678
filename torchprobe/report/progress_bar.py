"""Shows on stderr how much of a large input has been read."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from torchprobe.common.units import format_bytes

MIN_BYTES = 64 * 2**20


@contextmanager
def progress_bar(total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Gives the function to call with each amount read. A log gets only the bar's last state."""
    if total_bytes < MIN_BYTES:
        yield lambda size: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), redirect_stdout=False) as progress:
        yield partial(progress.advance, progress.add_task(f"Reading {format_bytes(total_bytes)}", total=total_bytes))
