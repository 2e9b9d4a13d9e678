"""Starts a test's Python program by forking a process that has imported torch already, which saves seconds each time.

That server never imports torchprobe, so each program imports it afresh.
"""

import atexit
import gc
import importlib.machinery
import json
import marshal
import multiprocessing.process
import os
import re
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib.util import MAGIC_NUMBER

MAX_REQUEST_BYTES = 1 << 20
PYC_HEADER_BYTES = 16
# torch's bindings take what `gc.freeze` keeps at exit for a leak.
_FROZEN_OBJECTS_REPORTED = re.compile(r"^nanobind: leaked .*?^See https://nanobind\S*\.html", re.DOTALL | re.MULTILINE)

# This is the one frame that lies under the program's own. It takes itself out of the program's traceback.
_SERVE = """
__import__("sys").path[0] = {folder!r}
try:
    __import__("fork_server").serve()()
except BaseException as error:
    error.__traceback__ = error.__traceback__.tb_next
    raise
"""


class Server:
    """The test's handle on a server, which exits when the test's process does."""

    def __init__(self, python, environment, modules):
        self._environment = environment
        self._requests, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        # Only compiled code can have a file name that marks its frame as the interpreter's own, and not the user's.
        code = compile(_SERVE.format(folder=os.path.dirname(__file__)), "<frozen runpy>", "exec")
        with theirs, tempfile.TemporaryFile(buffering=0) as compiled:
            compiled.write(MAGIC_NUMBER.ljust(PYC_HEADER_BYTES, b"\0") + marshal.dumps(code))
            self._process = subprocess.Popen(
                [*python, f"/proc/self/fd/{compiled.fileno()}", *modules],
                env=environment,
                cwd="/",
                stdin=theirs,
                stdout=subprocess.DEVNULL,
                pass_fds=[compiled.fileno()],
            )
        atexit.register(self._stop)

    def start(self, arguments, environment, directory, streams):
        """Start `python ARGUMENTS` in a session of its own, with three descriptors as its standard streams."""
        replies, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        request = {
            "arguments": arguments,
            # Only the difference is sent, because the simulator and the imports have set variables in the server.
            "changed": dict(environment.items() - self._environment.items()),
            "unset": list(self._environment.keys() - environment.keys()),
            "directory": os.path.abspath(directory),
        }
        with theirs:
            socket.send_fds(self._requests, [json.dumps(request).encode()], [*streams, theirs.fileno()])
        return Forked(arguments, replies)

    def run(self, arguments, environment, timeout, input="", cwd="."):
        """As `subprocess.run` with `capture_output` and `text`."""
        (stdin, feed), (output, stdout), (errors, stderr) = os.pipe(), os.pipe(), os.pipe()
        process = self.start(arguments, environment, cwd, [stdin, stdout, stderr])
        for theirs in (stdin, stdout, stderr):
            os.close(theirs)
        with ThreadPoolExecutor(3) as threads:
            threads.submit(_write_all, feed, input)
            texts = [threads.submit(_read_all, stream) for stream in (output, errors)]
            try:
                return subprocess.CompletedProcess(arguments, process.wait(timeout), *(t.result() for t in texts))
            except BaseException:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                raise

    def _stop(self):
        self._process.kill()
        self._process.wait()


def _write_all(descriptor, text):
    with open(descriptor, "w") as stream:
        stream.write(text)


def _read_all(descriptor):
    with open(descriptor) as stream:
        return _FROZEN_OBJECTS_REPORTED.sub("", stream.read())


class Forked:
    """A running program, with the parts of `subprocess.Popen` that signal it and wait for it."""

    def __init__(self, arguments, replies):
        self.args, self.returncode, self._replies = arguments, None, replies
        self.pid = int(replies.recv(32))

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._replies], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._replies:
                self.returncode = int(self._replies.recv(32))
        return self.returncode

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def serve():
    """Returns only in a program's process, with the function that runs the program."""
    atexit.register(gc.freeze)  # it runs last, and spares the dying interpreter several collections of all of torch
    os.close(int(os.path.basename(sys.argv[0])))
    for module in sys.argv[1:]:
        importlib.import_module(module)
    requests = socket.socket(fileno=os.dup(0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        request, descriptors, _, _ = socket.recv_fds(requests, MAX_REQUEST_BYTES, 4)
        if not request:
            os._exit(0)
        if not os.fork():
            requests.close()
            _fork_and_report(descriptors)
            return _become(**json.loads(request))
        for descriptor in descriptors:
            os.close(descriptor)


def _fork_and_report(descriptors):
    """Returns in the child. The parent stays only to send the child's exit code to the test."""
    *streams, replies = descriptors
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if pid := os.fork():
        for stream in streams:
            os.close(stream)
        with suppress(OSError):
            os.write(replies, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    os.setsid()
    os.write(replies, b"%d" % os.getpid())
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    for descriptor in descriptors:
        os.close(descriptor)


def _become(arguments, changed, unset, directory):
    os.chdir(directory)
    for name in unset:
        os.environ.pop(name, None)
    os.environ.update(changed)
    multiprocessing.process.ORIGINAL_DIR, tempfile.tempdir = directory, None
    sys.modules["torch"].default_generator.seed()
    sys.modules["numpy"].random.seed()
    sys.orig_argv = [sys.executable, *arguments]
    main = vars(sys.modules["__main__"])
    if arguments[0] == "-m":
        sys.argv, sys.path[0] = ["-m", *arguments[2:]], directory
        return partial(runpy._run_module_as_main, arguments[1])
    path = os.path.abspath(arguments[0])
    sys.argv, sys.path[0] = arguments, os.path.dirname(os.path.realpath(path))
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    main.update(__file__=path, __loader__=loader, __cached__=None)
    return partial(exec, compile(loader.get_data(path), path, "exec", dont_inherit=True), main)
