"""A snapshot on disk, with its flame graph and its diagnosis beside it."""

import gc
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torchprobe.analysis.snapshot.context import KEY, Context
from torchprobe.log import say

Save = Callable[[str, Callable[[Path], object]], Path]


@contextmanager
def collector_paused() -> Iterator[None]:
    """Collections would take most of a snapshot's time, and could free the very tensors in question."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def save_snapshot(save: Save, name: str, raw: dict[str, Any], context: Context, flamegraph: bool) -> None:
    """The pickle is written first, since it is all that `torchprobe report` needs; a diagnosis is also printed."""
    raw[KEY] = context.to_json()
    path = None
    try:
        path = save(f"{name}.pickle", partial(_dump, raw))
    finally:
        if context.failure or (path and flamegraph):  # a full disk is no reason to keep the diagnosis from the user
            _explain(save, path, raw, flamegraph)


def _dump(raw: dict[str, Any], path: Path) -> None:
    with path.open("wb") as file:
        pickle.dump(raw, file, protocol=4)  # PyTorch's viewer reads no later one


def _explain(save: Save, path: Path | None, raw: dict[str, Any], with_flamegraph: bool) -> None:
    from torchprobe.analysis.snapshot.device import Snapshot
    from torchprobe.analysis.snapshot.pictures import folded_stacks
    from torchprobe.analysis.snapshot.summary import summarise
    from torchprobe.common.units import printable
    from torchprobe.report.flamegraph import flamegraph
    from torchprobe.report.snapshot_text import render

    snapshot = Snapshot(raw)
    failed = [device for device in snapshot.devices if device.oom]
    texts = {}
    if failed:
        snapshot.devices = failed
        diagnosis = render(summarise(snapshot))
        say(diagnosis + (f"\n  More     torchprobe report {printable(path)} --html oom.html" if path else ""))
        texts["txt"] = f"{diagnosis}\n"
    if with_flamegraph and snapshot.devices:
        fullest = max(snapshot.devices, key=lambda device: device.layout.allocated_bytes)
        texts["svg"] = flamegraph(folded_stacks(fullest), f"allocated on device {fullest.index}")
    if path:
        for suffix, text in texts.items():
            save(f"{path.stem}.{suffix}", partial(Path.write_text, data=text, encoding="utf-8"))
