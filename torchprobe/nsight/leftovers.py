"""Keeps nsys's raw files, which hold the environment of every process, from outliving a job that is killed."""

import fcntl
import os
import platform
import shutil
import tempfile
from pathlib import Path

from torchprobe.log import ignoring

_FOLDER_PREFIX = "torchprobe-nsys-"
_RAW_STREAMS = "nsys-report-*.qdstrm"
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_OWNER_FILE = "owner"


def _temporary_folder() -> str:
    """As `tempfile.gettempdir`, which would keep its answer even if the script then set TMPDIR."""
    before = tempfile.tempdir
    try:
        return tempfile.gettempdir()
    finally:
        tempfile.tempdir = before


def _this_machine() -> list[str]:
    """Containers differ in their host names and share the boot id. A reboot changes only the boot id."""
    return [platform.node(), _BOOT_ID.read_text().strip()]


def make_private_folder() -> tuple[Path, int]:
    """A new folder, and a descriptor that keeps `remove_leftovers` away from it while any process has it open."""
    folder = Path(tempfile.mkdtemp(prefix=_FOLDER_PREFIX))
    lock = os.open(folder / _OWNER_FILE, os.O_RDWR | os.O_CREAT)
    fcntl.flock(lock, fcntl.LOCK_EX)
    os.write(lock, " ".join(_this_machine()).encode())
    return folder, lock


def remove_leftovers() -> None:
    """Remove the private folders of this user's jobs of which every process was killed."""
    with ignoring(OSError):
        for folder in Path(_temporary_folder()).glob(f"{_FOLDER_PREFIX}*"):
            with ignoring(OSError, ValueError):
                if folder.lstat().st_uid == os.getuid() and _is_abandoned(folder):
                    shutil.rmtree(folder)


def _is_abandoned(folder: Path) -> bool:
    with (folder / _OWNER_FILE).open("r+") as owner:
        # A lock may mean nothing to another machine that shares the folder, so only our own machine's are tried.
        if set(owner.read().split()).isdisjoint(_this_machine()):
            return False
        with ignoring(BlockingIOError):
            fcntl.flock(owner, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
    return False


class NamelessStreams:
    """Takes the names from the streams that nsys is writing, so that the kernel frees them if all of us are killed.

    nsys opens a stream again by name to make the report. It finds a link to a descriptor of this process there.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._links: dict[str, int] = {}

    def update(self) -> None:
        for stream in self._folder.glob(_RAW_STREAMS):
            with ignoring(OSError):  # nsys may have just removed it
                descriptor = os.open(stream, os.O_RDWR | os.O_NOFOLLOW)
                target = f"/proc/{os.getpid()}/fd/{descriptor}"
                self._links[target] = descriptor
                link = self._folder / "link"
                link.symlink_to(target)
                link.replace(stream)
        with ignoring(OSError):
            in_use = {os.readlink(path) for path in self._folder.iterdir() if path.is_symlink()}
            for target in self._links.keys() - in_use:
                os.close(self._links.pop(target))
