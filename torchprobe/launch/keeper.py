"""Runs nsys and delivers its reports. It outlives a job and a supervisor that are killed, and then cleans up."""

import json
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from torchprobe.common.threads import start_thread
from torchprobe.errors import InputError
from torchprobe.launch import nsys, stub
from torchprobe.log import harmless, say
from torchprobe.nsight.delivery import deliver_the_rest, deliver_whole_reports, why_no_report
from torchprobe.nsight.leftovers import NamelessStreams
from torchprobe.nsight.session import Session

_POLL_SECONDS = 0.05
_TRIES_TO_START = 3
"""On a busy machine, nsys now and then loses its own agent before it has started anything."""


def _keep(session: Session, program: str, extra: list[str]) -> None:
    prompt_reports = session.settings["prompt_reports"]
    nsys.check_that_it_delivers(program, session.folder / "trial", prompt_reports)
    profile = nsys.profile_command(program, session.folder, prompt_reports, extra)
    start_thread("hiding nsys's raw files", lambda: _hide_streams_for_ever(session.folder))
    for _ in range(_TRIES_TO_START):
        _run_nsys(session, profile)
        if session.job_file.exists():
            deliver_the_rest(session)
            return
    raise InputError(f"nsys did not start the script: {why_no_report(session.folder, session.log)}")


def _run_nsys(session: Session, profile: list[str]) -> None:
    with session.log.open("w") as log:
        process = subprocess.Popen(
            [*profile, sys.executable, "-IS", stub.__file__],
            stdout=log,
            stderr=log,
            env=nsys.environment_for(session.folder),
        )
    while process.poll() is None:
        with harmless("delivering Nsight reports"):
            deliver_whole_reports(session)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_POLL_SECONDS)


def _hide_streams_for_ever(folder: Path) -> None:
    streams = NamelessStreams(folder)
    while True:
        streams.update()
        time.sleep(_POLL_SECONDS)


def main() -> None:
    """The arguments are the session's folder, the path of nsys, and the user's arguments for it as JSON."""
    # A scheduler may signal every process of the job. nsys inherits the mask, and lives to write the report.
    signal.pthread_sigmask(
        signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
    )
    session = Session(Path(sys.argv[1]))
    try:
        _keep(session, sys.argv[2], json.loads(sys.argv[3]))
    except InputError as error:
        say(str(error))
    finally:
        shutil.rmtree(session.folder, ignore_errors=True)


if __name__ == "__main__":
    main()
