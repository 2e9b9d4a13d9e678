"""The step events that every loop is mapped onto, and the class that listens to them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchprobe.recording.run import Run
    from torchprobe.recording.spans import Span

TRAIN = "train"
VALIDATION = "validation"
PHASES = ("data", "forward", "backward", "optimizer")
MAX_SPAN_NAMES = 20_000
OTHER_SPANS = "(other spans)"


class Step:
    """One weight update in training; one batch in any other stage. Its times are final in `on_step_end`."""

    __slots__ = (
        "duration_ns", "empty", "events", "facts", "gap_ns", "host_ns", "next_follows", "number", "parent", "phase",
        "probe_ns", "spans", "stage", "start_ns",
    )  # fmt: skip

    def __init__(self, stage: str, number: int, parent: Step | None = None) -> None:
        self.stage = stage
        self.number = number
        self.parent = parent
        self.empty = False
        """No batch came. The step is not counted, and the next one takes its number."""
        self.next_follows = False
        """Another step begins as soon as this one has ended."""
        self.phase: str | None = None
        """The phase that is running."""
        self.start_ns = 0
        """On the clock of `time.perf_counter_ns`."""
        self.duration_ns = 0
        """Host time, less that of nested steps. Zero until the step ends."""
        self.gap_ns = 0
        """Time before it that belonged to no step."""
        self.probe_ns = 0
        """Time spent in listeners since the last step."""
        self.host_ns: dict[str, int] = {}
        self.spans: dict[str, list[int]] = {}
        self.events: dict[str, int] = {}
        self.facts: dict[str, Any] = {}
        """What a listener puts here joins the step's row in the run directory."""

    def __repr__(self) -> str:
        return f"Step({self.stage!r}, {self.number})"


class Listener:
    """Override what you need. Hooks run on the training thread; one that raises or hangs is dropped."""

    def on_start(self, run: Run) -> None:
        """The Probe has started."""

    def on_step_start(self, step: Step) -> None:
        """Called before the step's clock and NVTX range start."""

    def on_step_end(self, step: Step) -> None:
        """Called after they have stopped, also for an `empty` step or one that an exception ended."""

    def on_phase(self, step: Step, phase: str | None) -> None:
        """From now on the step's time belongs to `phase`, or to none."""

    def on_span_start(self, span: Span) -> None:
        """A span has opened on the training thread. It has a `name`."""

    def on_span_end(self, span: Span) -> None:
        """That span has closed."""

    def on_error(self, error: BaseException) -> None:
        """An exception is leaving a step or the Probe. Each is reported once."""

    def on_close(self) -> None:
        """The Probe is closing. Every step and span has ended."""
