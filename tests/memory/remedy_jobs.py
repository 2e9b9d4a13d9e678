"""Jobs that run out of 256 MiB, and fit once `mended` applies their remedy. Usage: remedy_jobs.py FOLDER [NAME...]

Each runs on an empty GPU, and again on one that is 85% full. Then it runs mended, which must not raise.
"""

import contextlib
import gc
import io
import itertools
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
from planted_parts import floats, mlp, trainer, transformer, update
from planting import MIB, cap_device, clean_up
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import torchprobe as tp
from torchprobe.analysis.snapshot import analyse_snapshot

ROOM = 256 * MIB
GPUS = {"empty": 0, "full": 1452 * MIB}
JOBS = {}


def job(remedy, kept_by=None):
    def register(function):
        JOBS[function.__name__] = function
        function.remedy, function.kept_by = remedy, kept_by
        return function

    return register


def batches(count, *shape):
    return itertools.repeat(torch.empty(shape, device="cpu"), count)


def train(steps, model, optimizer, count, *shape):
    for batch in steps(batches(count, *shape)):
        update(model(batch.cuda()).mean(), optimizer)


@job("no_grad")
def large_validation_batch(steps, mended):
    model, optimizer = trainer(mlp(256, 20))
    train(steps, model, optimizer, 8, 512, 256)
    with torch.set_grad_enabled(not mended):
        for batch in steps(batches(3, 20_000, 256), "validation"):
            model.eval()(batch.cuda()).mean().item()


@job("no_grad", "scores")
def unmarked_evaluation_that_keeps_its_losses(steps, mended):
    model, optimizer = trainer(transformer(128, 2))
    train(steps, model, optimizer, 8, 8, 64, 128)
    model.eval()
    scores = []
    with torch.set_grad_enabled(not mended):
        for batch in batches(60, 16, 64, 128):
            scores.append(functional.mse_loss(model(batch.cuda() + 0), batch.cuda()))


def saved_file(content):
    torch.save(content, file := io.BytesIO())
    return io.BytesIO(file.getvalue())


@job("map_location", "state")
def checkpoint_that_stays(steps, mended):
    model, optimizer = trainer(mlp(1024, 15), torch.optim.SGD)
    state = torch.load(saved_file(model.state_dict()), map_location="cpu" if mended else None)
    model.load_state_dict(state)
    train(steps, model, optimizer, 3, 1536, 1024)


@job("map_location")
def checkpoint_too_large_to_load_twice(steps, mended):
    model = mlp(2048, 9)
    model.load_state_dict(torch.load(saved_file({"model": model.state_dict()}), "cpu" if mended else None)["model"])


@job("release_traceback", "error")
def halves_inside_except(steps, mended):
    model = mlp(256, 16)

    def attempt(batch):
        for part in batch.split(len(batch) if first_try else 4096):
            model(part.cuda()).mean().backward()

    for batch in steps([*batches(9, 4096, 256), *batches(1, 32_768, 256)]):
        first_try = True
        try:
            attempt(batch)
            continue
        except torch.OutOfMemoryError as error:  # noqa: F841
            first_try = False
            if not mended:
                attempt(batch)
        attempt(batch)


@job("release_traceback", "failures")
def errors_kept_for_a_report(steps, mended):
    model, failures = mlp(256, 16), []
    for batch in steps([*batches(2, 2048, 256), *batches(1, 30_000, 256), *batches(2, 4096, 256)]):
        try:
            model(batch.cuda()).mean().backward()
        except torch.OutOfMemoryError as error:
            if failures:
                raise
            failures.append(None if mended else error)


@contextlib.contextmanager
def no_collections():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@job("collect_cycles", ".owner")
@no_collections()
def learner_and_callback(steps, mended):
    class Callback:
        pass

    class Learner:
        def __init__(self):
            self.model, self.optimizer = trainer(mlp(1024, 4))
            self.callbacks = [Callback()]
            self.callbacks[0].owner = self

    for _ in range(8):
        learner = Learner()
        train(steps, learner.model, learner.optimizer, 4, 16, 1024)
        del learner
        if mended:
            gc.collect()


@job("collect_cycles", "_forward_pre_hooks")
@no_collections()
def hook_that_closes_over_its_model(steps, mended):
    def fold():
        model, optimizer = trainer(mlp(2048, 3), torch.optim.SGD)
        model.register_forward_pre_hook(lambda *_: model and None)
        train(steps, model, optimizer, 20, 16, 2048)

    for _ in range(8):
        fold()
        if mended:
            gc.collect()


@job("cap_batch")
def one_long_sequence(steps, mended):
    model, optimizer = trainer(transformer(128, 3))
    for batch in steps(torch.empty(4, 3000 if at == 150 else 100 + at % 9, 128, device="cpu") for at in range(155)):
        update(model(batch[:, : 108 if mended else None].cuda()).mean(), optimizer)


@job("cap_batch")
def one_large_graph_with_no_loader(steps, mended):
    model, optimizer = trainer(mlp(256, 12))
    for nodes in steps([2000] * 20 + [30_000]):
        update(model(torch.empty(min(nodes, 2000) if mended else nodes, 256)).mean(), optimizer)


@job("foreach")
def adam_temporaries(steps, mended):
    model = mlp(512, 54)
    train(steps, model, torch.optim.Adam(model.parameters(), foreach=not mended), 3, 8, 512)


@job("foreach")
def rmsprop_temporaries(steps, mended):
    model = mlp(1024, 17)
    train(steps, model, torch.optim.RMSprop(model.parameters(), foreach=not mended), 3, 8, 1024)


