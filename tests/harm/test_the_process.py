"""The job's process is as under `python`: its modules, what it inherits, its signals and its ending."""

import os
import py_compile
import resource
import signal
import stat
from functools import partial
from pathlib import Path

import pytest
from differential import CAPTURE, assert_same_as_python, each_way
from loops import MODEL, UNEDITED, captured_numbers, captures, during
from support import rows, script, torchprobe

SELF_PORTRAIT = """
import os, pickle, sys, __main__
class Mine: pass
print(sys.argv, sys.orig_argv, sys.path, __name__, __file__, __package__, __spec__ and __spec__.name, sep="\\n")
print(sorted(vars()), type(__loader__).__name__, os.getcwd(), sys.stdin.read(), "torch" in sys.modules)
print(sorted(os.environ.items()), type(pickle.loads(pickle.dumps(Mine()))) is __main__.Mine)
os.environ["TMPDIR"] = os.getcwd()
print(__import__("tempfile").gettempdir())
"""


@each_way
@pytest.mark.parametrize("target", [["./my jobs/../my jobs/train.py"], ["-m", "jobs.train"], ["-m", "jobs"], ["jobs"]])
def test_the_script_sees_what_python_would_show_it(flags, target):
    for name in ("my jobs/train.py", "jobs/train.py", "jobs/__main__.py"):
        script(SELF_PORTRAIT, name=f"given/{name}")
    arguments = [*target, "--capture", "a b", "-m", "--", "%p", "--help", ""]
    settings = {"input": "typed\n", "env": {"PYTHONPATH": "src", "ODD": "a=b\nü"}}
    assert assert_same_as_python(*arguments, flags=flags, **settings).code == 0


@each_way
@pytest.mark.parametrize(
    "ending",
    ["sys.exit(7)", "sys.exit('words')", "os._exit(3)", "raise KeyboardInterrupt", "os.abort()", "1 / 0", "def"],
)
def test_the_script_ends_as_under_python(flags, ending):
    path = script("import atexit, os, sys", "atexit.register(lambda: print(sys.excepthook))", ending)
    assert "torchprobe" not in assert_same_as_python(path, flags=flags).stderr


def test_a_compiled_script_runs():
    compiled = py_compile.compile(script(SELF_PORTRAIT), Path("train.pyc").absolute())
    assert assert_same_as_python(compiled, input="").code == 0


def test_a_traceback_and_its_causes_have_none_of_our_frames():
    source = """
        class Broken(torch.utils.data.Dataset):
            def __len__(self): return 2
            def __getitem__(self, index): raise KeyError(index)
        try:
            list(DataLoader(Broken()))
        except KeyError:
            make_model()(torch.ones(3, 3))
    """
    assert "During handling" in assert_same_as_python(script(MODEL, source)).stderr


def test_the_death_of_a_child_does_not_cut_the_traceback_short():
    source = """
        import os, signal
        def worker_died(number, frame):
            print("handled")
            raise RuntimeError("a worker was killed")
        signal.signal(signal.SIGCHLD, worker_died)
        class PrintedAsTheSignalComes(Exception):
            def __str__(self): return signal.raise_signal(signal.SIGCHLD) or "the first fault"
        raise PrintedAsTheSignalComes
    """
    done = torchprobe("run", script(source), code=1)
    assert done.stderr.endswith("PrintedAsTheSignalComes: the first fault\n") and done.stdout == "handled\n"


@each_way
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_worker_returns_an_object_whose_class_is_in_the_script(flags, method):
    source = f"""
        import concurrent.futures, enum, multiprocessing
        class Verdict(enum.Enum): GOOD = 1
        def judge(): return Verdict.GOOD
        if __name__ == "__main__":
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context({method!r})) as pool:
                print(pool.submit(judge).result() is Verdict.GOOD)
    """
    assert assert_same_as_python(script(source), flags=flags).stdout == "True\n"


@each_way
def test_modules_beside_the_script_keep_their_names(flags):
    imported = ("click", "wrapt", "psutil", "getpass", "asyncio")
    for name in (*imported, "rich", "nvtx", "orjson"):
        script(f"print('the users {name}')", name=f"given/{name}.py")
    source = """
        import multiprocessing, click, wrapt, psutil, getpass
        if __name__ == "__main__":
            worker = multiprocessing.get_context("spawn").Process()
            worker.start(), worker.join()
            import asyncio
    """
    script(source, name="given/train.py")
    assert assert_same_as_python("train.py", flags=flags).stdout.count("the users") == 9


def test_our_imports_run_no_module_beside_the_script():
    for name in ("click", "wrapt", "msgspec", "rich", "nvtx", "orjson", "jinja2"):
        script(f"print('the users {name}')", name=f"given/{name}.py")
    script("import wrapt", MODEL, UNEDITED, "import orjson", name="given/train.py")
    outcome = assert_same_as_python("train.py", fresh=True, warnings=0)
    assert outcome.stdout.count("the users") == 2 and "12 train steps" in outcome.stderr


def _confine():
    os.umask(0o027)
    os.nice(3)
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    resource.setrlimit(resource.RLIMIT_NOFILE, (700, 900))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for number in (signal.SIGHUP, signal.SIGURG, signal.SIGCHLD):
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGPROF])


