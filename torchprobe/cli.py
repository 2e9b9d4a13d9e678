"""The command line. Each command imports what it needs when it runs, and only `doctor` imports torch."""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from torchprobe.common.version import __version__
from torchprobe.errors import InputError, OptionError

_PATH = click.Path(path_type=Path)
_VALUE_FLAGS = {
    "output": ("DIR", "The run directory. [default: a new one under torchprobe-runs/]"),
    "capture": ("SCHEDULE", "Nsight Systems windows, such as 10:13. Starts nsys."),
    "trace": ("SCHEDULE", "torch.profiler windows."),
    "snapshot": ("SCHEDULE", "Memory snapshots."),
    "stats": ("SCHEDULE", "Device statistics. [default: every 50]"),
    "inspect": ("SCHEDULE", "The steps that pay for lines and allocation stacks. [default: within 1% of the time]"),
    "hang-after": ("SECONDS", "Record a hang after this long with no progress, or never. [default: 60 or more]"),
    "memory": ("on|off", "Out-of-memory watching. [default: on]"),
    "ranks": ("RANKS", "The ranks that capture, trace and snapshot, such as 0,8. [default: all]"),
    "peak-flops": ("N", "The GPU's peak FLOP/s, for MFU."),
}
_SWITCH_FLAGS = {
    "trace-stacks": "Record Python stacks in each trace.",
    "trace-shapes": "Record the shapes of operators' inputs in each trace.",
    "ranges": "Add ranges for DataLoader and PyTorch Geometric internals.",
    "upload": "Send finished files to the framework's loggers, or with --upload=URL to that URL.",
    "disable": "Run the script with torchprobe switched off.",
}


class _RunCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """As for `python`, our options end at the script or at -m. A switch takes a URL, or a value after `=`."""
        ours, rest = [], list(args)
        while rest and rest[0].startswith("--"):
            flag = rest.pop(0)
            if flag == "--":
                break
            takes_next = "=" not in flag and flag[2:] in (*_VALUE_FLAGS, "nsys-arg", "job")
            takes_next |= flag == "--upload" and bool(rest) and "://" in rest[0]
            value = rest.pop(0) if takes_next and rest else "on" if flag[2:] in _SWITCH_FLAGS else None
            ours.append(flag if value is None else f"{flag}={value}")
        if rest and rest[0].startswith("-m"):
            ours.append("-m")
            rest[:1] = [rest[0][2:]] if rest[0][2:] else []
        elif rest and rest[0].startswith("-"):
            ours.append(rest.pop(0))
        return super().parse_args(ctx, [*ours, "--", *rest])


def _probe_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    flags = _VALUE_FLAGS | {name: ("", text) for name, text in _SWITCH_FLAGS.items()}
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
@click.option("--job", hidden=True)
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module.")
@click.argument("script")
@click.argument("args", nargs=-1)
def run(
    script: str, args: tuple[str, ...], is_module: bool, nsys_args: tuple[str, ...], job: str | None, **flags: str
) -> Callable[[], None]:
    """Run a training script, unedited, with a Probe attached."""
    from torchprobe.launch import command

    given = {name: value for name, value in flags.items() if value is not None}
    return command.prepare(given, nsys_args, job, script, is_module, [*click.get_current_context().obj, *args])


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
        click.echo("torchprobe: " + " ".join(message.splitlines()), err=True)
        sys.exit(2)
    except click.Abort:
        sys.exit(130)
    # The script runs outside click, which would turn its exceptions into messages.
    sys.exit(result() if callable(result) else result)
