"""A few milliseconds of pure Python between operators get their true share, which the job measures itself."""

import json
from pathlib import Path

import pytest
from support import python, script, torchprobe
from synthetic_runs import report_json

MODEL = """
    import json, os, sys, time, torch

    if sys.argv[2] == "one core":
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    MILLISECONDS, spent = float(sys.argv[1]), []
    STEPS = 100 if MILLISECONDS < 10 else 50

    def planted():
        began = time.perf_counter()
        while time.perf_counter() - began < MILLISECONDS / 1000: pass
        spent.append(time.perf_counter() - began)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.Linear(384, 384), torch.nn.Linear(384, 384)

        def forward(self, inputs):
            hidden = self.first(inputs)
            planted()
            return {"loss": self.second(hidden).mean()}

    samples = [{"inputs": row} for row in torch.randn(64 * STEPS, 384)]
"""
LOOPS = {
    "plain": """
        model = Model()
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        for batch in torch.utils.data.DataLoader(samples, 64):
            model(**batch)["loss"].backward()
            optimizer.step()
    """,
    "lightning": """
        import lightning

        class Module(Model, lightning.LightningModule):
            def training_step(self, batch):
                return self(**batch)["loss"]

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.001)

        quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet)
        trainer.fit(Module(), torch.utils.data.DataLoader(samples, 64))
    """,
    "transformers": """
        from transformers import Trainer, TrainingArguments

        quiet = dict(report_to=[], disable_tqdm=True, save_strategy="no", use_cpu=True)
        arguments = TrainingArguments(num_train_epochs=1, per_device_train_batch_size=64, **quiet)
        Trainer(Model(), arguments, train_dataset=samples).train()
    """,
}


@pytest.mark.parametrize(("milliseconds", "cores"), [(1, "any"), (4, "one core"), (20, "any")])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_line_of_python_gets_its_share(loop, milliseconds, cores):
    if loop != "plain":
        pytest.importorskip(loop)
    path = script(MODEL, LOOPS[loop], 'json.dump(sum(spent), open("spent.json", "w"))')
    torchprobe("run", "--output", "run", path, milliseconds, cores)
    report = report_json("run")
    true_share = json.loads(Path("spent.json").read_text()) / (report["wall_seconds"] - report["wall"]["startup"])
    line = next(line for line in report["lines"] if line["function"] == "planted")
    print(f"{loop}, {milliseconds} ms: {line['share']:.3f} against {true_share:.3f}")
    assert (line["phase"], line["share"]) == ("forward", pytest.approx(true_share, abs=0.1))
    if loop == "transformers":  # its own work is named by its own lines, not by the call of `train`
        assert any(line["file"].endswith("trainer.py") and line["phase"] == "other" for line in report["lines"])


def test_one_collection_is_charged_to_no_line():
    source = """
        import gc, time, torch, torchprobe as tp
        with tp.Probe(output="run") as probe:
            for step in probe.steps(range(40)):
                time.sleep(0.005), step == 20 and gc.collect()
    """
    python(script(source))
    report = report_json("run")
    not_collecting = report["wall_seconds"] - report["wall"]["startup"] - report["wall"]["gc"]
    assert report["wall"]["gc"] > 0.02 and sum(line["seconds"] for line in report["lines"]) <= not_collecting
