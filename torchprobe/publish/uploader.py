"""Sends files to their destinations on a thread of its own, which the job waits for only so long."""

import gzip
import queue
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torchprobe.log import warn_of_failure, warn_once
from torchprobe.publish.destinations import Destination
from torchprobe.recording.watchdog import PATIENCE_SECONDS

_SLOWEST_BYTES_PER_SECOND = 1_000_000

Prepare = Callable[[Path], Path]
"""Gives the file to send. It may make one in the scratch folder that it is passed."""


def gzipped(path: Path, scratch: Path) -> Path:
    copy = scratch / f"{path.name}.gz"
    with path.open("rb") as plain, gzip.open(copy, "wb", 6) as packed:
        shutil.copyfileobj(plain, packed)
    return copy


def written(name: str, content: bytes, scratch: Path) -> Path:
    (scratch / name).write_bytes(content)
    return scratch / name


@dataclass(frozen=True)
class _Upload:
    prepare: Prepare
    folder: str
    target: Destination


class Uploader:
    def __init__(self) -> None:
        self.broken: set[str] = set()
        """The names of the destinations that have failed."""
        self._uploads: queue.SimpleQueue[_Upload | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._deadline = 0.0

    @property
    def is_behind(self) -> bool:
        return not self._uploads.empty()

    def drop(self, target: Destination, error: Exception) -> None:
        self.broken.add(target.name)
        warn_of_failure(f"sending to {target.name}", error)

    def send(self, prepare: Prepare, size: int, folder: str, target: Destination) -> None:
        self._deadline = max(self._deadline, time.monotonic()) + size / _SLOWEST_BYTES_PER_SECOND
        self._uploads.put(_Upload(prepare, folder, target))
        if not self._thread:
            self._thread = threading.Thread(target=self._send_until_closed, name="torchprobe-upload", daemon=True)
            self._thread.start()

    def _send_until_closed(self) -> None:
        while upload := self._uploads.get():
            target = upload.target
            try:
                if target.send_file and target.name not in self.broken:
                    with tempfile.TemporaryDirectory() as scratch:
                        target.send_file(upload.prepare(Path(scratch)), upload.folder)
            except Exception as error:
                self.drop(target, error)

    def close(self) -> None:
        if self._thread:
            self._uploads.put(None)
            self._thread.join(max(self._deadline - time.monotonic(), 0) + PATIENCE_SECONDS)
            if self._thread.is_alive():
                warn_once("an upload has not finished, and the job will not wait for it. The local files are whole.")
