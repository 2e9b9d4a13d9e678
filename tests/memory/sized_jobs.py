"""Trains each model once with a small batch under a Probe, and finds its true largest batch by bisection.

Usage: sized_jobs.py FOLDER [NAME...]. Each model's results go to FOLDER/NAME/truth.json.
"""

import contextlib
import gc
import json
import random
import sys
from pathlib import Path

import torch
from planted_parts import mlp, transformer
from planting import MIB, cap_device, clean_up
from torch import nn
from torch.nn import functional

import torchprobe as tp
from torchprobe.analysis.snapshot.gpu_memory import gpu_memory
from torchprobe.rundir.layout import rank_folders

ROOM = 512 * MIB


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attn, self.mlp, self.norm = Attention(width), mlp(width, 2), nn.LayerNorm(width)

    def forward(self, x):
        x = x + self.attn(self.norm(x))
        return x + self.mlp(x)


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.keys, self.out = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        keys = self.keys(x)
        return self.out((keys @ x.mT).softmax(-1) @ x)


class LanguageModel(nn.Module):
    def __init__(self, vocabulary, width, depth):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary, bias=False)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = block(hidden)
        return functional.cross_entropy(self.head(hidden).flatten(0, 1), tokens.flatten())


class Contrastive(nn.Linear):
    def forward(self, x):
        codes = super().forward(x)
        return (codes @ codes.T).log_softmax(-1)


def convolutions():
    return nn.Sequential(*(nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16)) for _ in range(3)))


def sized(make, batch, *shape, taken=0, **options):
    return make, batch, shape, taken, options


MODELS = {
    "mlp": sized(lambda: mlp(1024, 8), 1024, 1024),  # each activation is as large as a weight
    "heavy_weights": sized(lambda: mlp(2048, 5), 8, 2048),
    "transformer": sized(lambda: transformer(256, 3), 8, 128, 256),
    "large_logits": sized(lambda: LanguageModel(30_000, 128, 1), 2, 64, tokens=True),
    "accumulation": sized(lambda: mlp(1024, 8), 64, 1024, accumulate=3),
    "mixed_precision": sized(lambda: mlp(1024, 8), 32, 1024, autocast=True),
    "mixed_transformer": sized(lambda: transformer(256, 3), 2, 128, 256, autocast=True, zero_first=True),
    "variable_lengths": sized(lambda: LanguageModel(500, 64, 3), 2, 512, tokens=True, vary=True),
    "contrastive": sized(lambda: Contrastive(32, 32), 200, 32),
    "convolutions": sized(convolutions, 4, 16, 128, 128),
    "on_a_full_gpu": sized(lambda: LanguageModel(2000, 256, 4), 4, 128, tokens=True, taken=2900 * MIB),
}


def train(name, batch, steps):
    make, _, shape, taken, options = MODELS[name]
    lengths, parts = random.Random(1), options.get("accumulate", 1)
    _ballast = torch.empty(taken, dtype=torch.uint8, device="cuda")
    with torch.device("cuda"):
        model = make()
    optimizer = torch.optim.AdamW(model.parameters())

    def loader():
        for _ in range(parts * (12 if options.get("vary") else 4)):
            size = (lengths.randint(100, shape[0]),) if options.get("vary") else shape
            yield torch.empty(batch, *size, dtype=torch.long if options.get("tokens") else None, device="cuda")

    for at, inputs in enumerate(steps(loader(), accumulate=parts) if steps else loader()):
        with torch.autocast("cuda", torch.bfloat16, enabled=options.get("autocast", False)):
            loss = model(inputs).mean()
        if options.get("zero_first"):
            optimizer.zero_grad()
        loss.backward()
        if at % parts == parts - 1:
            optimizer.step()
            if not options.get("zero_first"):
                optimizer.zero_grad()
    return torch.cuda.max_memory_allocated()


def fits(name, batch):
    peak = None
    with contextlib.suppress(torch.OutOfMemoryError):
        peak = train(name, batch, None)
    clean_up()
    return peak is not None


def main(folder, *names):
    torch.backends.cudnn.enabled = False
    torch.optim.SGD([torch.zeros(1)]).step()  # its first use imports half of torch
    gc.freeze()
    for name in names or MODELS:
        cap_device(ROOM + MODELS[name][3])
        with tp.Probe(output=Path(folder, name), stats="never") as probe:
            peak = train(name, MODELS[name][1], probe.steps)
        clean_up()
        named = gpu_memory(rank_folders(Path(folder, name)))["largest_batch"]
        low, high = named, 4 * named
        while high - low > max(low // 50, 1):
            middle = int((low * high) ** 0.5) if high > 2 * low else (low + high) // 2
            low, high = (middle, high) if fits(name, middle) else (low, middle)
        truth = {"peak_bytes": peak, "named_batch_fits": fits(name, named), "largest_batch": low}
        Path(folder, name, "truth.json").write_text(json.dumps(truth))


if __name__ == "__main__":
    main(*sys.argv[1:])
