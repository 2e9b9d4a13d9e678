"""The nsys command line."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from torchprobe.errors import InputError
from torchprobe.log import say
from torchprobe.nsight.delivery import why_no_report
from torchprobe.nsight.scrub import write_scrubbed
from torchprobe.nsight.session import REPORT_STEM, TRIGGER_DOMAIN, TRIGGER_RANGE, raw_report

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
# nsys needs these to load its libraries, and to know what `--gpu-metrics-devices=cuda-visible` means.
_PASSED_VARIABLES = ("LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
_TESTED_YEAR = _FIRST_PROMPT_YEAR = 2026
_TRIAL_SECONDS = 120
_TRIAL = f"""
import sys
sys.path[:] = sys.argv[1:]
from torchprobe.recording.ranges import start_range
start_range({TRIGGER_DOMAIN!r}, {TRIGGER_RANGE!r})()
"""


def find_nsys() -> str:
    if nsys := shutil.which("nsys"):
        return os.path.abspath(nsys)
    raise InputError(f"--capture needs nsys, which is not on PATH. {HOW_TO_INSTALL}")


def version_of(nsys: str) -> str:
    return subprocess.run([nsys, "--version"], capture_output=True, text=True).stdout.strip()


def _year_of(version: str) -> int:
    return max(map(int, re.findall(r"version (\d{4})\.", version)), default=0)


def writes_reports_promptly(nsys: str) -> bool:
    """Since 2026.1 a report can be whole as its window closes. Earlier versions write them all at exit."""
    return _year_of(version_of(nsys)) >= _FIRST_PROMPT_YEAR


def environment_for(folder: Path) -> dict[str, str]:
    """As little as will do, since nsys writes its own environment into each report."""
    passed = {name: os.environ[name] for name in _PASSED_VARIABLES if name in os.environ}
    # Its own TMPDIR also keeps other versions of nsys from emptying this one's capture.
    return {"PATH": os.defpath, "HOME": str(folder), "TMPDIR": str(folder), **passed}


def check_that_it_delivers(nsys: str, folder: Path, prompt_reports: bool) -> None:
    """Try a version other than the tested one on an empty window, so that no job runs to its end for nothing."""
    version = version_of(nsys)
    if _year_of(version) == _TESTED_YEAR:
        return
    folder.mkdir()
    command = [*profile_command(nsys, folder, prompt_reports, ()), sys.executable, "-c", _TRIAL, *sys.path]
    log = folder / "nsys.log"
    with log.open("w") as output, suppress(subprocess.TimeoutExpired):
        subprocess.run(command, stdout=output, stderr=output, env=environment_for(folder), timeout=_TRIAL_SECONDS)
    if not (report := raw_report(folder, 0)):
        raise InputError(
            f"{version or nsys} cannot make a report, so the script was not started: {why_no_report(folder, log)}"
        )
    try:
        write_scrubbed(report, folder / "scrubbed")
    except ValueError:
        say(f"the secrets in reports of {version} cannot be blanked, so they will be kept out of the run directory.")
    shutil.rmtree(folder)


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
