"""The report on the dumps of NCCL's flight recorder."""

from pathlib import Path

from torchprobe.errors import InputError

from .views import Views


def holds_dumps(path: Path) -> bool:
    """Whether `path` is a dump or a folder of them. It is asked of every pickle, JSON file and folder."""
    return False


def views(path: Path) -> Views:
    raise InputError(f"{path} holds flight-recorder dumps, which cannot be read.")
