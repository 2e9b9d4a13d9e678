"""Stands in for a job that runs under nsys: passes on its signals, waits for its reports, and exits as it did.

The supervisor starts the keeper, which starts nsys, which starts the stub, which starts the job.
"""

import json
import multiprocessing
import os
import resource
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

from torchprobe.errors import InputError
from torchprobe.launch import nsys, stub
from torchprobe.nsight.leftovers import make_private_folder
from torchprobe.nsight.session import Session, current_session
from torchprobe.options import SESSION_VARIABLE, Options, resolve
from torchprobe.rundir import ranks

# A terminal sends these to a whole process group.
_GROUP_SIGNALS = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGWINCH, signal.SIGCONT, signal.SIGTSTP)
_PROCESS_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU)
_STANDARD_STREAMS = (0, 1, 2)


def needs_nsys(options: Options) -> bool:
    """Whether this process should hand its work to a copy of itself under an nsys of its own."""
    session = current_session()
    if session and session.job["pid"] == os.getpid():
        return False
    if "NSYS_PROFILING_SESSION_ID" in os.environ or options.disable:  # the user's own nsys must not be nested
        return False
    rank = ranks.rank_from_environment()
    return rank is None or options.selects(rank[0])


def relaunch_under_nsys(*nsys_args: str) -> None:
    """Restart this script under nsys, so that its `capture` windows leave reports. Call it first thing in the script.

    It returns at once in the restarted script, on ranks outside TORCHPROBE_RANKS, and under an nsys of the user's.
    """
    if not needs_nsys(resolve({})[0]) or multiprocessing.current_process().name != "MainProcess":
        return
    if not getattr(sys.modules["__main__"], "__file__", None):
        raise InputError("relaunch_under_nsys() needs a script to restart, and this is an interactive session.")
    nsys.find_nsys()
    nsys.check_arguments(nsys_args)
    sys.stdout.flush()
    sys.stderr.flush()
    # Replacing the process lets go of all that the script has loaded so far.
    supervisor = [sys.executable, "-m", "torchprobe", "supervise", *(f"--nsys-arg={word}" for word in nsys_args)]
    os.execve(sys.executable, [*supervisor, "--", *own_command()], os.environ)


def own_command() -> list[str]:
    return [sys.executable, *sys.orig_argv[1:]]


def _inherited_files() -> list[int]:
    files = []
    for number in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # the listing's own descriptor is closed by now
            files += [number] * os.get_inheritable(number)
    return files[: stub.MAX_FILES]


class _SignalRelay:
    def __init__(self) -> None:
        self._stub: socket.socket | None = None
        self._waiting: list[int] = []
        for number in _GROUP_SIGNALS + _PROCESS_SIGNALS:
            signal.signal(number, self._relay)
        # What the job has blocked waits in the job, not here.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _GROUP_SIGNALS + _PROCESS_SIGNALS)

    def send_through(self, connection: socket.socket | None) -> None:
        self._stub = connection
        while connection and self._waiting:
            self._relay(self._waiting.pop(0), None)

    def _relay(self, number: int, frame: object) -> None:
        if not self._stub:
            self._waiting.append(number)
            return
        with suppress(OSError):
            self._stub.send(bytes([number]))
        if number == signal.SIGTSTP:
            os.kill(os.getpid(), signal.SIGSTOP)


def _inherited_state() -> dict[str, Any]:
    """All that the job would have inherited from this process. nsys changes some of it, and the stub puts it back."""
    umask = os.umask(0)
    os.umask(umask)
    limits = {number for name, number in vars(resource).items() if name.startswith("RLIMIT_")}
    return {
        "directory": os.getcwd(),
        "environment": dict(os.environ),
        "files": _inherited_files(),
        "ignored_signals": [number for number in signal.valid_signals() if signal.getsignal(number) == signal.SIG_IGN],
        "blocked_signals": list(signal.pthread_sigmask(signal.SIG_BLOCK, ())),
        "umask": umask,
        "limits": [(number, resource.getrlimit(number)) for number in limits],
        "niceness": os.getpriority(os.PRIO_PROCESS, 0),
        "cpus": list(os.sched_getaffinity(0)),
    }


def _fill_closed_streams() -> None:
    """A file that we or nsys open would take a closed stream's number, and the job would print into it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) in _STANDARD_STREAMS:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def supervise(command: Sequence[str], nsys_args: Sequence[str]) -> NoReturn:
    program = nsys.find_nsys()
    nsys.check_arguments(nsys_args)
    _fill_closed_streams()
    job = {**_inherited_state(), "command": list(command), "group_signals": _GROUP_SIGNALS}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, no process of ours can wait for its child
    prompt_reports = nsys.writes_reports_promptly(program)
    relay = _SignalRelay()
    folder, lock = make_private_folder()
    Session(folder).begin(prompt_reports)
    job.update(nsys_environment=nsys.environment_for(folder), session_variable=SESSION_VARIABLE)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"/proc/self/fd/{os.open(folder, os.O_RDONLY)}/socket")  # the real path may be too long
    listener.listen()
    keeper = subprocess.Popen(
        [sys.executable, "-m", "torchprobe.launch.keeper", folder, program, json.dumps(nsys_args)],
        stdin=subprocess.DEVNULL,
        cwd=folder,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        pass_fds=[lock],
        start_new_session=True,
    )
    while not select.select([listener], [], [], 0.1)[0]:
        if keeper.poll() is not None:
            sys.exit(2)

    with listener:  # no later try may wait for it
        connection = listener.accept()[0]
    socket.send_fds(connection, [b"."], job["files"])
    connection.sendall(json.dumps(job).encode() + b"\n")
    replies = connection.makefile()
    replies.readline()  # the job has started
    relay.send_through(connection)
    status = int(replies.readline() or -signal.SIGKILL)
    relay.send_through(None)
    keeper.wait()
    _exit_like(status)


def _exit_like(status: int) -> NoReturn:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the job has left its own core
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
    sys.exit(status)
