"""The text of a line of the job's code, read when a report is made. A run never stores it."""

import tokenize
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

MAX_FILE_BYTES = 2**20
MAX_LENGTH = 160

_TEXT_TOKENS = {tokenize.STRING: '"…"', getattr(tokenize, "FSTRING_MIDDLE", None): "…", tokenize.COMMENT: ""}


def source_line(file: str, line: int, ran_us: float | None) -> str | None:
    """With string literals blanked and no comment, as they may hold secrets. None if the file changed since it ran."""
    with suppress(OSError, ValueError):
        path = Path(file)
        status = path.stat()
        is_unchanged = ran_us is not None and status.st_mtime_ns / 1e3 <= ran_us
        if path.suffix == ".py" and path.is_file() and is_unchanged and status.st_size <= MAX_FILE_BYTES:
            return _blanked_lines(path, status.st_mtime_ns).get(line, "").strip()[:MAX_LENGTH] or None
    return None


@lru_cache(64)
def _blanked_lines(path: Path, version: int) -> dict[int, str]:
    lines: dict[int, str] = {}
    with suppress(SyntaxError, tokenize.TokenError, LookupError), tokenize.open(path) as file:
        last_end = 0, 0
        for token in tokenize.generate_tokens(file.readline):
            row, column = token.start
            space = " " if last_end[0] == row and last_end[1] < column else ""
            lines[row] = lines.get(row, "") + space + _TEXT_TOKENS.get(token.type, token.string)
            last_end = token.end
    return lines
