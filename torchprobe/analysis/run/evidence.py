"""Reads what one rank recorded beside its steps: stack samples, GPU syncs and compilations."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from torchprobe.common.frames import Frame
from torchprobe.events import PHASES
from torchprobe.rundir.layout import RankFolder
from torchprobe.rundir.schema import CompileRow, SamplesRow, StacksRow, SyncsRow

from .columns import OTHER, Array
from .places import Frames, SampledLine, loop_frames, place_of
from .records import MAX_NUMBER, Reader

SAMPLE = np.dtype(
    [
        ("attempt", "i4"),
        ("at_us", "f8"),
        ("ms", "f8"),  # the time that it stands for
        ("cpu", "f4"),  # the fraction of that in which the thread computed
        ("stack", "i8"),
        ("stage", "i4"),  # a position in `LineEvidence.stages`
        ("part", "i1"),
        ("flags", "u1"),
    ]
)


@dataclass
class LineEvidence:
    """Stacks are numbered afresh, so that the same stack has one number in all attempts."""

    samples: Array = field(default_factory=lambda: np.zeros(0, SAMPLE))
    stages: list[str | None] = field(default_factory=list)
    stacks: list[Frames] = field(default_factory=list)
    places: list[SampledLine] = field(default_factory=list)
    """One for each stack."""
    worker_ms: Counter[int] = field(default_factory=Counter)
    """By stack."""
    syncs: list[SyncsRow] = field(default_factory=list)
    compiles: list[tuple[int, CompileRow]] = field(default_factory=list)
    """Each with its attempt."""


def read_evidence(folder: RankFolder, attempts: list[int], reader: Reader) -> LineEvidence:
    evidence = LineEvidence()
    numbers: dict[Frames, int] = {}
    stages: dict[str | None, int] = {}
    samples = [evidence.samples]
    whole_tables = Reader(damaged=reader.damaged)
    for attempt in attempts:
        stacks = _read_stacks(whole_tables.rows(folder.table("stacks", attempt), StacksRow))
        renumbered = {own: numbers.setdefault(stack, len(numbers)) for own, stack in stacks.items()}
        for batch in reader.table(folder.table("samples", attempt), _sample_batch, SamplesRow):
            for row, own in batch:
                own["attempt"] = attempt
                own["stack"] = [renumbered.get(stack, -1) for stack in row.stack]
                own["stage"] = np.array([stages.setdefault(stage, len(stages)) for stage, _ in row.places])[row.place]
                samples.append(own[own["stack"] >= 0])
                known = row.workers_us.keys() & renumbered.keys()
                evidence.worker_ms.update({renumbered[stack]: row.workers_us[stack] / 1e3 for stack in known})
        for rows in whole_tables.table(folder.table("syncs", attempt), _checked_syncs, SyncsRow):
            for watched in rows:
                watched.syncs = [sync for sync in watched.syncs if sync.stack in renumbered]
                for sync in watched.syncs:
                    sync.stack = renumbered[sync.stack]
            evidence.syncs += rows
        compiles = whole_tables.rows(folder.table("compiles", attempt), CompileRow)
        evidence.compiles += [(attempt, row) for row in compiles if 0 <= row.duration_ns <= MAX_NUMBER]
    evidence.samples, evidence.stages, evidence.stacks = np.concatenate(samples), list(stages), list(numbers)
    in_phases = evidence.samples[evidence.samples["part"] < OTHER]
    seen = set(zip(in_phases["stack"].tolist(), in_phases["part"].tolist(), strict=True))
    loop = loop_frames((evidence.stacks[stack], PHASES[part]) for stack, part in seen)
    evidence.places = [place_of(stack, loop) for stack in evidence.stacks]
    return evidence


def _read_stacks(rows: list[StacksRow]) -> dict[int, Frames]:
    frames = {number: Frame(*frame) for row in rows for number, frame in row.frames.items()}
    return {
        number: _without_comprehensions([frames[frame] for frame in stack])
        for row in rows
        for number, stack in row.stacks.items()
        if stack and all(frame in frames for frame in stack)
    }


def _without_comprehensions(stack: list[Frame]) -> Frames:
    """A comprehension or lambda has a frame of its own, and to a reader it is the line on which it stands."""
    inner = (frame for caller, frame in pairwise(stack) if not (frame.function[:1] == "<" and frame[:2] == caller[:2]))
    return stack[0], *inner


def _sample_batch(rows: list[SamplesRow]) -> list[tuple[SamplesRow, Array]]:
    batch = []
    for row in rows:
        numbers = np.array([row.after_us, row.weight_us, row.cpu_percent, row.stack, row.place, row.flags], float)
        _check_sizes(row.start_us, numbers[:3].min(), numbers.max(), *row.workers_us.values())
        own = np.zeros(len(row.stack), SAMPLE)
        own["at_us"], own["ms"], own["cpu"] = row.start_us + numbers[0], numbers[1] / 1e3, numbers[2] / 100
        own["part"] = np.array([PHASES.index(phase) if phase in PHASES else OTHER for _, phase in row.places])[
            row.place
        ]
        own["flags"] = numbers[5] % 256
        batch.append((row, own))
    return batch


def _checked_syncs(rows: list[SyncsRow]) -> list[SyncsRow]:
    for row in rows:
        _check_sizes(*row.busy_ns.values(), *row.idle_ns.values())
        _check_sizes(*(number for sync in row.syncs for number in (sync.count, sync.wait_ns)))
    return rows


def _check_sizes(*numbers: float) -> None:
    if not all(0 <= number <= MAX_NUMBER for number in numbers):
        raise OverflowError
