"""Whether a run hangs, and which ranks are to blame. Those that wait for them are never named."""

from collections.abc import Hashable

from torchprobe.analysis.flight.waits import BLAME_THE_NETWORK, SAME_COLLECTIVES, Waits, follow_waits, group_by
from torchprobe.common.rank_lists import name_ranks
from torchprobe.events import PHASES
from torchprobe.rundir.heartbeat import Place

from .ranks import RankState, RunState
from .standings import Standing, operation_of, standings, waits_in
from .wording import Finding, at, clauses, doing, duration, place_keys, sentence, state_finding, when

MAX_LIKE_FINDINGS = 8
"""More ranks than this in one place share a finding."""
_MAX_OTHER_GROUPS = 3
_ACTIONS = {
    "loader": "Look at what the worker waits for. The loader's `timeout` turns such a wait into an error.",
    "lock": "Look in the saved stacks for the thread that should release it.",
    "listener": "A listener has to return. Mend it, or leave it out of `listeners`.",
    "frozen": "The line calls native code that does not return. `py-spy dump --native` shows where it is.",
    "stopped": "Continue it with SIGCONT, or detach the debugger.",
    "left": "Give every rank the same number of batches, or train inside DistributedDataParallel's `join()`.",
    "between_steps": "Check that every rank gets the same number of batches, and look at what that line waits for.",
    "late": "Share that work among the ranks, or give init_process_group a longer timeout.",
    "died": "Look at why it ended. The others only wait for it.",
    "no_record": "Look in its log, and check that it was started, with the same MASTER_ADDR, MASTER_PORT and output.",
}
_OWN_CODE = "Look at what that line waits for. If such a pause is normal, raise `hang_after`."


def is_hung(run: RunState) -> bool:
    """Ranks that wait for one that is still at work, such as on a checkpoint or an evaluation, do not hang."""
    states = run.ranks.values()
    overdue = [state for state in states if state.is_overdue]
    if any(not waits_in(state) for state in overdue):
        return True
    if overdue:
        return not any(state.is_at_work for state in states)
    # A collective's own timeout may come first. It ends a hang, unless it waited for a rank that had failed.
    failures = [state.failure.cause for state in states if state.failure and not _was_signalled(state)]
    return "timeout" in failures and set(failures) <= {"timeout", "lost_peer"}


def _was_signalled(state: RankState) -> bool:
    return bool(state.beat.ending and state.beat.ending.signal)


def find_hangs(run: RunState) -> list[Finding]:
    timed_out = [state for state in run.ranks.values() if state.has_timed_out]
    hung = [state for state in run.ranks.values() if state.is_overdue] or timed_out
    longest = max(state.idle_seconds for state in hung)
    # Once a collective has timed out, being at work is no excuse.
    excused = set() if hung is timed_out else {rank for rank, state in run.ranks.items() if state.is_at_work}
    # A rank whose record ends long before the others' was not there to hang with them.
    dropped = {
        rank
        for rank, state in run.ranks.items()
        if not (state.is_overdue or state.has_timed_out or rank in excused)
        and ((state.life == "ended" and not state.failure) or state.beat.idle_seconds < longest / 2)
    }
    present = sorted(run.ranks.keys() - dropped - excused)
    waiting = [rank for rank in present if waits_in(run.ranks[rank])]
    stuck = [rank for rank in present if not waits_in(run.ranks[rank])]
    stuck = [rank for rank in stuck if run.ranks[rank].is_overdue] or stuck
    recorded = {
        rank: state.beat.hang.collectives
        for rank, state in run.ranks.items()
        if state.beat.hang and state.beat.hang.collectives
    }
    waits = follow_waits(recorded, max(run.world_size, max(run.ranks) + 1))
    died = [rank for rank in dropped if run.ranks[rank].life != "ended" or run.ranks[rank].failure]
    if not waiting:
        culprits, certain = (died, False) if died and not recorded and len(stuck) > 1 else _furthest_behind(run, stuck)
        return _blame(run, culprits, dropped, certain)
    if culprits := stuck + died or sorted(dropped):
        awaited = [rank for rank in culprits if rank in waits.suspects]
        return _blame(run, awaited or culprits, dropped, certain=True)
    if run.unrecorded:
        return _blame_unrecorded(run)
    return _blame_among_waiting(run, waiting, waits)


