"""Looks at this process's threads, from a thread of ours."""

import inspect
import sys
import threading
from collections.abc import Iterable
from types import FrameType

from msgspec import structs

from torchprobe.common.frames import Frame
from torchprobe.common.thread_stacks import stack_of
from torchprobe.common.units import printable
from torchprobe.events import Listener
from torchprobe.rundir.heartbeat import Place
from torchprobe.rundir.stack_dumps import Stack, is_ours, telling_frame, with_stack

_HOOKS = [name for name in vars(Listener) if name.startswith("on_") or name == "next_step"]


def frames_of(thread_id: int | None) -> Stack:
    return [Frame(file, line or 0, function) for file, line, function in stack_of(thread_id)]


def encodable(frame: Frame | None) -> Frame | None:
    """A file's name may hold bytes that JSON cannot."""
    return frame and Frame(printable(frame.file), frame.line, printable(frame.function))


def all_threads() -> dict[int, tuple[str, Stack]]:
    """The name and stack of each thread that is not ours, by id. Only for a job that stands still."""
    ids = list(sys._current_exceptions())
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    stacks = {thread_id: frames_of(thread_id) for thread_id in ids}
    return {
        thread_id: (names.get(thread_id, "native"), stack)
        for thread_id, stack in stacks.items()
        if stack
        and not (
            is_ours(stack[-1])
            and thread_id not in names
            and not any(one.is_users and not is_ours(one) for one in stack)
        )
    }


def exception_being_handled(thread_id: int | None) -> str | None:
    """The name of its type. Only for a job that stands still."""
    error = sys._current_exceptions().get(thread_id or 0)
    return None if error is None or issubclass(type(error), StopIteration) else type(error).__name__


def rank_in_rendezvous(thread_id: int | None) -> tuple[int, int] | None:
    """The rank and world size that the thread has passed to `init_process_group`, in which it stands."""
    frame: FrameType | None = sys._current_frames().get(thread_id or 0)
    while frame and not (
        frame.f_code.co_name == "init_process_group" and "distributed_c10d" in frame.f_code.co_filename
    ):
        frame = frame.f_back
    rank, size = (frame.f_locals.get("rank"), frame.f_locals.get("world_size")) if frame else (None, None)
    return (rank, size) if type(rank) is int and type(size) is int and 0 <= rank < size else None


class Placer:
    """Says what a stack shows. It knows the hooks of the user's `listeners`."""

    def __init__(self, listeners: Iterable[Listener]) -> None:
        hooks = ((type(one), inspect.getattr_static(one, name)) for one in listeners for name in _HOOKS)
        codes = [(kind, hook.__code__) for kind, hook in hooks if inspect.isfunction(hook)]
        self._listener_at = {
            Frame(code.co_filename, line, code.co_name): kind.__name__
            for kind, code in codes
            for _, _, line in code.co_lines()
            if line and code.co_filename != inspect.getfile(Listener)
        }

    def place(self, position: Place, stack: Stack) -> Place:
        place = with_stack(position, stack)
        listener = next((self._listener_at[frame] for frame in stack if frame in self._listener_at), None)
        if listener and place.activity != "collective":
            place = structs.replace(place, activity="listener", name=listener)
        return structs.replace(place, frame=encodable(place.frame))

    def place_in_backward(self, place: Place, threads: Iterable[tuple[str, Stack]]) -> Place:
        """On a GPU, the user's hooks and backward functions run on a thread of autograd's."""
        for name, stack in threads:
            frame = telling_frame(stack)
            if name == "native" and frame and frame.is_users and not is_ours(stack[-1]):
                return self.place(place, stack)
        return place
