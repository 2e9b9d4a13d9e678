import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from loops import MODEL, Diary, captures
from support import nvtx_ranges, script, torchprobe
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchprobe.adapters.plain import annotate, instrument

import torchprobe as tp
from torchprobe.errors import OptionError


class Net(nn.Module):
    def __init__(self, recompute=None):
        super().__init__()
        torch.manual_seed(0)
        self.block = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 4))
        self.recompute = recompute

    def forward(self, x):
        return (
            self.block(x) if self.recompute is None else checkpoint(self.block, x, use_reentrant=self.recompute)
        ).sum()


def one_step(work):
    diary = Diary()
    with tp.Probe(listeners=[diary]), tp.step():
        work()
    opened, closed = ([what for action, what in diary.entries if action == kind] for kind in ("open", "close"))
    assert sorted(map(str, opened)) == sorted(map(str, closed))
    return {name: count for name, (count, _) in diary.steps[0].spans.items()}


@pytest.mark.parametrize("recompute", [None, True, False])
def test_layers_and_phases_with_identical_gradients(recompute):
    plain, model, x = Net(recompute), Net(recompute), torch.ones(2, 4, requires_grad=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    plain(x).backward()
    with instrument(model, optimizer, modules=True):
        counts = one_step(lambda: (model(x).backward(), optimizer.step()))
    assert (counts["forward"], counts["backward"], counts["optimizer"]) == (1, 1, 1)
    assert counts["block.1"] == (1 if recompute is None else 2)
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(plain.parameters(), model.parameters(), strict=True))


def test_a_closure_suspends_the_optimizer_phase():
    model = Net()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
    calls = []

    def closure():
        calls.append(loss := model(torch.ones(2, 4)).square())
        loss.backward()
        return loss

    with instrument(model, optimizer):
        counts = one_step(lambda: optimizer.step(closure))
    assert counts == {"forward": len(calls), "backward": len(calls), "optimizer": 1}


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_ranges_close_when_a_layer_raises(error):
    class Failing(nn.Module):
        def forward(self, x):
            raise error

    model = nn.Sequential(nn.Sequential(Failing()))

    def work():
        with pytest.raises(error):
            model(1)

    with instrument(model, modules=True):
        assert one_step(work) == {"forward": 1, "0": 1, "0.0": 1}


def test_copies_are_inert_and_hold_nothing_of_ours():
    model, saved = Net(), io.BytesIO()
    with instrument(model, modules=True) as handle, annotate(model, "forward"):
        torch.save(model, saved)
        assert b"torchprobe" not in saved.getvalue()
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert one_step(lambda twin=twin: twin(torch.ones(4))) == {}
        if hasattr(torch.jit, "script"):  # gone in torch 2.16
            assert torch.jit.script(model.block)(torch.ones(4)).sum() == model(torch.ones(4))
        copy.deepcopy(handle).remove()
        assert one_step(lambda: model(torch.ones(4)))["forward"] == 1


def test_instrumenting_twice_doubles_nothing_and_all_is_undone():
    before = nn.Module.__call__, torch.autograd.backward, torch.amp.GradScaler.step
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    instrument(model, optimizer, modules=True)
    instrument(model, optimizer=optimizer, modules=True)
    assert set(one_step(lambda: (model(torch.ones(4)).backward(), optimizer.step())).values()) == {1}  # noqa: F821
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None and "__call__" not in vars(Net)
    assert (nn.Module.__call__, torch.autograd.backward, torch.amp.GradScaler.step) == before


class Data(torch.utils.data.Dataset):
    def __getitem__(self, index):
        return index

    @staticmethod
    def helper():
        return "help"


def test_annotate_an_object_or_a_class():
    one, other, original = Data(), Data(), Data.__getitem__
    with annotate(one, "__getitem__"), annotate(one, "__getitem__"):
        assert one_step(lambda: (one[1], other[2])) == {"Data.__getitem__": 1}
    with annotate(Data, "__getitem__", "helper"):
        assert one_step(lambda: (one[1], other[2], one.helper())) == {"Data.__getitem__": 2, "Data.helper": 1}
    assert Data.__getitem__ is original and one.helper() == "help"
    with pytest.raises(OptionError, match="no method 'missing'"):
        annotate(one, "missing")


def test_annotate_a_module_function():
    with annotate(torch.nn.functional, "relu"):
        assert one_step(lambda: Net()(torch.ones(4))) == {"torch.nn.functional.relu": 1}


def test_ready_made_ranges_leave_the_batches_as_they_were():
    loader, diary = torch.utils.data.DataLoader(Data(), batch_size=2, sampler=range(4)), Diary()
    with tp.Probe(ranges=True, listeners=[diary]) as probe:
        assert [batch.tolist() for batch in probe.steps(loader)] == [[0, 1], [2, 3]]
    counts = {name: count for name, (count, _) in diary.steps[0].spans.items()}
    assert counts == {"data": 1, "sampler": 1, "Data.__getitem__": 2, "collate_fn": 1}


@pytest.mark.nsys
def test_ranges_in_spawned_workers_and_pytorch_geometric():
    pytest.importorskip("torch_geometric")
    source = """
        from torch_geometric.data import Data
        from torch_geometric.loader import DataLoader
        from torch_geometric.nn import GCNConv
        from torch_geometric.sampler import NeighborSampler, NodeSamplerInput
        from torchprobe.adapters.plain import annotate
        import contextlib
        class Graphs(torch.utils.data.Dataset):
            def __len__(self): return 4
            def __getitem__(self, index): return self.build()
            def build(self): return Data(x=torch.ones(3, 4), edge_index=torch.tensor([[0, 1], [1, 2]]))
        if __name__ == "__main__":
            graphs, model = Graphs(), GCNConv(4, 1)
            annotate(graphs, "build")
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for batch in DataLoader(graphs, num_workers=1, multiprocessing_context="spawn", prefetch_factor=1):
                model(batch.x, batch.edge_index).sum().backward()
                optimizer.step()
                with contextlib.suppress(ImportError):  # sampling itself needs a compiled add-on
                    NeighborSampler(graphs.build(), [1]).sample_from_nodes(NodeSamplerInput(None, torch.tensor([0])))
                GCNConv(4, 1)
    """
    torchprobe("run", "--capture=0:3", "--output=run", script(MODEL, source), env={"NVIDIA_NVTX_RANGES": 1})
    ranges = nvtx_ranges(*captures())
    trainer = next(found.pid for found in ranges if found.name == "step")
    in_worker = {found.name for found in ranges if found.pid != trainer}
    in_trainer = {found.name for found in ranges if found.pid == trainer}
    assert {"Graphs.__getitem__", "Graphs.build", "collate_fn"} <= in_worker and "step" not in in_worker
    layers = {f"GCNConv.{method}" for method in ("propagate", "message", "aggregate", "update")}
    assert {"sampler", "NeighborSampler.sample_from_nodes", *layers} <= in_trainer
