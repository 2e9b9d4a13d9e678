"""Sends metrics to the loggers and, with `upload`, finished files too."""

import time
from functools import partial
from pathlib import Path

from torchprobe.events import Listener, Step
from torchprobe.log import warn_once
from torchprobe.publish.destinations import Destination, destinations
from torchprobe.publish.uploader import Uploader, gzipped, written
from torchprobe.recording.run import Run, Table

SECONDS_PER_METRICS_FILE = 60
_MAX_UNSENT_ROWS = 100_000


class Publisher(Listener):
    def on_start(self, run: Run) -> None:
        self._run = run
        self._loggers: list[Destination] | None = None
        self._uploader = Uploader()
        self._rows = Table(_MAX_UNSENT_ROWS)
        self._rows_due = 0.0  # the first goes at once, so that a wrong URL shows early
        run.on_metrics.append(self._send_metrics)
        if run.options.upload:
            run.on_file.append(self._send_file)
        if run.options.logger is not None:
            self._working_loggers()  # on the user's thread, where MLflow keeps its active run

    @property
    def _folder(self) -> str:
        return f"torchprobe/{self._run.directory.name}/rank{self._run.rank}"

    def _working_loggers(self) -> list[Destination]:
        if not self._loggers:
            own = self._run.options.logger
            self._loggers = destinations(self._run.loggers if own is None else own)
        return [logger for logger in self._loggers if logger.name not in self._uploader.broken]

    def _send_metrics(self, figures: dict[str, float], step: Step) -> None:
        """On the training thread, since Lightning's loggers are not safe to call from two."""
        if not (loggers := self._working_loggers()):
            return
        run = self._run
        watchdog = run.timeline.listeners.watchdog
        prefix = f"torchprobe/{step.stage}/" + (f"rank{run.rank}/" if run.rank else "")
        metrics = {prefix + name: value for name, value in {**figures, "step_ms": step.duration_ns / 1e6}.items()}
        for logger in loggers:
            try:
                if logger.send_metrics:
                    watchdog.arm()
                    watchdog.call(logger.send_metrics, dict(metrics), step.number)
            except Exception as error:
                self._uploader.drop(logger, error)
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
                self._uploader.send(partial(written, name, content), len(content), self._folder, logger)

    def _send_file(self, path: Path) -> None:
        options = self._run.options
        targets = destinations(options.upload) if isinstance(options.upload, str) else self._working_loggers()
        if not any(target.send_file for target in targets) and not self._uploader.broken:
            warn_once("`upload` is on, but no logger takes files. Give `upload` a URL, or pass a `logger`.")
        settings = {".nsys-rep": options.capture, ".json": options.trace, ".pickle": options.memory}.get(path.suffix)
        prepare = partial(gzipped, path) if getattr(settings, "compress", False) else lambda _: path
        for target in targets:
            self._uploader.send(prepare, path.stat().st_size, self._folder, target)

    def on_close(self) -> None:
        if self._rows.lines:
            self._send_rows()
        self._uploader.close()
