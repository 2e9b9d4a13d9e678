"""Chooses the reader for a capture, a trace or a folder of traces."""

import re
from pathlib import Path

from torchprobe.analysis.kinds import kind_of_file
from torchprobe.common.units import counted
from torchprobe.errors import InputError

from .blocks import OnRead, unpacked_size
from .kineto import read_trace
from .model import MAX_GPUS, Recording
from .nsys import read_nsys
from .trace_folders import json_files

MAX_NOTES_ON_FILES = 10

_RANK_IN_NAME = re.compile(r"(?:rank|worker)[-_ ]?([0-9]{1,9})", re.IGNORECASE)
# `tensorboard_trace_handler` writes each window of one worker under the worker's name and the time.
_WINDOW_IN_NAME = re.compile(r"\.[0-9]+\.pt\.trace\.json(\.gz)?$")


def bytes_to_read(path: Path) -> int:
    """What the amounts given to `on_read` will add up to. An Nsight capture gives none."""
    if path.is_dir():
        return sum(map(unpacked_size, json_files(path)))
    return unpacked_size(path) if kind_of_file(path) == "json" else 0


def read_recording(path: Path, on_read: OnRead | None = None) -> Recording:
    if not path.is_dir() and kind_of_file(path) in ("nsys-rep", "sqlite"):
        return read_nsys(path)
    recording = Recording("trace", path)
    if path.is_dir():
        _read_folder(recording, on_read)
    else:
        recording.processes.append(read_trace(path, recording, on_read))
    if not any(len(process.work) for process in recording.processes):
        called_cuda = any(len(process.calls) for process in recording.processes) and recording.is_whole
        hint = " Kernels go missing when nsys or another profiler is attached too." if called_cuda else ""
        recording.notes.append(f"The trace has no GPU work, so it gives host time only.{hint}")
    return recording


def _read_folder(recording: Recording, on_read: OnRead | None) -> None:
    files, refusals = json_files(recording.path), []
    unranked: dict[str, int] = {}
    if len(files) > MAX_GPUS:
        raise InputError(f"{recording.path} has more than the limit of {MAX_GPUS:,} traces.")
    for file in files:
        try:
            process = read_trace(file, recording, on_read)
        except (InputError, OSError) as error:
            refusals.append(str(error))
            continue
        if process.rank is None:
            named = _RANK_IN_NAME.search(str(file.relative_to(recording.path)))
            worker = _WINDOW_IN_NAME.sub("", str(file))
            process.rank = int(named[1]) if named else unranked.setdefault(worker, len(unranked))
        recording.processes.append(process)
    if not recording.processes:
        raise InputError(refusals[0] if refusals else f"{recording.path} holds no trace.")
    recording.processes.sort(key=lambda process: process.rank or 0)
    recording.notes += [f"Not read: {refusal}" for refusal in refusals]
    if (more := len(recording.notes) - MAX_NOTES_ON_FILES) > 0:
        recording.notes[MAX_NOTES_ON_FILES:] = [f"There are {counted(more, 'more note')} of these kinds."]
