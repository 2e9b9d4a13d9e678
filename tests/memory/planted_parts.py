"""Models and tensors for the planted cases. Only torch's own layers are used, so a case's lines are its own."""

import torch
from planting import MIB
from torch import nn


def mlp(width=1024, depth=4):
    return nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.ReLU())))


def transformer(width=256, depth=4):
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    return nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)


def floats(mib):
    return int(mib * MIB) // 4


def update(loss, optimizer):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def trainer(model, kind=torch.optim.Adam):
    return model, kind(model.parameters(), lr=0.1)
