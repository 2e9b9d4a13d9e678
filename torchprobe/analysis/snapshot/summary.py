"""The report on a snapshot, as it is given in JSON."""

from typing import Any

from torchprobe.common.units import counted, format_bytes
from torchprobe.rundir.files import FORMAT

from .device import Device, Snapshot
from .evidence import Evidence
from .findings import findings
from .holders import holders, place


def summarise(snapshot: Snapshot) -> dict[str, Any]:
    evidence = {device.index: Evidence(device, device.oom) for device in snapshot.devices if device.oom}
    latest_first = sorted(evidence.values(), key=lambda item: -item.oom.time_us)
    context = snapshot.context
    moment = context.moment if context else None
    return {
        "format": FORMAT,
        "input": "snapshot",
        "findings": [finding for item in latest_first for finding in findings(snapshot, item)],
        "rank": context.rank if context else None,
        "stage": moment.stage if moment else None,
        "step": moment.step if moment else None,
        "devices": [_device(device, evidence.get(device.index)) for device in snapshot.devices],
    }


def _device(device: Device, evidence: Evidence | None) -> dict[str, Any]:
    layout = device.layout
    return {
        "device": device.index,
        "reserved_bytes": layout.reserved_bytes,
        "allocated_bytes": layout.allocated_bytes,
        "cached_bytes": layout.reserved_bytes - layout.allocated_bytes,
        "peak_bytes": device.peak_bytes,
        "segments": len(layout.segments),
        "entries": len(device.history.entries),
        "oom": _oom(evidence) if evidence else None,
        "holders": holders(device),
        "notes": _notes(device, evidence),
    }


def _oom(evidence: Evidence) -> dict[str, Any]:
    oom = evidence.oom
    return {
        "request_bytes": oom.request,
        "capacity_bytes": evidence.capacity,
        "total_bytes": oom.failure.total if oom.failure else None,
        "outside_bytes": evidence.outside,
        "free_bytes": oom.device_free,
        "phase": oom.phase,
        **place(oom.stack.site),
        "label": oom.stack.site.short_name if oom.stack.site else None,
    }


def _notes(device: Device, evidence: Evidence | None) -> list[str]:
    notes = []
    if evidence and device.later_entries > 1:
        notes.append(f"Rewound by {device.later_entries:,} entries to the failure.")
        if evidence.oom.later_allocations:
            notes[-1] += (
                f" {counted(evidence.oom.later_allocations, 'allocation')} followed: it may have been survived."
            )
    if evidence and evidence.hidden_cap:
        notes.append("The device had room, so a memory fraction refused the request.")
    elif evidence and evidence.capacity is None:
        usable = format_bytes(evidence.usable)
        notes.append(f"The file lacks the device's size. If it is well over {usable}, something else holds the rest.")
    if device.earlier_ooms:
        notes.append(f"The job survived {counted(device.earlier_ooms, 'earlier out-of-memory error')}.")
    if device.layout.pending_bytes:
        notes.append(f"{format_bytes(device.layout.pending_bytes)} of the cache is still in use by another stream.")
    if device.layout.blocks and not any(block.stack.frames for block in device.layout.blocks.values()):
        notes.append("No stacks were recorded. To get them, start tp.Probe or tp.watch_oom before the model is built.")
    elif evidence and device.trends and not device.history.entries:
        notes.append("Stacks were off, as memory had been low and steady. tp.Memory(stacks='python') keeps them on.")
    return notes