@each_way
def test_the_job_inherits_its_umask_limits_priority_cores_and_signals(flags):
    source = """
        import signal
        os.mkdir("checkpoints"), torch.save(model.cpu().state_dict(), "checkpoints/last.pt")
        print(open("/proc/self/limits").read(), os.nice(0), os.sched_getaffinity(0))
        print([n for n in signal.valid_signals() if signal.getsignal(n) == signal.SIG_IGN])
        print(sorted(signal.pthread_sigmask(signal.SIG_BLOCK, ())))
    """
    outcome = assert_same_as_python(script(MODEL, UNEDITED, source), flags=flags, preexec_fn=_confine)
    assert outcome.files["checkpoints/last.pt"][0] == "-rw-r-----" and len(captures()) == len(flags)
    assert not any(path.stat().st_mode & (stat.S_IWGRP | stat.S_IRWXO) for path in Path("run").rglob("*"))


def _fill(descriptor):
    os.dup2(os.open("/dev/full", os.O_WRONLY), descriptor)


@each_way
@pytest.mark.parametrize("spoil", [partial(_fill, 2), partial(os.closerange, 0, 3)], ids=["full", "closed"])
def test_stderr_may_be_full_or_closed(flags, spoil):
    path = script(MODEL, UNEDITED)
    outcome = assert_same_as_python(path, flags=flags, preexec_fn=spoil, env={"PYTHONUNBUFFERED": ""})
    assert outcome.code == 0 and len(rows("run")) == 12 and len(captures()) == len(flags)
    assert not any(b"torchprobe: " in file.read_bytes() for file in Path("run").rglob("*.json*"))


@pytest.mark.cuda
@each_way
def test_cuda_is_not_started_for_a_job_that_forks_before_using_it(flags):
    source = """
        if not (child := os.fork()):
            print(torch.zeros(1, device="cuda").device, flush=True), os._exit(0)
        print(os.waitpid(child, 0)[1], torch.cuda.is_initialized())
    """
    # Autograd asks for the number of GPUs, which on a real one is enough to break a later fork.
    steps = "import torchprobe as tp\nfor _ in range(3):\n    with tp.step(): torch.ones(4).sum()"
    outcome = assert_same_as_python(script("import os, torch", steps, source), flags=flags, cuda=True)
    assert outcome.stdout == "cuda:0\n0 False\n" and len(captures()) == len(flags)


@pytest.mark.nsys
def test_a_window_leaves_the_jobs_handlers_and_wakeup_descriptor_alone():
    inside = during("""
        if step == 2:
            print(signal.getsignal(signal.SIGTERM), signal.set_wakeup_fd(writing), signal.alarm(0))
            signal.signal(signal.SIGTERM, lambda *_: print("handled"))
        if step in (3, 8):
            signal.raise_signal(signal.SIGTERM)
            print(os.read(reading, 9))
    """)
    path = script(MODEL, "import signal; reading, writing = os.pipe2(os.O_NONBLOCK)", inside, UNEDITED)
    assert assert_same_as_python(path, flags=["--capture=1:5"]).stdout.count("handled") == 2


@pytest.mark.nsys
def test_a_handler_written_in_c_stays_in_force_during_and_after_a_window():
    before = """
        import faulthandler, signal
        dumps = open("../dumps", "w")
        faulthandler.register(signal.SIGTERM, dumps)
    """
    inside = during("""
        if step in (2, 8):
            signal.raise_signal(signal.SIGTERM)
            while not os.path.getsize("../dumps"): time.sleep(0.01)
            time.sleep(0.2), dumps.truncate(0), print("dumped")
    """)
    outcome = assert_same_as_python(script(MODEL, before, inside, UNEDITED), flags=["--capture=1:5"])
    assert outcome.stdout.count("dumped") == 2 and len(captured_numbers()) == 1


@pytest.mark.nsys
def test_a_child_that_is_ended_as_it_is_forked_does_not_take_the_job_with_it():
    inside = during("""
        for _ in range(5 * (step == 1)):
            if not (child := os.fork()):
                time.sleep(60), os._exit(0)
            os.kill(child, 15), print(os.waitpid(child, 0)[1])
    """)
    assert assert_same_as_python(script(MODEL, inside, UNEDITED), flags=CAPTURE).stdout.startswith("15\n" * 5)


@pytest.mark.parametrize("threads", [0, 1])
def test_a_fork_is_warned_of_only_if_the_job_has_threads_of_its_own(threads):
    source = f"""
        import os, pickle, re, threading, time, warnings, torch
        for _ in range({threads}): threading.Thread(target=time.sleep, args=[60], daemon=True).start()
        for _ in range(3): torch.nn.Linear(1, 1)(torch.ones(1)).backward()
        print(pickle.loads(pickle.dumps(os.fork)) is os.fork)
        with warnings.catch_warnings(record=True, action="always") as caught:
            os.waitpid(os.fork() or os._exit(0), 0)
        for one in caught: print(one.category, one.filename, one.lineno, re.sub("[0-9]+", "", str(one.message)))
    """
    assert assert_same_as_python(script(source)).stdout.count("multi-threaded") == threads


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_a_loaders_worker_starts_no_probe(method):
    source = f"""
        import sys, torch
        def has_a_probe(_): return "torchprobe.probe" in sys.modules
        if __name__ == "__main__":
            workers = dict(num_workers=1, multiprocessing_context={method!r})
            print(list(torch.utils.data.DataLoader([0], collate_fn=has_a_probe, **workers)))
    """
    assert assert_same_as_python(script(source)).stdout == "[False]\n"


def test_nothing_that_we_keep_is_reported_as_a_leak_at_exit():
    assert_same_as_python(script(MODEL, "import torch._dynamo", UNEDITED), fresh=True)
