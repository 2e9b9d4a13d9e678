"""Sends metrics to the loggers and, with `upload`, finished files too."""

import gzip
import queue
import shutil
import tempfile
import threading
import time
from pathlib import Path

from torchprobe.destinations import Destination, copy_under, destinations
from torchprobe.events import Listener, Step
from torchprobe.log import warn_of_failure, warn_once
from torchprobe.run import Run
from torchprobe.watchdog import PATIENCE_SECONDS

_SLOWEST_BYTES_PER_SECOND = 1_000_000


class Publisher(Listener):
    def on_start(self, run: Run) -> None:
        self._run = run
        self._loggers: list[Destination] | None = None
        self._broken: set[str] = set()
        self._files: queue.SimpleQueue[tuple[Path, list[Destination]] | None] = queue.SimpleQueue()
        self._uploader: threading.Thread | None = None
        self._upload_deadline = 0.0
        run.on_metrics.append(self._send_metrics)
        if run.options.upload:
            run.on_file.append(self._queue_file)
        if run.options.logger is not None:
            self._working_loggers()  # on the user's thread, where MLflow keeps its active run

    def _working_loggers(self) -> list[Destination]:
        if not self._loggers:
            own = self._run.options.logger
            self._loggers = destinations(self._run.loggers if own is None else own)
        return [logger for logger in self._loggers if logger.name not in self._broken]

    def _drop(self, logger: Destination, error: Exception) -> None:
        self._broken.add(logger.name)
        warn_of_failure(f"sending to {logger.name}", error)

    def _send_metrics(self, figures: dict[str, float], step: Step) -> None:
        """On the training thread, since Lightning's loggers are not safe to call from two."""
        run = self._run
        watchdog = run.timeline.listeners.watchdog
        for logger in self._working_loggers():
            prefix = f"torchprobe/{step.stage}/" + (f"rank{run.rank}/" if run.rank else "")
            metrics = {prefix + name: value for name, value in {**figures, "step_ms": step.duration_ns / 1e6}.items()}
            try:
                watchdog.arm()
                if logger.send_metrics:
                    watchdog.call(logger.send_metrics, metrics, step.number)
            except Exception as error:
                self._drop(logger, error)

    def _queue_file(self, path: Path) -> None:
        url = self._run.options.upload
        targets = [Destination(url, None, copy_under(url))] if isinstance(url, str) else self._working_loggers()
        if not any(target.send_file for target in targets) and not self._broken:
            warn_once("`upload` is on, but no logger takes files. Give `upload` a URL, or pass a `logger`.")
        seconds = len(targets) * path.stat().st_size / _SLOWEST_BYTES_PER_SECOND
        self._upload_deadline = max(self._upload_deadline, time.monotonic()) + seconds
        self._files.put((path, targets))
        if not self._uploader:
            self._uploader = threading.Thread(target=self._upload_until_closed, name="torchprobe-upload", daemon=True)
            self._uploader.start()

    def _upload_until_closed(self) -> None:
        while item := self._files.get():
            path, targets = item
            for target in targets:
                try:
                    if target.name not in self._broken:
                        self._upload(path, target)
                except Exception as error:
                    self._drop(target, error)

    def _upload(self, path: Path, target: Destination) -> None:
        options = self._run.options
        settings = {".nsys-rep": options.capture, ".json": options.trace, ".pickle": options.memory}.get(path.suffix)
        folder = f"torchprobe/{path.parent.parent.name}/{path.parent.name}"
        with tempfile.TemporaryDirectory() as scratch:
            if getattr(settings, "compress", False):
                with path.open("rb") as plain, gzip.open(path := Path(scratch, path.name + ".gz"), "wb", 6) as packed:
                    shutil.copyfileobj(plain, packed)
            if target.send_file:
                target.send_file(path, folder)

    def on_close(self) -> None:
        if self._uploader:
            self._files.put(None)
            self._uploader.join(max(self._upload_deadline - time.monotonic(), 0) + PATIENCE_SECONDS)
            if self._uploader.is_alive():
                warn_once("an upload has not finished, and the job will not wait for it. The local files are whole.")
