"""The totals of PyTorch's CUDA allocator."""

from typing import NamedTuple

import torch


class AllocatorTotals(NamedTuple):
    allocated: int
    reserved: int
    peak: int
    retries: int


def allocator_totals(device: int) -> AllocatorTotals:
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    allocated = stats["allocated_bytes"]["all"]
    reserved = stats["reserved_bytes"]["all"]["current"]
    return AllocatorTotals(allocated["current"], reserved, allocated["peak"], stats["num_alloc_retries"])
