"""Lays one model out as Megatron does under any parallel layout. Megatron's library has no such writer."""

import argparse
import itertools
import re

import torch

HIDDEN, FFN, VOCABULARY, EXPERTS = 8, 12, 21, 4

_OLDER_NAMES = {
    "decoder": "encoder",
    "linear_qkv": "query_key_value",
    "linear_proj": "dense",
    "linear_fc1": "dense_h_to_4h",
    "linear_fc2": "dense_4h_to_h",
    "input_layernorm": "input_norm",
    "pre_mlp_layernorm": "post_attention_norm",
    "final_layernorm": "final_norm",
    "output_layer": "word_embeddings_for_head",
}


def whole_model(layers=4, gated=True, experts=0, tied=True):
    shapes = {"embedding.word_embeddings.weight": (VOCABULARY, HIDDEN)}
    for layer in range(layers):
        parts = {
            "input_layernorm.weight": (HIDDEN,),
            "self_attention.linear_qkv.weight": (3 * HIDDEN, HIDDEN),
            "self_attention.linear_qkv.bias": (3 * HIDDEN,),
            "self_attention.linear_proj.weight": (HIDDEN, HIDDEN),
            "self_attention.linear_proj.bias": (HIDDEN,),
            "pre_mlp_layernorm.weight": (HIDDEN,),
            **({"mlp.router.weight": (experts, HIDDEN)} if experts else {}),
        }
        for mlp in [f"mlp.experts.local_experts.{expert}" for expert in range(experts)] or ["mlp"]:
            rows = FFN * (1 + gated)
            parts |= {
                f"{mlp}.linear_fc1.weight": (rows, HIDDEN),
                f"{mlp}.linear_fc1.bias": (rows,),
                f"{mlp}.linear_fc2.weight": (HIDDEN, FFN),
            }
        shapes |= {f"decoder.layers.{layer}.{name}": shape for name, shape in parts.items()}
    shapes["decoder.final_layernorm.weight"] = (HIDDEN,)
    if not tied:
        shapes["output_layer.weight"] = (VOCABULARY, HIDDEN)
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator).bfloat16() for name, shape in shapes.items()}


def save(root, model, tp=1, pp=1, vp=1, ep=1, stages=None, style="current", iteration=100, **arguments):
    """`stages` gives the layers of each chunk, where they are unequal. An argument of None is left out."""
    layers = 1 + max(int(name.split(".")[2]) for name in model if name.startswith("decoder.layers"))
    bounds = list(itertools.accumulate(stages or [layers // (pp * vp)] * (pp * vp), initial=0))
    tied = "output_layer.weight" not in model
    arguments = {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "expert_model_parallel_size": ep,
        "untie_embeddings_and_output_weights": not tied,
        "vocab_size": VOCABULARY,
        **arguments,
    }
    saved = argparse.Namespace(**{name: value for name, value in arguments.items() if value is not None})
    folder = root / ("release" if iteration == "release" else f"iter_{iteration:07}")
    for tensor_rank, stage, expert_rank in itertools.product(range(tp), range(pp), range(ep)):
        state = {"args": saved, "iteration": iteration, "rng_state": [torch.randint(9, (4,))]}
        for virtual in range(vp):
            at = virtual * pp + stage
            chunk = dict(
                _chunk(model, bounds[at], bounds[at + 1], at == 0, at == pp * vp - 1, ep, expert_rank)
            )
            if tied and at == pp * vp - 1 and at:
                chunk["output_layer.weight"] = model["embedding.word_embeddings.weight"]
            chunk = {name: _shard(name, tensor, tp, tensor_rank) for name, tensor in chunk.items()}
            state["model" if vp == 1 else f"model{virtual}"] = _styled(chunk, style)
        name = f"mp_rank_{tensor_rank:02}" + f"_{stage:03}" * (pp > 1) + f"_{expert_rank:03}" * (ep > 1)
        (folder / name).mkdir(parents=True)
        torch.save(state, folder / name / "model_optim_rng.pt")
    (root / "latest_checkpointed_iteration.txt").write_text(str(iteration))
    return folder


def _chunk(model, first_layer, end_layer, is_first, is_last, ep, expert_rank):
    for name, tensor in model.items():
        parts = name.split(".")
        if parts[1] != "layers":
            if is_first if parts[0] == "embedding" else is_last:
                yield name, tensor
            continue
        if "local_experts" in parts:
            owner, parts[6] = divmod(int(parts[6]), EXPERTS // ep)
            if owner != expert_rank:
                continue
        if first_layer <= int(parts[2]) < end_layer:
            parts[2] = int(parts[2]) - first_layer
            yield ".".join(map(str, parts)), tensor


def _shard(name, tensor, tp, rank):
    if name in ("embedding.word_embeddings.weight", "output_layer.weight"):
        padding = torch.full((-VOCABULARY % (5 * tp), HIDDEN), 0.5, dtype=tensor.dtype)
        return torch.cat([tensor, padding]).chunk(tp)[rank].clone()
    if "linear_fc1" in name and len(tensor) == 2 * FFN:
        return torch.cat([half.chunk(tp)[rank] for half in tensor.chunk(2)])
    if "linear_qkv" in name or "linear_fc1" in name:
        return tensor.chunk(tp)[rank].clone()
    if name.endswith(("linear_proj.weight", "linear_fc2.weight")):
        return tensor.chunk(tp, dim=1)[rank]
    return tensor


def _styled(chunk, style):
    if style == "fused":
        renamed = {"decoder.layers.0.mlp._extra_state": torch.randint(9, (3,))}
        for name, tensor in chunk.items():
            name = name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
            name = name.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")
            renamed[re.sub(r"local_experts\.(\d+)\.(.*)", r"\2\1", name)] = tensor
        return renamed
    if style == "older":
        nested = {"language_model": {}}
        for name, tensor in chunk.items():
            first, *rest = (
                _OLDER_NAMES.get(part, part) for part in name.replace("mlp.experts.", "mlp.").split(".")
            )
            level = nested if first == "word_embeddings_for_head" else nested["language_model"]
            level.setdefault(first, {})[".".join(rest)] = tensor
        return nested
    return chunk
