"""One way of running a tiny training step. It times a block of steps each time `steps.py` asks for one."""

import functools
import sys
import time

import torch
from torch.utils.data import DataLoader

WAY, DEVICE, PIPE = sys.argv[1:]
STEPS = 300 if "lightning" in WAY else 1000

model = torch.nn.Linear(8, 1).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
loader = DataLoader([torch.ones(8, device=DEVICE)] * STEPS, batch_size=None)


def update(batch):
    model(batch).backward()
    optimizer.step()
    optimizer.zero_grad()


def unedited(batches=loader, step=update):
    for batch in batches:
        step(batch)


def marked():
    import torchprobe as tp

    def step(batch):
        with tp.span("forward"):
            loss = model(batch)
        with tp.span("backward"):
            loss.backward()
        with tp.span("optimizer"):
            optimizer.step()
            optimizer.zero_grad()

    return functools.partial(unedited, tp.Probe().steps(loader), step)


def decorated():
    from torchprobe.adapters.plain import instrument

    import torchprobe as tp

    instrument(model, optimizer)
    return functools.partial(unedited, step=tp.step(update))


def traceml():
    import traceml_ai

    def step(batch):
        with traceml_ai.trace_step(model):
            update(batch)

    traceml_ai.init(mode="auto")
    return functools.partial(unedited, step=step)


def fabric():
    from lightning.fabric import Fabric
    from torchprobe.adapters.fabric import ProbeCallback

    launcher = Fabric(accelerator=DEVICE, devices=1, callbacks=[ProbeCallback()] * WAY.endswith("callback"))
    wrapped, stepper = launcher.setup(model, optimizer)

    def step(batch):
        launcher.backward(wrapped(batch))
        stepper.step()
        stepper.zero_grad()

    return functools.partial(unedited, step=step)


def blocks():
    """Yields when a block is asked for, and reports its time per step when resumed."""
    with open(f"{PIPE}.asks") as asks, open(f"{PIPE}.answers", "w") as answers:
        for _ in asks:
            start = time.perf_counter()
            yield
            print((time.perf_counter() - start) / STEPS, file=answers, flush=True)


def under_lightning():
    import lightning
    from torchprobe.adapters.lightning import ProbeCallback, ProbeProfiler

    asked = blocks()

    class Task(lightning.LightningModule):
        def training_step(self, batch, index):
            return self.model(batch)

        def configure_optimizers(self):
            return optimizer

        def on_train_epoch_start(self):
            self.trainer.should_stop = next(asked, True) is True

    task = Task()
    task.model = model
    callbacks = [ProbeCallback()] * ("callback" in WAY) + [lightning.Callback()] * ("empty" in WAY)
    profiler = {"profiler": ProbeProfiler(), "simple": "simple"}.get(WAY.rpartition("+")[2])
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(
        accelerator=DEVICE, devices=1, max_epochs=-1, callbacks=callbacks, profiler=profiler, **quiet
    )
    trainer.fit(task, loader)


if "lightning" in WAY:
    under_lightning()
else:
    run_block = unedited if WAY == "bare" else globals()[WAY.partition("+")[0]]()
    for _ in blocks():
        run_block()
