"""What `torchprobe run` does with its arguments."""

import json
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from functools import partial

from torchprobe import options
from torchprobe.errors import InputError
from torchprobe.launch import launchers
from torchprobe.launch.attach import attach
from torchprobe.launch.flags import as_words
from torchprobe.launch.script import Program, run_as_main
from torchprobe.launch.supervisor import needs_nsys, own_command, supervise
from torchprobe.nsight.leftovers import remove_leftovers
from torchprobe.rundir import ranks
from torchprobe.schedule import IN_CODE


def prepare(
    program: Program, flags: dict[str, str], nsys_args: Sequence[str], parents_job: str | None
) -> Callable[[], None]:
    """Returns what runs the script, unless a launcher or nsys has to start it.

    `parents_job` is given to a rank that the script itself has started as a new program.
    """
    options.flags.update(flags)
    ranks.inherited_job = ranks.Job(*json.loads(parents_job)) if parents_job else None
    resolved = options.resolve({})[0]
    run_flags = [*as_words(flags), *(f"--nsys-arg={argument}" for argument in nsys_args)]
    environment = dict(os.environ)  # a launcher's package may change it as it is imported
    if command := launchers.command_in_place_of(program, run_flags):
        os.execve(command[0], command, environment)
    if not program.switch:
        program = program._replace(target=_find_script(program.target, flags))
    remove_leftovers()
    capture = flags.get("capture") or os.environ.get(f"{options.PREFIX}CAPTURE", "")
    if needs_nsys(resolved) and (resolved.schedules["capture"] or capture.strip().lower() == IN_CODE):
        supervise(own_command(), [word for argument in nsys_args for word in shlex.split(argument)])

    job = ranks.current_job()
    attach(flags, job, [sys.executable, "-m", "torchprobe", "run", f"--job={json.dumps(job)}", *run_flags])
    return partial(run_as_main, program)


def _find_script(target: str, flags: dict[str, str]) -> str:
    if flags.get("upload") == "on" and not os.path.exists(target) and not target.endswith(".py"):
        raise InputError(f"there is no script {target!r}. A folder to upload to needs `=`: --upload=./copies")
    return launchers.find_script(target)
