"""A training loop that leaks GPU memory, and what torchprobe says about it.

python examples/leak.py                       # on a GPU
tests/cudasim/run python examples/leak.py     # on the simulator
"""

import sys

import torch
from torch import nn

import torchprobe as tp

if not torch.cuda.is_available():
    sys.exit("This example needs CUDA. With no GPU, run: tests/cudasim/run python examples/leak.py")

# Use 1 GiB of the device, so that the end comes quickly.
torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.get_device_properties(0).total_memory)

with tp.Probe() as probe:
    embedding = nn.Embedding(4096, 256).cuda()
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True).cuda()
    head = nn.Linear(256, 4096).cuda()
    optimizer = torch.optim.AdamW([*embedding.parameters(), *layer.parameters(), *head.parameters()])
    predictions = []

    for tokens in probe.steps(torch.randint(4096, (1000, 8, 129))):
        tokens = tokens.cuda()
        with tp.span("forward"):
            hidden = layer(embedding(tokens[:, :-1]))
            logits = head(hidden)
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        with tp.span("backward"):
            loss.backward()
        with tp.span("optimizer"):
            optimizer.step()
            optimizer.zero_grad()
        predictions.append(logits.detach().softmax(-1))  # the leak: kept for a metric, and left on the GPU
