"""A window never holds the job up for the disk or a stuck GPU, and leaves no secret behind a job that is killed."""

import os
import shutil
import sys
import time
from pathlib import Path

import psutil
import pytest
from loops import MODEL, UNEDITED, captured_numbers, captures, during
from support import lacking, python, running, script, torchprobe, wait_until, warnings_in

STUCK_GPU = """
import ctypes, os, torch, torchprobe as tp
from torchprobe.nsight import window
window.GPU_WAIT_SECONDS = 0.2
torch.ones(1, device="cuda")
try:
    with tp.capture():
        {occupy}
        raise KeyError
except KeyError:
    print("busy" if not torch.cuda.current_stream().record_event().query() else "idle", flush=True)
os._exit(0)
"""


@pytest.mark.parametrize(
    "occupy",
    [
        pytest.param("ctypes.CDLL(None).cudasim_enqueue_us(30_000_000)", marks=pytest.mark.simulator, id="simulator"),
        pytest.param("torch.cuda._sleep(20_000_000_000)", marks=pytest.mark.gpu, id="gpu"),
    ],
)
def test_an_error_leaves_a_window_while_the_gpu_is_stuck(occupy):
    done = python(script(STUCK_GPU.format(occupy=occupy)), cuda=True)
    assert done.stdout == "busy\n" and "still busy" in warnings_in(done.stderr)[0]


@pytest.mark.simulator
def test_a_window_that_opens_before_cuda_has_started_still_starts_the_profiler():
    source = """
        import ctypes, torch, torchprobe as tp
        calls = ctypes.CDLL(None).cudasim_calls
        with tp.capture():
            print(torch.cuda.is_initialized())
        torch.ones(1)
        with tp.capture():
            torch.ones(1, device="cuda")
            print(calls(b"cudaProfilerStart"), calls(b"cudaProfilerStop"))
        print(calls(b"cudaProfilerStop"))
    """
    assert python(script(source), cuda=True).stdout == "False\n1 0\n1\n"


@pytest.mark.gpu
def test_a_real_gpu_takes_the_start_of_the_profiler_in_the_middle_of_its_own():
    source = """
        import torch, torchprobe as tp
        with tp.capture():
            print(torch.cuda.is_initialized(), torch.ones(3, device="cuda").sum().item())
    """
    done = python(script(source))
    assert done.stdout == "False 3.0\n" and not warnings_in(done.stderr)


@pytest.mark.nsys
def test_training_goes_through_its_windows_while_the_run_directory_does_not_answer():
    stall = """
        import threading
        training_is_over, mkdir = threading.Event(), os.mkdir
        def stalled(path, *arguments):
            if "rank0" in str(path) and not training_is_over.wait(60):
                os._exit(99)
            mkdir(path, *arguments)
        os.mkdir = stalled
    """
    torchprobe("run", "--capture=2,5", "--output=run", script(MODEL, stall, UNEDITED, "training_is_over.set()"))
    assert list(captured_numbers().values()) == [[2], [5]]


def files_with(secret, folder):
    return [path for path in folder.rglob("*") if path.is_file() and secret in path.read_bytes()]


@pytest.mark.nsys
def test_no_secret_outlives_the_killing_of_every_process_and_the_next_run_cleans_up():
    temporary = Path("tmp").absolute()
    temporary.mkdir()
    env = {"TMPDIR": temporary, "TOKEN": "canary" * 5000}  # more than nsys keeps in its buffer
    waits = script(MODEL, during("while step == 3: os.system('sleep 1')"), UNEDITED)
    another = script("", name="another.py")
    with running("-m", "torchprobe", "run", "--capture=2:8", "--output=run", waits, env=env) as process:
        wait_until(lambda: any(b"canary" in path.read_bytes() for path in temporary.glob("*/*.qdstrm")), 100)
        time.sleep(1)
        torchprobe("run", another, env=env)
        assert list(temporary.glob("torchprobe-*")), "a live job's folder was removed"
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        for act in (psutil.Process.suspend, psutil.Process.kill):
            for member in family:
                act(member)
        process.wait()
        wait_until(lambda: not any(member.is_running() and member.num_fds() for member in family))
    assert not files_with(b"canary", temporary)
    torchprobe("run", another, env=env)
    assert not list(temporary.glob("torchprobe-*"))


@pytest.mark.nsys
def test_an_older_nsys_delivers_its_reports():
    if not (older := os.environ.get("OLDER_NSYS")):
        lacking("OLDER_NSYS, the path of an nsys from 2024")
    path = script(MODEL, during("time.sleep(0.3 * (step == 2))"), UNEDITED)
    env = {"PATH": f"{Path(older).parent}:{os.environ['PATH']}", "TOKEN": "canary-token"}
    done = torchprobe("run", "--capture=2:4,8", "--output=run", path, env=env)
    assert list(captured_numbers().values()) == [[2, 3], [8]] and not warnings_in(done.stderr)
    assert not files_with(b"canary", Path("run"))


def test_an_nsys_that_makes_no_report_is_refused_before_the_job_starts():
    mute = f"#!{sys.executable}\nprint('NVIDIA Nsight Systems version 2021.1.1')"
    script(mute, name="bin/nsys").chmod(0o755)
    done = torchprobe("run", "--capture=1", script("print('started')"), env={"PATH": Path("bin").absolute()}, code=2)
    assert not done.stdout and "2021.1.1 cannot make a report" in done.stderr


@pytest.mark.nsys
def test_nsys_is_told_which_gpus_are_the_jobs_and_nothing_else():
    wrapper = (
        f'#!/bin/sh\necho "$CUDA_VISIBLE_DEVICES/$TOKEN" >{Path("seen").absolute()}\nexec {shutil.which("nsys")} "$@"'
    )
    script(wrapper, name="bin/nsys").chmod(0o755)
    env = {"PATH": Path("bin").absolute(), "CUDA_VISIBLE_DEVICES": "2,3", "TOKEN": "canary"}
    torchprobe("run", "--capture=1", script(""), env=env)
    assert Path("seen").read_text() == "2,3/\n"


@pytest.mark.nsys
def test_an_nsys_that_dies_before_the_job_starts_is_tried_again():
    wrapper, died = Path("bin/nsys").absolute(), Path("died").absolute()
    once = f'[ "$1" = profile ] && mkdir {died} && exit 1'
    script(f'#!/bin/sh\n{once}\nexec {shutil.which("nsys")} "$@"', name=wrapper).chmod(0o755)
    path = {"PATH": f"{wrapper.parent}:{os.environ['PATH']}"}
    done = torchprobe("run", "--capture=1", "--output=run", script(MODEL, UNEDITED), env=path)
    assert died.exists() and done.stdout.count("loss") == 1 and len(captures()) == 1
