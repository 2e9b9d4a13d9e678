"""Gets from a report, compressed or not, to an SQLite file, without writing beside it."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torchprobe.analysis.kinds import GZIP_ERRORS, is_gzip, kind_of_file
from torchprobe.errors import InputError

from .blocks import read_blocks

EXPORT_SECONDS = 120
EXPORT_SECONDS_PER_MIB = 10


@contextmanager
def as_sqlite(path: Path) -> Iterator[Path]:
    kind = kind_of_file(path)
    if kind == "sqlite" and not is_gzip(path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="torchprobe-") as folder:
        # Under a name of ours, nsys finds no option, pattern or wrong extension in it.
        plain = Path(folder, f"capture.{kind}")
        if is_gzip(path):
            _unpack(path, plain)
        else:
            plain.symlink_to(path.resolve())
        yield plain if kind == "sqlite" else _export(plain, path)


def _unpack(packed: Path, plain: Path) -> None:
    try:
        with plain.open("wb") as target:
            target.writelines(read_blocks(packed))
    except GZIP_ERRORS as error:
        raise InputError(f"{packed} is a damaged gzip file: {error}") from None


def _export(report: Path, original: Path) -> Path:
    nsys = shutil.which("nsys")
    if not nsys:
        raise InputError(
            f"reading {original} needs nsys on PATH. Or run `nsys export -t sqlite` where it is, and report on that."
        )
    database = report.with_suffix(".sqlite")
    seconds = EXPORT_SECONDS + EXPORT_SECONDS_PER_MIB * report.stat().st_size // 2**20
    try:
        done = subprocess.run(
            [os.path.abspath(nsys), "export", "--type=sqlite", f"--output={database.name}", report.name],
            cwd=report.parent,
            env={**os.environ, "TMPDIR": str(report.parent)},  # a shared one can empty another nsys's live capture
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        raise InputError(f"nsys did not finish exporting {original} in {seconds} s.") from None
    if done.returncode or not database.is_file():
        reason = " ".join(done.stderr.decode(errors="replace").split())[-300:] or f"exit code {done.returncode}"
        raise InputError(f"nsys cannot export {original}, which may be cut short or from a newer nsys: {reason}")
    return database
