"""Run programs as a user would, and read what they leave."""

import fcntl
import json
import os
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
import textwrap
import time
from collections import namedtuple
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from fork_server import Server

ROOT = Path(__file__).resolve().parent.parent
EXAMPLES = ROOT / "examples"
OUTSIDE_DATA = ROOT.parent / "shared" / "data"

Range = namedtuple("Range", "name domain start end payload color category pid")

_SUMMARY_OR_ANNOUNCEMENT = re.compile(
    r"^[\d,]+ \w+ steps?\b|^(finished|crashed|killed|hung|running): |^(the last )?[\d,.]+ \w+( on rank \d+)?: .*%$"
    r"|ready[.,]"
)

_TORCH = ("numpy.random", "torch", "torch._dynamo")  # any optimizer imports torch._dynamo
# Importing torch._dynamo or Lightning sets the last two in pytest's own process.
_NOT_PASSED_ON = ("TORCHPROBE_", "TORCHINDUCTOR_CACHE_DIR", "PYTORCH_NVML_BASED_CUDA_CHECK")
_FRAMEWORKS = {"lightning": "lightning", "transformers": "transformers.trainer"}
# A program that changes a variable with one of these beginnings cannot be forked: the server has read it already.
_READ_BY_TORCH = ("LANG", "LC_", "LD_", "MKL_", "OMP_", "PYTHON", "PYTORCH_", "TORCH_", "TORCHDYNAMO", "TORCHINDUCTOR")
_READ_BY_FRAMEWORK = {"lightning": ("LOCAL_RANK", "RANK", "SLURM_"), "transformers.trainer": ("HF_", "TRANSFORMERS_")}


def lacking(what):
    """Skip for want of a tool, except in CI, which installs them all."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


@cache
def has_gpu():
    import torch

    return torch.cuda.is_available()


def command(*args, cuda=False):
    """The command line for Python with `args`; with `cuda`, on the simulator unless there is a GPU."""
    simulator = [str(ROOT / "tests/cudasim/run")] if cuda and not has_gpu() else []
    return [*simulator, sys.executable, *map(str, args)]


def environment(extra=None):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_PASSED_ON)}
    return {**inherited, "OMP_NUM_THREADS": "1", **{name: str(value) for name, value in (extra or {}).items()}}


_FIRST_ENVIRONMENT = environment()


def _modules_to_preload(args):
    """What a program is going to import, or nothing if it may not import torch or has to start afresh to be itself."""
    if args[:2] in (["-m", "torch.distributed.run"], ["-m", "torch.distributed.launch"]):
        return _TORCH
    if args[:3] == ["-m", "torchprobe", "run"]:
        if any(argument.startswith("--capture") for argument in args):  # nsys starts the job as a new program
            return ()
        args = [argument for argument in args if argument.endswith(".py")]
    if not (args and args[0].endswith(".py") and os.path.isfile(args[0])):
        return ()
    imported = set(re.findall(r"\w+", " ".join(re.findall(r"\b(?:import|from) ([\w., ]+)", Path(args[0]).read_text()))))
    if "torch" not in imported:
        return ()
    return (*_TORCH, *(module for name, module in _FRAMEWORKS.items() if name in imported and find_spec(name)))


@cache
def _server(simulated, modules):
    return Server(command(cuda=simulated), _FIRST_ENVIRONMENT, modules)


def _server_for(args, cuda, env):
    """A server whose fork the program could not tell from a new process, if there is one."""
    modules = _modules_to_preload(args)
    changed = {name for name, _ in environment(env).items() ^ _FIRST_ENVIRONMENT.items()}
    read_on_import = sum((_READ_BY_FRAMEWORK.get(module, ()) for module in modules), _READ_BY_TORCH)
    if not modules or has_gpu() or any(name.startswith(read_on_import) for name in changed):
        return None
    return _server(cuda, modules)


def python(*args, cuda=False, env=None, code=0, timeout=400, fresh=False, **options):
    """Run Python in the test's own folder and check its exit code, unless `code` is None.

    A script that imports torch is forked from a server that has done so already. A test of start-up, of the order of
    imports or of what is left at exit asks for a `fresh` process.
    """
    args = list(map(str, args))
    if not fresh and options.keys() <= {"input", "cwd"} and (server := _server_for(args, cuda, env)):
        done = server.run(args, environment(env), timeout, **options)
    else:
        done = subprocess.run(
            command(*args, cuda=cuda), env=environment(env), capture_output=True, text=True, timeout=timeout, **options
        )
    assert code is None or done.returncode == code, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def torchprobe(*args, **options):
    return python("-m", "torchprobe", *args, **options)


def script(*sources, name="train.py"):
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(textwrap.dedent(source) for source in sources))
    return path


def report(path):
    return json.loads(torchprobe("report", path, "--json").stdout)


def rows(run, table="steps", rank=0):
    files = sorted(Path(run, f"rank{rank}").glob(f"{table}.*.jsonl"))
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def export(capture):
    database = Path(capture).with_suffix(".sqlite")
    if not database.exists():
        nsys = [shutil.which("nsys"), "export", "-t", "sqlite", "-o", database, capture]
        subprocess.run(nsys, check=True, capture_output=True)
    return database


def nvtx_ranges(capture):
    """Every range and mark in an Nsight report, in order of start. A mark's end is None."""
    query = """
        with named as (select *, globalTid >> 24 as process from NVTX_EVENTS)
        select coalesce(e.text, s.value), d.text, e.start, e.end, coalesce(e.int64Value, e.doubleValue), e.color,
               coalesce(c.text, e.category), e.process & 0xFFFFFF
        from named e
        left join StringIds s on s.id = e.textId
        left join named d on d.eventType = 75 and d.domainId = e.domainId and d.process = e.process
        left join named c
            on c.eventType = 33 and c.domainId = e.domainId and c.category = e.category and c.process = e.process
        where e.eventType in (34, 59, 60) order by e.start"""
    with closing(sqlite3.connect(export(capture))) as database:
        return [Range(*row) for row in database.execute(query)]


