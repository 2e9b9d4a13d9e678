"""Loops that are not a DataLoader, a forward pass and an optimizer. Each runs unedited, and has its true counts."""

import json
from collections import Counter
from pathlib import Path

import pytest
from loops import MODEL
from support import rows, script, torchprobe, warnings_in

GIVEN = """
import copy, gc, threading
x = torch.ones(2, 4, device=device)
def learner():
    model = make_model()
    return model, torch.optim.SGD(model.parameters(), lr=0.01)
def update(model, optimizer, batch=x):
    optimizer.zero_grad(); model(batch.to(device)).sum().backward(); optimizer.step()
@torch.no_grad()
def evaluate(model, batches):
    was_training = model.training
    model.eval()
    for batch in batches: model(batch[0].to(device)).sum().item()
    model.train(was_training)
class Samples(torch.utils.data.Dataset):
    def __init__(self, length): self.length = length
    def __len__(self): return self.length
    def __getitem__(self, index): return [torch.ones(4)]
def fetching_ahead(loader):
    batches = iter(loader); ahead = next(batches)
    for batch in batches:
        yield ahead
        ahead = batch
    yield ahead
class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.blocks = nn.Linear(4, 4), nn.ModuleList([nn.Linear(4, 2), nn.ReLU(), nn.Linear(2, 4)])
    def decode(self, code):
        for block in self.blocks: code = block(code)
        return code
    def forward(self, batch): return self.decode(self.encoder(batch))
    def generate(self, batch): return self(self(batch))
"""

LOOPS = {
    "by hand, with accumulation": (
        """
        model = make_model()
        for step in range(8):
            for _ in range(3): model(x).sum().backward()
            with torch.no_grad():
                for weight in model.parameters(): weight -= 0.01 * weight.grad
            model.zero_grad()
            if step % 4 == 3: evaluate(model, [[x]] * 2)
        """,
        {"train": 8, "validation": 4},
    ),
    "by hand, with bare tensors and .data": (
        """
        weight = torch.ones(4, requires_grad=True)
        for _ in range(9):
            (weight * weight).sum().backward()
            weight.data -= 0.1 * weight.grad.data; weight.grad.data.zero_()
        """,
        {"train": 9},
    ),
    "by hand, with autograd.grad": (
        """
        model = make_model()
        for (batch,) in make_loader(7):
            gradients = torch.autograd.grad(model(batch.to(device)).sum(), list(model.parameters()))
            with torch.no_grad(): torch._foreach_add_(list(model.parameters()), gradients, alpha=-0.01)
        """,
        {"train": 7},
    ),
    "inside backward, with no loader": (
        """
        model = make_model()
        for weight in model.parameters():
            optimizer = torch.optim.SGD([weight], lr=0.1)
            weight.register_post_accumulate_grad_hook(lambda _, one=optimizer: one.step() or one.zero_grad())
        for _ in range(6): model(x).sum().backward()
        """,
        {"train": 6},
    ),
    "on threads, one after another": (
        """
        pair = learner()
        for _ in range(2):
            thread = threading.Thread(target=lambda: [update(*pair, batch) for (batch,) in make_loader(5)])
            thread.start(), thread.join()
        update(*pair)
        """,
        {"train": 11},
    ),
    "fed by a thread, after gc.freeze": (
        """
        import queue
        pairs, batches = [learner(), learner()], queue.Queue(1)
        gc.freeze()
        threading.Thread(target=lambda: [batches.put(batch) for (batch,) in make_loader(6)]).start()
        for _ in range(6):
            batch = batches.get()
            for pair in pairs: update(*pair, batch)
        """,
        {"train": 6},
    ),
    "evaluation first, of an average, and of a reloaded model": (
        """
        model, optimizer = learner()
        average = copy.deepcopy(model).eval()
        for step in range(12):
            if step % 6 == 0: evaluate(model, [[x]] * 3)
            update(model, optimizer)
            if step % 4 == 3: evaluate(average, [[x]])
        evaluate(make_model(), [[x]] * 2)
        """,
        {"train": 12, "validation": 11},
    ),
    "the same with loaders that fetch ahead": (
        """
        model, optimizer = learner()
        average, training, held_out = copy.deepcopy(model).eval(), DataLoader(Samples(4)), DataLoader(Samples(3))
        evaluate(model, fetching_ahead(held_out))
        for epoch in range(3):
            for (batch,) in fetching_ahead(training): update(model, optimizer, batch)
            evaluate(average, fetching_ahead(held_out))
            for (batch,) in held_out:
                with torch.no_grad(): average(batch.to(device))
        """,
        {"train": 12, "validation": 21},
    ),
    "a teacher with no loader": (
        """
        (model, optimizer), teacher = learner(), make_model().eval()
        for _ in range(8):
            with torch.no_grad(): teacher(x)
            update(model, optimizer)
        """,
        {"train": 8},
    ),
    "samples drawn in training mode, between passes that fetch ahead": (
        """
        model, optimizer = learner()
        for epoch in range(3):
            for (batch,) in fetching_ahead(DataLoader(Samples(4))): update(model, optimizer, batch)
            with torch.no_grad(): model(x), model(x)
        """,
        {"train": 12},
    ),
    "evaluation through a method that calls the layers": (
        """
        model = Autoencoder().to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for epoch in range(2):
            for (batch,) in make_loader(4): update(model.train(), optimizer, batch)
            with torch.no_grad(): [model.eval().decode(x) for _ in range(3)]
        """,
        {"train": 8, "validation": 6},
    ),
    "inference through methods": (
        """
        model = Autoencoder().to(device).eval()
        with torch.no_grad():
            for _ in range(3): model.forward(x)
            for _ in range(2): model.generate(x)
        """,
        {"predict": 7},
    ),
    "inference from a loader": (
        """
        model = make_model().eval()
        for (batch,) in DataLoader(Samples(5)):
            with torch.inference_mode(): model(batch.to(device)), model(batch.to(device))
        """,
        {"predict": 5},
    ),
}


