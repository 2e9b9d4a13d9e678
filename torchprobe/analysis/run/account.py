"""All that is known of one rank's time, and the rule by which a cost in it is worth a finding."""

from dataclasses import dataclass

import numpy as np

from torchprobe.events import TRAIN
from torchprobe.rundir.layout import RankFolder

from .evidence import LineEvidence, read_evidence
from .ledger import Ledger, keep_ledger
from .line_times import StackTime, StepSamples, locate_samples, stack_times, tail_times
from .rank_tables import RankTables
from .records import Reader
from .timing import Timing, time_steps

MIN_SHARE = 0.15
MIN_MS_A_STEP = 1


@dataclass
class TimeAccount:
    main: list[Timing]
    """Of the stage that is judged, with one for each trial."""
    side: list[Timing]
    located: list[StepSamples]
    """One for each of `main`."""
    evidence: LineEvidence
    ledger: Ledger
    times: list[StackTime]

    def is_large(self, ms: float, largest_ms: float = 0) -> bool:
        """`largest_ms` is the most that the cost took at one time. What happens only once is no cost of the loop."""
        recurs = self.ledger.share(ms - largest_ms) >= MIN_SHARE / 2
        return recurs and self.ledger.share(ms) >= MIN_SHARE and ms >= MIN_MS_A_STEP * self.ledger.steps > 0


def make_account(folder: RankFolder, tables: RankTables, reader: Reader) -> TimeAccount:
    evidence = read_evidence(folder, [process.attempt for process in tables.processes], reader)
    for rows in tables.stages:
        if watched := [row.step for row in evidence.syncs if row.stage == rows.stage]:
            rows.columns["events.watched"] = np.isin(rows["step"], watched)
    timings = [time_steps(rows) for rows in sorted(tables.stages, key=lambda rows: rows.trial)]
    longest = max(timings, key=lambda timing: (timing.steps.stage == TRAIN, timing.host.sum()), default=None)
    main = [timing for timing in timings if longest and timing.steps.stage == longest.steps.stage]
    side = [timing for timing in timings if longest and timing.steps.stage != longest.steps.stage]
    ledger = keep_ledger(tables.processes, main, side, evidence)
    located = locate_samples([*main, *side], evidence)
    times = [time for tail in ledger.tails for time in tail_times(tail, evidence)]
    for number, (timing, samples) in enumerate(zip([*main, *side], located, strict=True)):
        times += stack_times(timing, samples, number < len(main), evidence)
    return TimeAccount(main, side, located[: len(main)], evidence, ledger, times)
