"""The report on a job's flight-recorder dumps."""

import codecs
from pathlib import Path
from typing import Any

import orjson

from torchprobe.analysis.kinds import kind_of_file
from torchprobe.analysis.safe_pickle import MAX_BYTES, read_pickle
from torchprobe.common.rank_lists import name_ranks, unpack_ranks
from torchprobe.common.units import format_bytes
from torchprobe.errors import InputError
from torchprobe.rundir.collectives import Collectives, Operation
from torchprobe.rundir.files import FORMAT
from torchprobe.rundir.layout import MAX_RANKS

from .digest import digest_dump
from .dumps import rank_of, sets_of_dumps
from .waits import BLAME_THE_NETWORK, SAME_COLLECTIVES, Suspect, follow_waits, group_by, signature

Finding = dict[str, Any]

_EXPECTED = "a flight-recorder dump"
_ACTIONS = {
    "absent": "Its host stopped calling collectives. Look in its log, or run the job under torchprobe for its line.",
    "unfinished": "Look in its log for a CUDA error, and at its GPU's health (Xid errors in dmesg).",
    "no_record": "It probably died first, or its dump was not copied. Look in its log and at its host.",
    "behind": "Look in its log. Dumps that were taken at different times differ in the same way.",
}


def analyse_dumps(path: Path) -> dict[str, Any]:
    """`path` is a folder of dumps, or one dump."""
    files, *other_sets = sets_of_dumps(path) if path.is_dir() else [{rank_of(path): path}]
    ranks, faults = {}, []
    for rank in sorted(files):
        try:
            ranks[rank] = _read(files[rank])
        except InputError as error:
            faults.append(error)
    if not ranks:
        raise faults[0]
    packed = {group.ranks for collectives in ranks.values() for group in collectives.groups.values()}
    world_size = 1 + max([*files, *(max(unpack_ranks(members, MAX_RANKS), default=0) for members in packed)])
    notes = [f"Skipped a dump: {fault}" for fault in faults[:5]]
    notes += [f"Left out another set of dumps, with {min(others.values()).name}." for others in other_sets[:5]]
    missing = sorted(set(range(world_size)) - ranks.keys())
    is_partial = bool(missing) and not path.is_dir()
    if is_partial:
        notes.append("One dump cannot show who is to blame. Give the folder that has those of all ranks.")
    elif missing:
        notes.append(f"There is no dump of {name_ranks(missing)}.")
    return {
        "format": FORMAT,
        "input": "flight_recorder",
        "path": str(path),
        "findings": [] if is_partial else _findings(ranks, world_size),
        "notes": notes,
        "ranks": len(ranks),
        "world_size": world_size,
        "missing_ranks": missing,
        "groups": [_standing(like, ranks[like[0]]) for like in group_by(ranks, lambda rank: _place(ranks[rank]))],
    }


def _read(path: Path) -> Collectives:
    with path.open("rb") as file:
        is_plain_json = kind_of_file(path) == "json" and file.read(1) != b"\x1f"
    if not is_plain_json:
        return read_pickle(path, digest_dump, _EXPECTED)
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} holds more than {format_bytes(MAX_BYTES)}.")
    try:
        return digest_dump(orjson.loads(path.read_bytes().removeprefix(codecs.BOM_UTF8)))
    except ValueError, TypeError, LookupError, AttributeError:
        raise InputError(f"cannot read {path} as {_EXPECTED}: it is cut off, or not laid out like one.") from None


def name_operation(operation: Operation, ranks: dict[int, Collectives]) -> str:
    """Such as "all_reduce 41 of default_pg"."""
    views = (collectives.groups.get(operation.group) for collectives in ranks.values())
    description = next((view.description for view in views if view), "")
    group = f"group {operation.group}" if description in ("", "undefined") else description
    return f"{operation.name or 'collective'} {operation.number} of {group}"


def _place(collectives: Collectives) -> object:
    return tuple(
        (collectives.groups[operation.group].description, operation.name, operation.number, operation.frame)
        for operation in collectives.blocked_in
    )


def _standing(like: list[int], collectives: Collectives) -> dict[str, Any]:
    operation = next(iter(collectives.blocked_in), None)
    return {
        "ranks": like,
        "waits_in": operation and name_operation(operation, {like[0]: collectives}),
        **_frame_keys(operation),
    }


def _frame_keys(operation: Operation | None) -> dict[str, Any]:
    return operation.frame._asdict() if operation and operation.frame else {}


def _findings(ranks: dict[int, Collectives], world_size: int) -> list[Finding]:
    waits = follow_waits(ranks, world_size)
    if waits.suspects:
        return [_blame(rank, waits.suspects[rank], ranks) for rank in sorted(waits.suspects)]
    if waits.camps:
        return _blame_camp(waits.camps, ranks)
    blocked = {rank: collectives.blocked_in[0] for rank, collectives in ranks.items() if collectives.blocked_in}
    if not blocked:
        return []
    most = group_by(blocked, lambda rank: signature(blocked[rank]))[0]
    message = f"All who take part have entered {name_operation(blocked[most[0]], ranks)}, and it has not finished."
    return [{"kind": "hang", "message": message, "action": BLAME_THE_NETWORK, "certain": False}]


def _blame(rank: int, suspect: Suspect, ranks: dict[int, Collectives]) -> Finding:
    operation = name_operation(suspect.operation, ranks)
    message = {
        "absent": f"Rank {rank} never entered {operation}, where others wait for it, and waits for nobody itself.",
        "unfinished": f"Rank {rank} never finished {operation}, though the others did: its GPU stopped.",
        "no_record": f"Rank {rank} left no dump, and others wait for it in {operation}.",
        "behind": f"Rank {rank} stopped before {operation}, which others have entered.",
    }[suspect.reason]
    return {
        "kind": "hang",
        "message": message,
        "action": _ACTIONS[suspect.reason],
        "rank": rank,
        "reason": suspect.reason,
        "certain": suspect.reason in ("absent", "unfinished"),
        **_frame_keys(suspect.operation if suspect.reason == "unfinished" else None),
    }


def _blame_camp(camps: list[list[int]], ranks: dict[int, Collectives]) -> list[Finding]:
    """The few are blamed. Of equal camps it is the one whose operation is rarer, such as a final barrier."""

    def operation_of(camp: list[int]) -> Operation:
        return ranks[camp[0]].blocked_in[0]

    def describe(camp: list[int]) -> str:
        tensors = operation_of(camp).tensors
        return name_operation(operation_of(camp), ranks) + (f" with {tensors}" if tensors else "")

    def weight(camp: list[int]) -> tuple[int, int]:
        return len(camp), operation_of(camp).times_seen

    usual = max(camps, key=weight)
    others = f"{name_ranks(usual)} in {describe(usual)}"
    common = {"kind": "hang", "action": SAME_COLLECTIVES, "reason": "mismatch", "certain": False}
    odd = [camp for camp in camps if weight(camp) < weight(usual)]
    if not odd:
        places = "; ".join(f"{name_ranks(camp)} in {describe(camp)}" for camp in camps[:4])
        return [{**common, "message": f"Ranks wait for each other, and nothing shows which is wrong: {places}."}]
    return [
        {**common, "message": f"Rank {rank} is in {describe(camp)}, and {others}.", "rank": rank}
        | _frame_keys(operation_of(camp))
        for camp in odd
        for rank in camp
    ]
