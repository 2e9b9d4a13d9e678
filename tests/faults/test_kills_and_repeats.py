"""Kills, forks, threads and second runs leave whole files, and nothing twice."""

import json
import os
import pickle
import random
import signal
import time
from pathlib import Path

import pytest
from loops import MODEL, during, every_loop
from support import python, report, rows, running, script, wait_until, warnings_in


def numbers(run="run"):
    return [row["step"] for row in rows(run)]


@pytest.mark.cuda
@every_loop
@pytest.mark.parametrize("seed", range(3))
def test_after_a_kill_every_finished_file_is_whole_and_the_run_opens(loop, seed):
    endless = loop.replace("make_loader(12)", "make_loader(1_000_000)")
    path = script(MODEL, endless, "train(dict(output='run', snapshot='every 7', trace='every 31', stats='always'))")
    with running(path, cuda=True) as process:
        wait_until(lambda: list(Path("run").glob("rank0/trace-*")))
        time.sleep(random.Random(seed).uniform(1.5, 3))
        process.kill()
    readers = {".json": json.loads, ".pickle": pickle.loads, ".svg": lambda data: data.rstrip().endswith(b"</svg>")}
    for file in Path("run/rank0").glob("[!.]*"):
        assert file.suffix == ".jsonl" or readers[file.suffix](file.read_bytes())
    assert report("run")["stages"]["train"]["steps"] > 0


@every_loop
def test_a_kill_loses_only_the_last_seconds(loop):
    python(
        script(
            MODEL, loop, during("if step == 9: time.sleep(3), os.kill(os.getpid(), 9)"), "train(dict(output='run'))"
        ),
        code=-9,
    )
    assert numbers() == list(range(9))


@every_loop
def test_ctrl_c_ends_the_job_as_it_would_without_us(loop):
    interrupted = script(MODEL, loop, during("if step == 4: raise KeyboardInterrupt"), "train(eval(sys.argv[1]))")
    expected = python(interrupted, "None", code=None).returncode
    python(interrupted, "dict(output='run')", code=expected)
    assert expected in (1, -signal.SIGINT) and numbers()[:4] == [0, 1, 2, 3]


@every_loop
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_and_threads_add_no_record(loop, method):
    source = f"""
        import multiprocessing, threading
        class Spanned(TensorDataset):
            def __getitem__(self, index):
                with tp.step(), tp.span("forward"): return super().__getitem__(index)
        def make_loader(batches):
            data = Spanned(torch.randn(batches * 2, 4))
            return DataLoader(data, 2, num_workers=1, multiprocessing_context={method!r})
        def during(step):
            thread = threading.Thread(target=tp.step(tp.span("elsewhere")(int)))
            thread.start(), thread.join()
            if step == 3:
                child = multiprocessing.get_context("fork").Process(target=tp.span("elsewhere")(int))
                child.start(), child.join()
        if __name__ == "__main__":
            train(dict(ranges=True))
    """
    done = python(script(MODEL, loop, source))
    [run] = Path("torchprobe-runs").iterdir()
    assert numbers(run) == list(range(12)) and {row["spans"]["forward"][0] for row in rows(run)} == {1}
    assert len(list(run.glob("*/attempt.*"))) == 1 and not any("elsewhere" in row["spans"] for row in rows(run))
    assert done.stderr.count("torchprobe report") == 1 and not warnings_in(done.stderr)


@every_loop
def test_runs_in_a_row_nested_and_left_unclosed_as_in_a_notebook(loop):
    source = """
        import contextlib, gc, threading
        def state(): return nn.Module.__call__, torch.autograd.backward, len(gc.callbacks), threading.active_count()
        train(None)
        before = state()
        train(dict(output="twice")), train(dict(output="twice"))
        with tp.Probe(output="outer") as outer:
            for _ in outer.steps(range(2)): train(dict(output="inner"))
        def during(step):
            if step == 4 and interrupt: raise ValueError
        for interrupt in (True, True, False):
            with contextlib.suppress(ValueError): train(dict(output="cell"))
        gc.collect()
        assert state() == before, (state(), before)
    """
    assert not warnings_in(python(script(MODEL, loop, source)).stderr)
    assert numbers("twice") == numbers("inner") == [*range(12)] * 2 and numbers("outer") == [0, 1]
    assert numbers("cell")[-12:] == list(range(12)) and report("cell")["attempts"] == 3
    assert {row["spans"]["forward"][0] for run in ("twice", "inner", "cell") for row in rows(run)} == {1}


def test_host_memory_is_flat_over_a_long_run_whose_span_names_never_repeat():
    source = """
        import sys, time, torchprobe as tp
        steps, sizes = int(sys.argv[1]), []
        with tp.Probe(output="run") as probe:
            for step in probe.steps(range(steps)):
                with tp.span("forward"), tp.span(f"name {step}"): pass
                if step in (steps // 5, steps - 1):
                    time.sleep(3)  # for the rows to be written
                    sizes.append(sys.getallocatedblocks())
        print(sizes[1] - sizes[0])
    """
    steps = int(os.environ.get("LONG_RUN_STEPS", 500_000))
    assert int(python(script(source), steps, timeout=None).stdout) < 20_000
    with open("run/rank0/steps.0.jsonl") as file:
        assert sum(1 for _ in file) == steps
    tables = {"attempt", "state", "steps", "stats", "outside", "samples", "stacks"}
    assert sorted(path.name.partition(".")[0] for path in Path("run").rglob("*.*")) == sorted(tables)


@pytest.mark.cuda
@every_loop
def test_a_thousand_caught_ooms_leave_few_files_and_flat_memory(loop):
    source = during("""
        for _ in range(100):
            with contextlib.suppress(torch.OutOfMemoryError): torch.empty(2**40, device="cuda")
        sizes.append(psutil.Process().memory_info().rss)
    """)
    ending = "train(dict(output='run')); print(sizes[-1] - sizes[1])"
    done = python(script(MODEL, loop, "import contextlib, psutil; sizes = []", source, ending), cuda=True)
    assert (
        int(done.stdout) < 25 * 2**20 and 1 <= len(list(Path("run").glob("*/*.pickle"))) <= 6 and len(numbers()) == 12
    )
