"""Planted errors in other shapes: the user's own modules, convolutions, accumulation, several optimizers."""

import random

import torch
from planted_parts import floats, mlp, trainer, transformer, update
from planting import planted, take_outside_pytorch
from torch import nn
from torch.nn import functional

import torchprobe as tp

WITH_DEVICE_SIZE = ("probe", "watch")


@planted("leak")
def module_that_caches_its_attention(steps):
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.project, self.seen = nn.Linear(256, 256), []

        def forward(self, x):
            keys = self.project(x)
            weights = (keys @ keys.mT).softmax(-1)  # blame
            self.seen.append(weights.detach())
            return weights @ x

    model, optimizer = trainer(nn.Sequential(Attention(), Attention(), Attention()))
    for _ in steps(range(500)):
        with tp.span("forward"):
            loss = model(torch.randn(8, 512, 256)).sum()
        update(loss, optimizer)


@planted("leak")
def leak_under_accumulation(steps):
    model, optimizer = trainer(mlp())
    kept = {}
    for step in steps(range(500)):
        for part in range(4):
            output = model(torch.randn(2048, 1024))
            output.mean().backward()
            kept[step, part] = output.detach().half()  # blame
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


@planted("leak")
def two_optimizers(steps):
    (maker, making), (judge, judging) = trainer(mlp(depth=2)), trainer(mlp(depth=2))
    samples = []
    for _ in steps(range(500)):
        fake = maker(torch.randn(4096, 1024))  # blame
        update(judge(fake.detach()).sum(), judging)
        update(judge(fake).sum(), making)
        samples.append(fake)


@planted("leak")
def every_fifth_step(steps):
    model, optimizer = trainer(mlp(depth=2))
    logged = []
    for step in steps(range(500)):
        update(model(torch.randn(1024, 1024)).sum(), optimizer)
        if step % 5 == 0:
            logged.append(torch.zeros(floats(60)))  # blame


@planted("leak")
def gradient_hook_that_keeps_copies(steps):
    model, optimizer = trainer(mlp())
    copies = []
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: copies.append(gradient.clone()))  # blame
    for _ in steps(range(500)):
        update(model(torch.randn(512, 1024)).sum(), optimizer)


@planted("leak")
def no_modules_at_all(steps):
    weight, history = torch.randn(1024, 1024, requires_grad=True), []
    for _ in steps(range(500)):
        hidden = torch.randn(4096, 1024) @ weight  # blame
        hidden.relu().sum().backward()
        with torch.no_grad():
            weight -= 0.1 * weight.grad
        weight.grad = None
        history.append(hidden.detach())


@planted("leak")
def embeddings_from_a_model_of_the_users(steps):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = mlp(), nn.Linear(1024, 1024)

        def forward(self, x):
            hidden = self.body(x)
            return self.head(hidden)  # blame

    model, embeddings = Encoder(), []
    with torch.inference_mode():
        for _ in steps(range(500), "predict"):
            batch = torch.randn(4096, 1024)
            embeddings.append(model(batch))


@planted("leak")
def leak_between_validations(steps):
    model, optimizer = trainer(mlp(depth=2))
    kept = []
    for _ in range(50):
        for _ in steps(range(6)):
            update(model(torch.randn(1024, 1024)).sum(), optimizer)
            kept.append(torch.empty(floats(12)))  # blame
        with torch.no_grad():
            for _ in steps(range(15), "validation"):
                model(torch.randn(12000, 1024))


@planted("leak")
def leak_that_ends_in_the_optimizer(steps):
    model, optimizer = trainer(mlp(4096, 2), torch.optim.AdamW)
    kept = []
    for _ in steps(range(500)):
        update(model(torch.randn(16, 4096)).sum(), optimizer)
        kept.append(torch.empty(floats(16)))  # blame


@planted("leak", ["probe"])
def bare_leak(steps):
    kept = []
    for _ in steps(range(500)):
        kept.append(torch.empty(floats(32)))  # blame


@planted("leak")
def fails_in_the_fourth_step(steps):
    model, optimizer = trainer(mlp())
    kept = []
    for _ in steps(range(500)):
        update(model(torch.randn(512, 1024)).sum(), optimizer)
        kept.append(torch.empty(floats(260)))  # blame


@planted("working_set")
def convolutions(steps):
    model, optimizer = trainer(
        nn.Sequential(*(nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.GELU()) for _ in range(40)))
    )
    for _ in steps(range(3)):
        update(model(torch.randn(8, 32, 128, 128)).sum(), optimizer)  # blame


@planted("working_set")
def second_step_has_optimizer_state(steps):
    model, optimizer = trainer(mlp(2048, 10))
    for _ in steps(range(5)):
        loss = model(torch.randn(6500, 2048)).sum()  # blame
        loss.backward()  # blame
        optimizer.step()
        optimizer.zero_grad()


