"""Follows who waits for whom, to the ranks that wait for nobody."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Literal

from torchprobe.common.rank_lists import unpack_ranks
from torchprobe.rundir.collectives import Collectives, Group, Operation

Reason = Literal["absent", "unfinished", "no_record", "behind"]
"""It never entered the operation; the others finished it; it left no record; or it has merely entered the fewest."""

SAME_COLLECTIVES = "Every rank has to call the same collectives in the same order, with tensors of the same size."
BLAME_THE_NETWORK = "No rank is missing, so look at the network and the GPUs. NCCL_DEBUG=INFO shows the links."

_UNKNOWN_GROUP = Group()


@dataclass
class Suspect:
    reason: Reason
    operation: Operation
    """As a rank that waits has it, or as the suspect has it if it is `unfinished`."""


@dataclass
class Waits:
    suspects: dict[int, Suspect] = field(default_factory=dict)
    camps: list[list[int]] = field(default_factory=list)
    """Where there is no suspect: ranks that wait for each other in different operations, the smallest camp first."""


def follow_waits(ranks: dict[int, Collectives], world_size: int) -> Waits:
    graph = _Graph(ranks, world_size)
    if suspects := graph.suspects():
        return Waits(suspects)
    if camps := graph.camps():
        return Waits(camps=camps)
    return Waits(graph.laggards())


def group_by(ranks: Iterable[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    """The ranks with equal keys, the largest set first."""
    sets = defaultdict(list)
    for rank in sorted(ranks):
        sets[key(rank)].append(rank)
    return sorted(sets.values(), key=len, reverse=True)


def signature(operation: Operation) -> Hashable:
    return operation.group, operation.point_to_point, operation.number, operation.name, operation.tensors


@dataclass
class _Attendance:
    """Where the members of a group are, with respect to one of its operations."""

    awaited: set[int] = field(default_factory=set)
    """They have not entered it, have it queued behind another, or have left no record."""
    absent: set[int] = field(default_factory=set)
    someone_finished: bool = False


class _Graph:
    def __init__(self, ranks: dict[int, Collectives], world_size: int) -> None:
        self._ranks, self._world_size = ranks, world_size
        self._views: defaultdict[str, dict[int, Group]] = defaultdict(dict)
        for rank, collectives in ranks.items():
            for name, group in collectives.groups.items():
                self._views[name][rank] = group
        self._members = {name: self._members_of(views) for name, views in self._views.items()}
        self._attendances: dict[tuple[str, int], _Attendance] = {}

    def _members_of(self, views: dict[int, Group]) -> tuple[int, ...]:
        if packed := next((group.ranks for group in views.values() if group.ranks), None):
            return unpack_ranks(packed, self._world_size)
        is_default = any(group.description == "default_pg" for group in views.values())
        return tuple(range(self._world_size) if is_default else sorted(views))

    def _view(self, rank: int, name: str) -> Group:
        return self._ranks[rank].groups.get(name, _UNKNOWN_GROUP)

    def _has_entered(self, rank: int, name: str, number: int) -> bool:
        if (entered := self._view(rank, name).entered) is not None:
            return entered >= number
        # A dump of active operations names no group in which the rank is idle. Its count is then among the unnamed
        # ones, between the last collective that the others finished and the last that they entered.
        known = [group for group in self._views[name].values() if group.entered is not None]
        lowest = min((group.first_unfinished or number for group in known), default=number) - 1
        highest = max((group.entered or 0 for group in known), default=number)
        counts = {key: count for key, count in self._ranks[rank].unnamed_counts.items() if lowest <= count <= highest}
        likeliest = [counts[group.recorder_id] for group in known if group.recorder_id in counts]
        return max(likeliest or counts.values(), default=lowest) >= number

    def _attendance(self, rank: int, operation: Operation) -> _Attendance:
        if operation.point_to_point:
            return self._attendance_at_transfer(rank, operation)
        name, number = key = operation.group, operation.number
        if key not in self._attendances:
            found = self._attendances[key] = _Attendance()
            for member in self._members.get(name, ()):
                if member not in self._ranks or not self._has_entered(member, name, number):
                    found.absent.add(member)
                elif (self._view(member, name).first_unfinished or number + 1) > number:
                    found.someone_finished = True
                elif not any((other.group, other.number) == key for other in self._ranks[member].blocked_in):
                    found.awaited.add(member)
            found.awaited |= found.absent
        return self._attendances[key]

    def _attendance_at_transfer(self, rank: int, operation: Operation) -> _Attendance:
        members = self._members.get(operation.group, ())
        if operation.peer is None or not 0 <= operation.peer < len(members):
            return _Attendance()
        peer = members[operation.peer]
        # Sends and receives are counted together for all peers, so the numbers compare only within a pair.
        own = self._view(rank, operation.group)
        theirs = self._view(peer, operation.group) if peer in self._ranks else _UNKNOWN_GROUP
        is_pair = own.only_peer is not None and theirs.only_peer == bisect_left(members, rank)
        if is_pair and (theirs.first_unfinished_transfer or 0) > operation.number:
            return _Attendance(someone_finished=True)
        return _Attendance({peer}, {peer})

    def _blockages(self) -> list[tuple[int, Operation, _Attendance]]:
        return [
            (rank, operation, self._attendance(rank, operation))
            for rank, collectives in self._ranks.items()
            for operation in collectives.blocked_in
        ]

    def suspects(self) -> dict[int, Suspect]:
        """The ranks that others wait for, and that have nobody to wait for themselves."""
        blockages = self._blockages()
        suspects = self._stuck_alone(blockages)
        waits = [blockage for blockage in blockages if blockage[0] not in suspects]
        victims = {rank for rank, _, _ in waits}
        distinct = {id(found): (operation, found) for _, operation, found in waits}
        for operation, found in sorted(distinct.values(), key=lambda wait: wait[0].point_to_point):
            for rank in found.absent - victims:
                if rank in self._ranks or not found.someone_finished:
                    suspects.setdefault(rank, Suspect("absent" if rank in self._ranks else "no_record", operation))
        # An idle rank may also be missed only by collectives that are queued behind the oldest.
        idle = {rank for rank, collectives in self._ranks.items() if not collectives.blocked_in}
        for name, views in self._views.items():
            if busy := [group.entered or 0 for group in views.values() if group.first_unfinished]:
                for rank in idle.intersection(self._members[name]) - suspects.keys():
                    if not self._has_entered(rank, name, max(busy)):
                        suspects[rank] = Suspect("absent", Operation(name, max(busy)))
        return suspects

    def _stuck_alone(self, blockages: list[tuple[int, Operation, _Attendance]]) -> dict[int, Suspect]:
        """The ranks inside an operation that all have entered and some have finished.

        A GPU that dies in mid-collective also holds up some of its neighbours, but their hosts queue more behind it.
        """
        inside: defaultdict[int, dict[int, Operation]] = defaultdict(dict)
        for rank, operation, found in blockages:
            if found.someone_finished and found.absent.isdisjoint(self._ranks):
                inside[id(found)][rank] = operation
        suspects: dict[int, Suspect] = {}
        for operations in inside.values():
            queued = {rank: self._view(rank, operation.group).entered or 0 for rank, operation in operations.items()}
            fewest = min(queued.values())
            suspects |= {rank: Suspect("unfinished", operations[rank]) for rank in queued if queued[rank] == fewest}
        return suspects

    def camps(self) -> list[list[int]]:
        """Ranks in one collective that disagree on what it is, or else ranks that wait for each other in a circle."""
        blockages = self._blockages()
        inside: defaultdict[tuple[str, int], dict[int, Hashable]] = defaultdict(dict)
        for rank, operation, _ in blockages:
            if not operation.point_to_point:
                inside[operation.group, operation.number][rank] = signature(operation)
        for signatures in inside.values():
            if len(set(signatures.values())) > 1:
                return group_by(signatures, signatures.__getitem__)[::-1]
        circle = {rank: (operation, found) for rank, operation, found in blockages if found.awaited}
        size = None
        while size != len(circle):  # those who only wait for the circle, or lead out of it, fall away
            size = len(circle)
            distinct = {id(found): found for _, found in circle.values()}
            awaited = set().union(*(found.awaited for found in distinct.values())) & circle.keys()
            circle = {rank: wait for rank, wait in circle.items() if rank in awaited and wait[1].awaited & awaited}
        return group_by(circle, lambda rank: signature(circle[rank][0]))[::-1]

    def laggards(self) -> dict[int, Suspect]:
        """The ranks that have entered fewer collectives than another in some group, and more than another in none."""
        behind: dict[int, Suspect] = {}
        ahead: set[int] = set()
        for name, views in self._views.items():
            counts = {rank: group.entered for rank, group in views.items() if group.entered is not None}
            if len(set(counts.values())) > 1:
                fewest = min(counts.values())
                ahead.update(rank for rank, count in counts.items() if count > fewest)
                suspect = Suspect("behind", Operation(name, fewest + 1))
                behind.update((rank, suspect) for rank, count in counts.items() if count == fewest)
        return {rank: suspect for rank, suspect in behind.items() if rank not in ahead}
