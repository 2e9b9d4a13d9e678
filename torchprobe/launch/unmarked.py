"""The Probe that `torchprobe run` starts, and the guessing of steps until the script marks one itself."""

import os

from torch.utils.data import get_worker_info

from torchprobe.hooks.finder import StepFinder
from torchprobe.probe import Probe
from torchprobe.recording.state import now
from torchprobe.recording.timeline import Timeline


class _UnmarkedLoop:
    def __init__(self, may_have_no_steps: bool) -> None:
        self._start_probe(may_have_no_steps)
        self.finder = StepFinder(self._timeline)
        os.register_at_fork(after_in_parent=self._expect_steps_elsewhere)

    def _start_probe(self, may_have_no_steps: bool) -> None:
        self._pid = os.getpid()
        if not now.probes and (timeline := Probe().start().timeline):
            timeline.delegated = may_have_no_steps

    @staticmethod
    def _expect_steps_elsewhere() -> None:
        if now.timeline:
            now.timeline.delegated = True

    def _timeline(self) -> Timeline | None:
        if now.steps_are_marked or get_worker_info():
            if not self.finder.busy:
                self.finder.remove()
            return None
        if now.timeline is None and self._pid != os.getpid():  # a forked rank
            self._start_probe(may_have_no_steps=True)
        return now.timeline


def watch_unmarked_loop(may_have_no_steps: bool) -> None:
    _UnmarkedLoop(may_have_no_steps)
