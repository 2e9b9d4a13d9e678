"""How a job under nsys ends: early, by a signal, or before it has started."""

import os
import signal
import time
from pathlib import Path

import psutil
import pytest
from loops import MODEL, UNEDITED, captured_numbers, captures, during
from support import running, script, torchprobe, wait_until, warnings_in


@pytest.mark.nsys
@pytest.mark.parametrize(("ending", "code"), [("raise KeyError", 1), ("sys.exit(0)", 0)])
def test_an_early_end_inside_a_window_leaves_the_report(ending, code):
    path = script(MODEL, during(f"if step == 4: {ending}"), UNEDITED)
    done = torchprobe("run", "--capture=2:8", "--output=run", path, code=code)
    [(name, numbers)] = captured_numbers().items()
    assert name.startswith("rank0-train-2-") and numbers[:2] == [2, 3] and done.stderr.count("report ready") == 1


HANGS_IN_A_WINDOW = during("""
    if step == 4:
        open("pid", "w").write(f"{os.getpid()}")
        os.rename("pid", "job.pid")
        time.sleep(300)
""")


def everything_under(process):
    return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.nsys
@pytest.mark.parametrize(
    ("number", "to_all"),
    [(signal.SIGINT, False), (signal.SIGTERM, False), (signal.SIGTERM, True), (signal.SIGKILL, False)],
    ids=["Ctrl-C", "SIGTERM", "SIGTERM to every process", "SIGKILL"],
)
def test_a_signal_inside_a_window_ends_the_job_and_leaves_the_report(number, to_all):
    path = script(
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)", MODEL, HANGS_IN_A_WINDOW, UNEDITED
    )
    with running("-m", "torchprobe", "run", "--capture=2:8", "--output=run", path) as process:
        wait_until(Path("job.pid").exists)
        family = everything_under(process)
        for member in family if to_all else family[:1]:
            member.send_signal(number)
        assert process.wait() == -number
        wait_until(lambda: all(map(has_ended, family)))
    if number == signal.SIGKILL:
        assert len(captures()) == 1 and "events may be missing" in Path("stderr.txt").read_text()
    else:
        assert [numbers[:2] for numbers in captured_numbers().values()] == [[2, 3]]


@pytest.mark.nsys
def test_sigterm_ends_a_job_that_is_stuck_outside_python_and_not_one_whose_child_got_it():
    stuck = during("""
        if step == 3:
            child = __import__("multiprocessing").get_context("fork").Process(target=time.sleep, args=(300,))
            child.start(), time.sleep(1), child.terminate(), child.join()
            assert child.exitcode == -15
        if step == 4:
            import ctypes
            libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
            libc.pthread_mutex_lock(mutex), open("job.pid", "w"), libc.pthread_mutex_lock(mutex)
    """)
    with running("-m", "torchprobe", "run", "--capture=2:8", "--output=run", script(MODEL, stuck, UNEDITED)) as process:
        wait_until(Path("job.pid").exists)
        process.terminate()
        assert process.wait(100) == -signal.SIGTERM
    assert [numbers[:2] for numbers in captured_numbers().values()] == [[2, 3]]


@pytest.mark.nsys
@pytest.mark.parametrize("to_all", [False, True], ids=["to the group", "to every process"])
def test_the_scripts_own_handlers_get_each_signal_once(to_all):
    handlers = """
        import signal
        def handle(number, frame):
            os.write(2, b"got %d\\n" % number)
            if number == signal.SIGTERM: sys.exit(9)
        for number in (signal.SIGUSR1, signal.SIGHUP, signal.SIGTERM): signal.signal(number, handle)
    """
    path = script(MODEL, handlers, HANGS_IN_A_WINDOW, UNEDITED)
    with running("-m", "torchprobe", "run", "--capture=2:8", "--output=run", path) as process:
        wait_until(Path("job.pid").exists)
        for number in (signal.SIGUSR1, signal.SIGHUP, signal.SIGTERM):
            time.sleep(1)  # for a second copy of the last to arrive
            if to_all and number != signal.SIGTERM:
                for member in reversed(everything_under(process)):
                    member.send_signal(number)
            else:
                os.killpg(process.pid, number)
            wait_until(lambda number=number: f"got {number:d}\n" in Path("stderr.txt").read_text())
        assert process.wait() == 9
    assert Path("stderr.txt").read_text().count("got ") == 3 and len(captured_numbers()) == 1


@pytest.mark.nsys
def test_a_child_left_running_does_not_hold_up_the_launcher():
    source = """
        import subprocess
        quiet = dict(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        print(subprocess.Popen(["sleep", "300"], **quiet).pid)
    """
    child = psutil.Process(int(torchprobe("run", "--capture=1", script(source), timeout=100).stdout))
    assert not has_ended(child)
    child.kill()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--capture=10:", "train.py"], "10:"),
        (["--captur=1", "train.py"], "--capture"),
        (["python"], "needs a script"),
        (["python", "--version"], "runs no script"),
        (["python3.0", "train.py"], "no program 'python3.0'"),
        (["Untitled.ipynb"], "%%torchprobe"),
        (["/bin/sh", "-c", "true"], "not a Python script"),
        (["missing.py"], "no script"),
        (["--upload", "./copies", "train.py"], "--upload=./copies"),
        (["--upload", "memory://copies", "missing.py"], "no script 'missing.py'"),
        ([], "SCRIPT"),
        (["--capture=1", "train.py"], "conda-forge"),
    ],
)
def test_bad_usage_is_one_line_before_the_script_starts(arguments, words):
    script("print('started')")
    done = torchprobe("run", *arguments, env={"PATH": "/nowhere"}, code=2)
    assert not done.stdout and words in done.stderr and done.stderr.count("\n") == 1


@pytest.mark.nsys
@pytest.mark.parametrize(
    ("argument", "env", "words"),
    [
        ("--no-such-thing", {}, "no-such-thing"),
        ("-t cuda", {}, "nvtx"),
        ("-o x", {}, "--output"),
        ("", {"NVTX_DISABLE": 1}, "Unset"),
    ],
)
def test_what_would_leave_no_report_is_refused(argument, env, words):
    done = torchprobe("run", "--capture=1", f"--nsys-arg={argument}", script("print('started')"), env=env, code=2)
    [warning] = warnings_in(done.stderr)
    assert not done.stdout and words in warning
