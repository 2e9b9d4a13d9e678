"""What one sample of device statistics costs."""

import lightning
import torch
from harness import on_simulator, restart_with_cuda, seconds_of, side_by_side
from lightning.pytorch.callbacks import DeviceStatsMonitor

import torchprobe as tp

restart_with_cuda()
STEPS, SAMPLES_A_STEP = 500, 2
held = torch.ones(8, device="cuda")


class Discarding(lightning.pytorch.loggers.logger.DummyLogger):
    def log_metrics(self, metrics, step):
        pass


def ours():
    def seconds(stats):
        with tp.Probe(stats=stats, logger=Discarding()) as probe:
            list(probe.steps(range(20)))
            return seconds_of(list, probe.steps(range(STEPS)))

    return (seconds("always") - seconds("never")) / STEPS / SAMPLES_A_STEP


trainer = lightning.Trainer(accelerator="cuda", devices=1, logger=Discarding(), log_every_n_steps=1)
trainer.training, monitor = True, DeviceStatsMonitor()
trainer.state.fn = lightning.pytorch.trainer.states.TrainerFn.FITTING


def theirs():
    def steps():
        for index in range(STEPS):
            monitor.on_train_batch_start(trainer, None, None, index)
            monitor.on_train_batch_end(trainer, None, None, None, index)

    return seconds_of(steps) / STEPS / SAMPLES_A_STEP


name = "one sample of device statistics" + " (simulator: host side only)" * on_simulator()
side_by_side(name, ours, "`DeviceStatsMonitor`", theirs, rounds=15, times=3)
