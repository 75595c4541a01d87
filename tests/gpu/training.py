"""rig.training, on the GPU. Ranks share it, which gloo allows and NCCL does not."""

import atexit
import sys

import torch
import torch.distributed as dist
from torch import nn

from rig import training
from rig.training import RANK, WORLD_SIZE, Net, finish, flip_bit, weights_hash

__all__ = [
    "RANK", "Net", "batch", "busy", "dist", "finish", "flip_bit", "join_nccl", "nn", "set_up", "torch",
    "train_step", "weights_hash",
]  # fmt: skip

if simulated := sys.modules.get("rig.simulated_cuda.device"):
    atexit.register(simulated.print_races)


def set_up(**adam):
    torch.manual_seed(0)
    model = called = Net(256).cuda()
    if WORLD_SIZE > 1:
        dist.init_process_group("gloo")
        called = nn.parallel.DistributedDataParallel(model)
    return model, called, torch.optim.AdamW(called.parameters(), lr=1e-3, **adam)


def join_nccl():
    torch.cuda.set_device(0)
    dist.init_process_group("gloo" if simulated else "nccl", store=dist.HashStore(), rank=0, world_size=1)


def batch(step):
    return [each.pin_memory().cuda(non_blocking=True) for each in training.batch(step)]


def train_step(model, optimizer, inputs, targets):
    """Never waits for the GPU."""
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(inputs), targets)
    loss.backward()
    optimizer.step()
    return loss.detach()


def busy(seconds):
    """Queues work that takes at least this long on a GPU of up to 3 GHz."""
    torch.cuda._sleep(int(seconds * 3e9))
