import copy
import importlib
import pickle
from pathlib import Path

import pytest
import torch
from loops import LIGHTNING_TASK, MODEL, PHASES, Diary, captured_steps, captures
from support import nvtx_ranges, python, rows, script, torchprobe
from torch.utils.data import DataLoader

L = pytest.importorskip("lightning")
pytest.importorskip("pytorch_lightning")

from torchprobe.adapters.lightning import ProbeCallback, ProbeProfiler  # noqa: E402

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
pytestmark = pytest.mark.filterwarnings("ignore")


class Steps:
    def __init__(self, fail_at=None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.lr, self.fail_at = torch.nn.Linear(4, 1), torch.nn.Linear(4, 1), 0.1, fail_at

    def forward(self, batch):
        return self.first(batch).square().mean()

    def training_step(self, batch, index):
        if index == self.fail_at:
            raise KeyError("mine")
        return self(batch)

    validation_step = test_step = predict_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)


class Task(Steps, L.LightningModule):
    pass


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.ones(4, 4))


def loader(batches):
    return DataLoader(torch.ones(batches, 4))


def trainer_with(diary, package=L, callbacks=(), **settings):
    settings = {"logger": False, "enable_checkpointing": False, "max_epochs": 2, **QUIET, **settings}
    return package.Trainer(callbacks=[ProbeCallback(output="run", listeners=[diary]), *callbacks], **settings)


@pytest.mark.parametrize("name", ["lightning", "pytorch_lightning"])
def test_every_stage_in_both_packages(name):
    package, diary = importlib.import_module(name), Diary()
    task, trainer = type("Task", (Steps, package.LightningModule), {})(), trainer_with(diary, package)
    trainer.fit(task, loader(3), loader(4))
    trainer.validate(task, loader(1), verbose=False)
    trainer.test(task, loader(2), verbose=False)
    trainer.predict(task, loader(5))
    trainer.fit_loop.max_epochs = 3
    trainer.fit(task, loader(3))
    stages = {"sanity": 2, "train": 9, "validation": 9, "test": 2, "predict": 5}
    assert {stage: diary.numbers(stage) for stage in stages} == {s: list(range(n)) for s, n in stages.items()}
    assert all(set(step.host_ns) == (PHASES if step.stage == "train" else {"data", "forward"}) for step in diary.steps)
    assert len(rows("run")) == sum(stages.values())


def test_validation_in_the_middle_of_accumulation_nests():
    diary = Diary()
    trainer_with(diary, accumulate_grad_batches=4, val_check_interval=3, num_sanity_val_steps=0, max_epochs=1).fit(
        Task(), loader(6), loader(1)
    )
    assert [(step.stage, step.spans["forward"][0]) for step in diary.steps] == [
        ("validation", 1),
        ("train", 4),
        ("train", 2),
        ("validation", 1),
    ]


def test_a_loader_without_a_length_gives_no_extra_step():
    diary = Diary()
    trainer_with(diary).fit(Task(), DataLoader(Stream()), DataLoader(Stream()))
    assert diary.numbers() == diary.numbers("validation") == list(range(8))


def test_the_tuner_has_its_own_stage():
    diary, task = Diary(), Task()
    trainer = trainer_with(diary, max_epochs=1)
    L.pytorch.tuner.Tuner(trainer).lr_find(task, loader(30), num_training=20, early_stop_threshold=None)
    trainer.fit(task, loader(3))
    assert len(diary.numbers("tune")) == 20 and diary.numbers() == [0, 1, 2]


def test_an_exception_closes_everything_and_comes_through():
    diary = Diary()
    with pytest.raises(KeyError, match="mine") as raised:
        trainer_with(diary).fit(Task(fail_at=2), loader(5))
    assert diary.errors == [raised.value] and [row["step"] for row in rows("run")] == [0, 1, 2]


