"""Saves one model under each ZeRO stage, and its plain state dict beside them."""

import deepspeed
import torch

from rig.training import RANK, Net

# It would be compiled first, which takes minutes.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("gloo", auto_mpi_discovery=False)

for stage in (0, 2, 3):
    torch.manual_seed(0)
    # An odd width, so that the partitions need padding.
    model = Net(width=7)
    model.stem.requires_grad_(False)
    model.register_buffer("scale", torch.ones(3))
    if RANK == 0:
        torch.save(model.state_dict(), "plain.pt")
    groups = [
        {"params": [each for each in model.parameters() if each.requires_grad and each.ndim == axes]}
        for axes in (1, 2)
    ]
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups), config=config)
    engine.save_checkpoint(f"stage_{stage}")
