"""Trains the small model under one of torch's ways of sharding: train_sharded.py VARIANT [FAULT]."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed._composable.replicate import replicate
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from rig.injection import FAULT, FAULT_STEP, STEPS, VARIANT, nan_in_backward, report, strikes
from rig.training import RANK, WORLD_SIZE, Block, Net, batch, flip_bit


def fsdp1(model, **options):
    policy = fsdp.wrap.ModuleWrapPolicy([Block])
    return fsdp.FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options
    )


def fsdp2(model, mesh, **options):
    for module in (*model.blocks, model):
        fsdp.fully_shard(module, mesh=mesh, **options)
    return model


def tensor_parallel(model, mesh):
    return parallelize_module(model, mesh, {"blocks.*.fc": ColwiseParallel(output_layouts=Replicate())})


def square(*names):
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=names)


def both(model):
    mesh = square("dp", "tp")
    return fsdp2(tensor_parallel(model, mesh["tp"]), mesh["dp"])


def line():
    return init_device_mesh("cpu", (WORLD_SIZE,))


WRAP = {
    "fsdp1": fsdp1,
    "fsdp1_original": lambda model: fsdp1(model, use_orig_params=True),
    "fsdp1_unsharded": lambda model: fsdp1(model, sharding_strategy=fsdp.ShardingStrategy.NO_SHARD),
    "hsdp1": lambda model: fsdp1(
        model, sharding_strategy=fsdp.ShardingStrategy.HYBRID_SHARD, device_mesh=square("replicate", "shard")
    ),
    "fsdp2": lambda model: fsdp2(model, line()),
    "fsdp2_bf16": lambda model: fsdp2(
        model,
        line(),
        mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32),
        offload_policy=fsdp.CPUOffloadPolicy(pin_memory=False),
    ),
    "hsdp2": lambda model: fsdp2(model, square("replicate", "shard")),
    "tensor": lambda model: tensor_parallel(model, line()),
    "fsdp2_tensor": both,
    "zero": nn.parallel.DistributedDataParallel,
    "replicate": replicate,
}


def own_part():
    """This rank's memory for the end of blocks.1.fc.weight, and the element to strike in it."""
    block = model.blocks[1]
    if isinstance(block, fsdp.FullyShardedDataParallel):
        # The flat parameter ends with fc.weight and then the 48 elements of fc.bias.
        return block._handle.flat_param, -48 - 100
    weight = block.fc.weight
    return (weight.to_local() if hasattr(weight, "to_local") else weight), -100


dist.init_process_group("gloo")
torch.manual_seed(0)
model = Net()
called = WRAP[VARIANT](model)
if VARIANT == "zero":
    optimizer = ZeroRedundancyOptimizer(called.parameters(), torch.optim.AdamW, lr=1e-3)
else:
    optimizer = torch.optim.AdamW(called.parameters(), lr=1e-3, foreach=False)
# Ranks that split the model see the same data.
data_rank = {"tensor": 0, "fsdp2_tensor": RANK // 2}.get(VARIANT, RANK)

norms = []
for step in range(STEPS):
    if strikes("flip", step):
        tensor, element = own_part()
        flip_bit(tensor, element, 3)
    inputs, targets = batch(step, data_rank)
    optimizer.zero_grad()
    outputs = called(inputs).float()
    loss = nn.functional.mse_loss(outputs, targets)
    (loss + nan_in_backward(outputs) if strikes("nan", step) else loss).backward()
    if strikes("clip", step + 1):
        model.blocks[0].norm.weight.grad.mul_(0.5)
    if VARIANT == "fsdp1":
        norms.append(called.clip_grad_norm_(100.0).item())
    optimizer.step()
    if step == FAULT_STEP:
        # FSDP2 leaves the outermost parameters gathered after this.
        with torch.no_grad():
            called(inputs)

if FAULT is None:
    dcp.save(get_model_state_dict(called), checkpoint_id="saved")
report((parameter for group in optimizer.param_groups for parameter in group["params"]), norms=norms)
