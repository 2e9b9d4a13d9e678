"""Sends metrics to the loggers and, with `upload`, finished files too."""

import time
from functools import partial
from pathlib import Path
from typing import Any

from torchprobe.events import Listener, Run, Step
from torchprobe.log import warn_once
from torchprobe.publish.destinations import Destination, destinations
from torchprobe.publish.uploader import Uploader, gzipped, written
from torchprobe.rundir.writer import Table

SECONDS_PER_METRICS_FILE = 60


class Publisher(Listener):
    def on_start(self, run: Run) -> None:
        self._run = run
        self._clients: Any = None
        self._loggers: list[Destination] = []
        self._store = destinations(run.options.upload) if isinstance(run.options.upload, str) else None
        self._uploader = Uploader(self._folder)
        self._rows = Table()
        self._rows_due = 0.0  # the first goes at once, so that a wrong URL shows early
        if run.options.logger is not None:
            self._working_loggers()  # on the user's thread, where MLflow keeps its active run

    def _folder(self) -> str:
        return f"torchprobe/{self._run.directory.name}/rank{self._run.rank}"

    def _working_loggers(self) -> list[Destination]:
        own = self._run.options.logger
        clients = self._run.loggers if own is None else own
        if clients is not self._clients:  # a second Trainer brings its own
            self._clients, self._loggers = clients, destinations(clients)
        return [logger for logger in self._loggers if not logger.is_broken]

    def on_metrics(self, figures: dict[str, float], step: Step) -> None:
        """On the training thread, since Lightning's loggers are not safe to call from two."""
        if not (loggers := self._working_loggers()):
            return
        rank = self._run.rank
        prefix = f"torchprobe/{step.stage}/" + (f"rank{rank}/" if rank else "")
        metrics = {prefix + name: value for name, value in {**figures, "step_ms": step.duration_ns / 1e6}.items()}
        for logger in loggers:
            try:
                if logger.send_metrics:
                    logger.send_metrics(dict(metrics), step.number)
            except Exception as error:
                logger.give_up(error)
        if not all(logger.send_metrics for logger in loggers):
            self._rows.append({"step": step.number, **metrics})
            if time.monotonic() >= self._rows_due and not self._uploader.is_behind:
                self._send_rows()

    def _send_rows(self) -> None:
        """In a new file each time: an object store cannot append."""
        name, content = f"metrics-{time.time_ns() // 1000}.jsonl", self._rows.take()
        self._rows_due = time.monotonic() + SECONDS_PER_METRICS_FILE
        for logger in self._working_loggers():
            if not logger.send_metrics:
                self._uploader.send(name, partial(written, name, content), len(content), logger)

    def on_file(self, path: Path) -> None:
        options = self._run.options
        if not options.upload:
            return
        targets = self._store or self._working_loggers()
        if not any(target.send_file for target in self._store or self._loggers):
            warn_once("`upload` is on, but no logger takes files. Give `upload` a URL, or pass a `logger`.")
        settings = {".nsys-rep": options.capture, ".json": options.trace, ".pickle": options.memory}.get(path.suffix)
        prepare = partial(gzipped, path) if getattr(settings, "compress", False) else lambda _: path
        for target in targets:
            self._uploader.send(path.name, prepare, path.stat().st_size, target)

    def on_close(self) -> None:
        if self._run.options.upload:
            self._run.wait_for_disk()  # for the files that the other listeners have just queued
        if self._rows.chunks:
            self._send_rows()
        self._uploader.close()
