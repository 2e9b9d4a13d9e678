"""Two ranks on CPU. One gets stuck in step 40, and the other waits for it. Stop it with Ctrl-C.

torchprobe run --hang-after 5 torchrun --standalone --nproc-per-node 2 examples/stuck_rank.py
torchprobe status    # in a second terminal
"""

import time

import torch
from tiny_transformer import TinyTransformer, make_loader

torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(TinyTransformer())
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

for step, (sequences,) in enumerate(make_loader(100)):
    loss = model(sequences)
    if step == 40 and torch.distributed.get_rank() == 1:
        time.sleep(3600)  # stands in for a write to a dead network mount
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
