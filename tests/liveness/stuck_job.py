"""A job that goes wrong in step 5, on its last rank, in the way that its argument names.

Each line that a finding should name ends in a comment with the name of its fault.
"""

import ctypes
import datetime
import os
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist

FAULT, RANKS = sys.argv[1], int(os.environ.get("WORLD_SIZE", 1))
IS_CULPRIT = int(os.environ.get("RANK", 0)) == RANKS - 1
FOR_EVER = 3000


def due(fault, step=5):
    return IS_CULPRIT and fault == FAULT and step == 5


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 5 if due("left") or due("ended") else 8

    def __getitem__(self, index):
        if due("worker", index) or due("spawned_worker", index) or due("forked_worker", index):
            time.sleep(FOR_EVER)  # worker spawned_worker forked_worker
        if due("frozen_worker", index):
            ctypes.PyDLL(None).sleep(FOR_EVER)  # frozen_worker
        if due("worker_raises", index):
            raise KeyError("hunter2")  # worker_raises
        if due("worker_killed", index):
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.ones(4)


class Model(torch.nn.Linear):
    def forward(self, batch, step):
        if due("own_code", step) or due("timeout", step):
            time.sleep(FOR_EVER)  # own_code timeout
        if due("lock", step):
            threading.Event().wait()  # lock
        if due("frozen", step):
            ctypes.PyDLL(None).sleep(FOR_EVER)  # frozen
        if due("died", step):
            os.kill(os.getpid(), signal.SIGKILL)
        if due("raises", step):
            raise ValueError("hunter2")  # raises
        return super().forward(batch)


def main():
    if due("start"):
        time.sleep(FOR_EVER)  # start
    model = Model(4, 1)
    if RANKS > 1:
        os.environ["TORCH_FR_BUFFER_SIZE"] = "2000"  # the flight recorder is off by default in torch 2.10
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=6 if FAULT == "timeout" else FOR_EVER))
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    workers = {
        "num_workers": 2,
        "multiprocessing_context": {"spawned_worker": "spawn", "forked_worker": "fork"}.get(FAULT),
    }
    loader = torch.utils.data.DataLoader(Samples(), **workers if "worker" in FAULT else {})
    group = dist.new_group() if FAULT == "skipped" else None
    for step, batch in enumerate(loader):
        model(batch, step).sum().backward()  # skipped
        if group and not due("skipped", step):
            dist.all_reduce(torch.ones(1), group=group)
        optimizer.step()
    if due("end"):
        time.sleep(FOR_EVER)  # end
    if RANKS > 1 and not due("ended"):
        dist.barrier()  # left


if __name__ == "__main__":
    main()
