"""Trains a model in stages on two ranks: train_pipeline.py SCHEDULE [FAULT]."""

from collections import OrderedDict

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import pipelining

from rig.injection import FAULT, STEPS, VARIANT, report, strikes
from rig.training import RANK, Block, batch, flip_bit

dist.init_process_group("gloo")
torch.manual_seed(0)
layers = [("stem", nn.Linear(8, 48)), ("first", Block(48)), ("second", Block(48)), ("head", nn.Linear(48, 1))]
count = 2 if VARIANT == "1F1B" else 4
size = len(layers) // count
chunks = {at: nn.Sequential(OrderedDict(layers[at * size : (at + 1) * size])) for at in range(RANK, count, 2)}
stages = [pipelining.PipelineStage(chunk, at, count, torch.device("cpu")) for at, chunk in chunks.items()]
schedule = pipelining.schedules.get_schedule_class(VARIANT)(
    stages if count > 2 else stages[0], 4, loss_fn=nn.functional.mse_loss
)
parameters = {name: each for chunk in chunks.values() for name, each in chunk.named_parameters()}
optimizer = torch.optim.AdamW(parameters.values(), lr=1e-3)

mean_losses = []
for step in range(STEPS):
    if strikes("flip", step):
        flip_bit(parameters["head.weight"], 7, 3)
    inputs, targets = batch(step, 0)
    optimizer.zero_grad()
    if RANK == 0:
        schedule.step(inputs)
    else:
        schedule.step(target=targets, losses=(losses := []))
        mean_losses.append(torch.stack(losses).mean().item())
    optimizer.step()

if FAULT is None:
    dcp.save(parameters, checkpoint_id="saved")
report(parameters.values(), losses=mean_losses)
