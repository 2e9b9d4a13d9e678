"""Planted errors that are no leak, and near misses between the causes."""

from collections import deque

import torch
from planted_parts import floats, mlp, trainer, transformer, update
from planting import planted, take_outside_pytorch
from torch import nn
from torch.utils.checkpoint import checkpoint

WITH_DEVICE_SIZE = ("probe", "watch")


def train(steps, count, rows=512):
    model, optimizer = trainer(mlp())
    for _ in steps(range(count)):
        update(model(torch.randn(rows, 1024)).sum(), optimizer)
    return model, optimizer


@planted("fragmentation")
def every_other_block_freed(steps):
    for _ in steps(range(1)):
        blocks = [torch.empty(floats(5)) for _ in range(180)]
        del blocks[::2]
        torch.empty(floats(300))  # blame


@planted("fragmentation")
def small_tensors_pin_large_segments(steps):
    scratch = [torch.empty(floats(20)) for _ in range(48)]
    del scratch
    pins = [(torch.empty(floats(2)), torch.empty(floats(18))) for _ in range(48)]
    pins = [pin for pin, _ in pins]
    model, optimizer = trainer(mlp(128))
    for _ in steps(range(5)):
        update(model(torch.randn(50000, 128)).sum(), optimizer)  # blame


@planted("fragmentation")
def one_segment_with_holes(steps):
    torch.empty(floats(960))
    blocks = [torch.empty(floats(40)) for _ in range(24)]
    del blocks[::4]
    for _ in steps(range(1)):
        torch.empty(floats(120))  # blame


@planted("fragmentation")
def holes_in_the_small_pool_before_training(steps):
    crumbs = [torch.empty(floats(0.25)) for _ in range(2800)]
    crumbs = crumbs[::8]
    model, optimizer = trainer(mlp())
    for _ in steps(range(5)):
        update(model(torch.randn(16384, 1024)).sum(), optimizer)  # blame


@planted("oversized_request")
def larger_than_the_device(steps):
    for _ in steps(range(1)):
        torch.empty(floats(5000))  # blame


@planted("oversized_request")
def stray_broadcast_late_in_training(steps):
    model, optimizer = trainer(mlp())
    for step in steps(range(40)):
        output = model(torch.randn(512, 1024))
        target = torch.randn(512, 1, 1024) if step == 30 else torch.randn(512, 1024)
        update((output - target).sum(), optimizer)  # blame


@planted("oversized_request")
def would_fit_on_an_empty_device(steps):
    _weights = [torch.empty(floats(20)) for _ in range(20)]
    model, _ = train(steps, 8)
    for _ in steps(range(1), "validation"):
        keys = model(torch.randn(13000, 1024)).detach()
        keys @ keys.T  # blame


@planted("oversized_request")
def oversized_in_backward(steps):
    table = torch.zeros(1, 1024, requires_grad=True)
    for _ in steps(range(1)):
        rows = table.expand(1_000_000, 1024)[:8]
        rows.sum().backward()  # blame


@planted("oversized_request")
def oversized_after_a_small_leak(steps):
    model, optimizer = trainer(mlp())
    kept = []
    for step in steps(range(40)):
        update(model(torch.randn(512, 1024)).sum(), optimizer)
        kept.append(torch.empty(floats(4)))
        if step == 25:
            torch.empty(floats(900))  # blame


@planted("external_memory", WITH_DEVICE_SIZE)
def another_process_from_the_start(steps):
    take_outside_pytorch(800)
    train(steps, 5, rows=8192)


@planted("external_memory", WITH_DEVICE_SIZE)
def one_tensor_beside_another_process(steps):
    take_outside_pytorch(700)
    for _ in steps(range(1)):
        torch.empty(floats(500))


@planted("external_memory")
def another_process_arrives(steps):
    model, optimizer = train(steps, 20, rows=8192)
    torch.cuda.empty_cache()
    take_outside_pytorch(850)
    for _ in steps(range(5)):
        update(model(torch.randn(8192, 1024)).sum(), optimizer)


