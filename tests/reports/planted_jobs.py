"""Unedited training scripts with a cost planted on the line that ends in `# PLANTED`. The first argument picks one."""

import gc
import json
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset

JOB, REMEDIED = sys.argv[1], sys.argv[2:] == ["remedied"]


class Model(torch.nn.Linear):
    def forward(self, inputs):
        time.sleep(0.01)  # stands in for the model's work, and takes as long on a busy machine
        return super().forward(inputs)


class Samples(Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if JOB == "transform":
            time.sleep(0.15)  # PLANTED transform
        return torch.zeros(4)


class SlowToSave:
    def __reduce__(self):
        time.sleep(0.2)  # PLANTED checkpoint
        return int, ()


def start_worker(_):
    time.sleep(0.4)  # PLANTED epoch_start


def report_metrics():
    time.sleep(0.002)
    time.sleep(0.002)
    time.sleep(0.002)
    time.sleep(0.002)
    time.sleep(0.002)


def train(loader, epochs=1, model=None):
    model = Model(4, 4) if model is None else model
    optimizer, step = torch.optim.SGD(model.parameters(), 0.1), 0
    began = None
    for _ in range(epochs):
        for batch in loader:
            began = began or time.perf_counter()  # starting the first workers is start-up
            model(batch).sum().backward()
            optimizer.step()
            step += 1
            if not REMEDIED:
                plant(step)
        if JOB == "epoch_end":
            time.sleep(0 if REMEDIED else 0.2)  # PLANTED epoch_end
            model.eval()
            with torch.no_grad():
                for batch in DataLoader(Samples(8)):
                    model(batch)
            model.train()
    Path(f"{JOB}{'-remedied' * REMEDIED}.json").write_text(json.dumps(time.perf_counter() - began))


def plant(step):
    if JOB == "logging" and step % 10 == 0:
        time.sleep(0.2)  # PLANTED logging
    if JOB == "checkpoint" and step % 10 == 0:
        torch.save(SlowToSave(), "checkpoint.pt")
    if JOB == "gc" and step % 10 == 0:
        gc.collect()  # PLANTED gc
    if JOB == "drift":
        time.sleep(step / 1000)  # PLANTED drift
    if JOB == "stall" and step == 30:
        time.sleep(1)  # PLANTED stall
    if JOB == "spread_out":
        report_metrics()  # PLANTED spread_out


def slow_backend(graph, _):
    time.sleep(0.2)
    return graph.forward


if __name__ == "__main__":
    if JOB == "transform":
        train(DataLoader(Samples(30), num_workers=6 if REMEDIED else 1))
    elif JOB == "epoch_start":
        train(
            DataLoader(Samples(10), num_workers=1, worker_init_fn=start_worker, persistent_workers=REMEDIED), epochs=5
        )
    elif JOB == "epoch_end":
        train(DataLoader(Samples(10)), epochs=5)
    elif JOB == "recompile":
        compiled = torch.compile(torch.nn.Linear(4, 4), backend=slow_backend, dynamic=REMEDIED)
        train(DataLoader([torch.zeros(2 + length, 4) for length in range(20)], batch_size=None), model=compiled)
    else:
        train(DataLoader(Samples(60)))
