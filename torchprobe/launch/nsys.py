"""The nsys command line."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from torchprobe.errors import InputError
from torchprobe.nsight.session import REPORT_STEM, TRIGGER_DOMAIN, TRIGGER_RANGE

HOW_TO_INSTALL = (
    "Install Nsight Systems from developer.nvidia.com/nsight-systems, or conda-forge's nsight-compute, "
    "which has it in host/target-linux-x64, and put nsys on PATH."
)

# Each option's spellings, and our value.
_DEFAULTS = {
    ("--trace", "-t"): "cuda,nvtx",
    ("--sample", "-s"): "none",
    ("--cpuctxsw",): "none",
    ("--wait",): "primary",
}
_RESERVED = ("--output", "-o", "--capture-range", "-c", "--capture-range-end", "--nvtx-capture", "-p", "--kill")


def find_nsys() -> str:
    if nsys := shutil.which("nsys"):
        return nsys
    raise InputError(f"--capture needs nsys, which is not on PATH. {HOW_TO_INSTALL}")


def version_of(nsys: str) -> str:
    return subprocess.run([nsys, "--version"], capture_output=True, text=True).stdout.strip()


def writes_reports_promptly(nsys: str) -> bool:
    """Since 2026.1 a report can be whole as its window closes. Earlier versions write them all at exit."""
    return any(int(year) >= 2026 for year in re.findall(r"version (\d{4})\.", version_of(nsys)))


def minimal_environment() -> dict[str, str]:
    """nsys writes its own environment into each report."""
    loader = {"LD_LIBRARY_PATH": path} if (path := os.environ.get("LD_LIBRARY_PATH")) else {}
    return {"PATH": os.defpath, **loader}


def check_arguments(extra: Sequence[str]) -> None:
    if os.environ.get("NVTX_DISABLE"):
        raise InputError("--capture opens its windows through NVTX, and NVTX_DISABLE is set. Unset it.")
    for index, argument in enumerate(extra):
        name, _, value = argument.partition("=")
        value = value or "".join(extra[index + 1 : index + 2])
        if name in _RESERVED:
            raise InputError(f"--nsys-arg {name} is set by torchprobe. Use --capture and --output.")
        if name in ("--trace", "-t") and "nvtx" not in value.split(","):
            raise InputError(f"--nsys-arg {name} has to include nvtx, which opens the windows.")
        if name == "--nvtx-domain-include" and TRIGGER_DOMAIN not in value.split(","):
            raise InputError(f"--nsys-arg {name} has to include {TRIGGER_DOMAIN}, which opens the windows.")


def profile_command(nsys: str, folder: Path, prompt_reports: bool, extra: Sequence[str]) -> list[str]:
    given = {argument.partition("=")[0] for argument in extra}
    return [
        nsys,
        "profile",
        *(f"{names[0]}={value}" for names, value in _DEFAULTS.items() if given.isdisjoint(names)),
        "--capture-range=nvtx",
        f"--nvtx-capture={TRIGGER_RANGE}@{TRIGGER_DOMAIN}",
        "--capture-range-end=repeat" + ":sync" * prompt_reports,
        "--kill=none",
        "--output=" + str(folder / REPORT_STEM).replace("%", "%%"),
        *extra,
    ]
