"""The exit code of the script that `torchprobe run` runs. Python does not tell `atexit` hooks about it."""

import signal
import traceback

from torchprobe.common.handlers import code_of

KILLED_BY_SIGNAL = 128
"""A shell adds the signal's number to this."""

_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)

code: int | None = None
"""None until the script has ended, and under plain `python`."""
signal_name: str | None = None
"""Of the signal whose handler ended the script."""


def code_after(error: BaseException | None) -> int:
    """What Python exits with when `error` leaves the script."""
    if isinstance(error, SystemExit):
        return error.code % 256 if isinstance(error.code, int) else int(error.code is not None)
    if isinstance(error, KeyboardInterrupt):
        return KILLED_BY_SIGNAL + signal.SIGINT
    return int(error is not None)


def signal_behind(error: BaseException | None) -> str | None:
    """The name of the signal whose handler raised `error`, or had a framework raise it."""
    if isinstance(error, KeyboardInterrupt) or (error is not None and isinstance(error.__context__, KeyboardInterrupt)):
        return "SIGINT"
    if type(error).__name__ == "SIGTERMException":  # Lightning's
        return "SIGTERM"
    raised_in = {frame.f_code for frame, _ in traceback.walk_tb(None if error is None else error.__traceback__)}
    return next((number.name for number in _ENDING_SIGNALS if code_of(signal.getsignal(number)) in raised_in), None)


def record(error: BaseException | None) -> None:
    global code, signal_name
    code, signal_name = code_after(error), signal_behind(error)
