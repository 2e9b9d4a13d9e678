"""Sends files to their destinations on a thread of its own, which the job waits for only so long."""

import gzip
import queue
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

from torchprobe.common.threads import start_thread
from torchprobe.log import warn_once
from torchprobe.publish.destinations import Destination

PATIENCE_SECONDS = 20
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


class Uploader:
    """`folder` gives the folder that files go to at their destination, such as `torchprobe/RUN/rank0`."""

    def __init__(self, folder: Callable[[], str]) -> None:
        self._folder = folder
        self._uploads: queue.SimpleQueue[tuple[str, Prepare, Destination] | None] = queue.SimpleQueue()
        self._ended: threading.Event | None = None
        self._starting = threading.Lock()
        self._deadline = 0.0

    @property
    def is_behind(self) -> bool:
        return not self._uploads.empty()

    def send(self, name: str, prepare: Prepare, size: int, target: Destination) -> None:
        self._deadline = max(self._deadline, time.monotonic()) + size / _SLOWEST_BYTES_PER_SECOND
        self._uploads.put((name, prepare, target))
        with self._starting:
            self._ended = self._ended or start_thread("uploading", self._send_until_closed)

    def _send_until_closed(self) -> None:
        while upload := self._uploads.get():
            name, prepare, target = upload
            try:
                if target.send_file and not target.is_broken:
                    with tempfile.TemporaryDirectory() as scratch:
                        target.send_file(prepare(Path(scratch)), self._folder())
            except Exception as error:
                target.give_up(error, name)

    def close(self) -> None:
        if self._ended:
            self._uploads.put(None)
            if not self._ended.wait(max(self._deadline - time.monotonic(), 0) + PATIENCE_SECONDS):
                warn_once("an upload has not finished, and the job will not wait for it. The local files are whole.")
