"""Picks up the requests that `torchprobe trigger` leaves in the run directory."""

import json
import time

from torchprobe.events import TRAIN, Listener, Run
from torchprobe.log import warn_once
from torchprobe.rundir.files import TRIGGERS_FOLDER


class Triggers(Listener):
    def on_start(self, run: Run) -> None:
        self._run = run
        self._started_us = time.time_ns() // 1000
        self._seen: set[str] = set()

    def on_tick(self) -> None:
        if self._run.claimed:
            self._run.in_background(self._look)

    def _look(self) -> None:
        run = self._run
        for path in run.directory.glob(f"{TRIGGERS_FOLDER}/[!.]*.json"):
            if path.name in self._seen:
                continue
            self._seen.add(path.name)
            request = json.loads(path.read_text())
            if request["made_us"] < self._started_us:  # meant for an earlier attempt
                continue
            if request["step"] < run.next_number(TRAIN):
                warn_once(f"a trigger for step {request['step']} came too late. Ask again, with a later --at.")
                continue
            for kind in request["kinds"]:
                length = 1 if kind == "snapshot" else int(request["steps"])
                run.windows(kind).request(TRAIN, int(request["step"]), length)
