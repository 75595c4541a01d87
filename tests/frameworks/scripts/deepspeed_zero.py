"""Trains the small model in DeepSpeed: deepspeed_zero.py VARIANT [FAULT]. A variant begins with its stage."""

import gc
import os
import weakref

import deepspeed
import deepspeed_on_cpu
import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad, safe_get_full_optimizer_state
from torch import nn

from rig.injection import FAULT, STEPS, VARIANT, nan_in_backward, report, strikes
from rig.training import Net, batch, flip_bit

deepspeed_on_cpu.start()
if FAULT == "renamed":
    # As a later release might, of a method that its ZeRO 2 does without.
    del deepspeed.DeepSpeedEngine.get_global_grad_norm

stage, *options = VARIANT.split("_")
zero = {"stage": int(stage), "reduce_bucket_size": 1000, "overlap_comm": False}
config = {
    "train_micro_batch_size_per_gpu": 16,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 100.0,
    "zero_optimization": zero,
    "bf16": {"enabled": "bf16" in options},
    "fp16": {"enabled": "fp16" in options, "initial_scale_power": 18, "hysteresis": 1},
}
if "shuffled" in options:
    zero["round_robin_gradients"] = True
if "wide" in options:
    config["data_types"] = {"grad_accum_dtype": "fp32"}
if "offload" in options:
    zero["offload_optimizer"] = {"device": "cpu"}
    config["zero_force_ds_cpu_optimizer"] = False

torch.manual_seed(0)
model = Net()
if "experts" in options:
    from deepspeed.moe.layer import MoE
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split_off_experts

    model.blocks[0].fc = MoE(48, nn.Linear(48, 48), num_experts=2, ep_size=2, use_rts=False)
    model.blocks[0].fc.register_forward_hook(lambda _module, _inputs, outputs: outputs[0])
SHAPES = {name: each.shape for name, each in model.named_parameters()}
groups = [
    {"params": [each for each in model.parameters() if each.ndim > 1]},
    {"params": [each for each in model.parameters() if each.ndim == 1], "weight_decay": 0},
]
if "experts" in options:
    groups = split_off_experts({"name": "all", "params": list(model.parameters())})
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups, lr=1e-3), config=config)
if os.path.exists("resume"):
    engine.load_checkpoint("resume")
dtype = model.stem.weight.dtype
weight = model.blocks[1].fc.weight


def norms(read, dimensions=1):
    """By DeepSpeed's own means, which gather from all ranks."""
    named = model.named_parameters()
    return {name: read(each).float().norm().item() for name, each in named if len(SHAPES[name]) >= dimensions}


losses, truth = [], {}
for step in range(engine.global_steps, engine.global_steps + STEPS):
    if strikes("flip", step):
        flip_bit(getattr(weight, "ds_tensor", weight), -100, 3)
    if strikes("flip_master", step):
        owned = engine.optimizer.fp32_partitioned_groups_flat[0]
        # The group ends with this rank's 24 elements of head.weight.
        flip_bit(owned, -24 - 100, 3)
    total = 0
    for micro_batch in range(2):
        inputs, targets = batch(2 * step + micro_batch)
        outputs = engine(inputs.to(dtype)).float()
        loss = nn.functional.mse_loss(outputs, targets)
        engine.backward(loss + nan_in_backward(outputs) if strikes("nan", step) and not micro_batch else loss)
        total += loss.item() / 2
        if FAULT == "gather" and (step, micro_batch) == (STEPS - 1, 1):
            truth["gradient"] = norms(safe_get_full_grad)
            truth["master"] = norms(safe_get_full_fp32_param)
            # DeepSpeed links only the first group's state.
            truth["exp_avg"] = norms(
                lambda each: safe_get_full_optimizer_state(each, "exp_avg"), dimensions=2
            )
        engine.step()
    losses.append(total)

if FAULT is None:
    engine.save_checkpoint("saved")
result = {
    "losses": losses,
    "skipped": engine.skipped_steps,
    "gradient_norm": engine._global_grad_norm and float(engine._global_grad_norm),
    **truth,
}
weights = [getattr(each, "ds_tensor", each).detach().clone() for each in model.parameters()]
if FAULT == "drop":
    references = {"engine": weakref.ref(engine), "model": weakref.ref(model)}
    engine.destroy()
    del engine, _, model, groups, weight, outputs, loss
    gc.collect()
    result["freed"] = {name: reference() is None for name, reference in references.items()}
report(weights, **result)
