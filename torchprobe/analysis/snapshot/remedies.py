"""Advice for an out-of-memory error. Each is offered only if what it frees would let the whole step through."""

from math import ceil, prod
from typing import Any, NamedTuple

from torchprobe.common.frames import Frame
from torchprobe.common.units import counted
from torchprobe.common.units import format_bytes as size
from torchprobe.events import TRAIN
from torchprobe.rundir.memory_records import ACTIVATIONS, CYCLE, ERROR, GRADIENTS, OTHER, TEMPORARIES, TENSOR, Reference

from .categories import category_in_step
from .evidence import Evidence
from .layout import Block
from .modules import REPEATED
from .stacks import FORWARD, OPTIMIZER, SETUP

_UNUSUAL_SHAPE, _UNUSUAL_SIZES = 1.1, 1.25
_ASSUMED_BATCH = 32
_LIKELY_SHARE_OF_ROOM = 0.75
"""Backward's temporaries and the allocator's waste take the rest."""
_MAX_RANKS = 64
_COPIES_OF_A_GATHERED_LAYER = 6
_SMALLEST_COPY_OF_LOGITS = 0.45
"""They may be kept in half precision too, and with one position more or less."""
_TENSORS_WITHOUT_GRAPH = 2
"""With no graph a layer still needs its input and its output, and an optimizer this many for one parameter."""


class Remedy(NamedTuple):
    code: str
    action: str
    frees: int
    reason: str = ""
    """A sentence for the finding's message."""
    reference: Reference | None = None
    site: Frame | None = None
    extra: dict[str, Any] | None = None


def describe(reference: Reference) -> str:
    """Such as "`self.outputs`, a list of 412 tensors"."""
    name = f"`{reference.name}`" + (f" in {reference.function}" if reference.function else "")
    if reference.kind == CYCLE:
        return f"a reference cycle, {reference.name}"
    if reference.kind == ERROR:
        return f"{name}, an earlier error with its traceback"
    if reference.kind == TENSOR and reference.tensors == 1:
        return f"{name}, a tensor" + (" with its autograd graph" if reference.has_graph else "")
    kind = "" if reference.kind == TENSOR else f"a{'n' * (reference.kind[:1] in 'AEIOUaeiou')} {reference.kind} of "
    return f"{name}, {kind}{counted(reference.tensors, 'tensor')}" + (" with autograd graphs" * reference.has_graph)


def for_stale_memory(evidence: Evidence) -> Remedy | None:
    """The job keeps memory that it will never use again."""
    offers = [*_stale_references(evidence), *_checkpoint_on_gpu(evidence)]
    return max((offer for offer in offers if offer.frees >= evidence.gap), key=lambda one: one.frees, default=None)


def for_a_setting(evidence: Evidence) -> Remedy | None:
    """One line or setting takes the memory, and the work can be done without."""
    offers = (offer(evidence) for offer in (_gathered_predictions, _no_grad, _foreach, _graph_capture))
    return next((offer for offer in offers if offer and offer.frees >= evidence.gap), None)


def for_a_large_step(evidence: Evidence) -> list[Remedy]:
    """The likeliest first."""
    new, old = _large_references(evidence)
    offers = [outlying_batch(evidence), _graph_pools(evidence), new, smaller_batch(evidence)]
    offers += [_checkpointing(evidence), _shard(evidence), old]
    return [offer for offer in offers if offer and offer.frees >= evidence.gap]


def _stale_references(evidence: Evidence) -> list[Remedy]:
    offers = []
    for kind in (ERROR, CYCLE):
        references = [reference for reference in evidence.device.census.references if reference.kind == kind]
        if held := sum(evidence.bytes_at(reference.blocks) for reference in references):
            first = max(references, key=lambda reference: evidence.bytes_at(reference.blocks))
            if kind == CYCLE:
                reason = f"{size(held)} can no longer be reached, but a reference cycle keeps it until Python collects."
                action = "Call gc.collect() once the old objects are done with, or break the cycle."
            elif first.name.startswith("sys.last_"):
                reason = f"The traceback of the last error, which the shell keeps, holds {size(held)}."
                action = "Run traceback.clear_frames(sys.last_traceback) and then gc.collect(), or restart the kernel."
            else:
                reason = f"The traceback of an earlier error holds {size(held)} of that attempt's tensors."
                action = "Retry after the `except` block has ended, not inside it, and keep no reference to the error."
            code = "collect_cycles" if kind == CYCLE else "release_traceback"
            offers.append(Remedy(code, action, held, reason, first))
    return offers


