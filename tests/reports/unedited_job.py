"""A training script that knows nothing of torchprobe. Its arguments, as name=value, choose a model and plant faults."""

import os
import sys
import time
from types import SimpleNamespace

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

DEFAULTS = {
    **{"model": "mlp", "device": "cpu", "compile": 0, "loader": 1, "workers": 0, "accumulate": 1},
    **{"batch": 16, "batches": 30, "epochs": 2, "validation": 0, "save_every": 0, "work_seconds": 0.0},
    **{"sample_seconds": 0.0, "stall_at": -1, "slow_rank": -1, "leak_mib": 0},
}
given = dict(argument.split("=") for argument in sys.argv[1:])
job = SimpleNamespace(**{name: type(value)(given.get(name, value)) for name, value in DEFAULTS.items()})
rank = int(os.environ.get("RANK", 0))


class Samples(Dataset):
    def __init__(self, count):
        self.inputs, self.labels = torch.randn(count, 16, 32), torch.randint(10, (count,))

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        if job.sample_seconds and job.slow_rank in (-1, rank):
            time.sleep(job.sample_seconds)
        return self.inputs[index], self.labels[index]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRU(32, 10, batch_first=True)

    def forward(self, inputs):
        return self.cell(inputs[:, : torch.randint(2, 17, ())])[0][:, -1]


MODELS = {
    "linear": lambda: [nn.Flatten(), nn.Linear(512, 10)],
    "mlp": lambda: [nn.Flatten(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10)],
    "cnn": lambda: [nn.Conv1d(16, 64, 3), nn.BatchNorm1d(64), nn.ReLU(), nn.Flatten(), nn.Linear(1920, 10)],
    "transformer": lambda: [nn.TransformerEncoderLayer(32, 4, 128, batch_first=True), nn.Flatten(), nn.Linear(512, 10)],
    "recurrent": lambda: [Recurrent()],
}
torch.backends.cudnn.enabled = False
model = plain_model = nn.Sequential(*MODELS[job.model]()).to(job.device)
if job.work_seconds:
    model.register_forward_hook(lambda *_: time.sleep(job.work_seconds))
if "RANK" in os.environ:
    torch.distributed.init_process_group(
        "gloo", os.environ.get("RENDEZVOUS"), rank=rank, world_size=int(os.environ["WORLD_SIZE"])
    )
    model = nn.parallel.DistributedDataParallel(model)
if job.compile:
    model = torch.compile(model, backend="aot_eager")
optimizer = torch.optim.AdamW(model.parameters())


torch.multiprocessing.set_start_method("fork", force=True)  # this script has no guard around its loop


def batches(count):
    samples = Samples(count * job.batch - 3)
    if job.loader:
        return DataLoader(samples, job.batch, shuffle=True, num_workers=job.workers, persistent_workers=job.workers > 0)
    return list(zip(samples.inputs.split(job.batch), samples.labels.split(job.batch), strict=True))


training, validation = batches(job.batches), batches(job.validation) if job.validation and rank == 0 else []
step, kept = 0, []
for _ in range(job.epochs):
    model.train()
    for position, (inputs, labels) in enumerate(training, 1):
        if step == job.stall_at and job.slow_rank in (-1, rank):
            time.sleep(2)
        nn.functional.cross_entropy(model(inputs.to(job.device)), labels.to(job.device)).backward()
        if position % job.accumulate:
            continue
        optimizer.step()
        optimizer.zero_grad()
        kept.append(torch.ones(job.leak_mib * 2**18, device=job.device))
        step += 1
        if job.save_every and step % job.save_every == 0 and rank == 0:
            torch.save([plain_model.state_dict(), optimizer.state_dict()], "checkpoint.pt")
    model.eval()
    with torch.no_grad():
        for inputs, _ in validation:
            plain_model(inputs.to(job.device))
if "RANK" in os.environ:
    torch.distributed.destroy_process_group()
