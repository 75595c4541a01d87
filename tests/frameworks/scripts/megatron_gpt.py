"""Trains a tiny GPT in Megatron-Core: megatron_gpt.py VARIANT [FAULT]. A variant is options joined by "_"."""

import os

import megatron_on_cpu
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

from rig.injection import FAULT, STEPS, VARIANT, report, strikes
from rig.training import flip_bit

OPTIONS = VARIANT.split("_")
LENGTH, BATCH, VOCABULARY = 8, 2, 32
BF16, FP16, PARTITIONED = ("bf16" in OPTIONS, "fp16" in OPTIONS, "partitioned" in OPTIONS)
SIZES = {
    "tensor_model_parallel_size": 2 if "tensor" in OPTIONS else 1,
    "pipeline_model_parallel_size": 2 if "pipeline" in OPTIONS else 1,
    "virtual_pipeline_model_parallel_size": 2 if "virtual" in OPTIONS else None,
    "expert_model_parallel_size": 2 if "experts" in OPTIONS else 1,
}
EXPERTS = 2 if "experts" in OPTIONS else None


def make_chunk(config, stage):
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(num_experts=EXPERTS),
        VOCABULARY,
        LENGTH,
        pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
        post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
        vp_stage=stage,
    )
    overlaps = "overlap" in OPTIONS
    wrapping = DistributedDataParallelConfig(
        use_distributed_optimizer=PARTITIONED, overlap_grad_reduce=overlaps, overlap_param_gather=overlaps
    )
    return model, DistributedDataParallel(
        config, wrapping, Float16Module(config, model) if BF16 or FP16 else model
    )


def batches():
    generator = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())
    while True:
        yield torch.randint(VOCABULARY, (BATCH, LENGTH), generator=generator)


def forward(data, model):
    tokens = next(data)
    positions = torch.arange(LENGTH).expand(BATCH, LENGTH)
    mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
    outputs = model(tokens, positions, mask, labels=tokens.roll(-1, 1))
    return outputs, lambda losses: (losses.float().mean(), losses.float().mean().item())


def main():
    megatron_on_cpu.install()
    dist.init_process_group("gloo")
    parallel_state.initialize_model_parallel(**SIZES)
    torch.manual_seed(0)
    dtype = torch.bfloat16 if BF16 else torch.float16 if FP16 else torch.float32
    config = TransformerConfig(
        num_layers=4 if "virtual" in OPTIONS else 2,
        hidden_size=16,
        num_attention_heads=2,
        use_cpu_initialization=True,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=BF16,
        fp16=FP16,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        deallocate_pipeline_outputs=True,
        finalize_model_grads_func=finalize_model_grads,
        num_moe_experts=EXPERTS,
        add_bias_linear=not EXPERTS,
        softmax_type="learnable" if "sinks" in OPTIONS else "vanilla",
        **SIZES,
    )
    stages = [0, 1] if "virtual" in OPTIONS else [None]
    models, chunks = map(list, zip(*(make_chunk(config, stage) for stage in stages), strict=True))
    precision = {
        "bf16": BF16,
        "fp16": FP16,
        "params_dtype": dtype,
        "initial_loss_scale": 2**18,
        "hysteresis": 1,
    }
    optimizer = get_megatron_optimizer(
        OptimizerConfig(lr=1e-3, use_distributed_optimizer=PARTITIONED, **precision), chunks
    )
    config.grad_scale_func = optimizer.scale_loss if FP16 else None
    layer, data, losses, skipped = models[-1].decoder.layers[0], [batches() for _ in chunks], [], []
    for step in range(STEPS):
        if strikes("flip", step):
            flip_bit(layer.self_attention.linear_qkv.weight, 100, 3)
        for chunk in chunks:
            chunk.zero_grad_buffer()
        optimizer.zero_grad()
        of_micro_batches = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=data,
            model=chunks,
            num_microbatches=2,
            seq_length=LENGTH,
            micro_batch_size=BATCH,
            forward_only=False,
        )
        if strikes("clip", step + 1):
            layer.input_layernorm.weight.main_grad.mul_(0.5)
        applied, norm, _ = optimizer.step()
        skipped.append(not applied)
        losses.append(sum(of_micro_batches) / 2)

    if FAULT is None:
        os.makedirs("saved", exist_ok=True)
        state = {f"model{index}": model.sharded_state_dict() for index, model in enumerate(models)}
        request = dist_checkpointing.save(state, "saved", async_sharded_save="async" in OPTIONS)
        if request:
            request.execute_sync()
    report(
        (each for model in models for each in model.parameters()),
        losses=losses,
        skipped=skipped,
        gradient_norm=float(norm),
    )


if __name__ == "__main__":
    main()
