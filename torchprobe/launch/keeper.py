"""Runs nsys, and delivers the last reports after it exits. It outlives a job and a supervisor that are killed."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from torchprobe.log import say
from torchprobe.nsight.session import Session


def main() -> None:
    # A scheduler may signal every process of the job. nsys inherits the mask, and lives to write the report.
    signal.pthread_sigmask(
        signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
    )
    session, environment = Session(Path(sys.argv[1])), json.loads(sys.argv[2])
    try:
        with session.log.open("w") as log:
            subprocess.run(sys.argv[3:], stdout=log, stderr=log, env=environment, cwd=session.folder)
        if (session.folder / "job.json").exists():
            session.finish()
        else:
            say(f"nsys did not start the script: {session.why_no_report()}")
    finally:
        shutil.rmtree(session.folder, ignore_errors=True)


if __name__ == "__main__":
    main()
