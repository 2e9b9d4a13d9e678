"""Python stacks: whose line each is, and which phase it gives away."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any

from torchprobe.common.frames import OWN_FOLDERS, RUNTIME, TORCH_PATH, Frame
from torchprobe.rundir.values import text, whole

FORWARD, BACKWARD, OPTIMIZER, SETUP = "forward", "backward", "optimizer", "setup"

_NATIVE = re.compile(r"^(\?\?)?$|\.(c|cc|cpp|cxx|cu|cuh|h|hpp|inc|tcc|o|S|so(\.\d+)*)$")
_TRAINING_LOOP = re.compile(r"/transformers/trainer\.py$|/(pytorch_lightning|lightning/pytorch)/loops/")
_LOSSES_OF_LOGITS = ("cross_entropy", "log_softmax", "nll_loss", "ForCausalLMLoss")


class Stack:
    """Python frames, innermost first. A `StackTable` makes equal stacks one object."""

    def __init__(self, frames: tuple[Frame, ...]) -> None:
        self.frames = frames
        self.thread = (frames[-1].file, frames[-1].function) if frames else None
        """The outermost function, which is the same for all stacks of a thread."""

    @cached_property
    def site(self) -> Frame | None:
        """The user's innermost line; failing that, a library's; failing that, torch's.

        Where the user's line only starts a framework's training loop, the innermost line of a library says more.
        """
        owners = [frame.owner for frame in self.frames]
        best = owners.index(min(owners)) if owners else None
        if best and any(_TRAINING_LOOP.search(frame.posix_path) for frame in self.frames[:best]):
            best = owners.index(min(owners[:best]))
        return None if best is None else self.frames[best]

    @cached_property
    def failing_site(self) -> Frame | None:
        """As `site`, except that a framework's line stands in for the user's only inside the model."""
        in_model = any(frame.calls_module for frame in self.frames)
        return self.site if in_model else min(self.frames, key=lambda frame: frame.owner, default=None)

    @cached_property
    def loads_checkpoint(self) -> bool:
        return any(frame.within("serialization.py") or "/safetensors/" in frame.file for frame in self.frames)

    @cached_property
    def computes_loss(self) -> bool:
        return any(frame.function in _LOSSES_OF_LOGITS for frame in self.frames)

    @cached_property
    def outer_frames(self) -> tuple[Frame, ...]:
        """Those that lead up to the outermost call of a module."""
        return tuple(takewhile(lambda frame: not frame.calls_module, reversed(self.frames)))

    @cached_property
    def updates_all_at_once(self) -> bool:
        """Whether it is in an optimizer's `foreach` implementation."""
        return any(frame.function.startswith("_multi_tensor") and frame.within("optim/") for frame in self.frames)

    @cached_property
    def builds_optimizer(self) -> bool:
        return any(frame.function == "__init__" and "optim" in frame.short_name for frame in self.frames)

    def passes_through(self, *parts: str) -> bool:
        """Whether a frame is in one of these parts of torch."""
        return any(frame.within(*parts) for frame in self.frames)

    def calls(self, function: str) -> bool:
        return any(frame.function == function for frame in self.frames)

    @cached_property
    def via(self) -> Frame | None:
        """The line of a library, such as a model zoo, that did the work for the user's line."""
        inner = next((frame for frame in self.frames if frame.owner != RUNTIME), None)
        return None if inner == self.site else inner

    @cached_property
    def starts_backward(self) -> bool:
        return any(
            frame.function in ("backward", "grad") and frame.within("autograd/__init__") for frame in self.frames
        )

    def runs_for(self, backward: Stack) -> bool:
        """Whether this is the autograd engine, at work for that call of `backward()`."""
        if not self.frames:
            return True
        return bool(backward.frames) and self.thread != backward.thread and self.frames[-1].function != "_bootstrap"

    @cached_property
    def phase(self) -> str | None:
        frames = self.frames
        # Only on the autograd engine's threads is Python entered through torch, as for a checkpoint.
        if self.starts_backward or (frames and TORCH_PATH.search(frames[-1].posix_path)):
            return BACKWARD
        for depth, frame in enumerate(frames):
            if frame.calls_module or frame.function in ("forward", "training_step"):
                return FORWARD
            if "closure" in frame.function:
                return None
            if frame.within("optim/"):
                return OPTIMIZER
            if frame.function == "_apply" or (frame.function == "__init__" and depth < 4):
                return SETUP
        return None


NO_STACK = Stack(())


class StackTable:
    """Turns PyTorch's lists of frames into stacks. They must outlive it: it knows them by identity."""

    def __init__(self, own_folders: Iterable[str] = ()) -> None:
        self._own_folders = (*OWN_FOLDERS, *own_folders)
        self._frames: dict[int, Frame | None] = {}
        self._by_identity: dict[tuple[int, ...], Stack] = {}
        self._by_value = {NO_STACK.frames: NO_STACK}
        self._joined: dict[tuple[Stack, Stack], Stack] = {}

    def stack(self, frames: Sequence[Any] | None) -> Stack:
        if not frames:
            return NO_STACK
        # PyTorch shares each frame between the lists, so this key spares reading nearly all of them.
        identity = tuple(map(id, frames))
        stack = self._by_identity.get(identity)
        if stack is None:
            python = tuple(filter(None, map(self._frame, frames)))
            stack = self._by_identity[identity] = self._by_value.setdefault(python, Stack(python))
        return stack

    def of_frames(self, frames: Iterable[tuple[str, int, str]]) -> Stack:
        python = tuple(Frame(text(file), line, text(function)) for file, line, function in frames)
        return self._by_value.setdefault(python, Stack(python))

    def called_from(self, inner: Stack, outer: Stack) -> Stack:
        if (inner, outer) not in self._joined:
            frames = inner.frames + outer.frames
            self._joined[inner, outer] = self._by_value.setdefault(frames, Stack(frames))
        return self._joined[inner, outer]

    def _frame(self, raw: Any) -> Frame | None:
        if id(raw) not in self._frames:
            frame = Frame(text(raw["filename"]), whole(max(raw["line"] or 0, 0)), text(raw["name"]))
            ours = frame.file.startswith(self._own_folders) or "-packages/torchprobe/" in frame.posix_path
            self._frames[id(raw)] = None if ours or not frame.line or _NATIVE.search(frame.file) else frame
        return self._frames[id(raw)]