@contextlib.contextmanager
def sharded(model, ranks):
    """This process holds one rank's share. The process group is a fake whose collectives do nothing."""
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        with torch.device("cpu"):
            for part in (*model[::2], model):
                fully_shard(part)
        yield
    finally:
        torch.distributed.destroy_process_group()


def train_sharded(steps, mended, depth, kind):
    with torch.device("cpu"):
        model = mlp(1024, depth)
    with sharded(model, mended["ranks"]) if mended else contextlib.nullcontext():
        train(steps, model.cuda(), kind(model.parameters(), lr=0.1), 3, 8, 1024)


@job("shard")
def optimizer_state(steps, mended):
    train_sharded(steps, mended, 22, torch.optim.AdamW)


@job("shard")
def gradients(steps, mended):
    train_sharded(steps, mended, 40, torch.optim.SGD)


@job("stop_keeping", "self.outputs")
def outputs_of_a_trainer(steps, mended):
    class Loop:
        def run(self):
            self.outputs = []
            model, optimizer = trainer(mlp(512, 2))
            for batch in steps(batches(80, 2048, 512)):
                output = model(batch.cuda())
                update(output.mean(), optimizer)
                self.outputs.append({"output": output.mean().item() if mended else output.detach()})

    Loop().run()


@job("stop_keeping", 'history["loss"]')
def graphs_in_a_history(steps, mended):
    (model, optimizer), history = trainer(mlp(512, 2)), defaultdict(list)
    for batch in steps(batches(80, 2048, 512)):
        update(model(batch.cuda()).mean(), optimizer)
        loss = model(batch.cuda()).mean()
        history["loss"].append(loss.item() if mended else loss)


@job("stop_keeping", "kept")
def leak_that_fills_the_device_between_two_readings(steps, mended):
    model, kept = nn.Linear(8, 8), []
    for step in steps(range(260)):
        model(torch.empty(8, 8)).sum().backward()
        if step >= 237 and not mended:
            kept.append(torch.empty(floats(50)))


def language_model(vocabulary):
    return nn.Sequential(nn.Embedding(vocabulary, 64), nn.Linear(64, vocabulary))


@job("smaller_batch")
def logits(steps, mended):
    model, optimizer = trainer(language_model(20_000))
    size = mended["largest_batch_upper_bound"] // 2 if mended else 16
    for tokens in steps([torch.zeros(size, 80, dtype=torch.long)] * 3):
        update(functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()), optimizer)


@job("smaller_batch")
def small_model_with_a_huge_batch(steps, mended):
    model, optimizer = trainer(mlp(256, 12))
    train(steps, model, optimizer, 3, mended["largest_batch_upper_bound"] // 4 if mended else 40_000, 256)


@job("checkpoint_activations")
def one_very_long_sample(steps, mended):
    model, optimizer = trainer(nn.Sequential(*(mlp(128, 6) for _ in range(8))))
    for batch in steps(batches(3, 1, 16_000, 128)):
        hidden = batch.cuda()
        for block in model:
            hidden = checkpoint(block, hidden, use_reentrant=False) if mended else block(hidden)
        update(hidden.mean(), optimizer)


def evaluate_with_trainer(vocabulary, rows, **arguments):
    from transformers import Trainer, TrainingArguments

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = language_model(vocabulary)

        def forward(self, input_ids, labels):
            logits = self.layers(input_ids)
            return {"loss": logits.mean(), "logits": logits}

    with torch.device("cpu"):
        row = dict.fromkeys(("input_ids", "labels"), torch.zeros(16, dtype=torch.long))
        quiet = {"report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}
        settings = TrainingArguments(
            tempfile.mkdtemp(dir="."), eval_accumulation_steps=arguments.pop("every", None), **quiet
        )
        Trainer(Model(), settings, eval_dataset=[row] * rows, compute_metrics=lambda _: {}, **arguments).evaluate()


@job("eval_accumulation", "all_preds")
def predictions_moved_off_the_gpu(steps, mended):
    evaluate_with_trainer(30_000, 80, every=1 if mended else None)


@job("eval_accumulation", "all_preds")
def predictions_reduced(steps, mended):
    reduce = (lambda logits, _: logits[..., 0].clone()) if mended else None
    evaluate_with_trainer(4000, 800, preprocess_logits_for_metrics=reduce)


def last_report(folder):
    return analyse_snapshot(max(Path(folder).rglob("oom*.pickle"), key=lambda path: path.stat().st_mtime_ns))


def run(function, folder, mended=None):
    with tp.Probe(output=folder, stats="never") as probe, torch.device("cuda"):
        function(probe.steps, mended)


def main(folder, *names):
    torch.optim.SGD([torch.zeros(1)]).step()  # its first use imports half of torch
    gc.freeze()
    for name in names or JOBS:
        for gpu, taken in GPUS.items():
            cap_device(ROOM + taken)
            ballast = torch.empty(taken, dtype=torch.uint8, device="cuda")
            with contextlib.suppress(torch.OutOfMemoryError):
                run(JOBS[name], Path(folder, name, gpu))
            del ballast
            clean_up()
        cap_device(ROOM)
        with contextlib.suppress(torch.OutOfMemoryError):
            run(JOBS[name], Path(folder, name, "mended"), last_report(Path(folder, name, "empty"))["findings"][0])
            Path(folder, name, "fitted").touch()
        clean_up()


if __name__ == "__main__":
    main(*sys.argv[1:])
