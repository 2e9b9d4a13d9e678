"""Turns `torchprobe run torchrun ...` and the like inside out, so that each rank is what torchprobe runs."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import NamedTuple

from torchprobe.errors import InputError
from torchprobe.launch.script import CODE, MODULE, Program
from torchprobe.log import say

_PYTHON = re.compile(r"python(3(\.\d+)?t?)?")
# A cluster of Python's one-letter flags, which may end in one that takes a value.
_PYTHON_FLAGS = re.compile(r"-(?P<plain>[bBdEiIOPqRsSuvx]*)(?:(?P<valued>[WXmc])(?P<value>.*))?", re.DOTALL)
# `torchprobe run` does not take -c, since a user who types that most likely means --capture.
_RUN_SWITCHES = {MODULE: [MODULE], CODE: ["--code"], None: []}


class _Script(NamedTuple):
    """What a launcher's own parser makes of its command line."""

    name: str
    arguments: list[str]
    is_module: bool
    is_executable: bool


def _parse_torchrun(words: list[str]) -> _Script:
    given = import_module("torch.distributed.run").parse_args(words)
    if given.run_path:
        raise InputError("torchrun's --run-path leaves no way to attach to the ranks. Leave it out.")
    return _Script(given.training_script, given.training_script_args, given.module, given.no_python)


def _parse_distributed_launch(words: list[str]) -> _Script:
    given = import_module("torch.distributed.launch").parse_args(words)
    return _Script(given.training_script, given.training_script_args, given.module, given.no_python)


def _parse_accelerate(words: list[str]) -> _Script:
    given = import_module("accelerate.commands.launch").launch_command_parser().parse_args(words)
    return _Script(given.training_script, given.training_script_args, given.module, given.no_python)


def _parse_deepspeed(words: list[str]) -> _Script:
    given = import_module("deepspeed.launcher.runner").parse_args(words)
    return _Script(given.user_script, given.user_args, given.module, given.no_python)


_Parser = Callable[[list[str]], _Script]
_MODULES: dict[str, _Parser] = {
    "torch.distributed.run": _parse_torchrun,
    "torch.distributed.launch": _parse_distributed_launch,
    "accelerate.commands.launch": _parse_accelerate,
    "deepspeed.launcher.runner": _parse_deepspeed,
}
_COMMANDS: dict[tuple[str, ...], _Parser] = {
    ("torchrun",): _parse_torchrun,
    ("accelerate", "launch"): _parse_accelerate,
    ("accelerate-launch",): _parse_accelerate,
    ("deepspeed",): _parse_deepspeed,
    ("ds",): _parse_deepspeed,
}


def command_in_place_of(program: Program, run_flags: Sequence[str]) -> list[str] | None:
    """The command that does what is meant, if `program` is a launcher or a Python interpreter."""
    if program.switch == MODULE and program.target in _MODULES:
        launcher = [sys.executable, MODULE, program.target]
        return [*launcher, *_for_launcher(_MODULES[program.target], list(program.arguments), run_flags)]
    if program.switch or _is_a_script_here(program.target):
        return None
    words = [os.path.basename(program.target), *program.arguments]
    if _PYTHON.fullmatch(words[0]):
        python_flags, inner = _split_python_command(words[1:])
        return [_interpreter(program.target), *python_flags, MODULE, *_run_words(run_flags, inner)]
    for command, parse in _COMMANDS.items():
        if tuple(words[: len(command)]) == command:
            return [_launcher(program.target), *command[1:], *_for_launcher(parse, words[len(command) :], run_flags)]
    return None


def _is_a_script_here(target: str) -> bool:
    """A project's folder of DeepSpeed settings is often called `deepspeed`, and is not one."""
    return os.path.isfile(os.path.join(target, "__main__.py")) or (os.sep not in target and os.path.isfile(target))


def _run_words(run_flags: Sequence[str], program: Program) -> list[str]:
    return ["torchprobe", "run", *run_flags, *_RUN_SWITCHES[program.switch], program.target, *program.arguments]


