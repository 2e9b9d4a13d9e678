"""Lightning Fabric. The callback is the only change to the loop."""

import torch
from lightning.fabric import Fabric
from tiny_transformer import TinyTransformer, make_loader
from torchprobe.adapters.fabric import ProbeCallback

torch.manual_seed(0)
fabric = Fabric(devices=1, callbacks=[ProbeCallback()])
model = TinyTransformer()
model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=3e-3))

for (sequences,) in fabric.setup_dataloaders(make_loader(60)):
    loss = model(sequences)
    fabric.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
print(f"final loss {loss.item():.6f}")
