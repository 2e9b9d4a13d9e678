import compileall
import os
import shutil

import pytest
from hypothesis import HealthCheck, settings
from support import ROOT, has_gpu, lacking

pytest.register_assert_rewrite("differential")

settings.register_profile(
    "seeded",
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 100)),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_sessionstart():
    """Where Python is told to write no bytecode, each of the tests' processes would compile the package again."""
    for folder in ("torchprobe", "adapters"):
        compileall.compile_dir(ROOT / folder, quiet=2)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pytest_runtest_setup(item):
    marks = {mark.name for mark in item.iter_markers()}
    if "nsys" in marks and not shutil.which("nsys"):
        lacking("nsys on PATH")
    if "gpu" in marks and not has_gpu():
        pytest.skip("needs a real GPU")
    if "simulator" in marks and has_gpu():
        pytest.skip("reads the simulator, and this machine has a real GPU")
    if marks & {"cuda", "simulator"} and not has_gpu():
        import torch

        if not (torch.version.cuda or "").startswith("13."):
            pytest.skip("the simulator needs a CUDA 13 build of torch")
        if not shutil.which("g++"):
            lacking("g++ to build the simulator")


@pytest.fixture(autouse=True)
def nothing_left_running():
    yield
    from torchprobe.log import forget_warnings
    from torchprobe.recording.state import now

    left = list(now.probes)
    for probe in reversed(left):
        probe.close(quietly=True)
    forget_warnings()
    assert not left and not now.windows


@pytest.fixture
def warnings(caplog):
    """What torchprobe has warned of so far."""
    return lambda: [record.getMessage() for record in caplog.records if record.name == "torchprobe"]
