"""What to try for each finding."""

from .idle import DATA, HOST, LAUNCHES

FOR_A_LATE_HOST = {
    LAUNCHES: 'Give each launch more to do: a larger batch, torch.compile (mode="reduce-overhead" adds CUDA graphs), '
    "or fused=True in the optimizer.",
    HOST: "Make the other work faster, do it less often, or move it to another thread or process.",
    DATA: "Raise the DataLoader's num_workers, set persistent_workers=True and pin_memory=True, or prepare the data "
    "beforehand.",
}
FOR_A_SYNC = (
    "Keep values on the GPU and read them once in many steps. .item(), .cpu(), .tolist(), printing or testing a "
    "tensor, and indexing with a mask all wait."
)
FOR_A_BLOCKING_COPY = (
    "A copy waits unless it has non_blocking=True and pinned memory. Make constants on the GPU once, and read results "
    "back once in many steps."
)
FOR_AN_EXPLICIT_SYNC = "Remove the torch.cuda.synchronize() or empty_cache(), or call it once in many steps."
FOR_PAGEABLE_COPIES = (
    "Pin the memory (pin_memory=True in the DataLoader, or tensor.pin_memory()) and copy with non_blocking=True. "
    "Keep what does not change on the GPU."
)
FOR_OTHER_HOST_COPIES = (
    "Copy less: keep what is reused on the GPU, and send a smaller dtype. Overlap the rest with compute, from pinned "
    "memory on a second stream."
)
FOR_COPIES_ON_THE_GPU = "Look for needless .clone(), .contiguous() and .to() calls, and for transfers between GPUs."
FOR_A_LATE_RANK = "Find what delays that rank: its data, uneven batches, or work that only it does."
FOR_A_COLLECTIVE = {
    "all_reduce": "Send gradients less often (accumulate under no_sync(), or use a larger batch), or send less with "
    "DDP's bf16_compress_hook. Check the interconnect with nccl-tests.",
    "all_gather": "Prefetch the next layer's parameters, gather in bf16, or shard within a node only.",
    "reduce_scatter": "Reduce in bf16, accumulate gradients without a sync, or shard within a node only.",
    "broadcast": "If this is DDP sending its buffers in every step, try broadcast_buffers=False.",
}
FOR_ANY_COLLECTIVE = (
    "Start it earlier with async_op=True so that compute can hide it, or send less. Check the interconnect with "
    "nccl-tests."
)
WITH_TF32 = 'Use torch.autocast("cuda", torch.bfloat16), or torch.set_float32_matmul_precision("high") for TF32.'
WITH_FLOAT16 = 'Use torch.autocast("cuda", torch.float16) with a GradScaler.'
WITH_BFLOAT16 = 'Use torch.autocast("cuda", torch.bfloat16).'
TO_SEE_THE_LINE = "To see the line, trace with --trace-stacks, or with_stack=True in torch.profiler."
