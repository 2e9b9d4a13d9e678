"""Finds the matrix kernels that compute in float32 on a GPU that has faster units for them."""

import re

import numpy as np

from . import remedies
from .account import Account
from .intervals import Stretches
from .known_names import FLOAT32_MATRIX_KERNEL, generation_of
from .model import LaunchedWork

FIRST_WITH_TENSOR_CORES, FIRST_WITH_TF32 = 7, 8
"""NVIDIA's major compute capabilities."""

_NVIDIA_WITHOUT_TENSOR_CORES = re.compile(r"GTX|\bMX[0-9]|\bT(400|500|550|600|1000|1200|2000)\b")
_AMD_KERNEL = re.compile(r"Cijk_")
_AMD_MATRIX_INSTRUCTION = re.compile(r"_MI[0-9]")


def float32_kernels(account: Account) -> LaunchedWork:
    names = account.host.names
    kernels = account.work.take(names.match(FLOAT32_MATRIX_KERNEL, account.work.full_name))
    avoidable = [name for name in np.unique(kernels.full_name).tolist() if _has_better(account, names[name])]
    return kernels.take(np.isin(kernels.full_name, avoidable))


def float32_ns(account: Account) -> int:
    kernels = float32_kernels(account)
    return Stretches.covering(kernels.start, kernels.end).total


def remedy_for_float32(account: Account, kernel: str) -> str:
    if _AMD_KERNEL.match(kernel):
        return remedies.WITH_BFLOAT16
    return remedies.WITH_TF32 if _generation(account, kernel) >= FIRST_WITH_TF32 else remedies.WITH_FLOAT16


def _has_better(account: Account, kernel: str) -> bool:
    if _AMD_KERNEL.match(kernel):
        return bool(_AMD_MATRIX_INSTRUCTION.search(kernel))
    has_none = _NVIDIA_WITHOUT_TENSOR_CORES.search(account.gpu.name)
    return not has_none and _generation(account, kernel) >= FIRST_WITH_TENSOR_CORES


def _generation(account: Account, kernel: str) -> int:
    return account.gpu.compute_major or generation_of(kernel) or 0
