"""An ordinary training script with one slow line. Find it with: torchprobe run examples/slow_line.py"""

import torch
from tiny_transformer import DEVICE, TinyTransformer, make_loader

torch.manual_seed(0)
model = TinyTransformer().to(DEVICE)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

for (sequences,) in make_loader(80):
    loss = model(sequences.to(DEVICE))
    loss.backward()
    optimizer.step()
    largest = max(abs(value) for weight in model.parameters() for value in weight.grad.flatten().tolist())
    optimizer.zero_grad()

print(f"final loss {loss.item():.3f}, largest gradient {largest:.3f}")
