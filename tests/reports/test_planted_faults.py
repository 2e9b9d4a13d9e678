"""Unedited scripts under `torchprobe run` get exactly the finding that was planted."""

import json
from pathlib import Path

import pytest
from support import python, script
from synthetic_runs import gist, report_json

JOB = Path(__file__).with_name("unedited_job.py")

# Importing torch takes longer than any of the jobs, so they are forked from one process that has done it.
FORK_EACH = """
    import json, multiprocessing, os, runpy, sys
    import torch._dynamo, torch.distributed

    def run(number, arguments, rank, world_size):
        if world_size > 1:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
            os.environ["RENDEZVOUS"] = f"file://{os.getcwd()}/rendezvous{number}"
        sys.argv[1:] = ["run", "--output", f"run{number}", sys.argv[1], *arguments.split()]
        runpy.run_module("torchprobe", run_name="__main__")

    for number, (world_size, arguments) in enumerate(json.loads(sys.argv[2])):
        fork = multiprocessing.get_context("fork").Process
        ranks = [fork(target=run, args=(number, arguments, rank, world_size)) for rank in range(world_size)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
"""

HEALTHY = [
    (1, "model=linear batch=8"),
    (1, "model=linear batch=128"),
    (1, "model=linear batch=256 batches=20"),
    (1, "model=linear epochs=40"),
    (1, "model=mlp"),
    (1, "model=mlp validation=200"),
    (1, "model=mlp save_every=25"),
    # On a busy machine a worker takes milliseconds to hand over a batch, so a shorter step would truly wait for data.
    (1, "model=mlp workers=2 batches=6 epochs=5 work_seconds=0.04"),
    (1, "model=mlp workers=1 validation=4 work_seconds=0.04"),
    (1, "model=mlp loader=0 validation=50 epochs=4"),
    (1, "model=mlp compile=1 validation=4"),
    (1, "model=mlp batches=1 epochs=30"),
    (1, "model=cnn batch=64"),
    (1, "model=cnn accumulate=3 save_every=7"),
    (1, "model=transformer validation=5"),
    (1, "model=transformer batches=4"),
    (1, "model=recurrent epochs=4"),
    (2, "model=mlp"),
    (2, "model=cnn validation=2000 save_every=20"),
    (3, "model=transformer epochs=1"),
]
PLANTED = {
    (1, "sample_seconds=0.003 epochs=1"): ("input_bound", None, None, "data"),
    (1, "sample_seconds=0.008 epochs=1 workers=4"): ("input_bound", None, None, "data"),
    (1, "stall_at=41 validation=5"): ("stall", 41, 0, "other"),
    (1, "leak_mib=2 work_seconds=0.03"): ("memory_growth", None, 0, None),
    (2, "sample_seconds=0.003 slow_rank=1 epochs=1"): ("straggler", None, 1, "data"),
    (2, "stall_at=17 slow_rank=1 model=cnn epochs=1"): ("stall", 17, 1, "other"),
}


def reports(jobs, **options):
    done = python(script(FORK_EACH), JOB, json.dumps(list(jobs)), **options)
    found = [report_json(f"run{number}") for number in range(len(jobs))]
    assert [len(report["stages"]["train"]["ranks"]) for report in found] == [size for size, _ in jobs], done.stderr
    return found


def test_each_planted_fault_gets_its_finding():
    found = [gist(report["findings"], "step", "rank", "phase") for report in reports(PLANTED)]
    assert found == [[expected] for expected in PLANTED.values()]


def test_twenty_healthy_runs_get_none():
    assert {
        job: report["findings"] for job, report in zip(HEALTHY, reports(HEALTHY), strict=True) if report["findings"]
    } == {}


@pytest.mark.simulator
def test_a_leak_on_the_gpu_is_growth_and_then_the_cause_of_running_out():
    jobs = [
        (1, "device=cuda model=transformer validation=5"),
        (1, "device=cuda leak_mib=1"),
        (1, "device=cuda leak_mib=32"),
    ]
    healthy, growing, failed = reports(jobs, cuda=True)
    for report in (healthy, growing, failed):  # the simulated GPU has no work, so it does wait for the host
        report["findings"] = [found for found in report["findings"] if found["kind"] not in ("host_bound", "crash")]
    assert healthy["findings"] == [] and healthy["stages"]["train"]["phases"]["forward"]["device_ms"] is not None
    assert gist(growing["findings"], "memory") == [("memory_growth", "device")]
    assert healthy["gpu_memory"]["largest_batch"] and growing["gpu_memory"]["largest_batch"] is None
    leak, growth = failed["findings"]
    assert (leak["kind"], leak["rank"], growth["kind"]) == ("leak", 0, "memory_growth")
    assert "kept.append" in JOB.read_text().splitlines()[leak["line"] - 1]
