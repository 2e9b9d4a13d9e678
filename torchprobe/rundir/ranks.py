"""This process's place in the job, and the run name on which ranks agree without talking."""

import multiprocessing
import os
import sys
import time
from contextlib import suppress

import psutil

from torchprobe.log import warn_once
from torchprobe.rundir.files import safe_name

_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
_PER_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")

inherited_name: str | None = None
"""The name that a parent's `torchprobe run` chose."""


def _number(variable: str, default: int | None = None) -> int | None:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else default


def rank_from_environment() -> tuple[int, int] | None:
    """The rank and world size, if a launcher has set them."""
    local_rank = _number("LOCAL_RANK")
    if local_rank is not None and _number("RANK") is None and _number("SLURM_NTASKS", 1) == 1:
        # Lightning's own launcher. Beyond the first node, the rank depends on settings that only the script has.
        return None if _number("NODE_RANK") else (local_rank, _number("WORLD_SIZE") or 1)
    for rank_variable, size_variable in _RANK_VARIABLES:
        if (rank := _number(rank_variable)) is not None:
            return rank, _number(size_variable) or 1
    return None


def current_rank() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return rank_from_environment() or (0, 1)


def default_run_name() -> str:
    if inherited_name:
        return inherited_name
    if _spans_nodes() or _number("SLURM_NTASKS", 1) != 1:
        if name := _job_name():
            return safe_name(name)
        warn_once("this job spans nodes and has no job id, so each node names its own run directory. Set `output`.")
    launcher = _local_launcher()
    return f"{time.strftime('%Y%m%d-%H%M%S', time.localtime(launcher.create_time()))}-{launcher.pid}"


def _spans_nodes() -> bool:
    sizes = (("WORLD_SIZE", "LOCAL_WORLD_SIZE"), ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"))
    partly_local = any(_number(local) not in (None, _number(world)) for world, local in sizes)
    return partly_local or bool(_number("NODE_RANK")) or _number("SLURM_NNODES", 1) != 1


def _job_name() -> str | None:
    if job := os.environ.get("SLURM_JOB_ID"):
        return f"slurm-{job}" + (f".{step}" if (step := os.environ.get("SLURM_STEP_ID")) else "")
    for variable in ("PBS_JOBID", "LSB_JOBID", "TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE"):
        if os.environ.get(variable, "") not in ("", "none"):  # torchrun's id is "none" unless one is given
            return f"job-{os.environ[variable]}"
    return None


def _local_launcher() -> psutil.Process:
    """The nearest process, from this one up, that was not itself started as a rank."""
    spawner = multiprocessing.parent_process()
    process = psutil.Process()
    with suppress(psutil.Error):
        if spawner:
            process = psutil.Process(spawner.pid)
        while any(name in process.environ() for name in _PER_RANK_VARIABLES) and (parent := process.parent()):
            process = parent
    return process
