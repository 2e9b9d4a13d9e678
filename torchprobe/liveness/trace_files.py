"""The two files that a rank keeps open for `faulthandler`. They stay empty in a healthy run, and then go."""

import os
from pathlib import Path

from torchprobe.log import harmless
from torchprobe.rundir.heartbeat import FROZEN_FILE, SIGTERM_FILE
from torchprobe.rundir.stack_dumps import Stack, parse_stacks

from .dead_man import DeadMansSwitch
from .native_traces import FrozenTrace, SigtermTrace, frozen_notice

_MAX_BYTES = 4 * 2**20


class TraceFiles:
    """Making it, `take_frozen_stack` and `remove` use the disk. The other methods do not."""

    def __init__(self, folder: Path, attempt: int) -> None:
        self._paths = [folder / name.format(attempt=attempt) for name in (FROZEN_FILE, SIGTERM_FILE)]
        self._descriptors = [os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666) for path in self._paths]
        self._switches: list[FrozenTrace | DeadMansSwitch] = []
        self.sigterm: SigtermTrace | None = None

    def arm(self, notice: str | None) -> None:
        """With no `notice`, only SIGTERM is traced."""
        self.sigterm = SigtermTrace(self._descriptors[1])
        if notice:
            with harmless("watching for native code that holds the GIL"):
                self._switches.append(FrozenTrace(self._descriptors[0]))
                self._switches.append(frozen_notice(notice))

    def hold_off(self, seconds: float) -> bool:
        """Returns whether the process may have been frozen since the last time."""
        fired = [switch.hold_off(seconds) for switch in self._switches]
        return any(fired)

    def take_frozen_stack(self, thread_id: int | None) -> Stack:
        text = os.pread(self._descriptors[0], _MAX_BYTES, 0).decode(errors="replace")
        os.ftruncate(self._descriptors[0], 0)
        return dict(parse_stacks(text)).get(thread_id, [])

    def disarm(self, in_forked_child: bool = False) -> None:
        while self._switches:
            switch = self._switches.pop()
            switch.forget() if in_forked_child else switch.close()
        if self.sigterm:
            self.sigterm.close()

    def remove(self) -> None:
        for path, descriptor in zip(self._paths, self._descriptors, strict=True):
            os.close(descriptor)
            path.unlink(missing_ok=True)
