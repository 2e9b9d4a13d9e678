"""Puts each cause into words: the evidence, and a remedy that fits it."""

from typing import Any

from torchprobe.common.units import counted, format_share
from torchprobe.common.units import format_bytes as size

from .causes import EXTERNAL, FRAGMENTATION, LEAK, OVERSIZED, WORKING_SET, causes, could_never_fit
from .device import Snapshot
from .evidence import Evidence
from .holders import place
from .stacks import FORWARD, SETUP
from .steps import LOOP

Finding = dict[str, Any]
_MAX_LINES = 10


def findings(snapshot: Snapshot, evidence: Evidence) -> list[Finding]:
    oom, context = evidence.oom, snapshot.context
    moment = oom.failure.moment if oom.failure else None
    common = {
        "device": evidence.device.index,
        "rank": context.rank if context else None,
        "stage": moment.stage if moment else None,
        "step": moment.step if moment else None,
        "phase": oom.phase,
        **place(oom.stack.site),
    }
    describe = {
        LEAK: _leak,
        FRAGMENTATION: lambda evidence: _fragmentation(evidence, snapshot.settings),
        OVERSIZED: _oversized,
        EXTERNAL: _external,
        WORKING_SET: _working_set,
    }
    found = [{"kind": kind, "certain": True, **common, **describe[kind](evidence)} for kind in causes(evidence)]
    return [{key: value for key, value in finding.items() if value is not None} for finding in found]


def _leak(evidence: Evidence) -> Finding:
    leak = evidence.leak
    assert leak
    worst, others = leak.lines[0], leak.lines[1:]
    site, starts = worst.stack.site, evidence.device.steps.starts
    in_loop = bool(starts) and starts[-1].stage == LOOP
    unit = "each time round a loop" if in_loop else "each step"
    message = f"{site.short_name if site else 'The job'} keeps {size(worst.per_step)} more {unit}"
    message += f", {size(worst.bytes)} so far."
    if others:
        message += (
            f" With {counted(len(others), 'other line')} that is {size(leak.per_step)}, {size(leak.bytes)} so far."
        )
    if not site:
        message += " No stack was recorded for it."
    if in_loop:
        message += " No steps were marked: if that loop is all one step, this is its working set."
    elif not leak.certain:
        message += " Only two steps show it."
    if worst.stack.phase == FORWARD and leak.stacks > 1:
        action = (
            "These look like activations, held by an autograd graph. Keep loss.item() or .detach() instead of the "
            "tensor, and evaluate under torch.no_grad()."
        )
    else:
        action = "Find the list, cache or attribute that keeps these tensors. Keep .item() or .detach().cpu() instead."
    return {
        "message": message,
        "action": action,
        "certain": leak.certain,
        **place(site),
        "bytes": leak.bytes,
        "bytes_per_step": round(leak.per_step),
        "lines": [
            {**place(line.stack.site), "bytes": line.bytes, "bytes_per_step": round(line.per_step)}
            for line in leak.lines[:_MAX_LINES]
        ],
    }


def _fragmentation(evidence: Evidence, settings: Any) -> Finding:
    gaps, cached = evidence.gaps, evidence.cached
    largest = max((gap for _, gap in gaps), default=0)
    free = max(evidence.usable - evidence.allocated, cached)
    message = (
        f"{size(free)} was free for a request of {size(evidence.request)}, but {size(cached)} of it is cached in "
        f"{counted(len(gaps), 'piece')} between live tensors, the largest {size(largest)}."
    )
    if evidence.shortfall > 0:
        message += " The file does not say how much more the memory fraction allowed."
    expandable = settings.get("expandable_segments") or any(segment.expandable for segment, _ in gaps)
    if 2 * sum(gap for segment, gap in gaps if segment.private) > cached:
        message += " Most of it is in private pools."
        action = "Let CUDA graphs share one pool, or delete the graphs and pools that are no longer used."
    elif 2 * sum(gap for segment, gap in gaps if segment.stream != evidence.oom.stream) > cached:
        message += " Most of it belongs to other streams."
        action = "Allocate large tensors on one stream: the cache of one stream cannot serve another."
    elif expandable:
        action = "Allocate long-lived tensors first, and pad inputs to a few fixed shapes so that blocks are reused."
    else:
        action = f"{_how_to_expand_segments(settings)}, or allocate long-lived tensors first."
    return {
        "message": message,
        "action": action,
        "certain": evidence.shortfall <= 0,
        "bytes": cached,
        "largest_piece_bytes": largest,
    }


