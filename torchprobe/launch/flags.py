"""The flags of `torchprobe run` and of the cell magic, each of which sets one option."""

from collections.abc import Mapping, Sequence

WITH_VALUE = {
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
"""Each flag's placeholder and help text."""

SWITCHES = {
    "trace-stacks": "Record Python stacks in each trace.",
    "trace-shapes": "Record the shapes of operators' inputs in each trace.",
    "ranges": "Add ranges for DataLoader and PyTorch Geometric internals.",
    "upload": "Send finished files to the framework's loggers, or with --upload=URL to that URL.",
    "disable": "Run the script with torchprobe switched off.",
}


def split_leading(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """The flags that `words` begin with, each as `--name=value` if it has a value, and the words after them.

    A switch takes a value only after `=`, or a URL, since the next word is usually the script.
    """
    leading, rest = [], list(words)
    while rest and rest[0].startswith("--"):
        flag = rest.pop(0)
        if flag == "--":
            break
        takes_next = flag[2:] in (*WITH_VALUE, "nsys-arg") or (flag == "--upload" and "://" in "".join(rest[:1]))
        value = rest.pop(0) if takes_next and rest else "on" if flag[2:] in SWITCHES else None
        leading.append(flag if value is None else f"{flag}={value}")
    return leading, rest


def as_words(flags: Mapping[str, str]) -> list[str]:
    """Options by their names in code, as they would be typed."""
    return [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
