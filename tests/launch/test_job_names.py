"""One job has one run directory, and no other job has it, whoever starts the ranks."""

import json
import os
import platform
import threading
import time
from pathlib import Path

import pytest
from loops import MODEL, UNEDITED
from support import loopback, rows, running_ranks, script, torchprobe

from torchprobe.rundir import default_directory as choosing
from torchprobe.rundir import ranks


def variables(text):
    return dict(word.split("=") for word in text.split())


@pytest.fixture
def seen_with(monkeypatch):
    """The rank and the run's name, as a process with these variables on this host sees them."""

    def look(text, host="node1"):
        with monkeypatch.context() as patch:
            patch.setattr(platform, "node", lambda: host)
            for name, value in variables(text).items():
                patch.setenv(name, value)
            return ranks.current_rank(), ranks.default_run_name()

    return look


MEETING = "MASTER_ADDR=node1 MASTER_PORT=29500"
TORCHRUN = f"WORLD_SIZE=16 LOCAL_WORLD_SIZE=8 TORCHELASTIC_RUN_ID=none {MEETING}"
SRUN_A_NODE = "SLURM_JOB_ID=77 SLURM_PROCID=0 SLURM_NTASKS=1"


@pytest.mark.parametrize(
    ("text", "rank", "name"),
    [
        ("SLURM_PROCID=3 SLURM_NTASKS=8 SLURM_JOB_ID=77 SLURM_STEP_ID=0", (3, 8), "slurm-77.0"),
        ("SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_JOB_ID=77 RANK=9 WORLD_SIZE=16", (9, 16), "slurm-77"),
        (f"SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_JOB_ID=77 SLURM_STEP_ID=4 RANK=9 {TORCHRUN}", (9, 16), "slurm-77.4"),
        (
            "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_SIZE=4 PMIX_NAMESPACE=a/b",
            (5, 8),
            "job-a_b",
        ),
        ("RANK=5 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4 TORCHELASTIC_RUN_ID=mine", (5, 8), "job-mine"),
    ],
)
def test_schedulers_give_the_rank_and_the_name(seen_with, text, rank, name):
    assert seen_with(text) == (rank, name)


@pytest.mark.parametrize(
    ("shared", "first", "second"),
    [
        (TORCHRUN, "RANK=0", "RANK=8"),
        (f"WORLD_SIZE=16 LOCAL_SIZE=8 CROSS_SIZE=2 {MEETING}", "RANK=0", "RANK=8"),
        (f"WORLD_SIZE=2 {MEETING}", "RANK=0", "RANK=1"),
        (f"WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 LOCAL_RANK=0 NODE_RANK=0 {MEETING}", "RANK=0", "RANK=1"),
        (f"{SRUN_A_NODE} {TORCHRUN}", "RANK=0 SLURM_STEP_ID=0", "RANK=8 SLURM_STEP_ID=1"),
        (f"WORLD_SIZE=16 {MEETING}", "NODE_RANK=0", "NODE_RANK=1"),
    ],
    ids=["torchrun", "deepspeed", "pods", "ray", "one srun a node", "lightning"],
)
def test_nodes_agree_on_a_name_that_a_job_beside_them_lacks(seen_with, warnings, shared, first, second):
    name = seen_with(f"{shared} {first}")[1]
    assert name == seen_with(f"{shared} {second}", host="node2")[1] and not warnings()
    assert name != seen_with(f"{shared} {first} MASTER_ADDR=node3")[1]


@pytest.mark.parametrize("shell", ["", "SLURM_STEP_ID=4294967290", "SLURM_STEP_ID=0 SLURM_PTY_PORT=4000"])
def test_a_batch_script_or_an_interactive_shell_is_no_rank(seen_with, shell):
    assert seen_with(f"SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_NNODES=2 SLURM_JOB_ID=77 {shell}") == seen_with("")


def test_containers_that_start_together_with_one_pid_differ(seen_with):
    assert seen_with("", host="pod1") != seen_with("", host="pod2")


@pytest.mark.parametrize("launcher", ["", "LOCAL_WORLD_SIZE=4 TORCHELASTIC_RUN_ID=none", "LOCAL_SIZE=4"])
def test_ranks_with_nothing_in_common_are_told_to_set_output(seen_with, warnings, launcher):
    seen_with(f"RANK=5 WORLD_SIZE=8 {launcher}")
    assert "Set `output`" in warnings()[0]


def test_a_job_that_sets_output_is_not_told_to():
    done = torchprobe("run", "--output=run", script(MODEL, UNEDITED), env=variables("RANK=1 WORLD_SIZE=8"))
    assert len(rows("run", rank=1)) == 12 and "output" not in done.stderr


@pytest.fixture
def arrive(monkeypatch):
    """Take a rank folder as a rank of a job with a fixed id does, and return the name of its run."""
    monkeypatch.setattr(choosing, "_SECONDS_FOR_OTHER_RANKS", 0.2)

    def take(job, rank, started_in=-1):
        monkeypatch.setattr(ranks, "inherited_job", ranks.Job("job-1", True, job, time.time() + started_in))
        folder = choosing.default_directory(Path(), rank) / f"rank{rank}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "attempt.0.json").write_text(json.dumps({"job": job}))
        return folder.parent.name

    return take


def test_each_job_of_one_name_gets_the_next_directory(arrive):
    names = [arrive(job, rank) for job, rank in zip("abcdefe", (0, 1, 1, 0, 0, 1, 0), strict=True)]
    assert names == ["job-1"] * 2 + ["job-1-run2"] * 2 + ["job-1-run3"] * 3


def test_a_restart_keeps_its_directory(arrive, monkeypatch):
    arrive("a", 0)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert arrive("b", 0) == "job-1"


def test_a_late_rank_joins_and_one_of_a_later_job_does_not(arrive, monkeypatch):
    arrive("a", 0)
    assert arrive("b", 1, started_in=60) == "job-1"
    assert arrive("c", 2, started_in=3600) == "job-1-run2"
    monkeypatch.setattr(choosing, "_SECONDS_FOR_OTHER_RANKS", 100)
    threading.Timer(0.2, os.mkdir, ["torchprobe-runs/job-1-run3"]).start()
    assert arrive("d", 0, started_in=60) == "job-1-run3"


def test_two_real_jobs_with_a_fixed_address_have_a_run_each():
    path, env = script(MODEL, UNEDITED), {**loopback(), "CUDA_VISIBLE_DEVICES": ""}
    for _ in range(2):
        with running_ranks(2, "-m", "torchprobe", "run", path, env=env) as processes:
            assert [process.wait() for process in processes] == [0, 0]
    runs = list(Path("torchprobe-runs").iterdir())
    assert [len(rows(run, rank=rank)) for run in runs for rank in (0, 1)] == [12] * 4
