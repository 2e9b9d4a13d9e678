"""Runs a script, a module or a line of code in this process, just as `python` would."""

import builtins
import os
import pkgutil
import runpy
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import BuiltinImporter, SourceFileLoader, SourcelessFileLoader
from types import ModuleType, TracebackType
from typing import Any, NamedTuple

from torchprobe.common import script_exit
from torchprobe.common.frames import OWN_FOLDERS
from torchprobe.launch.module_names import give_names_to_script

MODULE, CODE = "-m", "-c"


class Program(NamedTuple):
    """What follows `python` and its flags on a command line."""

    switch: str | None
    """MODULE, CODE, or None for a file or folder."""
    target: str
    arguments: Sequence[str]

    @property
    def words(self) -> list[str]:
        return [*filter(None, [self.switch]), self.target, *self.arguments]


def run_as_main(program: Program) -> None:
    target = program.target
    is_archive = not program.switch and pkgutil.get_importer(target) is not None  # or a folder
    main = _become_main(program, is_archive)
    try:
        if program.switch == CODE:
            exec(compile(target, "<string>", "exec", dont_inherit=True), main)
        elif program.switch or is_archive:
            # The interpreter's own entry point. run_module would take `__main__` away again before atexit.
            runpy._run_module_as_main("__main__" if is_archive else target, not is_archive)  # type: ignore[attr-defined]
        else:
            path = _absolute(target)
            is_compiled = path.endswith(".pyc")
            loader = (SourcelessFileLoader if is_compiled else SourceFileLoader)("__main__", path)
            main.update(__file__=path, __loader__=loader, __cached__=None)
            code = loader.get_code("__main__") if is_compiled else None
            exec(code or compile(loader.get_data(path), path, "exec", dont_inherit=True), main)
    except BaseException as error:
        if not isinstance(error, SystemExit):
            _hide_our_frames_when_printed(after=_put_off_child_signals())
        script_exit.record(error)
        raise
    script_exit.record(None)


def _absolute(path: str) -> str:
    return os.path.join(os.getcwd(), path)  # Python keeps `..` and `./` as they were typed


def _become_main(program: Program, is_archive: bool) -> dict[str, Any]:
    """Set up `sys` for the program, and return the namespace of its `__main__`."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __loader__=BuiltinImporter)
    # A spawned worker's classes belong to `__mp_main__`. multiprocessing has pointed that name at our own script.
    sys.modules["__mp_main__"] = main
    python_flags = [word for word in sys.orig_argv[1 : -len(sys.argv)] if word != MODULE]
    sys.orig_argv = [sys.executable, *python_flags, *program.words]
    sys.argv = [program.switch or program.target, *program.arguments]

    has_first_entry = not sys.flags.safe_path
    del sys.path[: int(has_first_entry)]
    if has_first_entry or is_archive:
        folder = _absolute(program.target) if is_archive else os.path.dirname(os.path.realpath(program.target))
        sys.path.insert(0, {MODULE: os.getcwd(), CODE: "", None: folder}[program.switch])
        give_names_to_script(os.path.abspath(sys.path[0]))
    return vars(main)


def _put_off_child_signals() -> Callable[[], None]:
    """Returns what ends the delay.

    A loader whose worker is killed may raise before SIGCHLD has come. Its handler then raises while the traceback is
    being printed, and Python gives up with `lost sys.stderr`.
    """
    handler = signal.getsignal(signal.SIGCHLD)
    if not callable(handler):
        return lambda: None
    calls = []
    signal.signal(signal.SIGCHLD, lambda *arguments: calls.append(arguments))

    def catch_up() -> None:
        signal.signal(signal.SIGCHLD, handler)
        for arguments in calls:
            with suppress(Exception):  # Python too drops what a handler raises while it prints a traceback
                handler(*arguments)

    return catch_up


def _hide_our_frames_when_printed(after: Callable[[], None]) -> None:
    hook = sys.excepthook

    def print_without_ours(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        sys.excepthook = hook
        while frames and frames.tb_frame.f_code is not run_as_main.__code__:
            frames = frames.tb_next
        error.__traceback__ = frames
        for link in _chain_of(error):
            link.__traceback__ = _without_ours(link.__traceback__)
        try:
            hook(kind, error, error.__traceback__)
        finally:
            after()

    sys.excepthook = print_without_ours


def _chain_of(error: BaseException) -> list[BaseException]:
    """The error and every one that is printed with it as a cause."""
    chain = [error]
    for link in chain:
        causes = link.__cause__, link.__context__
        chain += [cause for cause in causes if cause is not None and not any(cause is known for known in chain)]
    return chain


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
        ours = code.co_filename.startswith(tuple(OWN_FOLDERS))
        below_foreign_frame |= not ours
        if not (ours and (below_foreign_frame or code is run_as_main.__code__)):
            kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return kept
