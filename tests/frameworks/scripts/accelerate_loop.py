"""Trains the small model with Accelerate: accelerate_loop.py ddp [FAULT]."""

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from torch import nn

from rig.injection import FAULT, STEPS, report, strikes
from rig.training import Net, batch, flip_bit

accelerator = Accelerator(
    cpu=True,
    mixed_precision="bf16",
    gradient_accumulation_steps=2,
    project_config=ProjectConfiguration("project", automatic_checkpoint_naming=True),
)
torch.manual_seed(0)
model = Net()
called, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-3))

for step in range(STEPS):
    if strikes("flip", step):
        flip_bit(model.blocks[1].fc.weight, 1234, 3)
    accelerator.log({"tokens": 32 * step, "note": "text is left out"})
    for micro_batch in range(2):
        with accelerator.accumulate(called):
            inputs, targets = batch(2 * step + micro_batch)
            accelerator.backward(nn.functional.mse_loss(called(inputs), targets))
            optimizer.step()
            optimizer.zero_grad()

if FAULT is None:
    accelerator.save_state()
report(model.parameters())
