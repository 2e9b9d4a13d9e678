"""Runs one job under `python` and under `torchprobe run`, and checks that nobody could tell which was which."""

import re
import shutil
import stat
from pathlib import Path
from typing import NamedTuple

import pytest
from support import python, warnings_in

RUN, CAPTURE = [], ["--capture=1"]

each_way = pytest.mark.parametrize(
    "flags", [pytest.param(RUN, id="run"), pytest.param(CAPTURE, id="capture", marks=pytest.mark.nsys)]
)
"""Gives a test the `flags` of a plain `torchprobe run`, and then those of one under nsys."""

# Each message of ours is a line, and the summary goes on in indented lines.
_OUR_MESSAGE = re.compile(r"torchprobe: .*\n(?:  (?!File \").*\n)*")


class Outcome(NamedTuple):
    code: int
    stdout: str
    stderr: str
    files: dict
    """The mode and content of all that is in the job's working directory."""


def _files_in(folder):
    return {
        str(path.relative_to(folder)): (stat.filemode(path.lstat().st_mode), path.is_file() and path.read_bytes())
        for path in sorted(folder.rglob("*"))
        if "__pycache__" not in path.parts
    }


def _uses_torchprobe(arguments):
    return any(
        str(word).endswith(".py") and Path(word).is_file() and "torchprobe" in Path(word).read_text()
        for word in arguments
    )


def _outcome(arguments, options):
    """Both jobs work in an empty folder of the same name, so that paths in their output are equal."""
    folder = Path("job")
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree("given", folder) if Path("given").exists() else folder.mkdir()
    done = python(*arguments, cwd=folder, code=None, **options)
    return Outcome(done.returncode, done.stdout, done.stderr, _files_in(folder))


def assert_same_as_python(*arguments, flags=RUN, warnings=None, **options):
    """Compare the exit code, the output less our own messages, and the files with their modes.

    `arguments` follow `python`, and `options` are those of `support.python`. Files that the test has put in `given/`
    are copied into the job's working directory. The run directory is `run`, unless `flags` name another. If `warnings`
    is a number, torchprobe has to give that many. A script that uses torchprobe itself has it switched off under
    `python`. Returns the outcome under torchprobe, with our messages in it.
    """
    switched_off = {**options.get("env", {}), "TORCHPROBE_DISABLE": 1} if _uses_torchprobe(arguments) else None
    theirs = _outcome(arguments, {**options, "env": switched_off} if switched_off else options)
    ours = _outcome(["-m", "torchprobe", "run", f"--output={Path('run').absolute()}", *flags, *arguments], options)
    assert (ours.code, ours.stdout) == (theirs.code, theirs.stdout), f"{ours.stderr}\nUnder python:\n{theirs.stderr}"
    assert _OUR_MESSAGE.sub("", ours.stderr) == theirs.stderr
    assert ours.files == theirs.files
    assert warnings is None or len(warnings_in(ours.stderr)) == warnings, ours.stderr
    return ours
