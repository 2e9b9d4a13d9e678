"""Where things are in a run directory."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from torchprobe.errors import InputError

MAX_RANKS = 200_000

_RANK_FOLDER = re.compile(r"rank([0-9]{1,9})")
_ATTEMPT_FILE = re.compile(r"(?:steps\.([0-9]{1,9})\.jsonl|attempt\.([0-9]{1,9})\.json)")
_FILE_KINDS = {
    "capture": re.compile(r"[^.].*\.nsys-rep(\.gz)?"),
    "trace": re.compile(r"trace-.*\.json(\.gz)?"),
    "oom": re.compile(r"oom.*\.pickle(\.gz)?"),
    "snapshot": re.compile(r"snapshot.*\.pickle(\.gz)?"),
    "flame graph": re.compile(r"(oom|snapshot).*\.svg"),
    "diagnosis": re.compile(r"oom.*\.txt"),
}


@dataclass(frozen=True)
class RankFolder:
    rank: int
    path: Path

    def attempts(self) -> list[int]:
        """Oldest first."""
        found = filter(None, map(_ATTEMPT_FILE.fullmatch, os.listdir(self.path)))
        return sorted({int(match[1] or match[2]) for match in found})

    def table(self, name: str, attempt: int) -> Path:
        return self.path / f"{name}.{attempt}.jsonl"

    def files(self) -> list[tuple[str, Path]]:
        """The kind and path of each finished capture, trace and snapshot, in order of step."""
        return [
            (kind, self.path / name)
            for name in sorted(os.listdir(self.path), key=_numbers_in_order)
            for kind, pattern in _FILE_KINDS.items()
            if pattern.fullmatch(name) and (self.path / name).is_file()
        ]

    def last_written(self) -> float:
        tables = (self.table("steps", attempt) for attempt in self.attempts())
        return max(path.stat().st_mtime for path in (self.path, *tables) if path.exists())


def _numbers_in_order(name: str) -> str:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name)


def rank_folders(directory: Path) -> list[RankFolder]:
    """The ranks of a run directory in order, or the one rank whose folder `directory` is."""
    with os.scandir(directory) as entries:
        folders = {
            int(match[1]): Path(entry.path)
            for entry in entries
            if (match := _RANK_FOLDER.fullmatch(entry.name)) and entry.is_dir()
        }
    if len(folders) > MAX_RANKS:
        raise InputError(f"{directory} has more than the limit of {MAX_RANKS:,} rank folders.")
    if folders:
        return [RankFolder(rank, folders[rank]) for rank in sorted(folders)]
    named = _RANK_FOLDER.match(directory.resolve().name)
    itself = RankFolder(int(named[1]) if named else 0, directory)
    return [itself] if itself.attempts() or itself.files() else []


def find_run(path: Path) -> Path:
    """`path` if it is a run directory or a rank's folder, or else the newest run in it."""
    if not path.is_dir():
        raise InputError(f"{path} {'is not a run directory' if path.exists() else 'does not exist'}.")
    if rank_folders(path):
        return path
    written = {
        child: folders[0].last_written()
        for child in sorted(path.iterdir())
        if child.is_dir() and os.access(child, os.R_OK | os.X_OK) and (folders := rank_folders(child))
    }
    if not written:
        raise InputError(f"{path} is not a run directory: it has no rank0 folder, and no run that has one.")
    return max(written, key=written.__getitem__)
