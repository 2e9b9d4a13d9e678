"""Crashes and kills: the rank that failed first, and what is known of why."""

from contextlib import suppress
from pathlib import Path

from torchprobe.common.memory_limits import OOM_COUNTER_FILES, oom_kills
from torchprobe.common.rank_lists import name_ranks
from torchprobe.common.units import format_bytes
from torchprobe.rundir.heartbeat import Failure, HostMemory

from .ranks import BEAT_SECONDS, RankState, RunState
from .standings import condition
from .wording import Finding, at, clauses, place_keys, state_finding, when

NEARLY_FULL = 0.9
_COUNTER_TRUSTED_SECONDS = 600
"""The cgroup's count of kills goes on after the job, so a late reading says nothing about it."""
_LESS_MEMORY = "Ask for more memory, use fewer loader workers, or find what grows."
_MORE_SHARED = "Make /dev/shm larger (docker run --shm-size), or use fewer loader workers or a lower prefetch_factor."
_STICKY_CUDA = (
    " CUDA reports such an error late: it comes from earlier work, not from this line.",
    "Run again with CUDA_LAUNCH_BLOCKING=1, so that the error is raised at the line that causes it.",
)


def first_to_fail(run: RunState) -> RankState | None:
    """A launcher kills the other ranks once one has failed, and they may also fail for want of it."""
    failed = [state for state in run.ranks.values() if condition(state) in ("crashed", "killed")]
    is_one_clock = len({state.beat.job.host for state in failed}) == 1

    def precedence(state: RankState) -> tuple[int, float]:
        beat = state.beat
        moment = (state.failure.time_us if state.failure else beat.time_us) / 1e6
        moment += 0 if is_one_clock else state.written - beat.time_us / 1e6
        if state.is_victim:
            return 3, moment
        return 0 if condition(state) == "crashed" else 2 if _signal_of(state) else 1, moment

    first = min(failed, key=precedence, default=None)
    # A rank that fails with a timeout of its own leads its launcher to send SIGTERM to the rest.
    victims = [state for state in failed if state.is_victim]
    if first and _signal_of(first) and victims and any(condition(state) == "finished" for state in run.ranks.values()):
        return min(victims, key=precedence)
    return first


def explain_ending(run: RunState, first: RankState) -> list[Finding]:
    if condition(first) == "killed":
        return [_killed(run, first)]
    if first.failure and first.failure.cause == "worker_died":
        return [_worker_killed(run, first, first.failure), _crash(run, first)]
    left = [state for state in run.ranks.values() if condition(state) == "finished"]
    return [_left_early(run, min(left, key=_last_step)) if left and first.is_victim else _crash(run, first)]


def _last_step(state: RankState) -> int:
    return state.beat.train_step or 0


def _who(run: RunState, state: RankState) -> str:
    return f"Rank {state.rank}" if max(state.beat.world_size, len(run.ranks)) > 1 else "The job"


def _aftermath(run: RunState, first: RankState) -> str:
    others = [state for state in run.ranks.values() if state is not first]
    victims = [state.rank for state in others if state.is_victim]
    alike = [
        state.rank
        for state in others
        if state.failure and first.failure and not state.is_victim
        if (state.failure.type, state.place.frame) == (first.failure.type, first.place.frame)
    ]
    same = f" So did {name_ranks(alike)}." if alike else ""
    return same + (f" For want of it, {name_ranks(victims)} then failed in a collective." if victims else "")


def _crash(run: RunState, state: RankState) -> Finding:
    failure, place, ending = state.failure, state.place, state.beat.ending
    code = ending and ending.exit_code
    what = f"crashed with {failure.type}" if failure and failure.type != "SystemExit" else f"exited with code {code}"
    message = f"{_who(run, state)} {what} {when(place)}" + (f", {at(place.frame)}." if failure else ".")
    action = "The exception's message is in that rank's log."
    if failure and failure.cause == "sticky_cuda":
        message, action = message + _STICKY_CUDA[0], _STICKY_CUDA[1]
    elif failure and failure.cause == "shared_memory":
        message, action = f"{message} Shared memory ran out.{_shared(state.beat.memory)}", _MORE_SHARED
    elif state.is_victim:
        message += " It lost another rank, which left no record of its end."
    return state_finding(
        "crash",
        message + _aftermath(run, state),
        action,
        rank=state.rank,
        exception=failure and failure.type,
        cause=failure and failure.cause,
        exit_code=code,
        certain=not (state.is_victim or (failure and failure.cause == "sticky_cuda")),
        **place_keys(place),
    )


def _left_early(run: RunState, state: RankState) -> Finding:
    message = f"Rank {state.rank} left the loop {when(state.place)}, and ended.{_aftermath(run, state)}"
    action = "Give every rank the same number of batches, and the same reasons to stop."
    return state_finding("crash", message, action, rank=state.rank, certain=False, **place_keys(state.place))


def _signal_of(state: RankState) -> str | None:
    """The signal that is known to have ended the rank. SIGKILL leaves no trace."""
    if state.beat.ending:
        return state.beat.ending.signal
    return None if state.sigterm is None else "SIGTERM"


