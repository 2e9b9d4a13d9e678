"""What a snapshot needs to know of steps and phases, in bounded space."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from time import perf_counter_ns, time_ns

from torchprobe.common.frames import OWN_FOLDERS
from torchprobe.events import Run, Step
from torchprobe.rundir.memory_context import Context, Failure, Moment, Trend
from torchprobe.rundir.memory_records import EarlierSteps, Shape, StepProfile

from .history import history

_MAX_MOMENTS = 20_000
_SHAPES_KEPT = 33

_Edge = tuple[int, str | None, int | None, str | None]
"""A `Moment` on the clock of `time.perf_counter_ns`."""


@dataclass
class StageRecord:
    """What the steps of one stage have shown."""

    profile: StepProfile | None = None
    shapes: deque[Sequence[int]] = field(default_factory=lambda: deque(maxlen=_SHAPES_KEPT))
    largest_shape: Sequence[int] = ()
    peak_rise: int = 0
    """How far the stage has raised the allocator's peak beyond what `profile` shows."""

    def note_shape(self, shape: Sequence[int]) -> None:
        self.shapes.append(shape)
        self.note_largest(shape)

    def note_largest(self, shape: Sequence[int]) -> None:
        if not self.largest_shape or prod(shape) > prod(self.largest_shape):
            self.largest_shape = shape


def main_shape(step: Step) -> Shape | None:
    """That of the step's largest batch."""
    return list(max(step.batch_shapes, key=prod)) if step.batch_shapes else None


class Journal:
    def __init__(self, run: Run | None = None) -> None:
        self.run = run
        self.trends: dict[str, Trend] = defaultdict(Trend)
        self.stages: dict[str, StageRecord] = defaultdict(StageRecord)
        self.device: int | None = None
        """The one whose memory the trends follow."""
        self.failures = 0
        self.first_usable: int | None = None
        self.last_totals: tuple[str, int, int] | None = None
        """The stage and number of the last step after which the totals were read, and the bytes allocated then."""
        self._edges: deque[_Edge] = deque(maxlen=_MAX_MOMENTS)

    @property
    def has_steps(self) -> bool:
        return bool(self.run and (self.run.step or self.last_totals))

    def note_step(self, step: Step, has_ended_now: bool = True) -> None:
        """Keep the phases of a step that is in the allocator's history."""
        self._edges.extend(_edges_of(step))
        if has_ended_now and (parent := step.parent):
            self._edges.append((perf_counter_ns(), parent.stage, parent.number, parent.phase))
        elif has_ended_now and not step.next_follows:
            self._edges.append((perf_counter_ns(), None, None, None))

    def now(self) -> Moment:
        step = self.run and self.run.step
        return Moment(time_ns() // 1000, step.stage, step.number, step.phase) if step else Moment(time_ns() // 1000)

    def context(self, rank: int, moment: Moment, failure: Failure | None = None, step: Step | None = None) -> Context:
        """With a `step`, the context knows of that one alone."""
        trends = dict(self.trends) if not failure or failure.device == self.device else {}
        context = Context(rank, moment, failure, self._moments(moment, step), trends, OWN_FOLDERS)
        context.survived = max(self.failures - bool(failure), 0)
        if failure and self.run:
            context.earlier = self._earlier_steps(self.run, failure)
        return context

    def _moments(self, until: Moment, only: Step | None) -> list[Moment]:
        if not self.run:
            return []
        edges, step = ([], only) if only else (list(self._edges.copy()), self.run.step)
        if not step and until.stage is None and self.last_totals:
            edges.append((self.run.progress_ns, None, None, None))
        while step:
            edges += _edges_of(step)
            step = step.parent
        offset_ns = time_ns() - perf_counter_ns()  # read now, since the wall clock may have been set during the run
        moments = [Moment((edge[0] + offset_ns) // 1000, *edge[1:]) for edge in sorted(edges, key=lambda edge: edge[0])]
        return [moment for moment in moments if moment.time_us <= until.time_us]

    def _earlier_steps(self, run: Run, failure: Failure) -> EarlierSteps:
        step, stage = run.step, failure.moment.stage
        earlier = EarlierSteps(history_covers_step=history.reaches_back_to(step.start_ns if step else run.progress_ns))
        earlier.shape = main_shape(step) if step else None
        if failure.device != self.device:
            return earlier
        earlier.first_usable_bytes = self.first_usable
        if self.last_totals:
            read_stage, number, earlier.last_allocated_bytes = self.last_totals
            following = step.number if step and step.stage == read_stage else run.next_number(read_stage)
            earlier.steps_since_totals = max(following - number - 1, 0)
        if record := self.stages.get(stage or ""):
            earlier.profile = record.profile
            if shapes := sorted(record.shapes.copy(), key=prod):
                earlier.usual_shape, earlier.largest_shape = list(shapes[len(shapes) // 2]), list(record.largest_shape)
        return earlier


def _edges_of(step: Step) -> list[_Edge]:
    phases = [(edge[1], edge[0]) for edge in tuple(step.tape)]
    return [(at, step.stage, step.number, phase) for at, phase in [(step.start_ns, None), *phases] if at]