def test_a_checkpoint_is_noted_holds_nothing_of_ours_and_resumes_with_no_steps_left(warnings):
    diary, task = Diary(), Task()
    saver = L.pytorch.callbacks.ModelCheckpoint("saved", "last", every_n_train_steps=3, enable_version_counter=False)
    trainer_with(diary, callbacks=[saver], enable_checkpointing=True, max_steps=6).fit(task, loader(10))
    assert [step.number for step in diary.steps if "checkpoint" in step.events] == [3]
    assert b"torchprobe" not in Path("saved/last.ckpt").read_bytes()
    trainer_with(diary, max_steps=6).fit(task, loader(10), ckpt_path="saved/last.ckpt")
    assert diary.numbers() == list(range(6)) and "no steps" in warnings()[0]


def test_the_trainer_can_be_copied_while_it_runs():
    class Copier(L.Callback):
        def on_train_batch_start(self, trainer, *args):
            copies.append((pickle.dumps(trainer.callbacks[0]), copy.deepcopy(trainer.callbacks[0])))
            pickle.dumps(trainer.profiler)

    copies, diary = [], Diary()
    trainer_with(diary, callbacks=[Copier()], profiler=ProbeProfiler()).fit(Task(), loader(1))
    assert len(copies) == 2 and diary.numbers() == [0, 1]


def test_unedited_a_sweep_gives_trials_and_the_tuner_its_own_stage():
    source = """
        for trial in range(2):
            task = Task(); task.lr = 0.1
            trainer = L.Trainer(max_epochs=1, **QUIET)
            if not trial:
                tuner = L.pytorch.tuner.Tuner(trainer)
                tuner.lr_find(task, make_loader(30), num_training=20, early_stop_threshold=None)
            trainer.fit(task, make_loader(3))
    """
    torchprobe("run", "--output=run", script(MODEL, LIGHTNING_TASK, source))
    train = [(row["step"], row.get("trial"), row["samples"]) for row in rows("run") if row["stage"] == "train"]
    assert train == [(step, trial, 2) for trial in (None, 1) for step in range(3)]
    assert sum(row["stage"] == "tune" for row in rows("run")) == 20


def test_metrics_go_to_the_trainers_logger_at_its_own_step():
    import pandas

    callback = ProbeCallback(stats="every 2")
    logger = L.pytorch.loggers.CSVLogger("logs", version=0)
    L.Trainer(max_epochs=1, accumulate_grad_batches=2, logger=logger, callbacks=[callback], **QUIET).fit(
        Task(), loader(10)
    )
    table = pandas.read_csv("logs/lightning_logs/version_0/metrics.csv")
    assert list(table["step"]) == [0, 2, 4] and (table["torchprobe/train/rss_bytes"] > 0).all()


@pytest.mark.parametrize("beside_callback", [False, True])
def test_the_profiler_makes_every_hook_a_span(beside_callback):
    import fsspec

    callbacks = [ProbeCallback(output="run")] if beside_callback else []
    options = {} if beside_callback else {"output": "run"}
    profiler = ProbeProfiler(dirpath=(url := Path("logs").absolute().as_uri()), filename="hooks", **options)
    L.Trainer(max_epochs=1, logger=False, profiler=profiler, callbacks=callbacks, **QUIET).fit(Task(), loader(3))
    assert [row["step"] for row in rows("run")] == [0, 1, 2]
    assert rows("run")[1]["spans"]["[Strategy]SingleDeviceStrategy.training_step"][0] == 1
    with fsspec.open(f"{url}/fit-hooks.txt", "r") as file:
        summary = file.read()
    assert (
        "[LightningModule]Task.optimizer_step" in summary and "[Callback]ModelCheckpoint.on_train_batch_end" in summary
    )


def test_the_profiler_holds_a_bounded_number_of_names():
    profiler = ProbeProfiler()
    profiler.start("outer")
    for number in range(30_000):
        with profiler.profile(f"action {number}"):
            pass
    profiler.stop("outer")
    lines = profiler.summary().splitlines()[2:]
    assert len(profiler._actions) <= 20_000 and len(lines) == 20_001
    assert sum(int(line.split()[1].replace(",", "")) for line in lines) == 30_001


