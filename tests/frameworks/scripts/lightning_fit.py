"""Fits the small model with Lightning: lightning_fit.py VARIANT [FAULT]."""

import importlib
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from rig.injection import FAULT, FAULT_STEP, STEPS, VARIANT, report
from rig.training import Net, flip_bit

lightning = importlib.import_module("pytorch_lightning" if VARIANT == "manual" else "lightning.pytorch")


class Regression(lightning.LightningModule):
    def __init__(self, learning_rate):
        super().__init__()
        self.save_hyperparameters()
        self.net = Net()

    def loss(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def on_train_batch_start(self, batch, index):
        if (FAULT, self.global_step, self.global_rank, index % 2) == ("flip", FAULT_STEP, 1, 0):
            flip_bit(self.net.blocks[1].fc.weight, 1234, 3)

    def training_step(self, batch, _):
        self.log("train_loss", loss := self.loss(batch))
        return loss

    def validation_step(self, batch, _):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.learning_rate)


class TwoOptimizers(Regression):
    def __init__(self, learning_rate):
        super().__init__(learning_rate)
        self.automatic_optimization = False

    def training_step(self, batch, _):
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        parameters = list(self.parameters())
        return [
            torch.optim.SGD(part, lr=self.hparams.learning_rate) for part in (parameters[:2], parameters[2:])
        ]


torch.manual_seed(0)
manual = VARIANT == "manual"
module = (TwoOptimizers if manual else Regression)(learning_rate=1e-3)
inputs = torch.randn(48, 8)
data = TensorDataset(inputs, inputs.sum(1, keepdim=True).sin())
trainer = lightning.Trainer(
    accelerator="cpu",
    # Started alone, it launches the second rank itself.
    devices=1 if manual else 2,
    max_epochs=2,
    accumulate_grad_batches=1 if manual else 2,
    log_every_n_steps=1,
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
    callbacks=[lightning.callbacks.ModelCheckpoint("out", save_top_k=-1)],
)
loaders = DataLoader(data, batch_size=16 if manual else 4), DataLoader(data, batch_size=24)
trainer.fit(module, *loaders, ckpt_path=os.environ.get("RESUME"))
assert trainer.global_step == (2 * STEPS if manual else STEPS)
assert manual or dist.is_initialized()
report(
    module.parameters(),
    val_loss=trainer.callback_metrics["val_loss"].item(),
    callbacks=[type(callback).__name__ for callback in trainer.callbacks],
)
