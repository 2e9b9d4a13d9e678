"""Runs a script or module in this process, just as `python` would."""

import builtins
import importlib.machinery
import os
import pkgutil
import runpy
import sys
from collections.abc import Sequence
from types import ModuleType, TracebackType

_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


def run_as_main(target: str, is_module: bool, arguments: Sequence[str]) -> None:
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.argv = ["-m" if is_module else target, *arguments]
    sys.orig_argv = [sys.executable, *["-m"] * is_module, target, *arguments]
    is_archive = not is_module and pkgutil.get_importer(target) is not None  # or a folder
    if not getattr(sys.flags, "safe_path", False):
        folder = os.path.abspath(target) if is_archive else os.path.dirname(os.path.realpath(target))
        sys.path[0] = os.getcwd() if is_module else folder
    try:
        if is_module or is_archive:
            # The interpreter's own entry point. run_module would take `__main__` away again before atexit.
            runpy._run_module_as_main(target if is_module else "__main__", is_module)  # type: ignore[attr-defined]
        else:
            path = os.path.abspath(target)
            loader = importlib.machinery.SourceFileLoader("__main__", path)
            vars(main).update(__file__=path, __loader__=loader, __cached__=None)
            exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))
    except BaseException:
        _hide_our_frames_when_printed()
        raise


def _hide_our_frames_when_printed() -> None:
    hook = sys.excepthook

    def print_without_ours(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        while frames and frames.tb_frame.f_code is not run_as_main.__code__:
            frames = frames.tb_next
        hook(kind, error.with_traceback(_without_ours(frames)), error.__traceback__)

    sys.excepthook = print_without_ours


def _without_ours(frames: TracebackType | None) -> TracebackType | None:
    """Our wrappers go; frames of ours that raised the error themselves stay."""
    entries = []
    while frames:
        entries.append(frames)
        frames = frames.tb_next
    kept: TracebackType | None = None
    below_foreign_frame = False
    for entry in reversed(entries):
        code = entry.tb_frame.f_code
        ours = code.co_filename.startswith(_OUR_FOLDER)
        below_foreign_frame |= not ours
        if not (ours and (below_foreign_frame or code is run_as_main.__code__)):
            kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return kept
