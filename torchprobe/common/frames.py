"""A line of Python, and whose it is: the user's, a library's, or that of torch and Python themselves."""

import re
from pathlib import Path
from typing import NamedTuple

_PACKAGE = Path(__file__).parents[1]
OWN_FOLDERS = [f"{_PACKAGE}/"]
if not (_PACKAGE / "adapters").is_dir():  # a checkout keeps them beside the package
    OWN_FOLDERS.append(f"{_PACKAGE.parent}/adapters/")

TORCH_PATH = re.compile(r"-packages/(func)?torch/|(^|/)torch/(nn|optim|autograd|utils|cuda|amp|fx|distributed|_\w+)\b")
_PLUMBING = re.compile(r"^<(frozen |eval_with_key)|/torchinductor_|/lib(64)?/python\d\.\d+t?/|/Lib/|/bin/[\w-]+$")
USER, LIBRARY, RUNTIME = range(3)


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def posix_path(self) -> str:
        return self.file.replace("\\", "/")

    @property
    def short_name(self) -> str:
        return f"{self.posix_path.rpartition('/')[2]}:{self.line}"

    @property
    def owner(self) -> int:
        path = self.posix_path
        if TORCH_PATH.search(path):
            return RUNTIME
        if "/site-packages/" in path or "/dist-packages/" in path:
            return LIBRARY
        return RUNTIME if _PLUMBING.search(path) else USER

    @property
    def is_users(self) -> bool:
        return self.owner == USER

    @property
    def calls_module(self) -> bool:
        return self.function == "_call_impl"

    def within(self, *parts: str) -> bool:
        """Whether the file is, or is in, one of these parts of torch."""
        path = self.posix_path
        return any(f"torch/{part}" in path for part in parts)
