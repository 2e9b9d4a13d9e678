"""The step events that every loop is mapped onto, and the API through which a listener hears them."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

from torchprobe.common.step import Step as Step
from torchprobe.common.tape import MAX_SPAN_NAMES as MAX_SPAN_NAMES
from torchprobe.common.tape import OTHER_SPANS as OTHER_SPANS

TRAIN, VALIDATION, PREDICT = "train", "validation", "predict"
PHASES = ("data", "forward", "backward", "optimizer")

ALWAYS, NEVER = -1, 2**62
"""What `Listener.next_step` answers for every step, and for none."""


class Event:
    """The keys of `Step.events`. docs/file-formats.md says what each one counts."""

    ALLOC_RETRY = "alloc_retry"
    CHECKPOINT = "checkpoint"
    COMPILE = "compile"
    EPOCH_START = "epoch_start"
    ERROR = "error"
    GC_NS = "gc_ns"
    INSPECTED = "inspected"
    NESTED = "nested"
    WINDOW = "window"


class NamedSpan(Protocol):
    """What a listener knows of a span."""

    name: str


class Rows(Protocol):
    """A JSON Lines file of the run directory."""

    def append(self, row: dict[str, Any]) -> None:
        """Queue a row. Another thread writes it within about a second."""

    def extend(self, rows: Iterable[dict[str, Any]]) -> None:
        """Queue several rows at less cost. Each has to have its `format` key."""


class StepsDue(Protocol):
    """The steps that one of the schedules asks for."""

    schedule: Any
    possible: bool

    def next_step(self, stage: str, number: int) -> int:
        """The first step from `number` on that may be wanted, as for `Listener.next_step`."""

    def wants(self, step: Step) -> bool:
        """Whether this step is wanted."""

    def request(self, stage: str, first: int, count: int) -> None:
        """Ask for more steps. Any thread may."""


class Run(Protocol):
    """What a listener may use of a running Probe. Only `directory`, `folder` and `save` wait for the disk.

    Attributes:
        options: the options in force.
        about: keys for the attempt file. Set them in `on_start`.
        error: in `on_close`, the exception that ended the job, if one did.
        epoch_offset_ns: what turns a reading of `time.perf_counter_ns` into nanoseconds since 1970.
        loggers: those that a framework has passed on.
    """

    options: Any
    about: dict[str, Any]
    error: BaseException | None
    epoch_offset_ns: int
    loggers: list[Any]

    @property
    def claimed(self) -> bool:
        """Whether the rank's folder has been made."""

    @property
    def rank(self) -> int:
        """This process's rank in the job."""

    @property
    def world_size(self) -> int:
        """The number of ranks in the job."""

    @property
    def selected(self) -> bool:
        """Whether this rank captures, traces and takes scheduled snapshots."""

    @property
    def device(self) -> int | None:
        """The GPU on which the job holds memory, or None. Read it on the training thread."""

    @property
    def step(self) -> Step | None:
        """The innermost open step. Any thread may read it."""

    @property
    def thread_id(self) -> int | None:
        """The `threading.get_ident` of the training thread, or None while another Probe has taken over."""

    @property
    def progress_ns(self) -> int:
        """When a step or a phase last began or ended, on the clock of `time.perf_counter_ns`."""

    @property
    def directory(self) -> Path:
        """The run directory, which may not exist yet. Choosing its name may read the disk."""

    @property
    def folder(self) -> Path:
        """This rank's folder. The first use makes it."""

    @property
    def attempt(self) -> int:
        """The number in the names of this process's tables, once `folder` has been used."""

    @property
    def in_checkpoint(self) -> bool:
        """Whether a checkpoint is being saved or loaded. Any thread may ask."""

    def adopt(self, rank: tuple[int, int] | None, loggers: Iterable[Any]) -> None:
        """Take a rank, a world size and loggers that have become known. The rank is fixed by the first file."""

    def next_number(self, stage: str) -> int:
        """The number of the next step of `stage` that will end."""

    def windows(self, kind: str) -> StepsDue:
        """The steps that are due for `capture`, `trace`, `snapshot` or `stats`."""

    def reschedule(self) -> None:
        """Have every listener asked for its `next_step` again. Any thread may."""

    def add_listener(self, listener: Listener) -> None:
        """Add one while the job runs. It hears spans at once, and steps from the next."""

    def remove_listener(self, listener: Listener) -> None:
        """Take one away without closing it."""

    def note(self, event: str, amount: int = 1) -> None:
        """Add to the events of the open step, or else of the next."""

    def note_pause(self, kind: str, start_ns: int, end_ns: int) -> None:
        """Say that this stretch went to something else than its phase, such as "compile". Any thread may."""

    def table(self, name: str) -> Rows:
        """The table `NAME.ATTEMPT.jsonl` in this rank's folder."""

    def save(self, name: str, write: Callable[[Path], object]) -> Path:
        """Have `write` fill a file in this rank's folder. It appears whole, replaces nothing, and may be uploaded."""

    def save_later(
        self, name: str, write: Callable[[Path], object], then: Callable[[Path], object] | None = None
    ) -> None:
        """As `save`, on the disk thread. `then` gets the finished file there."""

    def replace_later(self, name: str, content: bytes) -> None:
        """Rewrite a file in one piece, on the disk thread. `{attempt}` in its name is filled in."""

    def in_background(self, job: Callable[[], object]) -> None:
        """Run `job` on the disk thread. A job that is still waiting there is not queued again."""

    def wait_for_disk(self) -> bool:
        """Wait until all that was queued is written. Returns False if the disk has stalled."""

    def publish(self, path: Path) -> None:
        """Pass a finished file to every listener's `on_file`."""

    def publish_metrics(self, figures: dict[str, float], step: Step) -> None:
        """Pass figures to every listener's `on_metrics`."""