def _checkpoint_on_gpu(evidence: Evidence) -> list[Remedy]:
    blocks = evidence.device.layout.blocks.values()
    loaded = [block for block in blocks if block.stack.loads_checkpoint and block.category == OTHER]
    still_loading = evidence.oom.stack.loads_checkpoint
    if not (loaded or still_loading):
        return []
    held = sum(block.size for block in loaded) + evidence.request * still_loading
    site = loaded[0].stack.site if loaded else evidence.oom.stack.site
    reason = f"{site.short_name if site else 'The job'} loaded {size(held)} of a checkpoint onto the GPU."
    action = 'Load it with map_location="cpu": load_state_dict copies it to the GPU.'
    return [Remedy("map_location", action, held, reason, reference_keeping(evidence, loaded), site)]


def reference_keeping(evidence: Evidence, blocks: list[Block]) -> Reference | None:
    """The one that keeps the most of these blocks, if that is a good part of them."""
    addresses = {block.address for block in blocks}

    def share(reference: Reference) -> int:
        return evidence.bytes_at([address for address in reference.blocks if address in addresses])

    best = max(evidence.device.census.references, key=share, default=None)
    return best if best and 0 < sum(block.size for block in blocks) <= 4 * share(best) else None


def _gathered_predictions(evidence: Evidence) -> Remedy | None:
    def gathers(frames: tuple[Frame, ...]) -> bool:
        return any(frame.posix_path.endswith("transformers/trainer_pt_utils.py") for frame in frames)

    stack = evidence.oom.stack
    if not any(frame.function == "evaluation_loop" and "/transformers/" in frame.posix_path for frame in stack.frames):
        return None
    loop = [one for one in evidence.device.census.references if one.name.startswith("all_preds")]
    addresses = {address for reference in loop for address in reference.blocks}
    blocks = evidence.device.layout.blocks.values()
    gathered = [block for block in blocks if block.address in addresses or gathers(block.stack.frames)]
    held = sum(block.size for block in gathered)
    if not held:
        return None
    reason = f"The Trainer gathers every prediction on the GPU for compute_metrics, {size(held)} so far."
    action = "Set eval_accumulation_steps=1, or reduce the logits in preprocess_logits_for_metrics."
    frees = held + (evidence.request + evidence.cached) * gathers(stack.frames)
    return Remedy("eval_accumulation", action, frees, reason, reference_keeping(evidence, gathered))


def _no_grad(evidence: Evidence) -> Remedy | None:
    if not evidence.grad_is_needless:
        return None
    held = evidence.sizes[ACTIVATIONS]
    still_to_come = evidence.whole_need - evidence.allocated - evidence.request
    frees = held + evidence.request + still_to_come - _TENSORS_WITHOUT_GRAPH * evidence.request
    reason = f"Autograd is on during evaluation, and keeps {size(held)} for a backward pass that never comes."
    return Remedy("no_grad", "Evaluate under torch.no_grad() or torch.inference_mode().", frees, reason)


def _foreach(evidence: Evidence) -> Remedy | None:
    if not evidence.oom.stack.updates_all_at_once:
        return None
    largest = evidence.device.census.largest_parameter_bytes or evidence.request
    needed = evidence.whole_need - evidence.allocated + evidence.sizes[TEMPORARIES]
    frees = needed - _TENSORS_WITHOUT_GRAPH * largest
    reason = f"The optimizer works on all parameters at once, in temporaries of at least {size(needed)}."
    return Remedy("foreach", "Give the optimizer fused=True, or foreach=False.", frees, reason)