@contextmanager
def running(*args, cuda=False, env=None, fresh=False, stderr="stderr.txt"):
    """Python in the background, in a session of its own, with its stderr in a file. `fresh` is as for `python`."""
    args = list(map(str, args))
    with open(stderr, "w") as errors, open(os.devnull) as nothing:
        if not fresh and (server := _server_for(args, cuda, env)):
            process = server.start(args, environment(env), ".", [nothing.fileno(), 1, errors.fileno()])
        else:
            process = subprocess.Popen(
                command(*args, cuda=cuda), env=environment(env), stderr=errors, start_new_session=True
            )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def loopback():
    """The variables with which ranks on this machine find each other."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        return {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1]}


@contextmanager
def running_ranks(count, *args, env=None, **options):
    """A list of `running` ranks, much cheaper than torchrun. Rank N's stderr is in `stderrN.txt`."""
    shared = {**loopback(), "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, **(env or {})}
    with ExitStack() as stack:
        yield [
            stack.enter_context(
                running(*args, env={**shared, "RANK": rank, "LOCAL_RANK": rank}, stderr=f"stderr{rank}.txt", **options)
            )
            for rank in range(count)
        ]


def made_once(tmp_path_factory, name, make):
    """A folder that `make(folder)` has filled, once for all of pytest's workers. Treat it as read-only."""
    root = tmp_path_factory.getbasetemp()
    folder = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / name
    with open(f"{folder}.lock", "a+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not os.fstat(lock.fileno()).st_size:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            with pytest.MonkeyPatch.context() as patch:
                patch.chdir(folder)
                make(folder)
            lock.write("made")
    return folder


def wait_until(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return result


def warnings_in(stderr):
    """torchprobe's lines on stderr, other than its summary and its announcements of files."""
    ours = [line.partition("torchprobe: ")[2] for line in stderr.splitlines() if "torchprobe: " in line]
    return [line for line in ours if not _SUMMARY_OR_ANNOUNCEMENT.search(line)]
