"""The Probe that `torchprobe run` starts, and the guessing of steps until the script marks one itself."""

import os
from functools import partial

from torch.utils.data import get_worker_info

from torchprobe.hooks.finder import StepFinder
from torchprobe.probe import Probe
from torchprobe.recording.state import now
from torchprobe.recording.timeline import Timeline


class UnmarkedLoop:
    def __init__(self, may_have_no_steps: bool) -> None:
        self.probe = Probe()
        self._is_in_a_child, self._may_be_a_worker = False, may_have_no_steps
        now.steps_are_marked = False  # as an earlier cell may have left it
        self._start_probe(may_have_no_steps)
        self.finder = StepFinder(self._timeline)
        os.register_at_fork(after_in_child=partial(setattr, self, "_is_in_a_child", True))

    def _start_probe(self, may_have_no_steps: bool) -> None:
        if not now.probes and (timeline := self.probe.start().timeline):
            timeline.delegated = may_have_no_steps
            # A C function, since Python discards what a signal handler raises inside a fork hook.
            os.register_at_fork(after_in_parent=partial(setattr, timeline, "delegated", True))

    def _timeline(self) -> Timeline | None:
        if now.steps_are_marked or ((self._is_in_a_child or self._may_be_a_worker) and get_worker_info()):
            if not self.finder.busy:
                self.finder.remove()
            return None
        if self._is_in_a_child:  # a forked rank
            self._is_in_a_child, self.probe = False, Probe()
            self._start_probe(may_have_no_steps=True)
        return now.timeline

    def close(self, error: BaseException | None = None) -> None:
        """For a notebook's cell. A script's Probe closes at exit."""
        self.probe.close(error)
        self.finder.remove()


def watch_unmarked_loop(may_have_no_steps: bool) -> UnmarkedLoop:
    return UnmarkedLoop(may_have_no_steps)
