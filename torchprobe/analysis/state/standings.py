"""Folds together the ranks that stand in the same place."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from torchprobe.analysis.flight.waits import group_by
from torchprobe.common.rank_lists import name_ranks
from torchprobe.rundir.collectives import Operation

from .ranks import RankState, RunState
from .wording import at, clauses, doing, duration, place_keys, when


def operation_of(state: RankState) -> Operation | None:
    collectives = state.beat.hang and state.beat.hang.collectives
    return collectives.blocked_in[0] if collectives and collectives.blocked_in else None


def waits_in(state: RankState) -> str | None:
    """The collective in which the rank waits for others, if it does."""
    place, hang = state.place, state.beat.hang
    if state.frozen is not None or state.life == "stopped":
        return None
    if place.activity in ("collective", "rendezvous"):
        return place.name or "a collective"
    if operation := operation_of(state):
        return operation.name or "a collective"
    if state.is_victim:
        return "a collective"
    # With no flight recorder to ask, a backward pass that stands still is taken to wait for the gradients' exchange.
    is_unrecorded = not (hang and hang.collectives) and state.beat.world_size > 1
    return "a collective" if place.activity == "backward" and is_unrecorded else None


def condition(state: RankState) -> str:
    if state.beat.hang or state.is_overdue:
        return "waiting" if waits_in(state) else "stuck"
    if state.beat.ending:
        ending = state.beat.ending
        return "killed" if ending.signal else "crashed" if ending.failure or ending.exit_code else "finished"
    if state.is_dead:
        return "killed"
    return "suspended" if state.life == "stopped" else "silent" if state.is_late else "running"


@dataclass
class Standing:
    states: list[RankState]

    @property
    def ranks(self) -> list[int]:
        return [state.rank for state in self.states]

    def as_json(self) -> dict[str, Any]:
        first = self.states[0]
        return {
            "ranks": self.ranks,
            "condition": condition(first),
            **place_keys(first.place, first.worker_frame),
            "step": min((state.place.step for state in self.states if state.place.step is not None), default=None),
            "in_step": first.place.in_step,
            "waits_in": waits_in(first) if condition(first) == "waiting" else None,
            "doing": doing(first.place) or None,
            "idle_seconds": round(max(state.idle_seconds for state in self.states), 1),
        }

    def in_words(self) -> str:
        """Such as "ranks 0 and 2-63 wait in all_reduce at train.py:12, in backward of step 40"."""
        first, who, is_one = self.states[0], name_ranks(self.ranks), len(self.states) == 1
        place, state = first.place, condition(first)
        if collective := waits_in(first):
            verb = "waited" if first.is_over else "waits" if is_one else "wait"
            return f"{who} {verb} in {collective} {at(place.frame)}, {when(place)}"
        if state in ("finished", "crashed", "killed"):
            verb = state if state != "killed" else "was killed" if is_one else "were killed"
            return f"{who} {verb} {when(place)}"
        verb = ("was" if is_one else "were") if first.is_over else "has been" if is_one else "have been"
        lasted = f"{'at least ' * (first.frozen is not None and first.life != 'alive')}{duration(first.idle_seconds)}"
        return clauses(f"{who} {verb} {at(place.frame)} for {lasted}", doing(place), when(place))


def standings(run: RunState, ranks: list[int] | None = None) -> list[Standing]:
    """The largest first."""

    def key(rank: int) -> Hashable:
        state = run.ranks[rank]
        place, now = state.place, condition(state)
        if now == "finished":
            return now
        # Ranks at work write their heartbeats at different moments, so their steps differ and mean the same.
        step = None if now == "running" else place.step
        return now, place.stage, step, place.phase, place.frame, waits_in(state), state.worker_frame

    chosen = run.ranks if ranks is None else ranks
    return [Standing([run.ranks[rank] for rank in like]) for like in group_by(chosen, key)]
