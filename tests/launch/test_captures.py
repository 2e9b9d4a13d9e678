"""Windows under real nsys: what the reports hold, and what they do not."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from loops import MODEL, PHASES, PLAIN, UNEDITED, captured_numbers, captured_steps, captures, during
from support import EXAMPLES, environment, export, nvtx_ranges, python, report, running, script, torchprobe, warnings_in

from torchprobe.nsight.scrub import write_scrubbed

pytestmark = pytest.mark.nsys


@pytest.mark.parametrize("example", ["plain_loop", "decorator", "with_fabric", "with_lightning"])
def test_each_example_gives_exactly_its_windows(example):
    if example.startswith("with_"):
        pytest.importorskip("lightning")
    run = Path("new folder", "100% %p $HOME;")
    done = torchprobe("run", "--capture", "3:5,8", "--output", run, EXAMPLES / f"{example}.py")
    phases = PHASES - {"data"} if example == "decorator" else PHASES
    assert {capture.name: captured_steps(capture) for capture in captures(run)} == {
        "rank0-train-3-4.nsys-rep": [(3, phases), (4, phases)],
        "rank0-train-8.nsys-rep": [(8, phases)],
    }
    assert report(run)["stages"]["train"]["steps"] == 60 and not warnings_in(done.stderr)
    assert (
        done.stdout.splitlines()[-1]
        == python(EXAMPLES / f"{example}.py", env={"TORCHPROBE_DISABLE": 1}).stdout.splitlines()[-1]
    )


def test_a_reused_folder_keeps_both_reports_and_an_unreached_window_is_named():
    path = script(MODEL, UNEDITED)
    torchprobe("run", "--capture=11", "--output=run", path)
    done = torchprobe("run", "--capture=11,50", "--output=run", path)
    assert captured_numbers() == {"rank0-train-11.nsys-rep": [11], "rank0-train-11.2.nsys-rep": [11]}
    [warning] = warnings_in(done.stderr)
    assert "never reached" in warning and "0 to 11" in warning


def test_blocks_carry_their_domains_colours_categories_and_payloads():
    source = """
        import asyncio, threading, torchprobe as tp
        @tp.span
        async def waits(): await asyncio.sleep(0)
        @tp.span(domain="mine")
        def yields(): yield from range(2)
        with tp.span("outside"): pass
        with tp.capture():
            with tp.span("a{b}'ü", domain="tune", category="io", payload=7): tp.mark("saved", "checkpoint", payload=0.5)
            with tp.span("red", color="red"): pass
            with tp.step("test"), tp.span("inner"): pass
            asyncio.run(waits()), list(yields())
            thread = threading.Thread(target=tp.span("threaded")(print))
            thread.start(), thread.join()
    """
    torchprobe("run", "--capture=code", "--output=run", script(source))
    seen = {
        (found.name, found.domain, found.color & 0xFFFFFF, found.category, found.payload)
        for found in nvtx_ranges(*captures())
    }
    assert seen >= {
        ("a{b}'ü", "tune", 0xFFC0CB, "io", 7),
        ("saved", "checkpoint", 0xFFA500, None, 0.5),
        ("red", "torchprobe", 0xFF0000, None, None),
        ("step", "test", 0x800080, None, 0),
        ("inner", "test", 0x800080, None, None),
    }
    assert {name for name, *_ in seen} - {"gc", "window"} == {
        "a{b}'ü",
        "saved",
        "red",
        "step",
        "inner",
        "waits",
        "yields",
        "threaded",
    }


def test_collections_and_statistics_are_in_the_report():
    path = script(MODEL, during("import gc; gc.collect()"), UNEDITED)
    torchprobe("run", "--capture=2", "--stats=always", "--output=run", path)
    assert ("gc", "train", 2) in {(found.name, found.domain, found.payload) for found in nvtx_ranges(*captures())}
    assert b"rss_bytes" in export(*captures()).read_bytes()


def test_under_the_users_own_nsys_nothing_is_nested_or_uploaded():
    nsys = [shutil.which("nsys"), "profile", "-t", "nvtx", "-s", "none", "--cpuctxsw=none", "-o", "own"]
    ours = [
        sys.executable,
        "-m",
        "torchprobe",
        "run",
        "--capture=1",
        "--output=run",
        "--upload=./up",
        script(MODEL, UNEDITED),
    ]
    subprocess.run([*nsys, *ours], env=environment(), check=True, capture_output=True)
    assert [number for number, _ in captured_steps("own.nsys-rep") if number < 12] == list(range(12))
    assert not captures() and not list(Path().glob("up/**/*.nsys-rep"))


def test_a_script_relaunches_itself_once():
    source = "import torchprobe; torchprobe.relaunch_under_nsys(); print('started')"
    script(source, MODEL, PLAIN, "train(dict(capture='2', output='run', upload='./up'))", name="jobs/train.py")
    assert python("-m", "jobs.train").stdout == "started\n"
    assert captured_numbers() == {"rank0-train-2.nsys-rep": [2]}
    assert Path("up/torchprobe/run/rank0/rank0-train-2.nsys-rep").read_bytes() == captures()[0].read_bytes()


def test_capture_with_no_profiler_gives_a_command_that_works():
    script(MODEL, PLAIN, "train(dict(capture='2:4', output='run'))")
    [warning] = warnings_in(python("train.py").stderr)
    torchprobe(*warning.partition("This would work: torchprobe ")[2].split())
    assert list(captured_numbers().values()) == [[2, 3]]


def assert_no_canary(run):
    for capture in captures(run):
        export(capture)
    for path in Path(run).rglob("*.*"):
        assert b"CANARY" not in path.read_bytes().upper(), path


@pytest.mark.parametrize("ranges", [0, 300_000], ids=["small", "many chunks"])
def test_no_secret_of_the_job_or_of_a_bystander_is_in_any_file(ranges):
    secrets = {name: f"canary-{name}" for name in ("HF_TOKEN", "x", "CUDA_THING", "NSYS_THING", "PYTHONHASH", "USER")}
    path = script(
        MODEL,
        "import torchprobe as tp",
        during(f"""
        print(os.environ["HF_TOKEN"], sys.argv[1])
        for _ in range({ranges} * (step == 1)):
            with tp.span("many"): pass
    """),
        UNEDITED,
    )
    with running("-c", "import time; time.sleep(300)", "canary-argument", env={"KEY": "canary-bystander"}):
        done = torchprobe("run", "--capture=1", "--trace=3", "--output=run", path, "--key=canary-own", env=secrets)
    assert "canary-HF_TOKEN --key=canary-own" in done.stdout
    assert sum(found.name == "many" for found in nvtx_ranges(*captures())) == ranges
    assert_no_canary("run")


def test_a_report_of_unknown_layout_is_refused():
    torchprobe("run", "--capture=code", "--output=run", script("import torchprobe as tp", "with tp.capture(): pass"))
    whole = next(Path().glob("**/*.nsys-rep")).read_bytes()
    for damaged in (b"", whole[:1000], whole[:-1], whole.replace(b"QDTEXT00", b"QDTEXT01")):
        Path("damaged").write_bytes(damaged)
        with pytest.raises(ValueError):
            write_scrubbed(Path("damaged"), Path("out"))


def test_a_slow_step_is_followed_by_a_window():
    path = script(MODEL, during("time.sleep(1.5 * (step == 8))"), UNEDITED)
    torchprobe("run", "--capture=slow", "--output=run", path)
    assert list(captured_numbers().values()) == [[9, 10, 11]]


def test_doctor_makes_a_real_capture_and_names_what_is_missing():
    assert "one step came back" in torchprobe("doctor").stdout
    assert "conda-forge" in torchprobe("doctor", env={"PATH": "/nowhere"}).stdout
    assert "Unset it" in torchprobe("doctor", env={"NVTX_DISABLE": 1}, code=1).stdout


@pytest.mark.cuda
def test_doctor_says_when_one_allocator_variable_hides_the_other():
    env = {"PYTORCH_ALLOC_CONF": "max_split_size_mb:64", "PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:32"}
    done = torchprobe("doctor", env={**env, "PATH": os.defpath}, cuda=True, code=None)
    assert "PYTORCH_ALLOC_CONF is ignored" in done.stdout
