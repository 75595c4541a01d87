"""The reference job: a Hugging Face Llama of 4 layers with AdamW, at 4,096 tokens a rank and step.

It runs in .venvs/torch-frameworks, under torchrun's variables. Its argument is that of `train`, as JSON.
"""

import ctypes
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

SEQUENCES, LENGTH, VOCABULARY = 16, 256, 512


def make_model(width: int) -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=4,
        num_attention_heads=4,
        max_position_embeddings=LENGTH,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def parallel(model: Any, way: str) -> nn.Module:
    if way == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    from torch.distributed.fsdp import fully_shard

    for layer in model.model.layers:
        fully_shard(layer)
    return fully_shard(model)


def flip(tensor: torch.Tensor, element: int, bit: int) -> None:
    """As hardware would: torch sees no write."""
    part = getattr(tensor, "_local_tensor", tensor)
    ctypes.c_uint32.from_address(part.data_ptr() + 4 * element).value ^= 1 << bit


class Stopwatch:
    """CPU time of rankwatch's hooks around the update, of those that bill themselves, and of its threads."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.update_s = self.billed_s = 0.0
        self._optimizer = optimizer
        # An optimizer's own hooks run inside the global ones.
        optimizer.register_step_pre_hook(lambda *_: self._add(1))
        optimizer.register_step_post_hook(lambda *_: self._add(-1))
        self.session = sys.modules["rankwatch.startup"].session() if os.environ.get("RANKWATCH") else None
        if self.session:
            self.session.spend = self._summing(self.session.spend)

    def _add(self, sign: int) -> None:
        self.update_s += sign * time.thread_time()

    def _summing(self, spend: Callable[[str, float], None]) -> Callable[[str, float], None]:
        def summed(work: str, seconds: float) -> None:
            self.billed_s += seconds
            spend(work, seconds)

        return summed

    def update(self) -> None:
        self._add(-1)
        self._optimizer.step()
        self._add(1)

    def read(self) -> list[float]:
        ours = (thread for thread in threading.enumerate() if thread.name.startswith("rankwatch"))
        threads_s = sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in ours)
        return [time.thread_time(), self.update_s, self.billed_s, threads_s]


def train(width: int, way: str, bf16: bool, steps: int, flips: list[dict[str, Any]] = ()) -> None:
    """A flip has a `step`, a `rank`, a `name`, an `element`, a `bit`, and a `site`: "weight", "gradient" or
    a key of AdamW's state. Prints the stopwatch after each step, and a digest of the weights."""
    dist.init_process_group("gloo")
    model = make_model(width)
    called = parallel(model, way)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    parameters, stopwatch = dict(model.named_parameters()), Stopwatch(optimizer)
    data = torch.Generator().manual_seed(dist.get_rank())
    readings = []
    for step in range(steps):
        tokens = torch.randint(VOCABULARY, (SEQUENCES, LENGTH), generator=data)
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = called(input_ids=tokens, labels=tokens).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for fault in flips:
            if (fault["step"], fault["rank"]) == (step, dist.get_rank()):
                parameter = parameters[fault["name"]]
                sites = {"weight": parameter, "gradient": parameter.grad, **optimizer.state[parameter]}
                flip(sites[fault["site"]], fault["element"], fault["bit"])
        stopwatch.update()
        optimizer.zero_grad()
        readings.append(stopwatch.read())
    parts = (getattr(each, "_local_tensor", each).detach() for each in parameters.values())
    digest = sum(int(part.view(torch.int32).sum(dtype=torch.int64)) for part in parts)
    intervals = stopwatch.session and stopwatch.session.schedule.intervals
    print(json.dumps({"readings": readings, "weights": digest, "intervals": intervals}))
    dist.destroy_process_group()


if __name__ == "__main__":
    train(**json.loads(sys.argv[1]))
