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
    """CPU time of rankwatch's hooks around the update, of those elsewhere in a step, and of its threads."""

    def __init__(self, make_optimizer: Callable[[], torch.optim.Optimizer]) -> None:
        self.update_s = self.passes_s = 0.0
        self._is_running = False
        self.session = sys.modules["rankwatch.startup"].session() if os.environ.get("RANKWATCH") else None
        if self.session:
            # Every wrapper calls its observer through this class.
            observers = sys.modules["rankwatch.safety.patching"].LeftBehind
            observers.__call__ = self._timed(observers.__call__)
            small = sys.modules["rankwatch.frameworks.torch.probes.local_gradients"]
            register = small.register_first
            small.register_first = lambda leaf, hook: register(leaf, self._timed(hook))
            # Replay's kernels and the hooks of details time themselves.
            self.session.spend = self._summing(self.session.spend)
        self.optimizer = make_optimizer()
        # An optimizer's own hooks run inside the global ones.
        self.optimizer.register_step_pre_hook(lambda *_: self._turn())
        self.optimizer.register_step_post_hook(lambda *_: self._turn())

    def update(self) -> None:
        self._turn()
        self.optimizer.step()
        self._turn()

    def read(self) -> list[float]:
        ours = (thread for thread in threading.enumerate() if thread.name.startswith("rankwatch"))
        threads_s = sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in ours)
        return [time.thread_time(), self.update_s, self.passes_s, threads_s]

    def _turn(self) -> None:
        self._is_running = not self._is_running
        self.update_s += -time.thread_time() if self._is_running else time.thread_time()

    def _timed(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            if self._is_running:
                return hook(*args, **kwargs)
            self._is_running, began_s = True, time.thread_time()
            then = hook(*args, **kwargs)
            self.passes_s += time.thread_time() - began_s
            self._is_running = False
            return then and self._timed(then)

        return timed

    def _summing(self, spend: Callable[[str, float], None]) -> Callable[[str, float], None]:
        def summed(work: str, seconds: float) -> None:
            self.passes_s += 0.0 if self._is_running else seconds
            spend(work, seconds)

        return summed


def train(width: int, way: str, bf16: bool, steps: int, flips: list[dict[str, Any]] = ()) -> None:
    """A flip has a `step`, a `rank`, a `name`, an `element`, a `bit`, and a `site`: "weight", "gradient" or
    a key of AdamW's state. Prints the stopwatch after each step, and a digest of the weights."""
    dist.init_process_group("gloo")
    model = make_model(width)
    called = parallel(model, way)
    stopwatch = Stopwatch(lambda: torch.optim.AdamW(model.parameters(), lr=3e-4))
    parameters, optimizer = dict(model.named_parameters()), stopwatch.optimizer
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
