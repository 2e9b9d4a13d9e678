"""`torchprobe doctor`: what works on this machine, and how to mend the rest."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import torch

from torchprobe.common.version import __version__
from torchprobe.launch.nsys import HOW_TO_INSTALL, version_of, writes_reports_promptly
from torchprobe.options import PREFIX

OK, ABSENT, FAILED = "ok", "--", "FAIL"
Check = tuple[str, str, str]

_ONE_STEP = """
import torch, torchprobe as tp
with tp.step(), tp.span("forward"):
    torch.ones(8, device="cuda" if torch.cuda.is_available() else "cpu").sum()
"""


def _versions() -> Iterator[Check]:
    found = [f"torchprobe {__version__}", f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    for package in ("nvtx", "lightning", "pytorch-lightning", "transformers"):
        found += [f"{package} {installed.version}" for installed in metadata.distributions(name=package)][:1]
    yield OK, "versions", ", ".join(found)


def _gpu() -> Iterator[Check]:
    if not torch.cuda.is_available():
        mend = "Check nvidia-smi and CUDA_VISIBLE_DEVICES." if torch.version.cuda else "Install a CUDA build of torch."
        yield ABSENT, "GPU", f"none, so there is no device timing or memory watching. {mend}"
        return
    properties = torch.cuda.get_device_properties(0)
    yield OK, "GPU", f"{torch.cuda.device_count()} x {properties.name}, {properties.total_memory / 2**30:.0f} GiB"
    backend = torch.cuda.get_allocator_backend()
    # torch reads only the first of these that is set.
    set_variables = [name for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF") if name in os.environ]
    if backend != "native":
        yield FAILED, "allocator", f"{backend} has no snapshots. Take `backend:` out of {' and '.join(set_variables)}."
    elif len(set_variables) > 1:
        yield ABSENT, "allocator", "{1} is ignored, because {0} is set. Put all settings in one.".format(*set_variables)
    else:
        yield OK, "allocator", backend

    from torchprobe.listeners import nvml

    try:
        yield OK, "NVML", ", ".join(nvml.read_figures(nvml.find_gpu(str(properties.uuid))))
    except nvml.NvmlError as error:
        yield ABSENT, "NVML", f"{error}. In a container, add `utility` to NVIDIA_DRIVER_CAPABILITIES."


def _nsys() -> Iterator[Check]:
    nsys = shutil.which("nsys")
    if not nsys:
        yield ABSENT, "nsys", f"not on PATH, so --capture is unavailable. {HOW_TO_INSTALL}"
        return
    late = "" if writes_reports_promptly(nsys) else ". Its reports appear at exit; from 2026.1, as each window closes"
    yield OK, "nsys", version_of(nsys) + late
    with tempfile.TemporaryDirectory() as scratch:
        yield _one_step_capture(Path(scratch))


def _one_step_capture(folder: Path) -> Check:
    from torchprobe.analysis.gpu.summary import analyse_capture

    (folder / "one_step.py").write_text(_ONE_STEP)
    command = [sys.executable, "-m", "torchprobe", "run", "--capture=0", "--output=run", "one_step.py"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(PREFIX)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    reports = list(folder.glob("run/rank*/*.nsys-rep"))
    if not reports:
        said = [line for line in done.stderr.splitlines() if "nsys" in line or "NVTX" in line] or [done.stderr[-300:]]
        return FAILED, "capture", f"no report. {said[0].removeprefix('torchprobe: ')}"
    steps = [found for found in analyse_capture(reports[0])["ranges"] if found["name"] == "step"]
    if not steps:
        return FAILED, "capture", "the report has no ranges, so this nsys is too old for the nvtx package. Upgrade it."
    if torch.cuda.is_available() and not steps[0]["kernels"]:
        return FAILED, "capture", "the report has no kernels. Install an nsys at least as new as the CUDA driver."
    return OK, "capture", f"one step came back in a real report, with {steps[0]['kernels']} kernels"


def doctor() -> int:
    """1 if something is broken. What is merely absent is no failure."""
    failed = False
    for checks in (_versions, _gpu, _nsys):
        for status, name, detail in checks():
            print(f"{status:<5}{name:<10}{detail}", flush=True)
            failed |= status == FAILED
    return int(failed)
