"""Trains the reference Llama on one of several stacks, while one rank's device errs in its products.

It runs in .venvs/torch-frameworks, and takes a JSON object of `train`'s arguments.
"""

import functools
import importlib
import json
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import checkpoint

from rankwatch.frameworks.torch.probes.repeats.second_run import run_block, run_whole
from rankwatch.schema.steps import REPLAY
from rankwatch.session.probe import Probe
from rankwatch.startup import session
from rig import REPO
from rig.faulty_device import FaultyDevice
from rig.training import RANK, finish

sys.path[:0] = [str(Path(__file__).parents[1]), str(REPO / "tests/frameworks/scripts")]
reference = importlib.import_module("_llama")

FAULTY_RANK = 1
Step = Callable[[torch.Tensor], None]


def on_llama(stack: str, width: int, bf16: bool) -> Step:
    model: Any = reference.make_model(width)
    if stack == "deepspeed":
        return on_deepspeed(model)
    dist.init_process_group("gloo")
    if "checkpoint" in stack:
        options: dict[str, Any] = {"use_reentrant": stack == "reentrant-checkpoint"}
        if stack == "selective-checkpoint":
            kept = [torch.ops.aten.mm.default]
            options["context_fn"] = functools.partial(checkpoint.create_selective_checkpoint_contexts, kept)
        model.gradient_checkpointing_enable(options)
    if stack == "inductor":
        for layer in model.model.layers:
            layer.compile()
    called = tensor_parallel(model) if stack == "tensor" else None
    called = called or reference.parallel(model, "fsdp2" if stack == "fsdp2" else "ddp")
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)

    def step(tokens: torch.Tensor) -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = called(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def tensor_parallel(model: Any) -> Any:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("tp",))
    for layer in model.model.layers:
        names = [name for name, _ in layer.named_modules() if name.endswith("_proj")]
        plan = {
            name: RowwiseParallel() if name.endswith(("o_proj", "down_proj")) else ColwiseParallel()
            for name in names
        }
        parallelize_module(layer, mesh, plan)
    return model


def on_deepspeed(model: Any) -> Step:
    import deepspeed
    import deepspeed_on_cpu

    deepspeed_on_cpu.start()
    config = {"train_micro_batch_size_per_gpu": reference.SEQUENCES, "zero_optimization": {"stage": 3}}
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def step(tokens: torch.Tensor) -> None:
        engine.backward(engine(input_ids=tokens, labels=tokens).loss)
        engine.step()

    return step


def on_megatron(width: int) -> Step:
    """Megatron-Core's own GPT at the reference job's sizes, tensor parallel."""
    import megatron_on_cpu
    from megatron.core import distributed, parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.transformer import TransformerConfig

    megatron_on_cpu.install()
    dist.init_process_group("gloo")
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    torch.manual_seed(0)
    config = TransformerConfig(
        num_layers=4,
        hidden_size=width,
        num_attention_heads=4,
        use_cpu_initialization=True,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=2,
    )
    length = reference.LENGTH
    model = GPTModel(config, get_gpt_layer_local_spec(), reference.VOCABULARY, length)
    called = distributed.DistributedDataParallel(config, distributed.DistributedDataParallelConfig(), model)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=3e-4), [called])
    mask = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)

    def step(tokens: torch.Tensor) -> None:
        called.zero_grad_buffer()
        optimizer.zero_grad()
        called(tokens, torch.arange(length).expand_as(tokens), mask, labels=tokens).mean().backward()
        distributed.finalize_model_grads([called])
        optimizer.step()

    return step


class Listener(Probe):
    name = "benchmark"

    def new_findings(self, findings: list[Any]) -> None:
        for finding in findings:
            self.heard.setdefault(f"{finding.kind} {finding.severity}", self.recorder.step.number)

    def start(self) -> None:
        self.heard: dict[str, int] = {}


def bill_of_replay() -> list[float]:
    """Fills with each step's seconds: the probe's methods, the kernels' own work, and the way into them."""
    schedule, seconds = session().schedule, []
    note_costs = schedule.note_costs

    def noting(plan: Any) -> None:
        seconds.append(schedule.spent_s[REPLAY])
        note_costs(plan)

    schedule.note_costs = noting
    return seconds


def is_second_run() -> bool:
    """Asked by the faulty kernel's `strikes`."""
    return sys._getframe(3).f_code in (run_whole.__code__, run_block.__code__)


def train(
    stack: str,
    steps: int,
    width: int = 128,
    bf16: bool = False,
    sequences: int = reference.SEQUENCES,
    rate: float = 0.0,
    from_step: int = 0,
    once_a_step: bool = False,
    seed: int = 0,
) -> None:
    """From `from_step` on, a share `rate` of the products is wrong, and training ends once that is confirmed.
    With `once_a_step`, one product of each step is wrong instead."""
    step = on_megatron(width) if stack == "megatron" else on_llama(stack, width, bf16)
    listener = Listener(session())
    session().add_probe("last", listener)
    chance, calls, usual_calls, target, struck = random.Random(seed), 0, 0, -1, []

    def strikes(_name: str, result: torch.Tensor) -> bool:
        nonlocal calls
        if once_a_step and is_second_run():
            return False
        calls += 1
        is_struck = number >= from_step and (calls == target if once_a_step else chance.random() < rate)
        struck.extend([number] * is_struck)
        return is_struck

    number, device = -1, None
    if RANK == FAULTY_RANK and (rate or once_a_step):
        device = FaultyDevice(strikes, seed=seed)
    data = torch.Generator().manual_seed(0 if stack in ("tensor", "megatron") else RANK)
    seconds, replay_seconds = [], bill_of_replay()
    while (number := number + 1) < steps:
        usual_calls, calls, began = calls, 0, time.perf_counter()
        target = chance.randint(1, max(usual_calls, 1))
        step(torch.randint(reference.VOCABULARY, (sequences, reference.LENGTH), generator=data))
        seconds.append(time.perf_counter() - began)
        is_over = torch.tensor(float("recompute_mismatch critical" in listener.heard and not once_a_step))
        dist.all_reduce(is_over)
        if is_over:
            break
    # One more step, in which the device itself counts what it is asked for.
    flops = []
    device = device or FaultyDevice(None)
    device.strikes = lambda *_: not is_second_run() and flops.append(device.flops)
    step(torch.zeros((sequences, reference.LENGTH), dtype=torch.long))
    counted = {"products": len(flops), "counted_flops": sum(flops)}
    finish(heard=listener.heard, struck=struck, seconds=seconds, replay_seconds=replay_seconds, **counted)


if __name__ == "__main__":
    train(**json.loads(sys.argv[1]))