def _position(place: Place) -> tuple[int, bool, int]:
    phase = PHASES.index(place.phase) if place.phase in PHASES else len(PHASES)
    return -1 if place.step is None else place.step, not place.in_step, phase


def _furthest_behind(run: RunState, stuck: list[int]) -> tuple[list[int], bool]:
    """With no flight recorder, a rank that waits for its GPU to finish a collective looks stuck in its own code."""
    states = [run.ranks[rank] for rank in stuck]
    unsure = [state for state in states if state.beat.hang and not state.beat.hang.collectives]
    unsure = [state for state in unsure if not state.place.activity and state.beat.hang and state.beat.hang.uses_nccl]
    if sure := [state.rank for state in states if state not in unsure]:
        return sure, True
    first = min(_position(state.place) for state in unsure)
    behind = [state.rank for state in unsure if _position(state.place) == first]
    return standings(run, behind)[-1].ranks, len(unsure) == 1


def _one_by_one[Item](like: list[Item]) -> list[list[Item]]:
    return [like] if len(like) > MAX_LIKE_FINDINGS else [[item] for item in like]


def _blame(run: RunState, culprits: list[int], dropped: set[int], certain: bool) -> list[Finding]:
    others = _others(run, set(culprits))
    has_timed_out = any(state.has_timed_out for state in run.ranks.values())
    findings = []
    for standing in standings(run, culprits)[::-1]:
        for states in _one_by_one(standing.states):
            first, hang = states[0], states[0].beat.hang
            words, reason = _account_of(Standing(states), first.rank in dropped, has_timed_out)
            if reason == "own_code" and _has_left_the_others(run, first):
                words, reason = f"{words}: it has left the loop, or is held up between two steps", "between_steps"
            findings.append(
                state_finding(
                    "hang",
                    sentence(words) + others,
                    _ACTIONS.get(reason, _OWN_CODE),
                    rank=first.rank,
                    ranks=[state.rank for state in states] if len(states) > 1 else None,
                    reason=reason,
                    seconds=None if first.rank in dropped else round(first.idle_seconds, 1),
                    worker_pid=hang and hang.worker_pid,
                    certain=certain,
                    **place_keys(first.place, first.worker_frame),
                )
            )
    return findings


def _has_left_the_others(run: RunState, state: RankState) -> bool:
    is_between_steps = state.place.step is not None and not state.place.in_step
    return is_between_steps and any(other.place.in_step for other in run.ranks.values())


def _account_of(standing: Standing, has_dropped_out: bool, others_timed_out: bool) -> tuple[str, str]:
    """What a culprit did, and a code for it."""
    state, who = standing.states[0], name_ranks(standing.ranks)
    place, hang = state.place, state.beat.hang
    if has_dropped_out and state.life == "ended" and not state.failure:
        return f"{who} left the loop {when(place)}, and ended", "left"
    if has_dropped_out and others_timed_out and (state.is_at_work or state.sigterm is not None):
        return f"{who} was still at work {when(place)}, {at(place.frame)}, when the others timed out", "late"
    if has_dropped_out and state.is_over:
        how = f"failed with {state.failure.type}" if state.failure else "died"
        return f"{who} {how} {when(place)}, {at(place.frame)}", "died"
    if state.life == "stopped":
        return f"{who} was suspended by a signal {when(place)}, near {at(place.frame).removeprefix('at ')}", "stopped"
    if has_dropped_out:
        why = "its process lives" if state.life == "alive" else "it died, or its host is cut off"
        return f"the heartbeat of {who} stopped {when(place)}, {at(place.frame)}: {why}", "died"
    words = standing.in_words()
    if state.frozen is not None:
        return f"{words}, in native code that holds the GIL", "frozen"
    if hang and hang.worker_frame:
        return f"{words}. Its worker (pid {hang.worker_pid}) is {at(hang.worker_frame)}", "loader"
    if hang and hang.handling:
        words += f", while handling {hang.handling}"
    return words, place.activity if place.activity in _ACTIONS else "own_code"


def _others(run: RunState, culprits: set[int]) -> str:
    groups = standings(run, [rank for rank in run.ranks if rank not in culprits])
    shown = [standing.in_words() for standing in groups[:_MAX_OTHER_GROUPS] if not standing.states[0].is_at_work]
    return f" {sentence('; '.join(shown))}" if shown else ""


