"""Saves one GPT with gated experts in both of Megatron's forms: save_megatron.py FOLDER LAYOUT...

A layout is three digits: the tensor, pipeline and expert sizes. Those after the first get their weights
through Megatron's own resharding load.
"""

import argparse
import os
import sys

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig

from frameworks.scripts import megatron_on_cpu


def main(root, *layouts):
    megatron_on_cpu.install()
    dist.init_process_group("gloo")
    for layout in layouts:
        tensor, pipeline, expert = map(int, layout)
        sizes = {
            "tensor_model_parallel_size": tensor,
            "pipeline_model_parallel_size": pipeline,
            "expert_model_parallel_size": expert,
        }
        parallel_state.initialize_model_parallel(**sizes)
        model = make_model(sizes)
        if layout != layouts[0]:
            model.load_state_dict(
                dist_checkpointing.load(model.sharded_state_dict(), f"{root}/{layouts[0]}/dist")
            )
        os.makedirs(f"{root}/{layout}/dist", exist_ok=True)
        dist_checkpointing.save(model.sharded_state_dict(), f"{root}/{layout}/dist")
        save_by_rank(model, sizes, f"{root}/{layout}/ranks")
        dist.barrier()
        parallel_state.destroy_model_parallel()


def make_model(sizes):
    torch.manual_seed(0)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=16,
        num_attention_heads=2,
        use_cpu_initialization=True,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        pipeline_dtype=torch.float32,
        num_moe_experts=4,
        **sizes,
    )
    first, last = parallel_state.is_pipeline_first_stage(), parallel_state.is_pipeline_last_stage()
    return GPTModel(
        config, get_gpt_layer_local_spec(num_experts=4), 32, 8, pre_process=first, post_process=last
    )


def save_by_rank(model, sizes, folder):
    name = f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02}"
    if sizes["pipeline_model_parallel_size"] > 1:
        name += f"_{parallel_state.get_pipeline_model_parallel_rank():03}"
    if sizes["expert_model_parallel_size"] > 1:
        name += f"_{parallel_state.get_expert_model_parallel_rank():03}"
    if parallel_state.get_expert_data_parallel_rank() == 0:
        os.makedirs(f"{folder}/{name}")
        state = {"args": argparse.Namespace(**sizes), "model": model.state_dict_for_save_checkpoint()}
        torch.save(state, f"{folder}/{name}/model_optim_rng.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
