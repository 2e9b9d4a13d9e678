"""Whether the steps wait for data, all the time or at the start of each epoch."""

from dataclasses import dataclass, replace
from statistics import median

import numpy as np

from torchprobe.common.units import counted, format_ms, format_share
from torchprobe.rundir.schema import LoaderSettings

from .account import MIN_MS_A_STEP, MIN_SHARE, TimeAccount
from .columns import DATA, GAP
from .finding import Finding, amount, cost_keys, finding
from .line_times import place_in, top_place
from .places import SampledLine
from .timing import MIN_STEADY_STEPS, Timing, block_means, without_rare_peaks

# Collating a batch, or taking it from a worker, takes a few milliseconds. That is most of a tiny model's step and no
# fault, so a shorter wait counts only where the samples show it to be the user's own code.
MIN_MEDIAN_MS = 5
MIN_MEAN_MS = 10


@dataclass(frozen=True)
class DataWait:
    """One rank's wait. The means see a loader whose workers deliver in bursts, where most steps do not wait."""

    median_ms: float
    mean_ms: float
    step_ms: float
    share: float
    between_steps: bool
    on_device: bool
    binds: bool
    loader: LoaderSettings | None
    place: SampledLine | None


def data_wait(account: TimeAccount) -> DataWait | None:
    """In a sweep it describes the trial that waits longest, and its share is that of all the trials that wait."""
    waits = [_wait_in(timing, account) for timing in account.main if timing.steady.sum() >= MIN_STEADY_STEPS]
    if not (longest := max(waits, key=lambda wait: (wait.binds, wait.share), default=None)):
        return None
    share, ledger = sum(wait.share for wait in waits if wait.binds or wait is longest), account.ledger
    # In a short trial run the first compilation may take most of the time, which must not hide the wait.
    matters = share >= MIN_SHARE * (1 - ledger.share(ledger.ms["compile"]))
    return replace(longest, share=share, binds=longest.binds and matters)


def _wait_in(timing: Timing, account: TimeAccount) -> DataWait:
    between_steps = not timing.ran(DATA)
    part = GAP if between_steps else DATA
    waits = timing.work[part][timing.steady]
    mean_ms = float(np.median(block_means(without_rare_peaks(waits) if between_steps else waits)))
    median_ms, step_ms = float(timing.usual[part]), float(np.median(block_means(timing.pace)))
    times = [time for time in account.times if time.part == part and not time.pause]
    sampled_ms = max(sum(time.ms for time in times), 1e-9)
    if between_steps and times:  # the samples tell fetching from whatever else the loop does there
        mean_ms *= sum(time.ms for time in times if time.place.loads_data) / sampled_ms
    # The line that loops over a DataLoader has only torch's own work beneath it.
    users_ms = mean_ms * sum(time.ms for time in times if not _calls_loader(time.place)) / sampled_ms
    long_enough = min(median_ms, mean_ms) >= MIN_MEDIAN_MS or mean_ms >= MIN_MEAN_MS
    is_users = not between_steps and users_ms >= max(MIN_MS_A_STEP, MIN_SHARE * step_ms)
    binds = (long_enough or is_users) and mean_ms >= MIN_SHARE * step_ms and not _only_starts_workers(timing)
    place = worker_place(account, fetching=True) or place_in(times, lambda time: time.place.loads_data or part == DATA)
    share = account.ledger.share(mean_ms * len(timing.steps))
    return DataWait(
        median_ms, mean_ms, step_ms, share, between_steps, timing.on_device, binds, timing.steps.loader, place
    )


def _calls_loader(place: SampledLine) -> bool:
    return place.call is not None and place.call.within("utils/data/")


def _restarts_workers(loader: LoaderSettings | None) -> bool:
    return bool(loader and loader.num_workers and not loader.persistent_workers)


def _only_starts_workers(timing: Timing) -> bool:
    """Whether epochs are so short that the usual step is the first of one."""
    return _restarts_workers(timing.steps.loader) and bool(timing.steps.had("epoch_start")[timing.steady].any())


def worker_place(account: TimeAccount, fetching: bool) -> SampledLine | None:
    """The line in which loader workers spend most time, while they fetch batches or else while they start."""
    evidence = account.evidence
    loader = account.main[-1].steps.loader if account.main else None
    if loader and not loader.num_workers:  # the samples are those of another loader
        return None
    return top_place(
        (evidence.places[stack], ms)
        for stack, ms in evidence.worker_ms.items()
        if any(frame.function in ("fetch", "__getitem__", "__iter__") for frame in evidence.stacks[stack]) == fetching
    )