def _graph_capture(evidence: Evidence) -> Remedy | None:
    failure = evidence.oom.failure
    capturing = failure.is_capturing if failure else any(segment.private for segment in evidence.device.layout.segments)
    if not capturing or evidence.unreleased < max(evidence.request - evidence.oom.device_free, 1):
        return None
    reason = f"{size(evidence.unreleased)} of cache is unused, but none can be given back while a graph is captured."
    return Remedy("empty_cache", "Call torch.cuda.empty_cache() just before the capture.", evidence.unreleased, reason)


def _graph_pools(evidence: Evidence) -> Remedy | None:
    if evidence.pooled < evidence.batch_bytes - evidence.request or not evidence.pooled:
        return None
    reason = f"{size(evidence.pooled)} is in private pools, which CUDA graphs need for every replay."
    action = "Let CUDA graphs share one pool, or delete the graphs and pools that are no longer used."
    return Remedy("share_pool", action, evidence.pooled, reason)


def outlying_batch(evidence: Evidence) -> Remedy | None:
    earlier, ratio = evidence.device.earlier, evidence.device.size_ratio
    excess = evidence.whole_need - evidence.fixed_bytes
    action = "Cap the size of a batch: truncate or skip the longest inputs, or batch by a budget of tokens."
    if earlier.shape and earlier.usual_shape and earlier.largest_shape:
        count = prod(earlier.shape)
        if count <= prod(earlier.largest_shape) or count < _UNUSUAL_SHAPE * prod(earlier.usual_shape):
            return None
        reason = f"This batch has shape {earlier.shape}, against the usual {earlier.usual_shape}"
        reason += "." if earlier.usual_shape == earlier.largest_shape else f"; {earlier.largest_shape} has fitted."
        frees = max(int(excess * (1 - prod(earlier.largest_shape) / count)), evidence.gap)
        shapes = {"batch_shape": earlier.shape, "usual_batch_shape": earlier.usual_shape}
        return Remedy("cap_batch", action, frees, reason, extra=shapes)
    if evidence.earlier_peak is None or 2 * evidence.sizes[ACTIVATIONS] < evidence.unusual_need - evidence.request:
        return None
    stack = evidence.oom.stack
    seen = (block.stack for block in evidence.device.history.allocations if not evidence.is_from_this_step(block))
    if not any(other.site == stack.site for other in (*evidence.device.inspected_stacks, *seen)):
        return None
    ratio = max(ratio, evidence.batch_bytes / max(evidence.usual_need, 1))
    if ratio < _UNUSUAL_SIZES:
        return None
    reason = f"Its activations are at least {ratio:.1f} times those of earlier steps, which fitted."
    return Remedy("cap_batch", action, max(int(excess * (1 - 1 / ratio)), evidence.gap), reason)


def smaller_batch(evidence: Evidence) -> Remedy | None:
    shape, failure = evidence.device.earlier.shape, evidence.oom.failure
    batch = shape[0] if shape else None
    room = evidence.usable - evidence.fixed_bytes
    if evidence.oom.phase == OPTIMIZER and evidence.batch_bytes < evidence.gap:
        return None
    if not evidence.batch_bytes or batch == 1 or room < evidence.batch_bytes / (batch or _ASSUMED_BATCH):
        return None
    # Gradients are left out: they may all come after the activations have gone.
    share = min((room + evidence.missing_state[GRADIENTS]) / evidence.batch_bytes, 1)
    bound = min(int(batch * share), batch - 1) if batch else None
    trains = not (failure and (failure.moment.stage not in (None, TRAIN) or evidence.grad_is_needless))
    infers = failure and not failure.grad_enabled and evidence.oom.stack.phase == FORWARD
    action = "Use a smaller batch" + (", with gradient accumulation." if trains and not infers else ".")
    growing = max(evidence.whole_need - evidence.usable + room, evidence.batch_bytes)
    if batch and bound:
        action += f" At most {bound:,} of {batch:,} would fit: an upper bound, as the rest of the step is unknown."
        likely = int(batch * _LIKELY_SHARE_OF_ROOM * room / growing)
        action += f" Start from {likely:,}." if 0 < likely < bound else ""
    frees = int(growing * (1 - 1 / (batch or _ASSUMED_BATCH)))
    extra = {"batch_size": batch, "largest_batch_upper_bound": bound}
    return Remedy("smaller_batch", action, max(frees, evidence.gap), _logits(evidence), extra=extra)


