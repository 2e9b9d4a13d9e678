"""Takes a dump of torch's flight recorder. These are torch's private APIs, and no other module uses them."""

import pickle
import sys
from dataclasses import dataclass, field
from typing import Any

import torch

from torchprobe.analysis.flight.digest import digest_dump, progress_by_recorder_id
from torchprobe.common.rank_lists import pack_ranks
from torchprobe.rundir.collectives import Collectives, Group, Operation


@dataclass
class Recording:
    dumps: dict[str, bytes] = field(default_factory=dict)
    """By backend."""
    collectives: Collectives | None = None
    uses_nccl: bool = False


def is_distributed() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_available() and distributed.is_initialized())


def take_recording() -> Recording:
    """Any thread may call it: it makes no CUDA call."""
    if not is_distributed():
        return Recording()
    c10d = torch._C._distributed_c10d
    listed = dict(torch.distributed.distributed_c10d._world.pg_group_ranks)
    # A number stands in for the groups that this rank is not in.
    members = {group: ranks for group, ranks in listed.items() if not isinstance(group, int)}
    nccl_ids = {group.group_name: uid for group in members if (uid := _nccl_id(group)) is not None}
    recording, collectives = Recording(uses_nccl=bool(nccl_ids)), Collectives()
    content = c10d._dump_fr_trace()
    if (dump := pickle.loads(content))["pg_config"] or dump.get("entries"):
        recording.dumps["gloo"], collectives = content, digest_dump(dump)
    if nccl_ids:
        # Listing NCCL's entries would query their CUDA events. Each group's counts are kept on the host.
        content = c10d._dump_nccl_trace(includeCollectives=False, includeStackTraces=False)  # type: ignore[attr-defined]
        if progress := progress_by_recorder_id(pickle.loads(content)):
            recording.dumps["nccl"] = content
            _add_nccl_counts(collectives, {name: progress[uid] for name, uid in nccl_ids.items() if uid in progress})
    if "nccl" in recording.dumps or (recording.dumps and not nccl_ids):
        for group, ranks in members.items():
            view = collectives.groups.setdefault(group.group_name, Group())
            view.description, view.ranks = group.group_desc, pack_ranks(ranks)
        recording.collectives = collectives
    return recording


def _nccl_id(group: Any) -> int | None:
    backends = (group._get_backend(device) for device in group._device_types)
    return next((backend.uid for backend in backends if type(backend).__name__ == "ProcessGroupNCCL"), None)


def _add_nccl_counts(collectives: Collectives, progress: dict[str, tuple[int, int]]) -> None:
    for name, (entered, finished) in progress.items():
        waits_in = max(finished, 0) + 1 if entered > finished else None
        collectives.groups[name] = Group(entered=max(entered, 0), first_unfinished=waits_in)
        if waits_in:
            collectives.blocked_in.append(Operation(name, waits_in))