def _launcher(name: str) -> str:
    """The one beside our interpreter comes first, because the ranks that it starts have torchprobe."""
    if found := shutil.which(name, path=os.path.dirname(sys.executable)) or shutil.which(name):
        return found
    raise InputError(f"there is no program {name!r} beside {sys.executable} or on PATH.")


def _for_launcher(parse: _Parser, words: list[str], run_flags: Sequence[str]) -> list[str]:
    """The launcher's arguments, with `torchprobe run` put before the script."""
    try:
        script = parse(words)
    except ImportError as error:
        raise InputError(f"the launcher cannot be imported by {sys.executable}: {error}") from None
    # argparse may have dropped a `--` from the script's arguments, so the script lies at this place or before it.
    place = next(at for at in range(len(words) - len(script.arguments) - 1, -1, -1) if words[at] == script.name)
    launcher_flags = [word for word in words[:place] if word != "--"]
    program = Program(MODULE if script.is_module else None, script.name, words[place + 1 :])
    if not script.is_module and not script.is_executable:
        check_script(script.name)
    as_module = [sys.executable, MODULE] if script.is_executable else ["--module"] * (not script.is_module)
    return [*launcher_flags, *as_module, *_run_words(run_flags, program)]


def _split_python_command(words: list[str]) -> tuple[list[str], Program]:
    """The interpreter's own flags, and the program after them."""
    flags = []
    while words and words[0].startswith("-") and words[0] != "--":
        word = words.pop(0)
        match = _PYTHON_FLAGS.fullmatch(word)
        if not match or word == "-":
            raise InputError(f"`python {word}` runs no script that could be profiled.")
        flags += [f"-{match['plain']}"] * bool(match["plain"])
        if match["valued"] and (match["value"] or words):
            switch, value = f"-{match['valued']}", match["value"] or words.pop(0)
            if switch in (MODULE, CODE):
                return flags, Program(switch, value, words)
            flags += [switch, value]
    words = words[words[:1] == ["--"] :]
    if not words:
        raise InputError("`python` needs a script here, as in: torchprobe run python train.py")
    return flags, Program(None, words[0], words[1:])


def _interpreter(name: str) -> str:
    """The Python that the shell would start, or else ours if only ours has torchprobe."""
    found = shutil.which(name)
    ours = None if os.sep in name else shutil.which(name, path=os.path.dirname(sys.executable))
    if found and (found == ours or _has_torchprobe(found)):
        return found
    if ours:
        say(f"`{name}` on PATH has no torchprobe, so the script runs in {ours}.")
        return ours
    problem = f"torchprobe is not installed for {found}" if found else f"there is no program {name!r}"
    raise InputError(f"{problem}. Leave it out to run the script in {sys.executable}.")


def _has_torchprobe(python: str) -> bool:
    return not subprocess.run(
        [python, CODE, "import torchprobe"], stdin=subprocess.DEVNULL, capture_output=True
    ).returncode


def find_script(target: str) -> str:
    """`target`, or else the command of that name on PATH, which a package has installed. It has to be Python."""
    path = target if os.path.exists(target) else shutil.which(target) or target
    check_script(path)
    return path


def check_script(path: str) -> None:
    """Raises InputError, with what to do instead, if `path` is not a Python program."""
    if path.lower().endswith(".ipynb"):
        raise InputError(
            f"{path} is a notebook. In it, run `%load_ext torchprobe` and begin the training cell with `%%torchprobe`. "
            "Or make a script of it: jupyter nbconvert --to script"
        )
    if not os.path.exists(path):
        raise InputError(f"there is no script {path!r}.")
    if path.endswith(".py") or not os.path.isfile(path):
        return
    with open(path, "rb") as file:
        first_line, second_line = file.readline(200), file.readline(200)
    # pip starts a command through `sh` where the interpreter's path is long, and names Python in the second line.
    is_other_script = first_line.startswith(b"#!") and b"python" not in first_line and b"'''exec'" not in second_line
    if path.endswith(".sh") or is_other_script or first_line.startswith(b"\x7fELF"):
        raise InputError(
            f"{path} is not a Python script. Put `torchprobe run` where Python or its launcher is started, "
            "as in: srun torchprobe run train.py"
        )
