"""Tells a rank that has not reached its first step from a process that never will.

Under `torchprobe run` every process that imports torch has a Probe: launchers, pools and loader workers too.
"""

import multiprocessing
from pathlib import Path

from torchprobe.log import ignoring
from torchprobe.rundir.layout import rank_folders
from torchprobe.rundir.ranks import rank_from_environment

from .children import descendants
from .flight_recorder import is_distributed


def is_helper() -> bool:
    """A child of `multiprocessing` inherits its parent's rank variables, and is a rank only once it says so."""
    return multiprocessing.current_process().name != "MainProcess" and not is_distributed()


def knows_its_rank() -> bool:
    return is_distributed() or (not is_helper() and rank_from_environment() is not None)


def has_children_with_torch() -> bool:
    """Then the steps may be theirs."""
    for pid in descendants():
        with ignoring(OSError):
            if b"libtorch" in Path(f"/proc/{pid}/maps").read_bytes():
                return True
    return False


def has_ranks_written_since(directory: Path, start_us: int) -> bool:
    folders = rank_folders(directory) if directory.is_dir() else []
    return any(folder.last_written() * 1e6 > start_us for folder in folders)
