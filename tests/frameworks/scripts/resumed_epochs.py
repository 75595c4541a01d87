"""`resumed_epochs.py FRAMEWORK first|resumed`: one training saves after an epoch, and one after half."""

import gc
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

IS_RESUMED, EPOCH = sys.argv[2] == "resumed", 12


def accelerate(model, loader, steps):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    if IS_RESUMED:
        accelerator.load_state(f"save-{steps}")
    for step, (inputs,) in enumerate(loader, 1):
        accelerator.backward(model(inputs).square().mean())
        optimizer.step(), optimizer.zero_grad()
        if step == steps and not IS_RESUMED:
            accelerator.save_state(f"save-{steps}")
            break


def lightning(model, loader, steps):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = model

        def training_step(self, batch, _):
            return self.net(batch[0]).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    saving = pl.callbacks.ModelCheckpoint(".", f"save-{steps}", every_n_train_steps=steps)
    trainer = pl.Trainer(
        accelerator="cpu",
        max_steps=steps + EPOCH * IS_RESUMED,
        callbacks=[saving],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(Module(), loader, ckpt_path=f"save-{steps}.ckpt" if IS_RESUMED else None)


gc.freeze()
for saved_at in (EPOCH, EPOCH // 2):
    torch.manual_seed(0)
    data = DataLoader(TensorDataset(torch.randn(EPOCH * 8, 8)), 8)
    globals()[sys.argv[1]](nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1)), data, saved_at)
    gc.collect()