def _logits(evidence: Evidence) -> str:
    """The logits, their softmax and their gradients are equal in size, so those of the loss give the others away."""
    stack, blocks = evidence.oom.stack, evidence.device.layout.blocks.values()
    sizes = [block.requested for block in blocks if block.stack.computes_loss]
    logits = max([*sizes, evidence.request * stack.computes_loss])
    copies = [block for block in blocks if block.requested >= logits * _SMALLEST_COPY_OF_LOGITS]
    held = sum(block.size for block in copies if evidence.is_from_this_step(block))
    if not logits or 2 * (held + evidence.request) < evidence.batch_bytes:
        return ""
    return f"Most of it is the loss's logits, {size(logits)} for each copy; computing the loss in chunks avoids them."


def _checkpointing(evidence: Evidence) -> Remedy | None:
    failure, device = evidence.oom.failure, evidence.device
    if failure and (failure.moment.stage not in (None, TRAIN) or evidence.grad_is_needless):
        return None
    in_blocks = [
        block.size
        for block in device.layout.blocks.values()
        if block.category == ACTIVATIONS and evidence.is_from_this_step(block)
        if not device.census.modules or REPEATED in (device.modules.of(block.stack) or "")
    ]
    if not in_blocks or evidence.fixed_bytes > evidence.usable:
        return None
    whole = sum(in_blocks) / (device.census.forward_progress or 1)
    # Checkpointing n tensors in groups keeps about twice the square root of n.
    frees = int(whole * (1 - 2 / (len(in_blocks) * whole / sum(in_blocks)) ** 0.5)) if whole else 0
    return Remedy("checkpoint_activations", "Checkpoint the model's blocks with torch.utils.checkpoint.", frees)


def _shard(evidence: Evidence) -> Remedy | None:
    setting_up = evidence.oom.stack.phase == SETUP
    state = evidence.model_bytes + evidence.request * setting_up
    census = evidence.device.census
    # The optimizer's temporaries are sharded too, but each layer is gathered whole, with buffers for its gradients.
    sharded = state + (census.trainable_bytes if census.optimizer_bytes else 0)
    room = state - evidence.gap
    room -= min(_COPIES_OF_A_GATHERED_LAYER * census.largest_parameter_bytes, room // 2)
    ranks = max(ceil(sharded / room), 2) if room > 0 else _MAX_RANKS + 1
    if ranks > _MAX_RANKS:
        return None
    reason = f"Parameters, gradients and optimizer state come to {'at least ' * setting_up}{size(state)}."
    action = f"Shard the model and optimizer (FSDP) over at least {ranks} GPUs, or use lower precision"
    action += "." if setting_up else " or an optimizer with less state."
    return Remedy("shard", action, state - state // ranks, reason, extra={"ranks": ranks})


def _large_references(evidence: Evidence) -> tuple[Remedy | None, Remedy | None]:
    """What keeps the most memory that is no part of training: of what came since steps last fitted, and of all."""
    device = evidence.device

    def offer(only_new: bool) -> Remedy | None:
        kept = [
            block
            for block in device.layout.blocks.values()
            if category_in_step(block, device.steps.current) == OTHER
            if not only_new or block.is_unrecorded or evidence.is_from_this_step(block)
        ]
        if not (reference := reference_keeping(evidence, kept)):
            return None
        held = evidence.bytes_at(list({block.address for block in kept}.intersection(reference.blocks)))
        action = f"Delete `{reference.name}` when it is done with, or keep it on the CPU."
        return Remedy("stop_keeping", action, held, f"{size(held)} is no part of the model or the step.", reference)

    new = offer(only_new=True) if evidence.earlier_peak is not None else None
    return new, None if new and new.frees >= evidence.gap else offer(only_new=False)
