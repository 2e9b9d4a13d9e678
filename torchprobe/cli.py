"""The command line. Each command imports what it needs when it runs, and only `doctor` imports torch."""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from torchprobe.common.version import __version__
from torchprobe.errors import InputError, OptionError
from torchprobe.launch.flags import SWITCHES, WITH_VALUE, split_leading
from torchprobe.log import say

_PATH = click.Path(path_type=Path)


class _RunCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """As for `python`, our options end at the script or at -m."""
        ours, rest = split_leading(args)
        if rest and rest[0].startswith("-m"):
            ours.append("-m")
            rest[:1] = [rest[0][2:]] if rest[0][2:] else []
        elif rest and rest[0].startswith("-"):
            ours.append(rest.pop(0))
        return super().parse_args(ctx, [*ours, "--", *rest])


def _probe_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    flags = WITH_VALUE | {name: ("", text) for name, text in SWITCHES.items()}
    for name, (metavar, text) in reversed(flags.items()):
        command = click.option(f"--{name}", metavar=metavar, help=text)(command)
    return command


class _Commands(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """DeepSpeed and `torch.distributed.launch` put a flag for the script before all other arguments."""
        for_the_script = args[:1] if args and re.match(r"--local[-_]rank=", args[0]) else []
        ctx.obj = for_the_script
        return super().parse_args(ctx, args[len(for_the_script) :])


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]}, invoke_without_command=True)
@click.version_option(__version__)
@click.pass_context
def cli(context: click.Context) -> None:
    """Profiling for PyTorch that can stay switched on."""
    if not context.invoked_subcommand:
        click.echo(context.get_help())


@cli.command(cls=_RunCommand)
@_probe_flags
@click.option("--nsys-arg", "nsys_args", metavar="ARG", multiple=True, help="An argument for `nsys profile`.")
@click.option("--job", "parents_job", hidden=True)
@click.option("--code", "is_code", is_flag=True, hidden=True)
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module.")
@click.argument("script")
@click.argument("args", nargs=-1)
def run(
    script: str,
    args: tuple[str, ...],
    is_module: bool,
    is_code: bool,
    nsys_args: tuple[str, ...],
    parents_job: str | None,
    **flags: str,
) -> Callable[[], None]:
    """Run a training script, unedited, with a Probe attached.

    In place of SCRIPT you may put your usual command: python, torchrun, accelerate launch or deepspeed, with all of its
    arguments. Each rank then gets a Probe.
    """
    from torchprobe.launch import command
    from torchprobe.launch.script import CODE, MODULE, Program

    switch = MODULE if is_module else CODE if is_code else None
    program = Program(switch, script, [*click.get_current_context().obj, *args])
    given = {name: value for name, value in flags.items() if value is not None}
    return command.prepare(program, given, nsys_args, parents_job)


@cli.command(hidden=True)
@click.option("--nsys-arg", "nsys_args", multiple=True)
@click.argument("command", nargs=-1)
def supervise(nsys_args: tuple[str, ...], command: tuple[str, ...]) -> None:
    """Run COMMAND under nsys. A script that calls `relaunch_under_nsys` becomes this."""
    from torchprobe.launch import supervisor

    supervisor.supervise(command, nsys_args)


@cli.command()
@click.argument("run_dir", metavar="[RUN]", type=_PATH, required=False)
@click.option("--watch", is_flag=True, help="Keep it up to date until the job ends.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def status(run_dir: Path | None, watch: bool, as_json: bool) -> int:
    """Say what each rank of a run is doing now.

    Without RUN, the newest run in torchprobe-runs/ is taken. It exits with 0 if the job is running or has finished,
    3 if it hangs, 4 if it crashed and 5 if it was killed.
    """
    from torchprobe.report.status import show_status

    return show_status(run_dir, watch, as_json)


@cli.command()
@click.argument("path", type=_PATH, required=False)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--html", type=_PATH, metavar="FILE", help="Also write one offline HTML file.")
def report(path: Path | None, as_json: bool, html: Path | None) -> None:
    """Explain a run, a memory snapshot, a capture, a trace or a hang.

    PATH is a run directory, a memory snapshot, an Nsight report or its SQLite export, a torch.profiler trace or a
    folder of them, or NCCL's flight-recorder dumps. Without it, the newest run in torchprobe-runs/ is taken.
    """
    from torchprobe.report import commands

    commands.report(path, as_json, html)


@cli.command()
@click.argument("before", type=_PATH)
@click.argument("after", type=_PATH)
@click.option("--threshold", type=click.FloatRange(0), default=10, show_default=True, help="Percent that may be lost.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def compare(before: Path, after: Path, threshold: float, as_json: bool) -> int:
    """Say what changed between two runs, snapshots, captures or traces.

    It exits with 1 on a regression.
    """
    from torchprobe.report import commands

    return int(commands.compare(before, after, threshold, as_json))


@cli.command()
@click.argument("run_dir", type=_PATH)
@click.option("--capture", is_flag=True, help="An Nsight window. [default, if the run has nsys attached]")
@click.option("--trace", is_flag=True, help="A torch.profiler window. [default otherwise]")
@click.option("--snapshot", is_flag=True, help="A memory snapshot.")
@click.option("--steps", type=click.IntRange(1), default=3, show_default=True, help="The window's length.")
@click.option("--at", type=click.IntRange(0), metavar="STEP", help="Its first step. [default: a few seconds ahead]")
def trigger(run_dir: Path, steps: int, at: int | None, **kinds: bool) -> None:
    """Ask a live run for a window or a snapshot."""
    from torchprobe.launch.trigger import trigger

    click.echo(trigger(run_dir, [kind for kind, wanted in kinds.items() if wanted], steps, at))


@cli.command()
def doctor() -> int:
    """Check what works on this machine, and say how to mend the rest."""
    from torchprobe.launch.doctor import doctor

    return doctor()


def main() -> None:
    try:
        result = cli.main(prog_name="torchprobe", standalone_mode=False)
    except (click.ClickException, InputError, OptionError, OSError) as error:
        message = error.format_message() if isinstance(error, click.ClickException) else str(error)
        say(" ".join(message.splitlines()))
        sys.exit(2)
    except click.Abort:
        sys.exit(130)
    # The script runs outside click, which would turn its exceptions into messages.
    sys.exit(result() if callable(result) else result)
