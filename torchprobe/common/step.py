"""The step that listeners are given. Its public home is `torchprobe.events`."""

import copy
from collections.abc import Sequence
from typing import Any

from torchprobe.common.tape import RESUME, Edge, OpenPhases, SpanTotals, Tape, fold, replay


class Step:
    """One weight update in training, or one batch in any other stage. Its times are final in `on_step_end`.

    Attributes:
        stage, number: which step it is, such as "train" and 57.
        failed_phase: the innermost phase that the last exception left, or None.
        parent: the step of another stage inside which it runs, or None.
        empty: no batch came. The step is not counted, and the next one takes its number.
        next_follows: another step begins as soon as this one has ended.
        start_ns, end_ns: its start and end, on the clock of `time.perf_counter_ns`.
        duration_ns: its host time, less that of nested steps and of listeners. It is zero until the step ends.
        gap_ns: the time before it that belonged to no step.
        probe_ns: the time that the Probe and its listeners have taken since the last step.
        events: what happened in it or in the gap before it, such as {"checkpoint": 1}.
        facts: what a listener puts here joins the step's row in the run directory.
        batch_shapes: the shape of each batch's main tensor, where that is clear.
        codes: the tape as it is recorded; see `torchprobe.common.tape`.
    """

    # A step stores only what differs from these, since making one is on the hot path.
    parent: Step | None = None
    failed_phase: str | None = None
    empty = next_follows = False
    start_ns = end_ns = duration_ns = gap_ns = probe_ns = 0
    batch_shapes: tuple[Sequence[int], ...] = ()
    _shortened: tuple[OpenPhases, dict[str, int], SpanTotals] | None = None
    _replayed: tuple[Tape | None, int, OpenPhases] = None, 0, ()

    def __init__(self, stage: str, number: int) -> None:
        self.stage = stage
        self.number = number
        self.events: dict[str, int] = {}
        self.facts: dict[str, Any] = {}
        self.codes: Tape = []
        self.other_spans: SpanTotals = {}

    def __repr__(self) -> str:
        return f"Step({self.stage!r}, {self.number})"

    @property
    def phase(self) -> str | None:
        """The phase that is running, or None. Any thread may read it."""
        phases = () if self.end_ns else self.open_phases()
        return phases[-1][0] if phases else None

    @property
    def tape(self) -> list[Edge]:
        """An `Edge` for each change of phase. A very long step keeps only the latest."""
        return replay(self.codes[:], self._shortened[0] if self._shortened else ())[0]

    @property
    def host_ns(self) -> dict[str, int]:
        """The host time of each phase that ran."""
        return self.fold_tape()[0]

    @property
    def spans(self) -> SpanTotals:
        """The count and the nanoseconds of each span that ended in the step, phases included."""
        return self.fold_tape()[1] | self.other_spans

    def open_phases(self) -> OpenPhases:
        """Each call reads only the part of the tape that is new."""
        codes, (known_codes, known, phases) = self.codes, self._replayed
        if known_codes is not codes:
            known, phases = 0, self._shortened[0] if self._shortened else ()
        if new := codes[known:]:
            phases = replay(new, phases)[1]
            self._replayed = codes, known + len(new), phases
        return phases

    def fold_tape(self) -> tuple[dict[str, int], SpanTotals]:
        """Each phase's own time, and its totals as a span, which include the phases that interrupted it."""
        phases, host_ns, spans = copy.deepcopy(self._shortened) if self._shortened else ((), {}, {})
        fold(self.codes, phases, self.end_ns, host_ns, spans)
        return host_ns, spans

    def shorten_tape(self) -> None:
        """Replace the tape by its totals, so that a step that never ends takes bounded memory."""
        self._shortened, self.codes = (self.open_phases(), *self.fold_tape()), [RESUME, self.codes[-1]]
