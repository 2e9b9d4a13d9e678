"""This process's place in the job, and the job's name, on which ranks agree without talking."""

import hashlib
import multiprocessing
import os
import platform
import sys
import time
from typing import NamedTuple

import psutil

from torchprobe.log import ignoring, warn_once
from torchprobe.rundir.files import safe_name


class _Launcher(NamedTuple):
    """The variables that a program sets for the ranks that it starts."""

    mark: str
    """Its ranks have this variable, and the launcher itself does not."""
    world_size: str
    local_size: str


# Each of these lives for one job only, unlike a shell or a pod's first process. The innermost comes first.
_LAUNCHERS = (
    _Launcher("TORCHELASTIC_RUN_ID", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    _Launcher("LOCAL_SIZE", "WORLD_SIZE", "LOCAL_SIZE"),  # DeepSpeed
    _Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    _Launcher("MPI_LOCALNRANKS", "PMI_SIZE", "MPI_LOCALNRANKS"),  # MPICH and Intel MPI
)
_RANK_VARIABLES = (("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE"))
_JOB_ID_VARIABLES = ("PBS_JOBID", "LSB_JOBID", "TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE")
_THIS_HOST = ("localhost", "127.0.0.1", "::1")
_SLURM_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the batch script and salloc's shell have step ids from here up
_DIGEST_DIGITS = 9


class Job(NamedTuple):
    name: str
    """The default name of the run directory. It is the same on all ranks."""
    name_may_recur: bool
    """Whether the name is made of ids and addresses that a later job may have again."""
    id: str
    """Tells this job from any other. Its restarts and its children share it, but its ranks may not."""
    start_time: float
    nodes_disagree: bool = False
    """Whether nothing was found from which all nodes could make the same name."""


inherited_job: Job | None = None
"""The job as a parent's `torchprobe run` saw it."""


def _number(variable: str, default: int | None = None) -> int | None:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else default


def _slurm_task() -> tuple[int, int] | None:
    """The task's number and the count of tasks. A batch script and an interactive shell have both, and are no task."""
    number, step = _number("SLURM_PROCID"), _number("SLURM_STEP_ID")
    is_shell = step is None or step >= _SLURM_FIRST_SPECIAL_STEP or "SLURM_PTY_PORT" in os.environ
    if number is None or (number == 0 and is_shell):
        return None
    return number, _number("SLURM_STEP_NUM_TASKS") or _number("SLURM_NTASKS") or 1


def _started_by_lightning() -> bool:
    in_one_task = (_slurm_task() or (0, 1))[1] == 1
    has_rank = any(_number(variable) is not None for variable, _ in _RANK_VARIABLES)
    return _number("LOCAL_RANK") is not None and not has_rank and in_one_task


def rank_from_environment() -> tuple[int, int] | None:
    """The rank and world size, if a launcher has set them."""
    if _started_by_lightning():
        # Beyond the first node, the rank depends on settings that only the script has.
        return None if _number("NODE_RANK") else (_number("LOCAL_RANK") or 0, _number("WORLD_SIZE") or 1)
    for rank_variable, size_variable in _RANK_VARIABLES:
        if (rank := _number(rank_variable)) is not None:
            return rank, _number(size_variable) or 1
    return _slurm_task()


def current_rank() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return rank_from_environment() or (0, 1)


def is_restart() -> bool:
    """Whether torchrun or SLURM says that it has started this job before."""
    return bool(_number("TORCHELASTIC_RESTART_COUNT") or _number("SLURM_RESTART_COUNT"))


def job_id() -> str:
    return current_job().id


def default_run_name() -> str:
    job = current_job()
    if job.nodes_disagree:
        warn_once("this job has no job id or MASTER_ADDR, so each node names its own run directory. Set `output`.")
    return job.name


def current_job() -> Job:
    if inherited_job:
        return inherited_job
    launcher = next((launcher for launcher in _LAUNCHERS if launcher.mark in os.environ), None)
    first = _first_process(launcher.mark if launcher else "LOCAL_RANK" if _started_by_lightning() else None)
    own_name = _name_of(first)
    if not _has_ranks_outside(first, launcher):
        return Job(own_name, False, own_name, first.create_time())
    if name := _name_from_scheduler(launcher):
        return Job(name, True, own_name, first.create_time())
    name = own_name if launcher else _name_of(_first_process("RANK"))
    return Job(name, True, own_name, first.create_time(), nodes_disagree=True)


def _name_of(process: psutil.Process) -> str:
    # Containers on one shared disk start in the same second with the same pid, so the host is part of the name.
    started = time.strftime("%Y%m%d-%H%M%S", time.localtime(process.create_time()))
    return f"{started}-{_digest(platform.node(), process.pid)}"


def _digest(*parts: object) -> str:
    number = int.from_bytes(hashlib.sha256(repr(parts).encode()).digest(), "big")
    return str(number)[-_DIGEST_DIGITS:]


def _first_process(mark: str | None) -> psutil.Process:
    """The job's first process on this node: the launcher that set the variable `mark`, or else the script's own."""
    spawner = multiprocessing.parent_process()
    process = psutil.Process()
    with ignoring(psutil.Error):
        if spawner:
            process = psutil.Process(spawner.pid)
        while mark and mark in process.environ() and (parent := process.parent()):
            process = parent
    return process


def _has_ranks_outside(first: psutil.Process, launcher: _Launcher | None) -> bool:
    """Whether some of the job's ranks do not descend from its `first` process on this node."""
    if launcher:
        return _number(launcher.local_size) != _number(launcher.world_size)
    with ignoring(psutil.Error):
        # Lightning and torch.multiprocessing.spawn set variables of their own. Only those of the user count.
        starts_own_ranks = _started_by_lightning() or multiprocessing.parent_process()
        if starts_own_ranks and not first.environ().keys() & {"NODE_RANK", "RANK", "SLURM_STEP_ID"}:
            return False
    is_one_of_several_nodes = _number("NODE_RANK") is not None and _number("RANK") is None
    return is_one_of_several_nodes or (rank_from_environment() or (0, 1))[1] > 1


def _name_from_scheduler(launcher: _Launcher | None) -> str | None:
    address, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    meeting_point = address and _digest(platform.node() if address in _THIS_HOST else address, port)
    if job := os.environ.get("SLURM_JOB_ID"):
        if (step := _number("SLURM_STEP_ID")) is not None and _slurm_step_has_all_ranks(launcher):
            return safe_name(f"slurm-{job}.{step}")
        parts = ["slurm", job, meeting_point]
    else:
        ids = (os.environ.get(variable) for variable in _JOB_ID_VARIABLES)
        parts = ["job", next((id for id in ids if id and id != "none"), None), meeting_point]  # "none" is torchrun's
    return "-".join(safe_name(part) for part in parts if part) if any(parts[1:]) else None


def _slurm_step_has_all_ranks(launcher: _Launcher | None) -> bool:
    """It has not where each node gets an `srun`, and so a step id, of its own."""
    if not (task := _slurm_task()):
        return False
    tasks_ranks = _number(launcher.local_size) if launcher else None
    return task[1] * (tasks_ranks or 1) >= (rank_from_environment() or (0, 1))[1] and task[1] > 1