def _killed(run: RunState, state: RankState) -> Finding:
    place, signal, memory = state.place, _signal_of(state), state.beat.memory
    where = clauses(when(place), at(place.frame) if place.frame else "")
    oom_killer = None
    if signal:
        message = f"{_who(run, state)} was ended by {signal} {where}."
        sender = "A scheduler sends it at a time limit, on preemption or on a cancel. Its log says which."
        action = sender if signal == "SIGTERM" else "Someone stopped the job: the signal came from outside."
        why, certain = "", True
    else:
        how = "SIGKILL, a fault in native code, or the loss of its host"
        how = how if state.beat.traces_sigterm else f"a signal that the job did not survive, or by {how}"
        message = f"{_who(run, state)} died without a trace, by {how}. It was last seen {where}."
        why, oom_killer, certain = _oom_evidence(run, state)
        action = _LESS_MEMORY if oom_killer else "Its exit code, the scheduler's log and `dmesg` tell which."
    return state_finding(
        "killed",
        f"{message}{_usage(memory)}{why}{_aftermath(run, state)}",
        action,
        rank=state.rank,
        signal=signal or ("SIGKILL" if state.beat.traces_sigterm else None),
        oom_killer=bool(oom_killer),
        certain=certain,
        **_memory_keys(memory),
        **place_keys(place),
    )


def _worker_killed(run: RunState, state: RankState, failure: Failure) -> Finding:
    memory, signal = state.beat.memory, failure.worker_signal
    whose = f" of rank {state.rank}" if state.beat.world_size > 1 else ""
    message = f"A loader worker{whose} {f'was killed by {signal}' if signal else 'died'} {when(failure.place)}."
    why, oom_killer, certain = _oom_evidence(run, state) if signal in ("SIGKILL", None) else ("", False, True)
    action = _LESS_MEMORY if oom_killer else "Run with num_workers=0 to see the fault in the main process."
    if signal == "SIGBUS":
        why, action, certain = (
            f" That is how a worker ends when /dev/shm is full.{_shared(memory)}",
            _MORE_SHARED,
            False,
        )
    elif signal in ("SIGKILL", None) and not oom_killer:
        action = "The scheduler's log and `dmesg` tell what ended it."
    return state_finding(
        "killed",
        f"{message}{_usage(memory)}{why}",
        action,
        rank=state.rank,
        process="worker",
        signal=signal,
        oom_killer=oom_killer,
        certain=certain,
        **_memory_keys(memory),
        **place_keys(failure.place),
    )


def _oom_evidence(run: RunState, state: RankState) -> tuple[str, bool, bool]:
    """A sentence, whether the OOM killer is to blame, and whether that is certain."""
    memory = state.beat.memory
    if not memory:
        return "", False, False
    neighbours = [other.beat.memory for other in run.ranks.values() if other.beat.job.host == state.beat.job.host]
    counted = any(neighbour and neighbour.oom_kills for neighbour in neighbours) or _counter_has_risen(state, memory)
    is_full = False
    if limit := memory.limit:
        unseen_growth = (memory.bytes_per_step or 0) * BEAT_SECONDS / max(state.beat.step_seconds or 1, 1e-6)
        is_full = limit.used_bytes >= NEARLY_FULL * limit.limit_bytes or unseen_growth >= limit.free_bytes
    if counted:
        return " The kernel's OOM killer struck in its cgroup.", True, is_full
    return (" So it was probably the kernel's OOM killer.", True, False) if is_full else ("", False, False)


def _counter_has_risen(state: RankState, memory: HostMemory) -> bool:
    if memory.oom_counter and state.life == "gone" and state.age_seconds < _COUNTER_TRUSTED_SECONDS:
        path, count = Path(memory.oom_counter[0]), memory.oom_counter[1]
        with suppress(OSError, ValueError):  # the cgroup may have gone with the job
            return path.name in OOM_COUNTER_FILES and path.is_file() and oom_kills(path) > count
    return False


def _usage(memory: HostMemory | None) -> str:
    if not memory:
        return ""
    text = f" The rank held {format_bytes(memory.main_bytes + memory.workers_bytes)} of host memory"
    if memory.workers_bytes:
        text += f", {format_bytes(memory.workers_bytes)} of it in workers"
    if memory.bytes_per_step:
        text += f", growing by {format_bytes(memory.bytes_per_step)} a step"
    if limit := memory.limit:
        text += f"; the {limit.name} had used {format_bytes(limit.used_bytes)} of {format_bytes(limit.limit_bytes)}"
    return f"{text}."


def _shared(memory: HostMemory | None) -> str:
    shared = memory and memory.shared
    return f" /dev/shm holds {format_bytes(shared.limit_bytes)}." if shared else ""


def _memory_keys(memory: HostMemory | None) -> dict[str, float | None]:
    if not memory:
        return {}
    return {
        "host_bytes": memory.main_bytes + memory.workers_bytes,
        "workers_bytes": memory.workers_bytes,
        "bytes_per_step": memory.bytes_per_step,
        "limit_bytes": memory.limit.limit_bytes if memory.limit else None,
    }
