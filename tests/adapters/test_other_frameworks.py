import importlib.util

import pytest
import torch
from loops import HUGGING_FACE, PHASES, Diary
from support import python, rows, script, torchprobe

pytestmark = pytest.mark.filterwarnings("ignore")


def test_the_hugging_face_trainer_with_accumulation_evaluation_and_a_resume():
    pytest.importorskip("transformers")
    from torchprobe.adapters.huggingface import ProbeCallback

    names, diary = {}, Diary()
    exec(HUGGING_FACE, names)
    callback = ProbeCallback(listeners=[diary])
    assert names["train"]([callback], 7) == names["train"]([], 7)
    names["train"]([callback], 8, "out/checkpoint-6")
    train = [step for step in diary.steps if step.stage == "train"]
    assert [step.number for step in train] == [*range(7), 6, 7]
    assert {(step.spans["forward"][0], step.spans["backward"][0], step.spans["optimizer"][0]) for step in train} == {
        (2, 2, 1)
    }
    assert set(train[1].host_ns) == PHASES and len(diary.numbers("validation")) >= 4


def test_an_unedited_hugging_face_script():
    pytest.importorskip("transformers")
    torchprobe("run", "--output=run", script(HUGGING_FACE, "train([], 5)"))
    assert [row["step"] for row in rows("run") if row["stage"] == "train"] == list(range(5))


@pytest.mark.parametrize("separately", [False, True])
def test_fabric_needs_only_the_callback(separately):
    lightning = pytest.importorskip("lightning")
    from torchprobe.adapters.fabric import ProbeCallback

    diary, model = Diary(), torch.nn.Linear(4, 1)
    callback, optimizer = ProbeCallback(listeners=[diary]), torch.optim.SGD(model.parameters(), lr=0.1)
    fabric = lightning.Fabric(accelerator="cpu", callbacks=[callback])
    if separately:
        model, optimizer = fabric.setup_module(model), fabric.setup_optimizers(optimizer)
    else:
        model, optimizer = fabric.setup(model, optimizer)
    for index, batch in enumerate(fabric.setup_dataloaders(torch.utils.data.DataLoader(torch.ones(8, 4)))):
        fabric.backward(model(batch).sum())
        if index % 2:
            optimizer.step()
    callback.close()
    assert diary.numbers() == list(range(separately, 4))
    assert all(set(step.host_ns) == PHASES and step.spans["data"][0] == 2 for step in diary.steps)


@pytest.mark.parametrize(
    ("adapter", "extra"), [("lightning", "lightning"), ("fabric", "lightning"), ("huggingface", "huggingface")]
)
def test_a_missing_framework_names_its_extra(adapter, extra):
    if importlib.util.find_spec("lightning") or importlib.util.find_spec("transformers"):
        pytest.skip("needs an environment without the frameworks")
    assert f"pip install '.[{extra}]'" in python("-c", f"import torchprobe.adapters.{adapter}", code=1).stderr
