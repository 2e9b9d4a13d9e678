"""Gets from a report, compressed or not, to an SQLite file, without writing beside it."""

import gzip
import os
import shutil
import subprocess
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torchprobe.analysis.kinds import is_gzip, kind_of_file
from torchprobe.errors import InputError

MAX_UNPACKED_BYTES = 16 * 2**30
MAX_PACKING_RATIO = 200
EXPORT_SECONDS = 120
EXPORT_SECONDS_PER_MIB = 10


@contextmanager
def as_sqlite(path: Path) -> Iterator[Path]:
    kind = kind_of_file(path)
    if kind not in ("nsys-rep", "sqlite"):
        raise InputError(f"{path} is neither an Nsight Systems report nor its SQLite export.")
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
        with packed.open("rb") as raw, gzip.open(raw) as source, plain.open("wb") as target:
            while block := source.read(2**20):
                target.write(block)
                if target.tell() > min(MAX_UNPACKED_BYTES, raw.tell() * MAX_PACKING_RATIO + 2**24):
                    limits = f"{MAX_UNPACKED_BYTES // 2**30} GiB or {MAX_PACKING_RATIO} times its size"
                    raise InputError(f"{packed} unpacks to more than the limit of {limits}. Unpack it first.")
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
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
