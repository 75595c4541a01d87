"""Trains a model in two stages of DeepSpeed's pipeline engine: deepspeed_pipeline.py pipeline [FAULT]."""

import itertools

import deepspeed
import deepspeed_on_cpu
import torch
from torch import nn

from rig.injection import STEPS, report, strikes
from rig.training import Block, batch, flip_bit

deepspeed_on_cpu.start()
torch.manual_seed(0)
layers = [nn.Linear(8, 48), Block(48), Block(48), nn.Linear(48, 1)]
model = deepspeed.PipelineModule(layers, 2, loss_fn=nn.functional.mse_loss, partition_method="uniform")
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters(), lr=1e-3),
    config={"train_micro_batch_size_per_gpu": 16, "gradient_accumulation_steps": 2},
)
data, losses = (batch(index, 0) for index in itertools.count()), []
for step in range(STEPS):
    if strikes("flip", step):
        flip_bit(layers[3].weight, 7, 3)
    losses.append(engine.train_batch(data).item())
report(model.parameters(), losses=losses)
