"""Lightning's Trainer."""

import lightning
import torch
from tiny_transformer import TinyTransformer, make_loader
from torchprobe.adapters.lightning import ProbeCallback


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = TinyTransformer()

    def training_step(self, batch, batch_idx):
        return self.model(batch[0])

    def validation_step(self, batch, batch_idx):
        self.log("validation_loss", self.model(batch[0]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


torch.manual_seed(0)
trainer = lightning.Trainer(devices=1, max_epochs=2, log_every_n_steps=10, callbacks=[ProbeCallback()])
trainer.fit(Task(), make_loader(30), make_loader(4))
print(f"final loss {trainer.callback_metrics['validation_loss']:.6f}")
