"""The program that nsys starts. It starts the real job, with the environment, files and arguments that nsys never saw.

It runs as a bare script in the session's folder, so it uses the standard library only.
"""

import fcntl
import json
import os
import re
import resource
import signal
import socket
import subprocess
import threading
import time
from contextlib import suppress
from typing import Any

MAX_FILES = 250
_SEARCH_PATHS = ("LD_PRELOAD", "LD_LIBRARY_PATH")
_BROADCAST_SECONDS = 0.2


def _job_environment(job: dict[str, Any]) -> dict[str, str]:
    environment: dict[str, str] = {**job["environment"], job["session_variable"]: os.getcwd()}
    for name, value in os.environ.items():
        if value != job["nsys_environment"].get(name) and name != "LC_CTYPE":  # Python itself sets LC_CTYPE
            parts = [*value.split(":"), *environment.get(name, "").split(":")]
            environment[name] = ":".join(dict.fromkeys(filter(None, parts))) if name in _SEARCH_PATHS else value
    return environment


def _restore_settings(job: dict[str, Any]) -> None:
    """Undo what nsys has changed, such as the umask, which it sets to 0."""
    os.umask(job["umask"])
    for number, limits in job["limits"]:
        resource.setrlimit(number, limits)
    with suppress(OSError):  # the scheduler may have taken cores away or lowered our priority since
        os.sched_setaffinity(0, job["cpus"])
        os.setpriority(os.PRIO_PROCESS, 0, job["niceness"])
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_IGN if number in job["ignored_signals"] else signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, job["blocked_signals"])


def _become(job: dict[str, Any], files: list[int]) -> None:
    os.setpgid(0, 0)
    environment = _job_environment(job)
    before = {name: was for name, value in environment.items() if (was := job["environment"].get(name)) != value}
    with open("job.json", "w") as file:
        json.dump({"pid": os.getpid(), "before": before}, file)
    out_of_the_way = [fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, max(job["files"]) + 1) for file in files]
    for file, number in zip(out_of_the_way, job["files"], strict=True):
        os.dup2(file, number)
    _restore_settings(job)
    os.chdir(job["directory"])
    os.execve(job["command"][0], job["command"], environment)


class _Witness:
    """An idle sibling of the job. Only a signal to every process reaches it, and that one the job has had too.

    It is not Python, so that no `pkill` meant for the job finds it. It inherits our mask, so its signals stay pending.
    """

    def __init__(self) -> None:
        self._heard = 0
        self._start()

    def _start(self) -> None:
        self._process = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, env={})

    def heard(self, number: int) -> bool:
        """True once for each time."""
        # If it is lost, signals may arrive twice, which is better than not at all.
        with suppress(OSError, IndexError), open(f"/proc/{self._process.pid}/status") as status:
            if pending := int(re.findall(r"ShdPnd:\s*(\w+)", status.read())[0], 16):
                self._heard |= pending
                self._process.kill()
                self._process.communicate()
                self._start()
        bit = self._heard & (1 << (number - 1))
        self._heard ^= bit
        return bool(bit)


def _relay_signals(supervisor: socket.socket, job_pid: int, group_signals: list[int], witness: _Witness) -> None:
    """The job ends if the supervisor does."""
    with suppress(OSError):
        while numbers := supervisor.recv(256):
            time.sleep(_BROADCAST_SECONDS)  # a scheduler signals the processes one by one
            for number in numbers:
                with suppress(ProcessLookupError):
                    if not witness.heard(number):
                        (os.killpg if number in group_signals else os.kill)(job_pid, number)
    os.killpg(job_pid, signal.SIGKILL)


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # signals are for the job
    supervisor = socket.socket(socket.AF_UNIX)
    supervisor.connect("socket")
    files = socket.recv_fds(supervisor, 1, MAX_FILES)[1]
    for file in files:
        os.set_inheritable(file, False)
    job = json.loads(supervisor.makefile().readline())
    witness = _Witness()
    pid = os.fork()
    if not pid:
        _become(job, files)
    for file in files:
        os.close(file)
    threading.Thread(target=_relay_signals, args=(supervisor, pid, job["group_signals"], witness), daemon=True).start()
    with suppress(OSError):
        supervisor.sendall(b"\n")
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with suppress(OSError):
        supervisor.sendall(b"%d\n" % status)


if __name__ == "__main__":
    main()
