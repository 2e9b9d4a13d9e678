"""Describes the exception that ended a job, without keeping it or its message."""

import re
import time
import traceback
from signal import strsignal

from msgspec import structs

from torchprobe.common.frames import Frame
from torchprobe.common.torch_private import exit_codes_of_failed_workers
from torchprobe.log import GPU_HAS_FAILED
from torchprobe.rundir.heartbeat import Cause, Failure, Place
from torchprobe.rundir.stack_dumps import phase_of, telling_frame

from .stacks import Placer, encodable

_FROM_A_COLLECTIVE = re.compile(r"gloo|nccl|c10d|TCPStore|monitoredBarrier", re.IGNORECASE)
_TIMEOUT = re.compile(r"timed out|time-?out|failed to pass monitoredBarrier", re.IGNORECASE)
_LOST_PEER = re.compile(
    r"closed by peer|reset by peer|broken pipe|remote process exited|was aborted|socket (unexpectedly )?closed"
    r"|connection was likely closed|connection refused",
    re.IGNORECASE,
)
_WORKER_DIED = re.compile(r"DataLoader worker \(pid.*(killed by signal: (?P<signal>[A-Za-z ]+)|exited unexpectedly)")
_SIGNAL_NAMES = {
    "Killed": "SIGKILL",
    "Terminated": "SIGTERM",
    "Bus error": "SIGBUS",
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
}
_NO_SHARED_MEMORY = re.compile(r"(unable to write to file </torch_|unable to allocate shared memory).*No space left")
_RAISED_ELSEWHERE = re.compile(r"Caught \w+ in (DataLoader worker|pin memory thread|replica)")
_TRACEBACK_LINE = re.compile(r'^  File "(.*)", line ([0-9]+), in (.*)$', re.MULTILINE)
_MAX_CHAIN = 8


def describe_failure(error: BaseException, position: Place, placer: Placer) -> Failure:
    chain = _chain(error)
    # A rank that fails and then times out in a barrier of its clean-up is no victim.
    error = next((link for link in chain if _cause(link) not in ("timeout", "lost_peer")), error)
    stack = [
        Frame(frame.f_code.co_filename, line or 0, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ][::-1]
    place = placer.place(position, stack)
    if place.in_step and not place.phase:
        place = structs.replace(place, phase=phase_of(stack))
    if _RAISED_ELSEWHERE.match(text := _text(error)):
        there = [Frame(file, int(line), function) for file, line, function in _TRACEBACK_LINE.findall(text)]
        place = structs.replace(place, frame=encodable(telling_frame(there[::-1] + stack)))
    deaths = (match["signal"] for link in chain if (match := _WORKER_DIED.search(_text(link))))
    signal = next(filter(None, deaths), "").strip() or _signal_in_exit_codes(error)
    # A worker that dies while it hands over a batch breaks the connection before torch has noticed its death.
    is_cut_off = place.activity == "loader" and issubclass(type(error), ConnectionError | EOFError)
    cause = "worker_died" if is_cut_off or signal else _cause(error)
    return Failure(type(error).__name__, place, time.time_ns() // 1000, cause, _SIGNAL_NAMES.get(signal))


def _signal_in_exit_codes(error: BaseException) -> str:
    """A fork server's workers are not the job's children, so torch's message does not name their signal."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    codes = (code for frame in frames for code in exit_codes_of_failed_workers(frame))
    return next((strsignal(-code) or "" for code in codes if code < 0), "")


def _chain(error: BaseException) -> list[BaseException]:
    chain = [error]
    while len(chain) < _MAX_CHAIN and (earlier := chain[-1].__context__) is not None:
        chain.append(earlier)
    return chain


def _text(error: BaseException) -> str:
    """`str(error)` would run the user's code."""
    arguments = BaseException.args.__get__(error)  # type: ignore[attr-defined]
    return next((str.__str__(argument) for argument in arguments if issubclass(type(argument), str)), "")


def _cause(error: BaseException) -> Cause | None:
    text = _text(error)
    if not issubclass(type(error), RuntimeError):
        return None
    if _WORKER_DIED.search(text):
        return "worker_died"
    if _NO_SHARED_MEMORY.search(text):
        return "shared_memory"
    if GPU_HAS_FAILED.search(text):
        return "sticky_cuda"
    if type(error).__module__.startswith("torch.distributed") or _FROM_A_COLLECTIVE.search(text):
        return "lost_peer" if _LOST_PEER.search(text) else "timeout" if _TIMEOUT.search(text) else None
    return None
