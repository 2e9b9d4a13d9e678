"""Planted leaks."""

import itertools
import random

import torch
from planted_parts import floats, mlp, trainer, transformer, update
from planting import planted, take_outside_pytorch
from torch import nn


@planted("leak")
def outputs_kept_in_a_list(steps):
    model, optimizer = trainer(mlp())
    kept = []
    for _ in steps(range(500)):
        output = model(torch.randn(4096, 1024))
        kept.append(output.detach().clone())  # blame
        update(output.sum(), optimizer)


@planted("leak")
def graph_kept_by_a_running_loss(steps):
    model, optimizer = trainer(transformer())
    total = 0
    for _ in steps(range(500)):
        batch = torch.randn(8, 128, 256)
        update(model(batch).sum(), optimizer)
        total = total + model(batch).mean()  # blame


@planted("leak")
def graph_retained(steps):
    model, optimizer = trainer(mlp(), torch.optim.SGD)
    losses = []
    for _ in steps(range(500)):
        loss = model(torch.randn(2048, 1024)).sum()  # blame
        loss.backward(retain_graph=True)
        optimizer.step()
        losses.append(loss)


@planted("leak")
def leak_that_starts_late(steps):
    model, optimizer = trainer(mlp())
    kept = []
    for step in steps(range(500)):
        update(model(torch.randn(512, 1024)).sum(), optimizer)
        if step >= 60:
            kept.append(torch.empty(floats(24)))  # blame


@planted("leak")
def late_and_fast(steps):
    model, optimizer = trainer(mlp())
    kept = []
    for step in steps(range(500)):
        if step >= 30:
            kept.append(torch.empty(floats(400)))  # blame
        update(model(torch.randn(512, 1024)).sum(), optimizer)


@planted("leak")
def small_leak_beside_a_large_model(steps):
    model, optimizer = trainer(mlp(4096, 3), torch.optim.SGD)
    _frozen = [torch.empty(floats(50)) for _ in range(10)]
    kept = []
    for _ in steps(range(500)):
        update(model(torch.randn(256, 4096)).sum(), optimizer)
        kept.append(torch.empty(floats(1)))  # blame


@planted("leak")
def buffer_grown_by_cat(steps):
    model, optimizer = trainer(mlp())
    features = torch.empty(0, 1024)
    for _ in steps(range(500)):
        output = model(torch.randn(4096, 1024))
        update(output.sum(), optimizer)
        features = torch.cat([features, output.detach()])  # blame


@planted("leak")
def gradients_kept(steps):
    model, optimizer = trainer(mlp())
    kept = []
    for _ in steps(range(500)):
        model(torch.randn(256, 1024)).sum().backward()  # blame
        kept.append([parameter.grad for parameter in model.parameters()])
        optimizer.step()
        optimizer.zero_grad()


@planted("leak")
def hook_that_keeps_activations(steps):
    model, optimizer = trainer(mlp())
    kept = []
    for layer in model:
        layer.register_forward_hook(lambda _, __, output: kept.append(output.detach() * 2))  # blame
    for _ in steps(range(500)):
        update(model(torch.randn(1024, 1024)).sum(), optimizer)


@planted("leak")
def once_an_epoch(steps):
    model, optimizer = trainer(mlp(depth=2))
    best = []
    for _ in range(50):
        for _ in steps(range(25)):
            update(model(torch.randn(256, 1024)).sum(), optimizer)
        best.append(torch.empty(floats(120)))  # blame


@planted("leak")
def evaluation_without_no_grad(steps):
    model, optimizer = trainer(transformer())
    for _ in steps(range(10)):
        update(model(torch.randn(8, 128, 256)).sum(), optimizer)
    losses = []
    for _ in steps(range(500), "validation"):
        batch = torch.randn(8, 128, 256)
        losses.append(model(batch).mean())  # blame


@planted("leak")
def evaluation_outside_the_steps(steps):
    model, optimizer = trainer(mlp())
    for _ in steps(range(10)):
        update(model(torch.randn(512, 1024)).sum(), optimizer)
    predictions = []
    with torch.no_grad():
        for _ in range(500):
            predictions.append(model(torch.randn(4096, 1024)))  # blame


@planted("leak")
def inference_only(steps):
    model, batch, predictions = mlp(), torch.randn(4096, 1024), []
    with torch.no_grad():
        for _ in steps(range(500), "predict"):
            predictions.append(model(batch))  # blame


@planted("leak")
def hidden_state_never_detached(steps):
    cell, hidden = nn.Linear(1024, 1024), torch.zeros(1024, 1024)
    for _ in steps(range(500)):
        hidden = torch.tanh(cell(hidden))  # blame
        hidden.sum().backward(retain_graph=True)


@planted("leak")
def uneven_batches(steps):
    model, optimizer = trainer(mlp())
    sizes, kept = random.Random(0), []
    for _ in steps(itertools.count()):
        output = model(torch.randn(sizes.randint(500, 6000), 1024))
        update(output.sum(), optimizer)
        kept.append(output.detach() + 1)  # blame


@planted("leak")
def leak_beside_another_process(steps):
    take_outside_pytorch(300)
    model, optimizer = trainer(mlp())
    kept = []
    for _ in steps(range(500)):
        update(model(torch.randn(512, 1024)).sum(), optimizer)
        kept.append(torch.empty(floats(20)))  # blame


@planted("leak")
def longer_than_the_history(steps):
    model, optimizer = trainer(transformer(64, 6))
    kept = []
    for _ in steps(range(500)):
        update(model(torch.randn(2, 16, 64)).sum(), optimizer)
        kept.append(torch.empty(floats(10)))  # blame