class Listener:
    """Hears a Probe's steps. Override what you need, and pass an instance in `listeners=`.

    Hooks run on the training thread unless they say otherwise. One that is not overridden costs nothing. A listener
    that raises is dropped with one warning, and still gets `on_close`.
    """

    early_inspections = 3
    """For an inspector, how many of each stage's early steps it gets."""

    def on_start(self, run: Run) -> None:
        """The Probe has started."""

    def next_step(self, stage: str, number: int) -> int:
        """The first step of `stage`, from `number` on, whose start, phases and end this listener wants to hear.

        Answer ALWAYS for every step, or NEVER. It is asked again when that step has passed, about once a second, and
        after `run.reschedule()`. The steps in between cost it nothing.
        """
        return ALWAYS

    def on_step_start(self, step: Step) -> None:
        """Called before the step's clock and NVTX range start."""

    def on_step_end(self, step: Step) -> None:
        """Called after they have stopped, also for an `empty` step or one that an exception ended."""

    def on_phase(self, step: Step, phase: str | None) -> None:
        """From now on the step's time belongs to `phase`, or to none."""

    def on_edge(self, step: Step) -> None:
        """A code has just gone onto `step.codes`. This is far cheaper than `on_phase`, which has to read the tape."""

    def on_span_start(self, span: NamedSpan) -> None:
        """A span has opened on the training thread. It has a `name`."""

    def on_span_end(self, span: NamedSpan) -> None:
        """That span has closed."""

    def on_inspect_start(self, step: Step) -> None:
        """This step may be slowed for evidence. Overriding this makes the listener an inspector.

        Inspectors take turns, within 1% of the run's time, unless the option `inspect` names their steps. An
        inspector also hears the ordinary hooks of its steps.
        """

    def on_inspect_end(self, step: Step) -> None:
        """That step has ended."""

    def on_steps(self, steps: Sequence[Step]) -> None:
        """Finished steps, in batches, just before their rows are made. It may be called on any thread."""

    def on_cuda_start(self) -> None:
        """The job is about to use CUDA for the first time, on any thread, or had when the Probe started."""

    def on_tick(self) -> None:
        """Called about once a second on a thread of ours. Leave the disk to `run.in_background`."""

    def on_file(self, path: Path) -> None:
        """A capture, trace or snapshot is finished. It may be called on any thread."""

    def on_metrics(self, figures: dict[str, float], step: Step) -> None:
        """Device statistics were sampled at the end of `step`."""

    def on_error(self, error: BaseException) -> None:
        """An exception is leaving a step or the Probe. Each is reported once."""

    def on_fork(self) -> None:
        """Called in a forked child, which hears nothing more. Undo what the child must not inherit."""

    def on_close(self) -> None:
        """The Probe is closing. Every step and span has ended."""