def _blame_unrecorded(run: RunState) -> list[Finding]:
    missing, others = run.unrecorded, _others(run, set())
    return [
        state_finding(
            "hang",
            sentence(f"{name_ranks(ranks)} never arrived, and left no record") + others,
            _ACTIONS["no_record"],
            rank=ranks[0],
            ranks=ranks if len(ranks) > 1 else None,
            reason="no_record",
            certain=False,
        )
        for ranks in _one_by_one(missing)
    ]


def _blame_among_waiting(run: RunState, waiting: list[int], waits: Waits) -> list[Finding]:
    """Every rank is inside a collective, so only their sequence numbers and their places tell."""

    def place(rank: int) -> Hashable:
        state = run.ranks[rank]
        return waits_in(state), state.place.frame, _position(state.place)

    def oddness(camp: list[int]) -> tuple[bool, int, bool, tuple[int, bool, int]]:
        """An exception that is being handled is oddest; then the few; then who left the step, or ran ahead."""
        state = run.ranks[camp[0]]
        is_handling = bool(state.beat.hang and state.beat.hang.handling)
        return is_handling, -len(camp), not state.place.in_step, _position(state.place)

    suspects = [rank for rank, suspect in waits.suspects.items() if rank in run.ranks and suspect.reason != "no_record"]
    camps = waits.camps or group_by(waiting, place)
    if suspects and not any(waits.suspects[rank].reason == "behind" for rank in suspects):
        culprits = suspects
    elif len(camps) > 1:
        usual = min(camps, key=oddness)
        culprits = [rank for camp in camps if camp is not usual for rank in camp]
    else:
        first = run.ranks[waiting[0]].place
        action = _ACTIONS["no_record"] if first.activity == "rendezvous" else BLAME_THE_NETWORK
        message = f"No rank is missing.{_others(run, set())}"
        return [state_finding("hang", message, action, reason="all_waiting", certain=False, **place_keys(first))]
    others = _others(run, set(culprits))
    return [
        _out_of_step(run, states, others)
        for standing in standings(run, culprits)
        for states in _one_by_one(standing.states)
    ]


def _out_of_step(run: RunState, states: list[RankState], others: str) -> Finding:
    state, ranks = states[0], [state.rank for state in states]
    place, operation, hang = state.place, operation_of(state), state.beat.hang
    has_left = _has_left_the_others(run, state)
    number = f"as collective {operation.number} of its group" if operation else ""
    words = clauses(
        f"{name_ranks(ranks)} {'left the loop' if has_left else 'fell out of step with the others'} {when(place)}",
        f"and entered {waits_in(state)} {at(place.frame)}",
        number,
        f"while handling {hang.handling}" if hang and hang.handling else "",
    )
    return state_finding(
        "hang",
        sentence(words) + others,
        f"{SAME_COLLECTIVES} {_ACTIONS['left']}" if has_left else SAME_COLLECTIVES,
        rank=state.rank,
        ranks=ranks if len(ranks) > 1 else None,
        reason="mismatch",
        seconds=round(state.idle_seconds, 1),
        certain=False,
        **place_keys(place),
    )


def find_recoveries(run: RunState) -> list[Finding]:
    """A `stall` for each hang that ended, on the rank that was not waiting for another where there is one."""
    stalls = [(stall, rank) for rank, state in run.ranks.items() for stall in state.beat.stalls]
    own = [(stall, rank) for stall, rank in stalls if not stall.was_waiting]
    longest = {
        (stall.place.stage, stall.place.step): (stall, rank)
        for stall, rank in sorted(own, key=lambda pair: pair[0].seconds)
    }
    return [
        state_finding(
            "stall",
            clauses(
                f"{f'Rank {rank}' if run.world_size > 1 else 'The job'} stood still for {duration(stall.seconds)} "
                f"{at(stall.place.frame)}",
                doing(stall.place),
                when(stall.place),
                "and then went on.",
            ),
            _OWN_CODE,
            rank=rank,
            seconds=round(stall.seconds, 1),
            **place_keys(stall.place),
        )
        for stall, rank in list(longest.values())[:MAX_LIKE_FINDINGS]
    ]
