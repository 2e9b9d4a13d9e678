"""The exit code of the script that `torchprobe run` runs. Python does not tell `atexit` hooks about it."""

import signal

KILLED_BY_SIGNAL = 128
"""A shell adds the signal's number to this."""

code: int | None = None
"""None until the script has ended, and under plain `python`."""


def code_after(error: BaseException | None) -> int:
    """What Python exits with when `error` leaves the script."""
    if isinstance(error, SystemExit):
        return error.code % 256 if isinstance(error.code, int) else int(error.code is not None)
    if isinstance(error, KeyboardInterrupt):
        return KILLED_BY_SIGNAL + signal.SIGINT
    return int(error is not None)


def record(error: BaseException | None) -> None:
    global code
    code = code_after(error)