@pytest.mark.parametrize("loop", LOOPS)
def test_the_counts_are_true(loop):
    source, counts = LOOPS[loop]
    done = torchprobe("run", "--output=run", script(MODEL, GIVEN, source))
    assert Counter(row["stage"] for row in rows("run")) == counts and not warnings_in(done.stderr)
    assert all([row["step"] for row in rows("run") if row["stage"] == s] == list(range(n)) for s, n in counts.items())
    assert not any("trial" in row for row in rows("run"))


def test_a_trace_reaches_the_calls_of_a_job_that_only_infers():
    source = "model = make_model().eval()\nwith torch.no_grad(): [model(x) for _ in range(9)]"
    done = torchprobe("run", "--output=run", "--trace=3:5", script(MODEL, GIVEN, source))
    events = json.loads(Path("run/rank0/trace-predict-3-4.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "aten::linear" for event in events) == 4 and not warnings_in(done.stderr)


@pytest.mark.parametrize("batches", ["make_loader(4)", "[[x]] * 4"])
def test_each_new_model_and_optimizer_is_a_trial(batches):
    source = f"""
        kept = []
        for trial in range(3):
            kept.append(learner())
            for (batch,) in {batches}: update(*kept[-1], batch)
            evaluate(kept[-1][0], {batches})
    """
    torchprobe("run", "--output=run", script(MODEL, GIVEN, source))
    found = Counter((row["stage"], row.get("trial", 0)) for row in rows("run"))
    assert found == {(stage, trial): 4 for stage in ("train", "validation") for trial in range(3)}


@pytest.mark.parametrize("batches", ["DataLoader(Samples(4))", "[[x]] * 4"])
@pytest.mark.parametrize("evaluations", [1, 2], ids=["evaluated after", "evaluated before and after"])
def test_a_trial_keeps_its_own_steps_while_earlier_models_live_on_in_eval_mode(batches, evaluations):
    source = f"""
        kept = []
        for trial in range(3):
            (model, optimizer), training, held_out = learner(), {batches}, {batches}
            kept += model, optimizer, training, held_out
            if {evaluations} == 2: evaluate(model, held_out)
            for (batch,) in training: update(model, optimizer, batch)
            evaluate(model.eval(), held_out)
    """
    torchprobe("run", "--output=run", script(MODEL, GIVEN, source))
    found = Counter((row["stage"], row.get("trial", 0)) for row in rows("run"))
    counts = {"train": 4, "validation": 4 * evaluations}
    assert found == {(stage, trial): count for stage, count in counts.items() for trial in range(3)}
