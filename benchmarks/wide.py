"""The other features, on small and large inputs."""

import itertools
import sys
from pathlib import Path

import nvtx
import psutil
import torch
from harness import print_row, seconds_of, seconds_of_command, side_by_side
from torch import nn
from torchprobe.adapters.plain import annotate, instrument

import torchprobe as tp
from torchprobe.launch.unmarked import watch_unmarked_loop

TORCHPROBE = (sys.executable, "-m", "torchprobe")


def hook_every_layer(model):
    """The usual recipe."""
    hooks = []
    for name, layer in model.named_modules():
        hooks.append(layer.register_forward_pre_hook(lambda *_, name=name: nvtx.push_range(name)))
        hooks.append(layer.register_forward_hook(lambda *_: nvtx.pop_range(), always_call=True))
    return hooks


def a_range_per_layer(count):
    model, batch = nn.Sequential(*(nn.Identity() for _ in range(count))), torch.ones(1)
    repeats = 20_000 // count

    def per_layer(steps):
        return seconds_of(lambda: [model(batch) for _ in steps]) / repeats / count

    def ours(timed):
        bare = per_layer(range(repeats))
        with instrument(model, modules=True), tp.Probe(disable=not timed) as probe:
            list(probe.steps(range(1)))
            return per_layer(probe.steps(range(repeats))) - bare

    def theirs():
        bare, hooks = per_layer(range(repeats)), hook_every_layer(model)
        hooked = per_layer(range(repeats))
        for hook in hooks:
            hook.remove()
        return hooked - bare

    name = f"a range per layer, {count:,} modules"
    side_by_side(name, lambda: ours(False), "forward hooks that call `nvtx`", theirs)
    side_by_side(f"{name}, timed and recorded", lambda: ours(True))
    side_by_side(
        f"`instrument` and `remove`, {count:,} modules",
        lambda: seconds_of(lambda: instrument(model, modules=True).remove()),
    )


class Numbers(torch.utils.data.Dataset):
    def __len__(self):
        return 20_000

    def __getitem__(self, index):
        return index


def per_sample(**options):
    with tp.Probe(**options) as probe:
        return seconds_of(list, probe.steps(torch.utils.data.DataLoader(Numbers(), 100))) / len(Numbers())


def annotated_sample():
    bare = per_sample()
    with annotate(Numbers, "__getitem__"):
        return per_sample() - bare


def module_call_under_run(count=5000):
    """Last, since it patches torch for good."""
    layers, batch = [nn.Identity() for _ in range(count)], torch.ones(1)
    models = {"outside any phase": nn.Sequential(*layers), "inside a model": nn.Sequential(nn.Linear(1, 1), *layers)}
    bare = {where: min(seconds_of(model, batch) for _ in range(30)) for where, model in models.items()}
    watch_unmarked_loop(may_have_no_steps=True)
    for where, model in models.items():
        added = [(seconds_of(model, batch) - bare[where]) / count for _ in range(30)]
        print_row(f"a module call under `torchprobe run`, {where}", added)


def long_run(steps):
    probe = tp.Probe(output=Path(f"run{steps}"))
    for _ in probe.steps(itertools.repeat(None, steps)):
        with tp.span("forward"):
            pass
    print_row(f"closing and summing up a run of {steps:,} steps", [seconds_of(probe.close)])
    for name, arguments in {
        "`report --html`": ("report", probe.directory, "--html", "page.html"),
        "`compare`": ("compare", probe.directory, probe.directory),
    }.items():
        side_by_side(
            f"{name}, {steps:,} steps",
            lambda arguments=arguments: seconds_of_command(*TORCHPROBE, *arguments),
            rounds=3,
        )


def memory_over_a_long_run(steps=3_000_000):
    """First, while the process has no freed memory to reuse."""
    resident = psutil.Process().memory_info
    with tp.Probe(output="long") as probe:
        before = highest = resident().rss
        for step in probe.steps(range(steps)):
            with tp.span(f"name {step}"):
                highest = highest if step % 10_000 else max(highest, resident().rss)
    name = f"host memory added over {steps:,} empty steps with unique span names"
    print_row(name, [highest - before], at_most=30e6, show=lambda size: f"{size / 1e6:.0f} MB")


memory_over_a_long_run()
a_range_per_layer(50)
a_range_per_layer(5000)
side_by_side("a sample with `annotate`, timed", annotated_sample)
side_by_side("a sample with `ranges=True`, timed", lambda: per_sample(ranges=True) - per_sample())
long_run(100)
long_run(1_000_000)
module_call_under_run()