def find_input_bound(waits: list[DataWait]) -> list[Finding]:
    """When half of the ranks or fewer wait, they are stragglers instead."""
    bound = sorted((wait for wait in waits if wait.binds), key=lambda wait: wait.mean_ms)
    if len(bound) * 2 <= len(waits):
        return []
    wait = bound[len(bound) // 2]
    size = f"{format_ms(wait.mean_ms)} of each {format_ms(wait.step_ms)} step ({format_share(wait.share)} of the time)"
    waiter, action = "The GPU" if wait.on_device else "The loop", loader_remedy(wait)
    if wait.between_steps and not wait.place:
        message = f"{waiter} loses {size} between steps, where a loop usually fetches its batch."
        action = f"Loop over probe.steps(loader) to time the fetch itself. If it is the cause: {action}"
    elif median(wait.median_ms for wait in bound) < wait.mean_ms / 4:
        message = f"{waiter} waits for data for {size}, in bursts: the loader's workers cannot keep up."
    else:
        message = f"{waiter} waits for data for {size}."
    message += f" The slowest line is {wait.place.with_caller}." if wait.place else ""
    workers = wait.loader and wait.loader.num_workers
    evidence = {"wait_ms": wait.mean_ms, "step_ms": wait.step_ms, "share": wait.share, "num_workers": workers}
    return [finding("input_bound", message, action, wait.place, phase="data", **evidence)]


def loader_remedy(wait: DataWait) -> str:
    cheaper = f"make {wait.place.frame.short_name if wait.place else 'the __getitem__ of the dataset'} cheaper"
    if not wait.loader or wait.loader.num_workers is None:
        return f"Fetch ahead of the step, as a DataLoader with more num_workers does, or {cheaper}."
    workers, rest_ms = wait.loader.num_workers, max(wait.step_ms - wait.mean_ms, wait.step_ms / 16, 1e-6)
    # Enough workers make a batch in the time that the rest of the step takes.
    needed = int(np.ceil((workers * wait.step_ms if workers else wait.mean_ms) / rest_ms))
    needed = max(needed, workers + 1, 2)
    return f"Raise the DataLoader's num_workers from {workers} to about {needed}, cores permitting, or {cheaper}."


def find_epoch_starts(account: TimeAccount, wait: DataWait | None) -> list[Finding]:
    ledger, firsts, later = account.ledger, [np.zeros(0)], [np.zeros(0)]
    loader = account.main[-1].steps.loader if account.main else None
    for timing in account.main:
        starts = timing.steps.had("epoch_start")
        usual_ms = 0 if _only_starts_workers(timing) else float(np.mean(timing.work[DATA][timing.steady]))
        # Where workers cannot keep up, the first batch takes as long as one batch from each of them otherwise does.
        usual_ms *= max(loader.num_workers or 1, 1) if loader and wait and wait.binds else 1
        excess, is_first = np.maximum(timing.work[DATA] - usual_ms, 0), timing.steps["age"] == 0
        firsts.append(excess[starts & is_first])
        later.append(excess[starts & ~is_first])
    lengths = np.concatenate(later)
    # Workers are started and stopped outside the fetch, in the time between steps.
    times = [time for time in account.times if time.part == GAP and time.place.loads_data and not time.pause]
    ms = float(lengths.sum()) + (sum(time.ms for time in times) if len(lengths) else 0)
    beyond_the_rest = lengths.max(initial=0) - np.concatenate(firsts).max(initial=0)
    if not account.is_large(ms, max(beyond_the_rest, 0)):
        return []
    place = worker_place(account, fetching=False) or worker_place(account, fetching=True)
    place = place or place_in(account.times, lambda time: time.part == DATA and bool(time.by_step))
    message = f"Each epoch waits {format_ms(ms / len(lengths))} for its first batch, which is {amount(ledger, ms)}."
    if loader and _restarts_workers(loader):
        message += f" The loader starts its {counted(loader.num_workers or 0, 'worker')} anew every time."
        action = "Pass persistent_workers=True to the DataLoader, and make the DataLoader once, outside the epoch loop."
    elif loader and loader.num_workers:
        action = (
            "Make the DataLoader once, outside the epoch loop, or make epochs longer, so that the workers stay busy."
        )
    else:
        action = "Make epochs longer, or do only once what the sampler or the dataset's __iter__ does for each."
    message += f" The slowest line is {place}." if place else ""
    evidence = {"count": len(lengths), "num_workers": loader and loader.num_workers, **cost_keys(ledger, ms)}
    return [finding("epoch_start", message, action, place, phase="data", **evidence)]
