"""What `torchprobe run` does with its arguments."""

import json
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from functools import partial

from torchprobe import options
from torchprobe.errors import InputError
from torchprobe.launch.attach import attach
from torchprobe.launch.script import run_as_main
from torchprobe.launch.supervisor import needs_nsys, own_command, supervise
from torchprobe.rundir import ranks
from torchprobe.schedule import IN_CODE


def prepare(
    flags: dict[str, str],
    nsys_args: Sequence[str],
    parents_job: str | None,
    target: str,
    is_module: bool,
    arguments: Sequence[str],
) -> Callable[[], None]:
    """Returns what runs the script, unless the job has to start over under nsys."""
    options.flags.update(flags)
    ranks.inherited_job = ranks.Job(*json.loads(parents_job)) if parents_job else None
    resolved = options.resolve({})[0]
    if not is_module and not os.path.exists(target):
        hint = " Leave out `python`: torchprobe run train.py ARGS" if target.startswith("python") else ""
        if not hint and flags.get("upload") == "on":
            hint = " A folder to upload to needs `=`: --upload=./copies"
        raise InputError(f"there is no script {target!r}.{hint}")
    capture = flags.get("capture") or os.environ.get(f"{options.PREFIX}CAPTURE", "")
    if needs_nsys(resolved) and (resolved.schedules["capture"] or capture.strip().lower() == IN_CODE):
        supervise(own_command(), [word for argument in nsys_args for word in shlex.split(argument)])

    job = ranks.current_job()
    relaunch = [sys.executable, "-m", "torchprobe", "run", f"--job={json.dumps(job)}"]
    relaunch += [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    relaunch += [f"--nsys-arg={argument}" for argument in nsys_args]
    attach(flags, job, relaunch)
    return partial(run_as_main, target, is_module, arguments)
