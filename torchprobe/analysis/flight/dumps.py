"""Finds and reads a job's dumps. torch writes one a rank, named by a prefix and the rank's number."""

import os
import re
from collections import defaultdict
from pathlib import Path

_NAME = re.compile(r"(?P<prefix>.*?)(?P<rank>[0-9]{1,6})(?P<suffix>(\.[A-Za-z]+)*)")
# A pickle starts with its protocol, and names the groups early. JSON has its keys in order, so entries come first.
_HEAD = re.compile(
    rb"\x80.{0,400}(pg_config|pg_status|entries)|(\xef\xbb\xbf)?\s*\{.{0,200}\"(pg_config|entries)\"", re.S
)
_HEAD_BYTES = 512
_SNIFFED_FILES = 8


def is_dump(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if head.startswith(b"\x1f\x8b"):
        import zlib

        try:
            head = zlib.decompressobj(wbits=31).decompress(head, _HEAD_BYTES)
        except zlib.error:
            return False
    # A Kineto trace has a pg_config too, within its distributedInfo.
    return bool(_HEAD.match(head)) and b"distributedInfo" not in head


def rank_of(path: Path) -> int:
    match = _NAME.fullmatch(path.name)
    return int(match["rank"]) if match else 0


def sets_of_dumps(folder: Path) -> list[dict[int, Path]]:
    """The files of each prefix by rank, the largest set first, and of equal ones the newest."""
    sets: defaultdict[tuple[str, str], dict[int, Path]] = defaultdict(dict)
    with os.scandir(folder) as entries:
        for entry in entries:
            if (match := _NAME.fullmatch(entry.name)) and not entry.name.startswith(".") and entry.is_file():
                sets[match["prefix"], match["suffix"]][int(match["rank"])] = Path(entry.path)
    found = [files for files in sets.values() if any(map(is_dump, list(files.values())[:_SNIFFED_FILES]))]
    return sorted(found, key=lambda files: (len(files), files[min(files)].stat().st_mtime), reverse=True)
