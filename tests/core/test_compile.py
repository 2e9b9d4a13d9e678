"""torch.compile sees the same graphs with and without us."""

import contextlib

import pytest
import torch
from loops import Diary
from torch import nn
from torchprobe.adapters.plain import annotate, instrument

import torchprobe as tp
from torchprobe.hooks.finder import StepFinder


class Graphs(list):
    def __call__(self, graph, inputs):
        self.append([str(node.target).split(" at ")[0] for node in graph.graph.nodes if node.op.startswith("call")])
        return graph.forward


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 1))

    def forward(self, x):
        return self.layers(x).sum()


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def test_every_block_compiles_whole_and_once():
    @tp.span("inner", payload=1)
    @tp.watch_oom("dumps")
    @tp.step
    def inner(x):
        return x.sin()

    def outer(x):
        with tp.step(), tp.span("forward", domain="train"), tp.capture(), tp.watch_oom("dumps"):
            tp.mark("here")
            tp.count(samples=1)
            return inner(x) + 1

    graphs, x = Graphs(), torch.randn(3)
    compiled = torch.compile(outer, backend=graphs, fullgraph=True)
    assert torch.equal(compiled(x), x.sin() + 1)
    diary = Diary()
    with tp.Probe(listeners=[diary]) as probe:
        for _ in probe.steps(range(12)):
            compiled(x)
    compiled(x)
    assert len(graphs) == 1 and all(set(step.spans) == {"data"} for step in diary.steps)


@pytest.mark.parametrize("name", ["forward", "mine"])
def test_a_block_kept_in_a_variable_adds_no_graph_break_and_no_recompilation(name):
    kept, step, graphs = tp.span(name), tp.step(), Graphs()

    def function(x):
        with step, kept:
            x = x.sin()
            torch._dynamo.graph_break()
            return x.cos()

    compiled = torch.compile(function, backend=graphs)
    compiled(torch.ones(2))
    with tp.Probe() as probe:
        for _ in probe.steps(range(3)):
            compiled(torch.ones(2))
    assert graphs == [["sin"], ["cos"]]


def test_many_functions_compile_through_one_decorator():
    graphs, diary = Graphs(), Diary()
    with tp.Probe(listeners=[diary]):
        for number in range(12):
            function = tp.step(tp.span(eval(f"lambda x: x + {number}")))
            assert torch.compile(function, backend=graphs, fullgraph=True)(torch.zeros(1)) == number
    assert len(graphs) == 12


def test_a_graph_break_inside_a_span_costs_nothing_more():
    def graphs_with(block):
        def function(x):
            with block("forward"):
                x = x.sin()
                torch._dynamo.graph_break()
                return x.cos()

        torch.compiler.reset()
        graphs = Graphs()
        compiled = torch.compile(function, backend=graphs)
        with tp.Probe() as probe:
            for _ in probe.steps(range(12)):
                compiled(torch.ones(2))
        return graphs

    assert graphs_with(tp.span) == graphs_with(lambda _: contextlib.nullcontext())


def train(how, hook, hook_after):
    """Returns the graphs, the final loss and the steps."""
    torch.compiler.reset()
    torch.manual_seed(0)
    graphs, diary, model = Graphs(), Diary(), Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    called = torch.compile(model, backend=graphs, fullgraph=True) if how == "model" else model
    if how == "in place":
        model.compile(backend=graphs, fullgraph=True)

    def update(batch):
        loss = called(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    update = torch.compile(update, backend=graphs) if how == "whole step" else update
    loader = torch.utils.data.DataLoader(torch.randn(24, 4), batch_size=2)
    with tp.Probe(listeners=[diary]) as probe, contextlib.ExitStack() as stack:
        for epoch in range(2):
            if hook and epoch == hook_after:
                stack.callback(hook(probe, called, optimizer).remove)
            for batch in loader if hook is find_steps else probe.steps(loader):
                loss = update(batch)
    return graphs, loss.item(), diary.steps


def find_steps(probe, model, optimizer):
    return StepFinder(lambda: probe.timeline)


def instrument_all(probe, model, optimizer):
    return instrument(model, optimizer, modules=True)


@pytest.mark.parametrize("hook_after", [0, 1], ids=["hooked first", "compiled first"])
@pytest.mark.parametrize("hook", [find_steps, instrument_all])
@pytest.mark.parametrize("how", ["model", "in place", "whole step"])
def test_hooks_change_no_graph(how, hook, hook_after):
    graphs, loss, steps = train(how, hook, hook_after)
    assert (graphs, loss) == train(how, None, None)[:2]
    assert len(steps) == (12 if hook is find_steps and hook_after else 24)
    assert {"data", "backward", "optimizer"} <= set(steps[-1].host_ns)
    assert "forward" in steps[-1].host_ns or how == "whole step"


def test_a_recompilation_is_recorded():
    compiled, diary = torch.compile(lambda x: x + 1, backend=Graphs(), dynamic=False), Diary()
    with tp.Probe(listeners=[diary]) as probe:
        for size in probe.steps([1, 1, 2, 2]):
            compiled(torch.ones(size))
    assert ["compile" in step.events for step in diary.steps] == [True, False, True, False]


def test_an_annotated_method_compiles_whole():
    graphs, model = Graphs(), Net()
    with annotate(Net, "forward"), annotate(model.layers[1], "forward"), tp.Probe() as probe:
        compiled = torch.compile(model, backend=graphs, fullgraph=True)
        for batch in probe.steps(torch.randn(12, 4)):
            assert compiled(batch) == model(batch)
    assert len(graphs) == 1
