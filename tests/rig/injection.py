"""For training scripts: which fault to inject, and a result that shows any trace of a watcher."""

import hashlib
import sys

import torch
import torch.distributed as dist

from rig.training import RANK, finish

STEPS = 6
FAULT_STEP = 3
VARIANT, FAULT = [*sys.argv[1:], None][:2]


def strikes(fault, step, rank=1):
    return (fault, step, rank) == (FAULT, FAULT_STEP, RANK)


def nan_in_backward(outputs):
    """Zero, with a gradient that is not finite."""
    return (outputs * 0).sqrt().sum()


def report(tensors, **more):
    digest = hashlib.sha256()
    for tensor in tensors:
        local = getattr(tensor, "_local_tensor", tensor).detach()
        digest.update(local.contiguous().view(-1).view(torch.uint8).numpy().tobytes())
    groups = dist.distributed_c10d._world.pg_map if dist.is_initialized() else ()
    finish(
        weights=digest.hexdigest(),
        collectives=[group._get_sequence_number_for_group() for group in groups],
        next_random=torch.rand(1).item(),
        **more,
    )