def _how_to_expand_segments(settings: Any) -> str:
    """PYTORCH_CUDA_ALLOC_CONF hides PYTORCH_ALLOC_CONF, so setting it afresh would drop what the job has set."""
    if settings.get("PYTORCH_CUDA_ALLOC_CONF"):
        return "Add expandable_segments:True to the job's allocator settings, in the variable that holds them now"
    return "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"


def _oversized(evidence: Evidence) -> Finding:
    site = evidence.oom.stack.site
    message = f"{site.short_name if site else 'One allocation'} asks for {size(evidence.request)} at once"
    certain = True
    if not could_never_fit(evidence):
        largest = evidence.largest_other
        message += f", and the largest other tensor has {size(largest)}." if largest else "."
    elif evidence.capacity:
        message += f", which could never fit in {size(evidence.capacity)}."
    else:
        reachable = evidence.reserved + evidence.oom.device_free
        message += f", and PyTorch could reach {size(reachable)} in all."
        certain = evidence.request > 4 * reachable
        message += "" if certain else " If the device is much larger than that, something else is holding it."
    action = (
        "Check the shapes on that line for a stray broadcast or a very long input. If they are right, work in chunks."
    )
    return {"message": message, "action": action, "certain": certain, "bytes": evidence.request}


def _external(evidence: Evidence) -> Finding:
    if evidence.outside is None:
        message = (
            f"PyTorch had {size(evidence.taken)} more earlier on than it can get now: something else has taken it."
        )
    else:
        message = f"Another process or library holds {size(evidence.outside)} of the device"
        message += f", which leaves PyTorch {size(evidence.usable)}."
    action = (
        "Look in nvidia-smi for other processes, or for ranks that all use this GPU. "
        "In this process, look for libraries with their own pools, such as JAX, TensorFlow, CuPy and NCCL."
    )
    return {"message": message, "action": action, "bytes": evidence.outside or evidence.taken}


def _working_set(evidence: Evidence) -> Finding:
    split, oom, steps = evidence.split, evidence.oom, evidence.device.steps
    message = (
        f"The step needs more than {size(evidence.usable)}: {size(split.lasting)} lasts between steps, "
        f"{size(split.activations)} is activations, and {size(split.rest)} is gradients and the rest."
    )
    if split.activations >= max(split.lasting, split.rest):
        action = "Use a smaller batch with gradient accumulation, activation checkpointing or mixed precision."
    elif oom.stack.phase == SETUP:
        action = "The model itself is too large: load it in lower precision, or shard it (FSDP)."
    else:
        action = "Shard the model and optimizer (FSDP), or use lower precision or an optimizer with less state."
    doubt = None
    if oom.request is None:
        doubt = "The error did not come from PyTorch's allocator, so the size of the request is unknown."
        if evidence.cached > evidence.allocated / 4:
            action = (
                f"Call torch.cuda.empty_cache() first: other libraries cannot use the {size(evidence.cached)} cached."
            )
    elif steps.undecided_loop and (site := steps.undecided_loop.holder.site):
        rounds = len(steps.undecided_loop.rounds)
        doubt = f"{site.short_name} ran {rounds:,} times with no steps marked: if each was a step, it is a leak."
    elif not steps.marked and len(steps.starts) < 3 and 2 * _older_bytes(evidence) > evidence.allocated:
        share = format_share(_older_bytes(evidence) / evidence.allocated)
        doubt = f"{share} of the memory is older than the history, which is too short to rule out a leak."
    return {
        "message": f"{message} {doubt}" if doubt else message,
        "action": action,
        "certain": not doubt,
        "lasting_bytes": split.lasting,
        "activation_bytes": split.activations,
        "other_bytes": split.rest,
    }


def _older_bytes(evidence: Evidence) -> int:
    return sum(block.size for block in evidence.device.layout.blocks.values() if block.born is None)
