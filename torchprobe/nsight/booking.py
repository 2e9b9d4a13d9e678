"""One window's entry in the ledger of our own nsys. Only threads of its own wait for the run directory's disk."""

import os
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from torchprobe.common.threads import start_thread
from torchprobe.nsight.session import Report, Session, Share, raw_report

_POLL_SECONDS = 0.05
_FOLDER_WAIT_SECONDS = 2
_SAVE_WAIT_SECONDS = 120

_being_saved: list[tuple[threading.Event, threading.Event]] = []
"""For each report, the events that say that its folder is known and that it has been published."""
os.register_at_fork(after_in_child=_being_saved.clear)


class Booking:
    """Create and end it while holding the ledger, together with the move of the trigger."""

    def __init__(self, session: Session, reports: list[Report], share: Share, find_folder: Callable[[], Path]) -> None:
        if not (reports and reports[-1].is_open):
            reports.append(Report())
        self._session, self._index, self._pid = session, len(reports) - 1, str(os.getpid())
        reports[self._index].shares[self._pid] = share
        self._folder_known = start_thread("making the run directory", partial(self._enter_folder, find_folder))

    def _enter_folder(self, find_folder: Callable[[], Path]) -> None:
        folder = None
        try:
            folder = str(find_folder())
        finally:  # if there is no folder to be had, the report should not wait for one
            with self._session.ledger() as reports:
                share = reports[self._index].shares[self._pid]
                share["folder"], share["folder_is_known"] = folder or share["folder"], True

    def relabel(self, reports: list[Report], label: str) -> None:
        reports[self._index].shares[self._pid]["label"] = label

    def end(self, reports: list[Report], publish: Callable[[Path], object] | None) -> None:
        """If this makes the report whole, `publish` is called on another thread once the report has been saved."""
        report = reports[self._index]
        report.shares[self._pid]["is_open"], report.last_to_close = False, self._pid
        is_whole = not report.is_open and self._session.settings["prompt_reports"]
        if publish and is_whole and raw_report(self._session.folder, self._index):
            published = start_thread("publishing an Nsight report", lambda: self._publish_when_saved(publish))
            _being_saved[:] = [
                *(pair for pair in _being_saved if not pair[1].is_set()),
                (self._folder_known, published),
            ]

    def _publish_when_saved(self, publish: Callable[[Path], object]) -> None:
        while not (report := self._session.reports()[self._index]).is_dealt_with:
            time.sleep(_POLL_SECONDS)
        if report.saved_as:
            publish(Path(report.saved_as))


def wait_for_reports() -> None:
    """Wait a bounded time for the reports of closed windows to be saved and published."""
    deadline = time.monotonic() + _SAVE_WAIT_SECONDS
    waiting, _being_saved[:] = _being_saved[:], []
    for folder_known, published in waiting:
        if not (folder_known.wait(_FOLDER_WAIT_SECONDS) and published.wait(deadline - time.monotonic())):
            return