@planted("external_memory", WITH_DEVICE_SIZE)
def another_process_and_a_trickle(steps):
    model, optimizer = trainer(mlp())
    kept = []
    for step in steps(range(100)):
        update(model(torch.randn(512, 1024)).sum(), optimizer)
        kept.append(torch.empty(floats(0.5)))
        if step == 20:
            take_outside_pytorch(1020 - torch.cuda.memory_reserved() // 2**20)


@planted("working_set")
def deep_model_in_forward(steps):
    model, optimizer = trainer(mlp(512, 100))
    for _ in steps(range(5)):
        update(model(torch.randn(8192, 512)).sum(), optimizer)  # blame


@planted("working_set")
def transformer_in_forward(steps):
    model, optimizer = trainer(transformer(depth=12))
    for _ in steps(range(5)):
        update(model(torch.randn(16, 512, 256)).sum(), optimizer)  # blame


@planted("working_set")
def gradients_do_not_fit(steps):
    model, _ = trainer(mlp(2048, 40))
    for _ in steps(range(5)):
        loss = model(torch.randn(64, 2048)).sum()
        loss.backward()  # blame


@planted("working_set")
def optimizer_state_does_not_fit(steps):
    model, optimizer = trainer(mlp(2048, 20))
    for _ in steps(range(5)):
        model(torch.randn(64, 2048)).sum().backward()
        optimizer.step()  # blame


@planted("working_set")
def model_does_not_fit(steps):
    nn.Sequential(*[nn.Linear(2048, 2048) for _ in range(80)])  # blame


@planted("working_set")
def one_long_batch_after_steady_steps(steps):
    model, optimizer = trainer(mlp(depth=24))
    for step in steps(range(40)):
        update(model(torch.randn(12000 if step == 30 else 128, 1024)).sum(), optimizer)  # blame


@planted("working_set")
def batches_that_keep_growing(steps):
    model, optimizer = trainer(mlp(512, 12))
    for step in steps(range(100)):
        torch.cuda.empty_cache()
        batch = torch.randn(6000 + 2000 * step, 512)
        output = model(batch)  # blame
        output.sum().backward()  # blame
        optimizer.step()


@planted("working_set")
def equal_blocks_in_one_step(steps):
    for _ in steps(range(1)):
        [torch.empty(floats(16)) for _ in range(100)]  # blame


@planted("working_set")
def equal_blocks_that_waste_their_segments(steps):
    for _ in steps(range(1)):
        [torch.empty(floats(7)) for _ in range(200)]  # blame


@planted("working_set")
def layers_in_a_plain_loop(steps):
    layers = [nn.Linear(512, 512) for _ in range(100)]
    for _ in steps(range(1)):
        hidden = torch.randn(8192, 512)
        for layer in layers:
            hidden = layer(hidden)  # blame
            hidden = hidden.relu()  # blame


@planted("working_set")
def recurrent_network_on_a_long_sequence(steps):
    class Recurrent(nn.Linear):
        def forward(self, hidden, length):
            for _ in range(length):
                hidden = super().forward(hidden).tanh()  # blame
            return hidden

    model, optimizer = trainer(Recurrent(1024, 1024))
    for length in steps([10, 12, 9, 11, 400]):
        update(model(torch.randn(1024, 1024), length).sum(), optimizer)


@planted("working_set")
def checkpointed_layers(steps):
    blocks = [mlp(256, 2) for _ in range(80)]
    for _ in steps(range(1)):
        hidden = torch.randn(16384, 256)
        for block in blocks:
            hidden = checkpoint(block, hidden, use_reentrant=False)  # blame


@planted("working_set")
def bounded_queue_then_a_long_batch(steps):
    model, optimizer = trainer(mlp(depth=12))
    queue = deque(maxlen=10)
    for step in steps(range(40)):
        queue.append(torch.empty(floats(40)))
        update(model(torch.randn(10000 if step == 30 else 128, 1024)).sum(), optimizer)  # blame


@planted("working_set")
def long_batch_after_a_small_leak(steps):
    model, optimizer = trainer(mlp(depth=24))
    kept = []
    for step in steps(range(40)):
        update(model(torch.randn(12000 if step == 30 else 128, 1024)).sum(), optimizer)  # blame
        kept.append(torch.empty(floats(2)))


@planted("working_set")
def deep_model_beside_a_small_process(steps):
    take_outside_pytorch(120)
    model, optimizer = trainer(mlp(512, 100))
    for _ in steps(range(5)):
        update(model(torch.randn(8192, 512)).sum(), optimizer)  # blame
