"""A plain loop, with its steps and phases marked by hand."""

import torch
from tiny_transformer import DEVICE, TinyTransformer, make_loader

import torchprobe as tp

torch.manual_seed(0)
with tp.Probe() as probe:
    model = TinyTransformer().to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    for (sequences,) in probe.steps(make_loader(60)):
        with tp.span("forward"):
            loss = model(sequences.to(DEVICE))
        with tp.span("backward"):
            loss.backward()
        with tp.span("optimizer"):
            optimizer.step()
            optimizer.zero_grad()
        tp.count(samples=len(sequences), tokens=sequences.numel())

print(f"final loss {loss.item():.6f}")
