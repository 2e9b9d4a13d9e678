"""Finds the user's own code among the Python frames of a trace."""

import os
import re
import sys
import sysconfig
from functools import lru_cache

from torchprobe.common.frames import OWN_FOLDERS, Frame

from .model import MAX_NAME_CHARACTERS, NO_NAME, Recording

_FUNCTION = re.compile(r"(.+)\(([0-9]{1,9})\): (.*)")
_CALL_SITE = re.compile(r"(.+):([0-9]{1,9})()")
_REMEMBERED_TEXTS = 100_000
# Kineto cuts site-packages and Python's own folder off each path. So a file counts as a library's if this Python has
# it, or if it belongs to one of these, which the machine that made the trace may have had alone.
_USUAL_LIBRARIES = {
    *("torch", "functorch", "torchprobe", "torchvision", "torchaudio", "torchdata", "torchmetrics", "torchrec"),
    *("lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "torch_geometric", "triton"),
    *("transformers", "accelerate", "datasets", "diffusers", "peft", "trl", "timm", "deepspeed", "apex", "einops"),
    *("numpy", "pandas", "scipy", "PIL", "tqdm", "wandb", "wrapt", "click", "hydra", "IPython", "ipykernel"),
}


class UsersFrames:
    """Each method gives the number of a name that `Recording.frames` explains, or NO_NAME for others' code."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._known: dict[str, int] = {}

    def of_function(self, text: str) -> int:
        """From such text as `train.py(12): main`."""
        return self._number(_FUNCTION, text)

    def of_call_site(self, text: object) -> int:
        """From such text as `train.py:40`. Only recent versions of torch record it."""
        return self._number(_CALL_SITE, text) if isinstance(text, str) else NO_NAME

    def of_stack(self, text: object) -> int:
        """From the stack that old versions of torch give an operator, with the innermost frame first."""
        return next(filter(None, map(self.of_function, text.split(";"))), NO_NAME) if isinstance(text, str) else NO_NAME

    def _number(self, form: re.Pattern[str], text: str) -> int:
        if (number := self._known.get(text)) is None:
            number = NO_NAME
            parts = form.fullmatch(text[:MAX_NAME_CHARACTERS])
            if parts and _is_users(frame := Frame(parts[1], int(parts[2]), parts[3])):
                number = self._recording.names.number(text)
                self._recording.frames[number] = frame
            # The name of a built-in method holds its object's address, so there is no end of different names.
            if len(self._known) > _REMEMBERED_TEXTS:
                self._known.clear()
            self._known[text] = number
        return number


def _is_users(frame: Frame) -> bool:
    if not frame.is_users or frame.file == "<string>" or frame.file.startswith(tuple(OWN_FOLDERS)):
        return False
    return frame.posix_path.startswith("/") or not _is_installed(frame.posix_path)


@lru_cache(maxsize=4096)
def _is_installed(relative_path: str) -> bool:
    folders = [sysconfig.get_path("stdlib"), *(folder for folder in sys.path if folder.endswith("-packages"))]
    is_here = any(os.path.isfile(os.path.join(folder, relative_path)) for folder in folders)
    return is_here or relative_path.partition("/")[0] in _USUAL_LIBRARIES
