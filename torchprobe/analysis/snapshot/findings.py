"""Puts each cause into words: the evidence, and a remedy that fits it."""

from typing import Any

from torchprobe.common.units import counted, format_share
from torchprobe.common.units import format_bytes as size

from . import remedies
from .causes import EXTERNAL, FRAGMENTATION, LEAK, OVERSIZED, WORKING_SET, causes, could_never_fit
from .device import Snapshot
from .evidence import Evidence
from .holders import place
from .remedies import Remedy
from .stacks import FORWARD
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
        **place(oom.stack.failing_site),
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


def _advice(remedy: Remedy, *others: Remedy) -> Finding:
    reference = remedy.reference
    return {
        "remedy": remedy.code,
        "action": remedy.action,
        "frees_bytes": remedy.frees,
        "kept_by": reference and reference.name,
        "kept_by_description": reference and remedies.describe(reference),
        "other_remedies": [{"remedy": one.code, "action": one.action, "frees_bytes": one.frees} for one in others],
        **(place(remedy.site) if remedy.site else {}),
        **(remedy.extra or {}),
    }


def _leak(evidence: Evidence) -> Finding:
    if stale := remedies.for_stale_memory(evidence):
        return {"message": stale.reason, "bytes": stale.frees, **_advice(stale)}
    leak = evidence.leak
    assert leak
    worst, others = leak.lines[0], leak.lines[1:]
    site, starts = worst.stack.site, evidence.device.steps.starts
    in_loop = bool(starts) and starts[-1].stage == LOOP
    outside_steps = bool(starts) and starts[-1].stage is None and not leak.certain
    unit = "each time round a loop" if in_loop or outside_steps else "each step"
    message = f"{site.short_name if site else 'The job'} keeps {size(worst.per_step)} more {unit}"
    message += f", {size(worst.bytes)} so far."
    if others:
        message += (
            f" With {counted(len(others), 'other line')} that is {size(leak.per_step)}, {size(leak.bytes)} so far."
        )
    if not site:
        message += " No stack was recorded for it."
    if in_loop or outside_steps:
        message += " No steps were marked there: if that loop is all one step, this is its working set."
    elif not leak.certain:
        message += " Only its last few steps show it."
    return {
        "message": message,
        "certain": leak.certain,
        **_advice(_for_a_leak(evidence)),
        **place(site),
        "bytes": leak.bytes,
        "bytes_per_step": round(leak.per_step),
        "lines": [
            {**place(line.stack.site), "bytes": line.bytes, "bytes_per_step": round(line.per_step)}
            for line in leak.lines[:_MAX_LINES]
        ],
    }


def _for_a_leak(evidence: Evidence) -> Remedy:
    leak = evidence.leak
    assert leak
    sites = {line.stack.site for line in leak.lines}
    leaked = [block for block in evidence.device.layout.blocks.values() if block.stack.site in sites]
    earlier = [block for block in leaked if not evidence.is_from_this_step(block)]
    reference = leak.reference or remedies.reference_keeping(evidence, earlier or leaked)
    by_graph = reference.has_graph if reference else leak.lines[0].stack.phase == FORWARD and leak.stacks > 1
    setting = remedies.for_a_setting(evidence)
    if setting and (setting.code == "eval_accumulation" or (setting.code == "no_grad" and by_graph)):
        return setting._replace(reference=setting.reference or reference, action=f"{setting.reason} {setting.action}")
    if by_graph:
        action = "These are activations, held by an autograd graph. Keep loss.item() or .detach() instead of the tensor"
        action += "." if reference else ", and evaluate under torch.no_grad()."
    elif reference:
        action = f"Empty `{reference.name}` as you go, or keep .item() or .detach().cpu() there instead."
    else:
        action = "Find the list, cache or attribute that keeps these tensors. Keep .item() or .detach().cpu() instead."
    return Remedy("stop_keeping", action, leak.bytes, reference=reference)


