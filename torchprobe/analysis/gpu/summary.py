"""What a capture says: kernels and GPU time per range, the top kernels, idle time and NCCL's share."""

from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from torchprobe.common.units import counted
from torchprobe.rundir.files import FORMAT

from .attribution import Attribution, Kernels, Launches, attribute, groups, without_overlap
from .database import KERNELS, OPEN_ENDED, Array, Ranges, open_export
from .export import as_sqlite

TOP_KERNELS = 20
WINDOW_DOMAIN = "torchprobe.window"

_PLACE = ("ifnull(globalPid, 0) >> 24", "deviceId", "start", "end")
_PID_MASK = 0xFFFFFF


def analyse_capture(path: Path) -> dict[str, Any]:
    with as_sqlite(path) as database, open_export(database, path) as export:
        ranges = export.ranges()
        process, device, start, end, *rest = export.integers(KERNELS, *_PLACE, "ifnull(correlationId, -1)", "shortName")
        kernels = Kernels(process, rest[0], device, rest[1], start, np.maximum(start, end))
        call = ("globalTid >> 24", "correlationId", "start")
        known = f"{len(start) > 0:d} and globalTid is not null and correlationId is not null"
        launches = Launches(*export.integers("CUPTI_ACTIVITY_KIND_RUNTIME", *call, condition=known))
        *copies, graphs = (
            export.integers(f"CUPTI_ACTIVITY_KIND_{kind}", *_PLACE) for kind in ("MEMCPY", "MEMSET", "GRAPH_TRACE")
        )
        names = export.strings(set(np.unique(kernels.name).tolist()))
        version = export.version()

    attribution = attribute(ranges, kernels, launches)
    duration = kernels.end - kernels.start
    is_nccl = np.isin(kernels.name, [key for key, name in names.items() if name.lower().startswith("nccl")])
    work = np.concatenate([np.array([process, device, start, kernels.end]), *copies, graphs], axis=1)
    devices = _devices(work, np.pad(is_nccl, (0, work.shape[1] - len(is_nccl))))
    kernel_ns, nccl_ns = int(duration.sum()), int(duration[is_nccl].sum())
    idle_ns, span_ns = (sum(float(device[key]) for device in devices) for key in ("idle_ns", "span_ns"))
    range_figures = _ranges(ranges, attribution, last_seen=int(work[3].max(initial=0)))
    return {
        "format": FORMAT,
        "input": "nsys",
        "path": str(path),
        "findings": [],
        "notes": _notes(bool(range_figures), bool(devices), attribution.without_launch, graphs.shape[1], version),
        "nsys_version": version,
        "kernels": len(duration),
        "kernel_ns": kernel_ns,
        "nccl_ns": nccl_ns,
        "nccl_share": nccl_ns / kernel_ns if kernel_ns else None,
        "idle_share": idle_ns / span_ns if span_ns else None,
        "devices": devices,
        "ranges": range_figures,
        "top_kernels": _top_kernels(kernels.name, duration, names),
    }


def _ranges(ranges: Ranges, attribution: Attribution, last_seen: int) -> list[dict[str, Any]]:
    closed = ranges.end != OPEN_ENDED
    last_seen = max(last_seen, ranges.start.max(initial=0), ranges.end[closed].max(initial=0))
    host_ns = np.zeros(len(ranges.labels), np.int64)
    np.add.at(host_ns, ranges.label, np.maximum(np.where(closed, ranges.end, last_seen) - ranges.start, 0))
    columns = (np.bincount(ranges.label, minlength=len(host_ns)), attribution.kernels, attribution.kernel_ns, host_ns)
    figures = [
        {"name": name, "domain": domain, "count": count, "kernels": kernels, "kernel_ns": on_gpu, "host_ns": on_host}
        for (domain, name), count, kernels, on_gpu, on_host in zip(
            ranges.labels, *(c.tolist() for c in columns), strict=True
        )
        if domain != WINDOW_DOMAIN
    ]
    return sorted(figures, key=lambda entry: (-entry["kernel_ns"], -entry["host_ns"]))


def _devices(work: Array, is_nccl: Array) -> list[dict[str, Any]]:
    """Each process's use of each GPU, from its first kernel or copy to its last."""
    process, device, start, end = work
    devices = []
    for owner, of_process in groups(process):
        for number, positions in groups(device[of_process]):
            own = of_process[positions]
            computing = own[~is_nccl[own]]
            span_ns, busy_ns = int((end[own].max(keepdims=True) - start[own].min())[0]), _covered(start[own], end[own])
            devices.append(
                {
                    "pid": owner & _PID_MASK,
                    "device": number,
                    "span_ns": span_ns,
                    "busy_ns": busy_ns,
                    "idle_ns": min(max(span_ns - busy_ns, 0), OPEN_ENDED),
                    "exposed_nccl_ns": max(busy_ns - _covered(start[computing], end[computing]), 0),
                }
            )
    return devices


def _covered(start: Array, end: Array) -> int:
    _, start, end = without_overlap(start, end)
    return int((end - start).sum())


def _top_kernels(name: Array, duration: Array, names: dict[int, str]) -> list[dict[str, Any]]:
    keys, key_of_kernel, counts = np.unique(name, return_inverse=True, return_counts=True)
    totals = np.zeros(len(keys), np.int64)
    np.add.at(totals, key_of_kernel, duration)
    return [
        {"name": names.get(int(keys[at]), "(unnamed)"), "count": int(counts[at]), "kernel_ns": int(totals[at])}
        for at in np.argsort(-totals, kind="stable")[:TOP_KERNELS]
    ]


def _notes(has_ranges: bool, used_gpu: bool, without_launch: int, graphs: int, version: str | None) -> list[str]:
    notes = []
    if not has_ranges:
        nvtx = next((found.version for found in metadata.distributions(name="nvtx")), "not installed")
        notes.append(
            "The report has no NVTX ranges. It needs `-t nvtx`, NVTX_DISABLE unset, and an nsys as recent as nvtx. "
            f"Exported by nsys {version or 'of unknown version'}; nvtx here is {nvtx}."
        )
    if not used_gpu:
        notes.append("The report has no GPU work, so it gives host time only. Kernels need a GPU and `-t cuda`.")
    if without_launch:
        notes.append(f"No range has the {counted(without_launch, 'kernel')} whose launch the capture missed.")
    if graphs:
        notes.append(
            f"The kernels of {counted(graphs, 'CUDA graph run')} are hidden. --cuda-graph-trace=node shows them."
        )
    return notes
