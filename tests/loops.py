"""Small training scripts, and a listener that writes down what it hears."""

import importlib.util
import textwrap
from pathlib import Path

import pytest
from support import nvtx_ranges

import torchprobe as tp

PHASES = {"data", "forward", "backward", "optimizer"}

MODEL = """
import os, sys, time, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
def make_model():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Dropout(0.1), nn.Linear(8, 1)).to(device)
def make_loader(batches, **options):
    return DataLoader(TensorDataset(torch.randn(batches * 2, 4)), batch_size=2, **options)
def during(step):
    pass
"""

UNEDITED = """
model = make_model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step, (batch,) in enumerate(make_loader(12)):
    loss = model(batch.to(device)).square().mean()
    during(step)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print("loss", loss.item().hex())
"""

# These three take the Probe's options from `options()`, and run without torchprobe when that returns None.
PLAIN = """
import contextlib
import torchprobe as tp
from torchprobe.adapters.plain import instrument
def train(options):
    torch.manual_seed(0)
    model, loader = make_model(), make_loader(12)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with contextlib.nullcontext() if options is None else tp.Probe(**options) as probe:
        if probe:
            instrument(model, optimizer)
        for step, (batch,) in enumerate(probe.steps(loader) if probe else loader):
            loss = model(batch.to(device)).square().mean()
            during(step)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return loss.item().hex()
"""

FABRIC = """
import torchprobe as tp
from lightning.fabric import Fabric
from torchprobe.adapters.fabric import ProbeCallback
def train(options):
    torch.manual_seed(0)
    callbacks = [] if options is None else [ProbeCallback(**options)]
    fabric = Fabric(devices=1, callbacks=callbacks)
    model, loader = make_model(), make_loader(12)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
    for step, (batch,) in enumerate(fabric.setup_dataloaders(loader)):
        loss = model(batch).square().mean()
        during(step)
        fabric.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    for callback in callbacks:
        callback.close()
    return loss.item().hex()
"""

LIGHTNING_TASK = """
import lightning as L
QUIET = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
class Task(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = make_model().cpu()
    def training_step(self, batch, index):
        loss = self.model(batch[0]).square().mean()
        self.last = loss.detach()
        during(index)
        return loss
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
"""

LIGHTNING = (
    LIGHTNING_TASK
    + """
import torchprobe as tp
from torchprobe.adapters.lightning import ProbeCallback
def train(options):
    torch.manual_seed(0)
    task = Task()
    callbacks = [] if options is None else [ProbeCallback(**options)]
    L.Trainer(max_epochs=1, devices=1, callbacks=callbacks, **QUIET).fit(task, make_loader(12))
    return task.last.item().hex()
"""
)

HUGGING_FACE = """
import sys, torch, transformers
def train(callbacks, steps, resume=None):
    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    model = transformers.GPT2LMHeadModel(config)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (16, 8))]
    settings = transformers.TrainingArguments(
        "out", max_steps=steps, per_device_train_batch_size=2, per_device_eval_batch_size=8,
        gradient_accumulation_steps=2,
        eval_strategy="steps", eval_steps=3, save_steps=6, report_to=[], disable_tqdm=True, use_cpu=True,
    )
    trainer = transformers.Trainer(model, settings, train_dataset=data, eval_dataset=data, callbacks=callbacks)
    return trainer.train(resume).training_loss
"""


def during(body):
    """Source that runs `body` in the middle of each step."""
    return "def during(step):\n" + textwrap.indent(textwrap.dedent(body), "    ")


class Diary(tp.Listener):
    def __init__(self):
        self.entries, self.steps, self.errors = [], [], []

    def on_step_start(self, step):
        self.entries.append(("open", (step.stage, step.number)))

    def on_step_end(self, step):
        self.entries.append(("close", (step.stage, step.number)))
        if not step.empty:
            self.steps.append(step)

    def on_span_start(self, span):
        self.entries.append(("open", span.name))

    def on_span_end(self, span):
        self.entries.append(("close", span.name))

    def on_error(self, error):
        self.errors.append(error)

    def numbers(self, stage="train"):
        return [step.number for step in self.steps if step.stage == stage]


def captures(run="run"):
    return sorted(Path(run).glob("rank*/*.nsys-rep"))


def captured_steps(capture, stage="train"):
    """Each step's number in a report, with the phases that lie inside it."""
    ranges = nvtx_ranges(capture)
    steps = [found for found in ranges if found.name == "step" and found.domain == stage]
    phases = [found for found in ranges if found.name in PHASES and found.domain == stage]
    return [
        (step.payload, {p.name for p in phases if p.pid == step.pid and step.start <= p.start and p.end <= step.end})
        for step in steps
    ]


def captured_numbers(run="run"):
    return {capture.name: [number for number, _ in captured_steps(capture)] for capture in captures(run)}


def _needs_lightning(source, name):
    missing = not importlib.util.find_spec("lightning")
    return pytest.param(source, id=name, marks=pytest.mark.skipif(missing, reason="needs lightning"))


every_loop = pytest.mark.parametrize(
    "loop",
    [pytest.param(PLAIN, id="plain"), _needs_lightning(FABRIC, "fabric"), _needs_lightning(LIGHTNING, "lightning")],
)
