"""The report on a snapshot, as it is given in JSON."""

from typing import Any

from torchprobe.common.units import counted, format_bytes
from torchprobe.rundir.files import FORMAT
from torchprobe.rundir.memory_records import ACTIVATIONS

from .balance import imbalance
from .categories import bytes_by_category, category_in_step
from .device import Device, Snapshot
from .evidence import Evidence
from .findings import findings
from .holders import holders, place
from .modules import by_module
from .remedies import describe

_MAX_REFERENCES = 10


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
        "notes": imbalance("device", {device.index: device.peak_bytes for device in snapshot.devices}),
    }


def _device(device: Device, evidence: Evidence | None) -> dict[str, Any]:
    layout, history = device.layout, device.history
    at_peak = history.live_at(history.peak_position)
    shown = list(layout.blocks.values()) if evidence else at_peak
    start = device.steps.current if evidence else device.steps.start_before(history.peak_position)
    activations = [block for block in shown if category_in_step(block, start) == ACTIVATIONS]
    return {
        "device": device.index,
        "reserved_bytes": layout.reserved_bytes,
        "allocated_bytes": layout.allocated_bytes,
        "cached_bytes": layout.reserved_bytes - layout.allocated_bytes,
        "peak_bytes": device.peak_bytes,
        "segments": len(layout.segments),
        "entries": len(device.history.entries),
        "oom": _oom(evidence) if evidence else None,
        "holders": holders(layout.blocks.values()),
        "peak_holders": holders(at_peak),
        "categories": bytes_by_category(shown, start),
        "modules": by_module((device.modules.of(block.stack), block.size) for block in activations),
        "references": _references(device),
        "notes": _notes(device, evidence),
    }


def _references(device: Device) -> list[dict[str, Any]]:
    blocks = device.layout.blocks
    rows: list[dict[str, Any]] = [
        {
            "name": reference.name,
            "kind": reference.kind,
            "description": describe(reference),
            "tensors": reference.tensors,
            "bytes": sum(blocks[address].size for address in reference.blocks if address in blocks),
        }
        for reference in device.census.references
    ]
    return sorted(rows, key=lambda row: -row["bytes"])[:_MAX_REFERENCES]


def _oom(evidence: Evidence) -> dict[str, Any]:
    oom = evidence.oom
    return {
        "request_bytes": oom.request,
        "capacity_bytes": evidence.capacity,
        "total_bytes": oom.failure.total if oom.failure else None,
        "outside_bytes": evidence.outside,
        "free_bytes": oom.device_free,
        "phase": oom.phase,
        **place(oom.stack.failing_site),
        "label": oom.stack.failing_site.short_name if oom.stack.failing_site else None,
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
    elif any(block.is_recognised and block.stack_is_inferred for block in device.layout.blocks.values()):
        profile = device.earlier.profile
        matched = f"by size with step {profile.step}" if profile else "by size with the request"
        notes.append(f"Stacks were off, so lines were matched {matched}. tp.Memory(stacks='python') keeps them on.")
    return notes
