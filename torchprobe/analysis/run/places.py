"""What a sampled stack says: which line to name, what that line was calling, and what kind of work it was."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from torchprobe.common.frames import LIBRARY, USER, Frame

Frames = tuple[Frame, ...]
"""Outermost first."""

_MODEL_CODE = ("nn/", "optim/", "autograd/", "amp/", "distributed/", "functional.py", "_dynamo/", "_functorch/")
_STEP_HOOKS = ("training_step", "predict_step")
_PASSING_ON = frozenset(
    ("_call_impl", "_wrapped_call_impl", "__call__", "wrapper", "inner", "decorate_context", "_use_grad")
)


@dataclass(frozen=True)
class SampledLine:
    frame: Frame
    """The innermost frame of the user's. Inside a loop that a library runs, it is that library's innermost."""
    call: Frame | None
    """What that line had called."""
    callers: Frames
    """The user's lines that led to it, outermost first, less those that run the whole loop."""
    in_model: bool
    in_step_hook: bool
    """It is in a framework's `training_step`, which counts as the forward phase whatever it does."""
    loads_data: bool
    communicates: bool
    waits_for_gpu: bool
    pause: str | None
    """The kind of pause that has such a stack."""

    def keys(self) -> dict[str, Any]:
        """For a finding or for an entry of `lines`."""
        return frame_keys(self.frame) | ({"call": _call_name(self.call)} if self.call else {})

    @property
    def with_caller(self) -> str:
        """For a line in a helper, which says little by itself."""
        return f"{self}, called from {self.callers[-1].short_name}" if self.callers else str(self)

    def __str__(self) -> str:
        return self.frame.short_name + (f", in {_call_name(self.call)}" if self.call else "")


def _call_name(frame: Frame) -> str:
    folder, _, name = frame.posix_path.rpartition("/")
    package = f"{folder.rpartition('/')[2]}/" if name == "__init__.py" else ""
    return f"{frame.function} ({package}{frame.short_name})"


def frame_keys(frame: Frame) -> dict[str, Any]:
    return {"file": frame.file, "line": frame.line, "function": frame.function}


@lru_cache(2**14)
def owner_of(file: str) -> int:
    return Frame(file, 0, "").owner


def loop_frames(stacks_in_phases: Iterable[tuple[Frames, str]]) -> set[Frame]:
    """The lines that run the whole loop, such as `trainer.fit(model)`. They are the ones seen in several phases."""
    phases: dict[Frame, set[str]] = defaultdict(set)
    for stack, phase in stacks_in_phases:
        for frame in stack:
            phases[frame].add(phase)
    return {frame for frame, seen in phases.items() if len(seen) > 1}


def place_of(stack: Frames, loop: set[Frame]) -> SampledLine:
    owners = [owner_of(frame.file) for frame in stack]
    users = [at for at, owner in enumerate(owners) if owner == USER]
    libraries = [at for at, owner in enumerate(owners) if owner == LIBRARY and at > max(users, default=-1)]
    is_librarys = bool(libraries) and (not users or stack[users[-1]] in loop)
    named = libraries[-1] if is_librarys else users[-1] if users else len(stack) - 1
    beneath = stack[named + 1 :] if users or libraries else stack
    # Under DDP, Lightning calls `training_step` from a module's `forward`.
    hook = max((at for at, frame in enumerate(stack) if frame.function in _STEP_HOOKS), default=-1)
    in_module = any(frame.calls_module or frame.function == "forward" for frame in stack[hook + 1 :])
    saves = _any_within(stack, "serialization.py", "distributed/checkpoint/") or any(
        "save_checkpoint" in frame.function for frame in stack
    )
    return SampledLine(
        frame=stack[named],
        call=next((frame for frame in stack[named + 1 :] if frame.function not in _PASSING_ON), None),
        callers=tuple(stack[at] for at in users if at < named and stack[at] not in loop),
        in_model=in_module or _any_within(beneath, *_MODEL_CODE),
        in_step_hook=hook >= 0 and owners[hook] == USER,
        loads_data=_any_within(stack, "utils/data/"),
        communicates=_any_within(beneath[-1:], "distributed/", "nn/parallel/"),
        waits_for_gpu=stack[-1].function == "synchronize",
        pause="compile" if stack[-1].within("_dynamo/convert_frame") else "checkpoint" if saves else None,
    )


def _any_within(frames: Sequence[Frame], *parts_of_torch: str) -> bool:
    return any(frame.within(*parts_of_torch) for frame in frames if "torch" in frame.file)
