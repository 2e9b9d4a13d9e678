"""A snapshot on disk, with its flame graph and its diagnosis beside it. Another thread does the writing."""

import gc
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from types import FrameType
from typing import Any

from torchprobe.analysis.snapshot.device import Snapshot
from torchprobe.analysis.snapshot.pictures import folded_stacks
from torchprobe.analysis.snapshot.summary import summarise
from torchprobe.log import DISK, harmless, warn_once
from torchprobe.report.flamegraph import flamegraph
from torchprobe.report.snapshot_text import render
from torchprobe.rundir.memory_context import KEY, Context
from torchprobe.rundir.writer import DiskThread

from .announcer import announcer
from .census import CensusTaker, FailingJob

_MAX_WAITING_BYTES = 256 << 20

_waiting_sizes: dict[object, int] = {}


class Destination:
    """Somewhere for snapshots to go."""

    flamegraph = True

    def save(self, name: str, write: Callable[[Path], object]) -> Path:
        """Write one file, and wait for that."""
        raise NotImplementedError

    def in_background(self, job: Callable[[], object]) -> None:
        spare_disk_thread().submit(job)


@cache
def spare_disk_thread() -> DiskThread:
    """For when no Probe is running. It starts at the first out-of-memory error."""
    return DiskThread()


@contextmanager
def collector_paused() -> Iterator[None]:
    """Collections would take most of a snapshot's time, and could free the very tensors in question."""
    collecting = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if collecting:
            gc.enable()


def take_census(
    context: Context, raw: Any, device: int | None, frames: Sequence[FrameType], failing: FailingJob | None = None
) -> None:
    """Add one to the context. A snapshot is worth having even if this fails."""
    if device is not None:
        with harmless("finding what keeps GPU memory"):
            context.census[device] = CensusTaker(raw["segments"], device).of_everything(frames, failing)


def save_snapshot(destination: Destination, name: str, raw: dict[str, Any], context: Context) -> None:
    """The pickle is queued first, since it is all that `torchprobe report` needs. A failure is also announced."""
    raw[KEY] = context.to_json()
    paths: list[Path] = []
    content = pickle.dumps(raw, protocol=4)  # PyTorch's viewer reads no later one
    if context.failure or sum(list(_waiting_sizes.values())) < _MAX_WAITING_BYTES:
        _waiting_sizes[token := object()] = len(content)
        destination.in_background(partial(_write_pickle, destination, name, content, paths, token))
    else:
        warn_once("the disk cannot keep up, so some memory snapshots are not written.", DISK)
        return
    if not (context.failure or destination.flamegraph):
        return
    snapshot, texts = Snapshot(raw, context), {}
    if failed := [device for device in snapshot.devices if device.oom]:
        diagnosis = render(summarise(snapshot), only_failed=True)
        announcer.hold(diagnosis, paths)
        texts["txt"] = f"{diagnosis}\n"
    if destination.flamegraph and snapshot.devices:
        fullest = max(failed or snapshot.devices, key=lambda device: device.layout.allocated_bytes)
        texts["svg"] = flamegraph(folded_stacks(fullest), f"allocated on device {fullest.index}")
    destination.in_background(partial(_write_texts, destination, texts, paths))


def _write_pickle(destination: Destination, name: str, content: bytes, paths: list[Path], token: object) -> None:
    try:
        paths.append(destination.save(f"{name}.pickle", partial(Path.write_bytes, data=content)))
    finally:
        del _waiting_sizes[token]


def _write_texts(destination: Destination, texts: dict[str, str], paths: list[Path]) -> None:
    for path in paths:
        for suffix, text in texts.items():
            destination.save(f"{path.stem}.{suffix}", partial(Path.write_text, data=text, encoding="utf-8"))
