"""What the job is: its script and its commit. Its arguments are never read, since they may hold secrets."""

import platform
import re
import sys
from pathlib import Path

from torchprobe.common.units import printable
from torchprobe.log import ignoring
from torchprobe.rundir.heartbeat import Job

_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


def describe_job(start_us: int) -> Job:
    """It reads the disk. A spawned rank has only `sys.argv` to tell its script, until that has been imported again."""
    named = vars(sys.modules["__main__"]).get("__file__") or next(iter(sys.argv), None)
    script = Path(named).absolute() if type(named) is str and named and not named.startswith(("-", "<")) else None
    name = printable(script.parent.name if script.name == "__main__.py" else script.name) if script else None
    return Job(name, platform.node(), start_us, git_commit(script.parent if script else Path.cwd()))


def git_commit(start: Path) -> str | None:
    """Of the repository that holds `start`. It is read from git's files, since a child process would be noticed."""
    with ignoring(OSError, ValueError):
        for folder in (start, *start.parents):
            if (git := folder / ".git").exists():
                return _head_of(git)
    return None


def _head_of(git: Path) -> str | None:
    if git.is_file():  # a worktree or a submodule
        git = git.parent / git.read_text().removeprefix("gitdir:").strip()
    head = (git / "HEAD").read_text().strip()
    if head.startswith("ref:"):
        branch = head.removeprefix("ref:").strip()
        if (git / "commondir").exists():
            git /= (git / "commondir").read_text().strip()
        if (git / branch).exists():
            head = (git / branch).read_text().strip()
        else:
            with (git / "packed-refs").open() as packed:
                head = next((line.split()[0] for line in packed if line.split()[1:] == [branch]), "")
    return head if _COMMIT.fullmatch(head) else None
