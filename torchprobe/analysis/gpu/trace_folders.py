"""Tells a folder of traces from a run directory. Every report on a folder asks, so this imports little."""

import re
from contextlib import closing, suppress
from pathlib import Path

from torchprobe.analysis.kinds import GZIP_ERRORS
from torchprobe.errors import InputError
from torchprobe.rundir.layout import RankFolder, rank_folders

from .blocks import read_blocks

_JSON_NAME = re.compile(r"[^.].*\.json(\.gz)?", re.IGNORECASE)
_SIGN_OF_A_TRACE = re.compile(rb'"(traceEvents|deviceProperties|distributedInfo|ph)"\s*:')


def json_files(folder: Path) -> list[Path]:
    """Those in the folder itself, or else those in its rank0, rank1 and so on."""

    def directly_in(parent: Path) -> list[Path]:
        return sorted(path for path in parent.iterdir() if _JSON_NAME.fullmatch(path.name) and path.is_file())

    return directly_in(folder) or [path for rank in rank_folders(folder) for path in directly_in(rank.path)]


def holds_traces(folder: Path) -> bool:
    """Whether the folder has traces, and nothing that only the report on a run would show."""
    return not any(map(_is_of_a_run, rank_folders(folder))) and any(map(_looks_like_a_trace, json_files(folder)))


def _is_of_a_run(rank: RankFolder) -> bool:
    return bool(rank.attempts()) or any(kind != "trace" for kind, _ in rank.files())


def _looks_like_a_trace(path: Path) -> bool:
    with suppress(InputError, OSError, *GZIP_ERRORS), closing(read_blocks(path)) as blocks:
        return bool(_SIGN_OF_A_TRACE.search(next(blocks, b"")))
    return False