def test_a_compiled_module_keeps_its_steps_and_one_graph():
    graphs, diary = [], Diary()
    torch.compiler.reset()
    task = torch.compile(Task(), backend=lambda graph, inputs: graphs.append(graph) or graph.forward, dynamic=True)
    trainer_with(diary, profiler=ProbeProfiler()).fit(task, loader(1))
    assert diary.numbers() == [0, 1] and set(diary.steps[1].host_ns) == PHASES and len(graphs) == 1


def test_configured_from_lightning_cli_yaml():
    pytest.importorskip("jsonargparse")
    Path("config.yaml").write_text("""
trainer:
  max_epochs: 1
  profiler: {class_path: torchprobe.adapters.lightning.ProbeProfiler, init_args: {dirpath: ., filename: hooks}}
  callbacks:
    - class_path: torchprobe.adapters.lightning.ProbeCallback
      init_args:
        output: run
        trace: "1:3"
        stats: every 2
        ranks: [0]
        memory: {max_entries: 1000}
""")
    source = """
        from lightning.pytorch.cli import LightningCLI
        class Whole(Task):
            def train_dataloader(self): return make_loader(4)
        LightningCLI(Whole)
    """
    python(script(MODEL, LIGHTNING_TASK, source), "fit", "--config", "config.yaml")
    assert Path("run/rank0/trace-train-1-2.json").exists() and Path("fit-hooks.txt").exists()
    assert len(rows("run", "stats")) == 4


VARIANTS = {
    "accumulation": "fit(Task(), accumulate_grad_batches=3)",
    "two optimizers": """
        class Manual(Task):
            automatic_optimization = property(lambda self: False)
            def training_step(self, batch, index):
                for optimizer in self.optimizers():
                    self.manual_backward(self.model(batch[0]).sum())
                    optimizer.step()
            def configure_optimizers(self):
                return [torch.optim.SGD(self.model[index].parameters(), lr=0.01) for index in (0, 3)]
        fit(Manual())
    """,
    "resume": """
        first = L.Trainer(max_steps=2, **QUIET)
        first.fit(Task(), make_loader(30))
        first.save_checkpoint("two.ckpt")
        fit(Task(), "two.ckpt")
    """,
}
FIT = """
    from torchprobe.adapters.lightning import ProbeCallback
    def fit(task, checkpoint=None, **settings):
        trainer = L.Trainer(max_steps=20, callbacks=[ProbeCallback()], **QUIET, **settings)
        trainer.fit(task, make_loader(30), ckpt_path=checkpoint)
"""


@pytest.mark.nsys
@pytest.mark.parametrize("variant", VARIANTS)
def test_windows_hold_exactly_their_steps(variant):
    torchprobe("run", "--capture=3:5,8", "--output=run", script(MODEL, LIGHTNING_TASK, FIT, VARIANTS[variant]))
    assert [captured_steps(capture) for capture in captures()] == [[(3, PHASES), (4, PHASES)], [(8, PHASES)]]


@pytest.mark.nsys
def test_set_up_epochs_checkpoints_and_errors_are_in_their_domains():
    source = """
        import contextlib, torchprobe as tp
        def during(step):
            if os.path.exists("one.ckpt"): raise KeyError
        with tp.capture(), contextlib.suppress(KeyError):
            trainer = L.Trainer(max_epochs=1, **QUIET)
            trainer.fit(Task(), make_loader(2))
            trainer.save_checkpoint("one.ckpt")
            L.Trainer(max_epochs=2, **QUIET).fit(Task(), make_loader(2), ckpt_path="one.ckpt")
    """
    torchprobe("run", "--capture=triggered", "--output=run", script(MODEL, LIGHTNING_TASK, source))
    seen = {(found.domain, found.name) for found in nvtx_ranges(*captures())}
    expected = [
        ("init", "setup"),
        ("train", "epoch"),
        ("checkpoint", "save"),
        ("checkpoint", "load"),
        ("error", "KeyError"),
    ]
    assert seen >= set(expected)
