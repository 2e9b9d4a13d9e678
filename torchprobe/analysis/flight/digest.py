"""Boils one rank's dump down to where it stands. The layout is torch's, as a pickle or as JSON."""

import re
from collections import Counter, defaultdict
from typing import Any

from torchprobe.common.frames import Frame
from torchprobe.common.rank_lists import pack_ranks
from torchprobe.rundir.collectives import Collectives, Group, Operation

Entry = dict[str, Any]

_TRANSFER = re.compile(r"(send|recv)\w*(?: [0-9]+(?:->|<-)([0-9]+))?")
# In the others, such as all_to_all and gather, ranks may rightly pass tensors of different sizes.
_NEEDS_EQUAL_TENSORS = ("all_reduce", "allreduce", "broadcast", "_all_gather_base", "_reduce_scatter_base")


def digest_dump(dump: dict[str, Any]) -> Collectives:
    groups = {
        str(name): Group(str(config.get("desc", "")), pack_ranks(map(int, re.findall("[0-9]+", str(config["ranks"])))))
        for name, config in dump.get("pg_config", {}).items()
        if name != ""  # gloo files every group under this one name
    }
    entries = sorted(dump.get("entries", []), key=lambda entry: int(entry["record_id"]))
    counts = progress_by_recorder_id(dump)
    by_group: defaultdict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        by_group[_group_name(entry)].append(entry)
    waiting = []
    for name, own in by_group.items():
        group = groups.setdefault(name, Group(str(own[0].get("process_group", ("", ""))[1])))
        group.recorder_id = int(own[0]["pg_id"])
        unfinished = _unfinished(own, counts.pop(group.recorder_id, None))
        waiting += unfinished[:1]
        group.entered = max(map(_collectives_so_far, own))
        group.first_unfinished = next((_number(entry) for entry in unfinished if not _is_transfer(entry)), None)
        peers = {_peer(entry) for entry in own} - {None}
        group.only_peer = peers.pop() if len(peers) == 1 else None
        group.first_unfinished_transfer = next(map(_number, filter(_is_transfer, unfinished)), None)
    oldest = sorted(waiting, key=lambda entry: int(entry["record_id"]))[:1]
    unnamed = {recorder_id: entered for recorder_id, (entered, _) in counts.items()}
    return Collectives(groups, [_operation(entry, entries) for entry in oldest], unnamed)


def progress_by_recorder_id(dump: dict[str, Any]) -> dict[int, tuple[int, int]]:
    """The numbers of the last operation entered and the last finished, in each group."""
    return {
        int(recorder_id): (int(status["last_enqueued_collective"]), int(status["last_completed_collective"]))
        for recorder_id, status in dump.get("pg_status", {}).items()
    }


def _unfinished(entries: list[Entry], progress: tuple[int, int] | None) -> list[Entry]:
    """The parts of a batch of operations never finish. Only a last entry does, which has the same number."""
    finished = {(_is_transfer(entry), _number(entry)) for entry in entries if _is_finished(entry)}
    left = [entry for entry in entries if (_is_transfer(entry), _number(entry)) not in finished]
    # A dump of active operations lacks that last entry, but NCCL also counts what it has finished of the latest kind.
    last = entries[-1]
    if progress and last["profiling_name"].startswith("nccl") and progress[1] <= progress[0] == _number(last):
        return [entry for entry in left if _is_transfer(entry) != _is_transfer(last) or _number(entry) > progress[1]]
    return left


def _is_finished(entry: Entry) -> bool:
    """Gloo only ever retires an entry, and leaves its state as it was."""
    return bool(entry.get("state") == "completed" or entry.get("retired"))


def _group_name(entry: Entry) -> str:
    return str(entry["process_group"][0] if "process_group" in entry else entry["pg_id"])


def _name(entry: Entry) -> str:
    return str(entry["profiling_name"].rpartition(":")[2])


def _is_transfer(entry: Entry) -> bool:
    return bool(entry.get("is_p2p") or _TRANSFER.match(_name(entry)))


def _peer(entry: Entry) -> int | None:
    match = _TRANSFER.match(_name(entry))
    return int(match[2]) if match and match[2] else None


def _collectives_so_far(entry: Entry) -> int:
    return int(entry["collective_seq_id" if "collective_seq_id" in entry else "seq_id"])


def _number(entry: Entry) -> int:
    return int(entry["p2p_seq_id"]) if "p2p_seq_id" in entry and _is_transfer(entry) else _collectives_so_far(entry)


def _tensors(entry: Entry) -> str:
    if _name(entry) not in _NEEDS_EQUAL_TENSORS:
        return ""
    sizes = entry.get("input_sizes", [])
    types = entry.get("input_dtypes") or [""] * len(sizes)
    return ", ".join(f"{kind}{list(size)}" for kind, size in zip(types, sizes, strict=False))[:200]


def _operation(entry: Entry, history: list[Entry]) -> Operation:
    frames = [
        Frame(str(frame["filename"]), int(frame["line"]), str(frame["name"])) for frame in entry.get("frames", [])
    ]
    return Operation(
        group=_group_name(entry),
        number=_number(entry),
        name=_name(entry).partition(" ")[0].strip("_").removesuffix("_base"),
        point_to_point=_is_transfer(entry),
        peer=_peer(entry),
        tensors=_tensors(entry),
        times_seen=Counter((_name(other), _tensors(other)) for other in history)[_name(entry), _tensors(entry)],
        frame=next((frame for frame in frames if frame.is_users and frame.file.endswith(".py")), None),
    )
