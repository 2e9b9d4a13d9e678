"""The cell magic, in a real Jupyter kernel."""

import time
from pathlib import Path

import pytest
from loops import LIGHTNING_TASK, MODEL, UNEDITED
from support import environment, report, rows

manager = pytest.importorskip("jupyter_client.manager")


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    kernels = manager.KernelManager(transport="ipc", ip=str(folder / "ipc"), connection_file=str(folder / "ports.json"))
    kernels.start_kernel(env=environment({"IPYTHONDIR": folder, "CUDA_VISIBLE_DEVICES": ""}))
    client = kernels.client()
    client.start_channels()
    client.wait_for_ready(200)
    yield client
    client.stop_channels()
    kernels.shutdown_kernel(now=True)


@pytest.fixture
def cell(kernel):
    """Runs a cell. Returns its status, and its outputs by the kind of each."""

    def run(source):
        messages, outputs = [], {}
        reply = kernel.execute_interactive(source, output_hook=messages.append, stop_on_error=False, timeout=300)
        for content in (message["content"] for message in messages):
            texts = {**content.get("data", {}), content.get("name"): content.get("text")}
            for kind, text in {**texts, "traceback": "".join(content.get("traceback", ()))}.items():
                outputs[kind] = outputs.get(kind, "") + (text or "")
        return reply["content"]["status"], outputs

    assert run(f"%cd {Path.cwd()}\n%load_ext torchprobe\n{MODEL}")[0] == "ok"
    return run


def test_each_cell_is_a_run_of_its_own_with_its_report_inline(cell):
    status, outputs = cell(f"%%torchprobe --trace 3  # the fourth step\n{UNEDITED}\nstep + 100")
    assert status == "ok" and "trace-train-3.json" in outputs["text/html"]
    assert outputs["stdout"].startswith("loss") and outputs["text/plain"].endswith("111")
    assert cell(UNEDITED)[1].get("stderr", "") == ""
    assert cell(f"%%torchprobe\n{UNEDITED.replace('12', '7')}")[0] == "ok"
    first, second = sorted(Path("torchprobe-runs").iterdir())
    assert (len(rows(first)), len(rows(second))) == (12, 7)
    assert [len(list(run.glob("rank0/trace-*"))) for run in (first, second)] == [1, 0]
    assert cell("step")[1]["text/plain"] == "6"


def test_the_time_before_a_cell_is_not_its_start_up(cell):
    began = time.time()
    assert cell(f"%%torchprobe --output run\n{UNEDITED}")[0] == "ok"
    found = report("run")
    assert found["job"]["start_us"] / 1e6 >= began and found["wall_seconds"] <= time.time() - began


def test_an_error_fails_the_cell_at_its_line_and_the_report_is_still_shown(cell):
    status, outputs = cell(f"%%torchprobe --output run\n{UNEDITED}raise KeyError(sys._getframe().f_lineno)")
    assert status == "error" and len(rows("run")) == 12 and "<html" in outputs["text/html"].replace("&lt;", "<")
    assert outputs["traceback"].endswith(": 12") and "notebook.py" not in outputs["traceback"]


def test_a_trainer_is_followed_only_inside_the_cell(cell):
    pytest.importorskip("lightning")
    fit = "L.Trainer(max_epochs=1, **QUIET).fit(Task(), make_loader(5))"
    for source in (LIGHTNING_TASK, f"%%torchprobe\n{fit}", fit, f"%%torchprobe\n{UNEDITED}"):
        assert cell(source)[0] == "ok"
    assert [len(rows(run)) for run in sorted(Path("torchprobe-runs").iterdir())] == [5, 12]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--trac 3", "--trace?"),
        ("--trace 9:1", "9:1"),
        ("--trace", "a value"),
        ("--capture 3", "nsys"),
        ("f()", "below"),
    ],
)
def test_a_wrong_flag_is_named_and_the_cell_is_not_run(cell, flags, words):
    status, outputs = cell(f"%%torchprobe {flags}\nprint('ran')")
    assert status == "error" and words in outputs["stderr"] and "stdout" not in outputs
