"""Stands in for a job that runs under nsys: passes on its signals, waits for its reports, and exits as it did.

supervisor -> keeper -> nsys -> stub -> job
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
from typing import NoReturn

from torchprobe.errors import InputError
from torchprobe.launch import nsys, stub
from torchprobe.log import say
from torchprobe.nsight.session import Session, current_session
from torchprobe.options import SESSION_VARIABLE, Options, resolve
from torchprobe.rundir import ranks

# A terminal sends these to a whole process group.
_GROUP_SIGNALS = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGWINCH, signal.SIGCONT, signal.SIGTSTP)
_PROCESS_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU)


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
    os.execve(sys.executable, [sys.executable, "-m", __name__, json.dumps(nsys_args), *own_command()[1:]], os.environ)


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
        self.ignored = [
            number for number in _GROUP_SIGNALS + _PROCESS_SIGNALS if signal.getsignal(number) == signal.SIG_IGN
        ]
        self._stub: socket.socket | None = None
        self._waiting: list[int] = []
        for number in _GROUP_SIGNALS + _PROCESS_SIGNALS:
            signal.signal(number, self._relay)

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


def supervise(command: Sequence[str], nsys_args: Sequence[str]) -> NoReturn:
    program = nsys.find_nsys()
    nsys.check_arguments(nsys_args)
    prompt_reports = nsys.writes_reports_promptly(program)
    files, relay = _inherited_files(), _SignalRelay()
    session = Session.create(prompt_reports)
    # Its own TMPDIR also keeps other versions of nsys from emptying this one's capture.
    nsys_environment = {**nsys.minimal_environment(), "HOME": str(session.folder), "TMPDIR": str(session.folder)}
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"/proc/self/fd/{os.open(session.folder, os.O_RDONLY)}/socket")  # the real path may be too long
    listener.listen()
    profile = nsys.profile_command(program, session.folder, prompt_reports, nsys_args)
    keeper_arguments = [
        str(session.folder),
        json.dumps(nsys_environment),
        *profile,
        sys.executable,
        "-IS",
        stub.__file__,
    ]
    keeper = subprocess.Popen(
        [sys.executable, "-m", "torchprobe.launch.keeper", *keeper_arguments],
        stdin=subprocess.DEVNULL,
        env=os.environ,
        start_new_session=True,
    )
    while not select.select([listener], [], [], 0.1)[0]:
        if keeper.poll() is not None:
            sys.exit(2)

    job = {
        "command": list(command),
        "directory": os.getcwd(),
        "environment": dict(os.environ),
        "nsys_environment": nsys_environment,
        "session_variable": SESSION_VARIABLE,
        "files": files,
        "ignored_signals": relay.ignored,
        "group_signals": _GROUP_SIGNALS,
    }
    connection = listener.accept()[0]
    socket.send_fds(connection, [b"."], files)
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
        os.kill(os.getpid(), -status)
    sys.exit(status)


if __name__ == "__main__":
    try:
        supervise([sys.executable, *sys.argv[2:]], json.loads(sys.argv[1]))
    except InputError as error:
        say(str(error))
        sys.exit(2)
