"""Hangs under torchrun, in Lightning and in the Hugging Face Trainer."""

import os
import signal
from contextlib import suppress

import psutil
import pytest
from support import loopback, running, script, wait_until
from test_stuck_jobs import WATCHED, hangs, line_of, wait_for_hang

SAMPLES = """
import os, time, torch
class Samples(torch.utils.data.Dataset):
    fetched = 0
    def __len__(self): return 64
    def __getitem__(self, index):
        self.fetched += 1
        if self.fetched == 12 and os.environ["RANK"] == "1":
            time.sleep(3000)  # blocks
        return {"x": torch.ones(4)}
"""
LIGHTNING = """
import lightning
class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def training_step(self, batch): return self.layer(batch["x"]).sum()
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), lr=0.1)
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, logger=False)
trainer.fit(Task(), torch.utils.data.DataLoader(Samples()))
"""
TRANSFORMERS = """
import transformers
class Model(torch.nn.Linear):
    def forward(self, x): return {"loss": super().forward(x).sum()}
arguments = transformers.TrainingArguments("out", report_to=[], use_cpu=True, per_device_train_batch_size=1)
transformers.Trainer(Model(4, 1), arguments, train_dataset=Samples()).train()
"""


@pytest.mark.parametrize(
    ("framework", "source"),
    [("lightning", LIGHTNING), ("transformers", TRANSFORMERS)],
    ids=["lightning", "transformers"],
)
def test_the_rank_whose_dataset_blocks_is_blamed(framework, source):
    pytest.importorskip(framework)
    path, address = script(SAMPLES, source), loopback()
    torchrun = ("torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={address['MASTER_PORT']}")
    expected = "hung", [(1, str(path), line_of("blocks", path))]
    with running(*WATCHED, *torchrun, path, env=address, fresh=True) as launcher:
        try:
            wait_until(lambda: hangs("rank", "file", "line") == expected)
            wait_for_hang(2)
        finally:
            ranks = psutil.Process(launcher.pid).children(recursive=True)
            for rank in ranks:
                with suppress(ProcessLookupError):
                    os.kill(rank.pid, signal.SIGKILL)
            psutil.wait_procs(ranks, 30)
    assert hangs("rank", "file", "line") == expected
