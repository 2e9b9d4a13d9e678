"""Whatever fails on our side, training ends with the same loss and exit code, and there is one warning."""

import re

import pytest
from loops import MODEL, every_loop
from support import python, rows, script, warnings_in

SAME_LOSS_THEN_EXIT = """
import contextlib
options = dict(output="run", stats="every 2", trace="7")
def fault(): pass
def at_step_five(): pass
{fault}
expected = train(None)
def during(step):
    if step == 5: at_step_five()
fault()
assert train(options) == expected
sys.exit(42)
"""
RAISE = "def misbehave(*_): raise ValueError('broken')\n"
LISTENER = "options['listeners'] = [type('Mine', (tp.Listener,), dict(on_step_end=misbehave, on_close=misbehave))()]"
LOGGER = "options['logger'] = type('Mine', (), dict(log_metrics=misbehave))()"

FAULTS = {
    "full disk": (
        "import resource\ndef at_step_five(): resource.setrlimit(resource.RLIMIT_FSIZE, (0, -1))",
        "is the disk full|File too large",
    ),
    "unwritable folder": ("open('file', 'w'); options['output'] = 'file/run'", "Not a directory"),
    "vanished folder": (
        "import shutil\ndef at_step_five(): shutil.rmtree('run'), time.sleep(1.5)",
        "No such file",
    ),
    "listener raises": (RAISE + LISTENER, "listener Mine"),
    "logger raises": (RAISE + LOGGER, "sending to Mine"),
    "predicate raises": (RAISE + "options['trace'] = misbehave", "predicate"),
    "missing private API": ("def fault(): del torch._C._autograd._profiler_enabled", "_profiler_enabled"),
}


@every_loop
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault(loop, fault):
    source, words = FAULTS[fault]
    done = python(
        script(MODEL, loop, SAME_LOSS_THEN_EXIT.format(fault=source)), code=42, env={"CUDA_VISIBLE_DEVICES": ""}
    )
    [warning] = warnings_in(done.stderr)
    assert re.search(words, warning) and "Traceback" not in done.stderr
    if "disk" not in fault and "folder" not in fault:
        assert len(rows("run")) == 12


NO_NVML = (
    "import pynvml\ndef absent(): raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)\npynvml.nvmlInit = absent"
)
QUIET_STATS = "\noptions.update(stats='never', trace='never', snapshot='3')"
CUDA_FAULTS = {
    "no NVML": (NO_NVML + "\noptions['trace'] = 'never'", {}, "NVML"),
    "cudaMallocAsync": (QUIET_STATS, {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, "cudaMallocAsync"),
    "no observer": ("del torch._C._cuda_attach_out_of_memory_observer" + QUIET_STATS, {}, "observer"),
    "no history": ("del torch._C._cuda_isHistoryEnabled" + QUIET_STATS, {}, "isHistoryEnabled"),
}


@pytest.mark.cuda
@every_loop
@pytest.mark.parametrize("fault", CUDA_FAULTS)
def test_a_fault_on_cuda(loop, fault):
    source, env, words = CUDA_FAULTS[fault]
    done = python(script(MODEL, loop, SAME_LOSS_THEN_EXIT.format(fault=source)), cuda=True, code=42, env=env)
    warnings = warnings_in(done.stderr)
    assert len(warnings) == 1 and words in warnings[0], warnings
    assert len(rows("run")) == 12


@pytest.mark.parametrize(
    "removal",
    [
        "del torch._C._dynamo.eval_frame.set_code_exec_strategy",
        "from torchprobe.common import torch_private; torch_private.LOADER_NEXT = 'utils.data.gone.__next__'",
        "from torchprobe.common import torch_private; torch_private.loader_position = lambda iterator: iterator._gone",
    ],
    ids=["dynamo", "loader class", "loader attribute"],
)
def test_guessing_steps_survives_a_torch_that_has_changed(removal):
    source = """
        from torchprobe.launch.unmarked import watch_unmarked_loop
        watch_unmarked_loop(may_have_no_steps=True)
        for (batch,) in make_loader(3):
            model(batch.to(device)).sum().backward()
            optimizer.step()
    """
    before = "model = make_model(); optimizer = torch.optim.SGD(model.parameters(), lr=0.1)"
    assert len(warnings_in(python(script(MODEL, before, removal, source)).stderr)) == 1
