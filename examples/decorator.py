"""One decorator marks the step, and `instrument` finds its phases."""

import torch
from tiny_transformer import DEVICE, TinyTransformer, make_loader
from torchprobe.adapters.plain import instrument

import torchprobe as tp

torch.manual_seed(0)
model = TinyTransformer().to(DEVICE)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
instrument(model, optimizer, modules=True)


@tp.step
def train_step(sequences):
    loss = model(sequences.to(DEVICE))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


for (sequences,) in make_loader(60):
    loss = train_step(sequences)
print(f"final loss {loss.item():.6f}")