@planted("working_set")
def losses_summed_before_one_backward(steps):
    model, optimizer = trainer(mlp())
    for parts in steps([2, 2, 2, 2, 2, 2, 2, 2, 64]):
        losses = [model(torch.randn(2048, 1024)).sum() for _ in range(parts)]  # blame
        update(sum(losses), optimizer)


@planted("working_set")
def validation_batch_too_large(steps):
    model, optimizer = trainer(transformer(depth=10))
    for _ in steps(range(12)):
        update(model(torch.randn(2, 64, 256)).sum(), optimizer)
    for _ in steps(range(3), "validation"):
        model(torch.randn(16, 512, 256))  # blame


@planted("working_set")
def cache_that_filled_long_ago(steps):
    model, optimizer = trainer(mlp(depth=12))
    cache = {}
    for step in steps(range(60)):
        if step % 15 not in cache:
            cache[step % 15] = torch.empty(floats(40))
        update(model(torch.randn(6000 if step == 50 else 128, 1024)).sum(), optimizer)  # blame


@planted("working_set")
def random_lengths(steps):
    model, optimizer = trainer(mlp(depth=16))
    lengths = random.Random(3)
    for step in steps(range(60)):
        batch = torch.randn(16000 if step == 40 else lengths.randint(500, 6000), 1024)
        output = model(batch)  # blame
        update(output.sum(), optimizer)


@planted("working_set")
def functional_chain(steps):
    weight = torch.randn(1024, 1024, requires_grad=True)
    for _ in steps(range(1)):
        hidden = torch.randn(4096, 1024)
        for _ in range(200):
            hidden = functional.gelu(hidden @ weight)  # blame


@planted("working_set")
def second_model_loaded_in_the_middle(steps):
    model, optimizer = trainer(mlp())
    losses = []
    for step in steps(range(40)):
        loss = model(torch.randn(512, 1024)).sum()
        update(loss, optimizer)
        losses.append(loss.detach())
        if step == 20:
            nn.Sequential(*[nn.Linear(2048, 2048) for _ in range(80)])  # blame


@planted("working_set")
def autocast_transformer(steps):
    model, optimizer = trainer(transformer(512, 16))
    for _ in steps(range(3)):
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(torch.randn(16, 256, 512)).sum()  # blame
        update(loss, optimizer)


@planted("oversized_request")
def vocabulary_logits(steps):
    body, head = mlp(256), nn.Linear(256, 50000)
    for _ in steps(range(3)):
        hidden = body(torch.randn(5000, 256))
        head(hidden).sum().backward()  # blame


@planted("oversized_request")
def beyond_any_device(steps):
    torch.empty(floats(64))
    for _ in steps(range(1)):
        torch.empty(1 << 45)  # blame


@planted("oversized_request")
def never_fits_even_without_the_other_process(steps):
    take_outside_pytorch(500)
    for _ in steps(range(1)):
        torch.empty(floats(3000))  # blame


@planted("oversized_request")
def never_fits_despite_fragmentation(steps):
    blocks = [torch.empty(floats(5)) for _ in range(160)][::2]
    for _ in steps(range(1)):
        blocks.append(torch.empty(floats(1500)))  # blame


@planted("fragmentation")
def halves_freed_over_several_steps(steps):
    kept = []
    for _ in steps(range(4)):
        kept += [torch.empty(floats(0.5)) for _ in range(440)]
    del kept[::2]
    for _ in steps(range(1)):
        torch.empty(floats(256))  # blame


@planted("fragmentation")
def small_request_among_smaller_holes(steps):
    for _ in steps(range(1)):
        blocks = [torch.empty(floats(2)) for _ in range(510)]
        del blocks[::3]
        torch.empty(floats(16))  # blame


@planted("fragmentation")
def cache_of_another_stream(steps):
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.empty(floats(800))
        _pin = torch.empty(floats(4))
    for _ in steps(range(1)):
        torch.empty(floats(400))  # blame


@planted("external_memory", WITH_DEVICE_SIZE)
def a_third_taken_from_a_model_that_would_fit(steps):
    take_outside_pytorch(350)
    model, optimizer = trainer(mlp(512, 48))
    for _ in steps(range(3)):
        update(model(torch.randn(8192, 512)).sum(), optimizer)


@planted("external_memory", WITH_DEVICE_SIZE)
def nearly_all_taken(steps):
    take_outside_pytorch(1015)
    mlp()


@planted("external_memory", WITH_DEVICE_SIZE)
def a_library_grows_each_step(steps):
    model, optimizer = trainer(mlp())
    for step in steps(range(100)):
        torch.cuda.empty_cache()
        take_outside_pytorch(min(40 * (step + 1), 900))
        update(model(torch.randn(4096, 1024)).sum(), optimizer)
