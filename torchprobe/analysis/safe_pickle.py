"""Loads a pickle that a stranger may have written: a memory snapshot, or a flight recorder's dump."""

import faulthandler
import gc
import gzip
import io
import multiprocessing
import os
import pickle
import resource
import signal
import zlib
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn, cast

from torchprobe.common.units import format_bytes, printable
from torchprobe.errors import InputError

MAX_BYTES = 4 << 30
MAX_GZIP_RATIO = 300
_ZIP_MAGIC = b"PK\x03\x04"
_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK = 1 << 20
_TOO_COSTLY = "it takes far more memory, time or nesting than a sound file of its size"

# Real snapshots take about 12 bytes of memory per byte of file, and a second per 20 MB.
_BASE_MEMORY, _MEMORY_PER_BYTE = 256 << 20, 64
_BASE_SECONDS, _BYTES_PER_SECOND = 3, 1 << 20


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise InputError(f"it is a pickle that would run code ({printable(f'{module}.{name}', 60)})")


def read_pickle[Result](path: Path, digest: Callable[[Any], Result], expected: str) -> Result:
    """What `digest` makes of the file's content. `expected` names it in errors, such as "a memory snapshot".

    Even a pickle with no code in it can take gigabytes, spin for years or overflow the C stack in a few bytes.
    So a child process does the work, under limits that grow with the file.
    """
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=_work, args=(path, digest, receiver, sender))
    with receiver:
        with sender:
            child.start()
        try:
            result, reason = receiver.recv()
        except EOFError:
            reason = _TOO_COSTLY
        finally:
            child.kill()  # it would only be freeing millions of objects
            child.join()
    if reason:
        raise InputError(f"cannot read {printable(path)} as {expected}: {reason}.")
    return cast(Result, result)


def _work(path: Path, digest: Callable[[Any], object], receiver: Connection, sender: Connection) -> None:
    receiver.close()
    gc.disable()  # it would walk millions of entries over and over, and find nothing
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    faulthandler.disable()  # the parent reports a crash, in one line
    try:
        content = _load(path)
        sender.send((_digest(content, digest), None))
        return
    except MemoryError:
        reason = _TOO_COSTLY
    except (OSError, InputError) as error:
        reason = getattr(error, "strerror", None) or str(error)
    sender.send((None, reason))


def _load(path: Path) -> Any:
    try:
        content = _content(path)
        _limit_resources(len(content))
        return _DataOnly(io.BufferedReader(io.BytesIO(content))).load()
    except (EOFError, zlib.error, gzip.BadGzipFile, pickle.UnpicklingError) as error:
        cut_off = isinstance(error, EOFError) or "truncated" in str(error)
        raise InputError("it is empty or cut off" if cut_off else "it is damaged, or not a pickle") from None
    except ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError:
        raise InputError("it is damaged, or not a pickle") from None


def _digest(content: Any, digest: Callable[[Any], object]) -> object:
    try:
        return digest(content)
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        fault = printable(f"{type(error).__name__}: {error}", 80)
        raise InputError(f"its content is not laid out like one ({fault})") from None


def _content(path: Path) -> bytes:
    size = path.stat().st_size
    too_large = InputError(f"it holds more than {format_bytes(MAX_BYTES)}")
    if size > MAX_BYTES:
        raise too_large
    if not path.is_file():
        raise InputError("it is not a regular file")
    content = path.read_bytes()
    if content.startswith(_ZIP_MAGIC):
        raise InputError("it is a zip archive, such as a checkpoint, and not a pickle")
    if not content.startswith(_GZIP_MAGIC):
        return content
    packed, unpacked = io.BytesIO(content), io.BytesIO()
    with gzip.open(packed) as stream:
        while unpacked.write(stream.read(_CHUNK)):
            if unpacked.tell() > MAX_BYTES:
                raise too_large
            if unpacked.tell() > MAX_GZIP_RATIO * packed.tell() + 8 * _CHUNK:
                raise InputError(f"it unpacks to more than {MAX_GZIP_RATIO} times its size")
    return unpacked.getvalue()


def _limit_resources(size: int) -> None:
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    for kind, wanted in (
        (resource.RLIMIT_AS, mapped + _BASE_MEMORY + _MEMORY_PER_BYTE * size),
        (resource.RLIMIT_CPU, int(sum(os.times()[:2])) + _BASE_SECONDS + size // _BYTES_PER_SECOND),
        (resource.RLIMIT_CORE, 0),
    ):
        inherited = resource.getrlimit(kind)[0]
        limit = wanted if inherited == resource.RLIM_INFINITY else min(wanted, inherited)
        resource.setrlimit(kind, (limit, limit))