def _fragmentation(evidence: Evidence, settings: Any) -> Finding:
    gaps, cached = evidence.gaps, evidence.cached
    largest = max((gap for _, gap in gaps), default=0)
    free = max(evidence.usable - evidence.allocated, cached)
    message = (
        f"{size(free)} was free for a request of {size(evidence.request)}, but {size(cached)} of it is cached in "
        f"{counted(len(gaps), 'piece')} between live tensors, the largest {size(largest)}."
    )
    unproven = evidence.in_pass and (evidence.earlier_peak or 0) < evidence.allocated + evidence.request
    if evidence.shortfall > 0:
        message += " The file does not say how much more the memory fraction allowed."
    elif unproven:
        message += " No step as large has finished, so the rest of this one may need more."
    if 2 * sum(gap for segment, gap in gaps if segment.stream != evidence.oom.stream) > cached:
        message += " Most of it belongs to other streams."
        code, action = "one_stream", "Allocate large tensors on one stream: the cache of one cannot serve another."
    elif settings.get("expandable_segments") or any(segment.expandable for segment, _ in gaps):
        code = "fixed_shapes"
        action = "Allocate long-lived tensors first, and pad inputs to a few fixed shapes so that blocks are reused."
    else:
        code = "expandable_segments"
        action = f"{_how_to_expand_segments(settings)}, or allocate long-lived tensors first."
    return {
        "message": message,
        "certain": evidence.shortfall <= 0 and not unproven,
        "bytes": cached,
        "largest_piece_bytes": largest,
        **_advice(Remedy(code, action, cached)),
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
    in_chunks = Remedy("work_in_chunks", action, evidence.request)
    outlier, smaller = remedies.outlying_batch(evidence), remedies.smaller_batch(evidence)
    # A request that earlier steps never came near is a mistake or an odd input, and no matter of the batch size.
    in_first_forward = evidence.earlier_peak is None and evidence.oom.stack.phase == FORWARD
    offers = [
        remedies.for_a_setting(evidence),
        outlier if outlier and outlier.extra else None,
        smaller if smaller and (in_first_forward or smaller.reason) else None,
    ]
    best, *others = [*filter(None, offers), in_chunks]
    message = f"{message} {best.reason}".strip()
    return {"message": message, "certain": certain, "bytes": evidence.request, **_advice(best, *others)}


def _external(evidence: Evidence) -> Finding:
    if evidence.outside is None:
        message = (
            f"PyTorch had {size(evidence.taken)} more earlier on than it can get now: something else has taken it."
        )
    else:
        message = f"Another process or library holds {size(evidence.outside)} of the device"
        message += f", which leaves PyTorch {size(evidence.usable) if evidence.usable > 1 else 'nothing'}."
    action = (
        "Look in nvidia-smi for other processes, or for ranks that all use this GPU. "
        "In this process, look for libraries with their own pools, such as JAX, TensorFlow, CuPy and NCCL."
    )
    held = evidence.outside or evidence.taken
    others = remedies.for_a_large_step(evidence) if evidence.request else []
    return {"message": message, "bytes": held, **_advice(Remedy("free_the_device", action, held), *others)}


def _working_set(evidence: Evidence) -> Finding:
    split, oom, steps = evidence.split, evidence.oom, evidence.device.steps
    foreseen = evidence.whole_need > max(evidence.allocated + evidence.request, evidence.usable) * 1.02
    need = f"about {size(evidence.whole_need)} of" if foreseen else "more than"
    message = f"The step needs {need} the {size(evidence.usable)} that PyTorch can get."
    setting = remedies.for_a_setting(evidence)
    offers = [*filter(None, [setting]), *remedies.for_a_large_step(evidence)]
    doubt = None
    if oom.request is None:
        doubt = "The error did not come from PyTorch's allocator, so the size of the request is unknown."
        if evidence.cached > evidence.allocated / 4:
            action = "Call torch.cuda.empty_cache() first: other libraries cannot use PyTorch's cache."
            offers.insert(0, Remedy("empty_cache", action, evidence.cached))
    elif steps.undecided_loop and (site := steps.undecided_loop.holder.site):
        rounds = len(steps.undecided_loop.rounds)
        doubt = f"{site.short_name} ran {rounds:,} times with no steps marked: if each was a step, it is a leak."
    elif not (steps.marked or setting) and len(steps.starts) < 3 and 2 * _older_bytes(evidence) > evidence.allocated:
        share = format_share(_older_bytes(evidence) / evidence.allocated)
        doubt = f"{share} of the memory is older than the history, which is too short to rule out a leak."
    if not offers:
        action = "No one change that is known here frees enough. Start with the largest holders, and combine changes."
        offers = [Remedy("combine", action, evidence.gap)]
    return {
        "message": " ".join(filter(None, [message, offers[0].reason, doubt])),
        "certain": not doubt,
        "needed_bytes": evidence.whole_need,
        "lasting_bytes": split.lasting,
        "activation_bytes": split.activations,
        "other_bytes": split.rest,
        **_advice(*offers),
    }


def _older_bytes(evidence: Evidence) -> int:
    return sum(block.size for block in evidence.device.layout.blocks.values() if block.is_older)
