"""Recognises an exception that one of the job's signal handlers raised.

Python runs a handler inside whatever Python code is running, ours included. What it raises belongs to the job.
"""

import inspect
import signal
import traceback
from types import CodeType, FrameType


def raised_by_signal_handler(error: BaseException) -> BaseException | None:
    """The handler's exception, if `error` is one, or is a library's reaction to one."""
    installed = {code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    ours = {frame for frame, _ in traceback.walk_tb(error.__traceback__)}
    link: BaseException | None = error
    while link is not None:
        frames = [frame for frame, _ in traceback.walk_tb(link.__traceback__)]
        if not frames or not _runs_inside(frames[0], ours):
            return None  # the job was already handling this one when it called us
        if any(frame.f_code in installed or _has_handler_arguments(frame) for frame in frames[1:]):
            return link
        link = link.__context__
    return None


def _runs_inside(frame: FrameType, outer: set[FrameType]) -> bool:
    return any(caller in outer for caller, _ in traceback.walk_stack(frame))


def code_of(handler: object) -> CodeType | None:
    function = handler.__func__ if inspect.ismethod(handler) else handler
    return function.__code__ if inspect.isfunction(function) else None


def _has_handler_arguments(frame: FrameType) -> bool:
    """A handler may have uninstalled itself, but it was called with a number and the frame that it interrupted."""
    names = inspect.getargvalues(frame)
    arguments = [names.locals.get(name) for name in names.args]
    rest = names.locals.get(names.varargs or "")
    arguments += rest if type(rest) is tuple else ()
    interrupted = frame.f_back is not None and any(value is frame.f_back for value in arguments)
    return interrupted and any(type(value) is int for value in arguments)
