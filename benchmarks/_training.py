"""The process behind a `Trainer`: an ordinary training loop that takes as many steps as it is told to."""

import itertools
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from examples.train_gpt import CONTEXT, GPT
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook


class Many(nn.Module):
    """As many tensors as are asked for, with little arithmetic."""

    def __init__(self, tensors: int) -> None:
        super().__init__()
        self.parts = nn.ModuleList(nn.Linear(16, 16) for _ in range(tensors // 2))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        inputs = tokens[..., :1].float().expand(-1, 16)
        return torch.stack([part(inputs) for part in self.parts]).square().mean()


class Padding:
    """Matrix products in forward, backward and the update. They stand for a larger batch: they take time
    and empty the core's caches. Their time is known, so their noise can be left out of a comparison."""

    def __init__(self) -> None:
        self.per_step_s = self.spent_s = 0.0
        self._factors = torch.ones(8, 512), torch.ones(512, 1024)

    def __call__(self, *_: object) -> None:
        start_s = now_s = time.thread_time()
        while now_s - start_s < self.per_step_s / 3:
            torch.mm(*self._factors)
            now_s = time.thread_time()
        self.spent_s += now_s - start_s


def with_msprobe(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    from msprobe.core.monitor_v2.trainer import TrainerMonitorV2

    monitors = {name: {"enabled": True} for name in ("param", "weight_grad")}
    Path("msprobe.json").write_text(json.dumps({"output_dir": os.getcwd(), "monitors": monitors}))
    TrainerMonitorV2("msprobe.json", fr="pytorch").start(model=model, optimizer=optimizer)


def with_wandb(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """The hooks of `wandb.watch(model, log="all", log_freq=1)`, on a run that sends nothing."""
    import wandb
    from wandb.integration.torch.wandb_torch import TorchHistory

    wandb.run = SimpleNamespace(_log=lambda *_, **__: None, _torch=TorchHistory())
    wandb.run._torch.add_log_parameters_hook(model, log_freq=1)
    wandb.run._torch.add_log_gradients_hook(model, log_freq=1)


def with_denpex(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    from denpex_sdk import SdcHook, install_sdc_hooks

    hook = install_sdc_hooks(model, SdcHook())

    def inspect(*_: object) -> None:
        hook.inspect()
        hook.inspect_gradients()

    optimizer.register_step_pre_hook(inspect)


def with_empty_hooks(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Hooks at the places where rankwatch has its own, which do nothing but read the loss."""

    def passing_through(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: function(*args, **kwargs)

    def backward(
        loss: torch.Tensor, *args: Any, original: Any = torch.autograd.backward, **kwargs: Any
    ) -> None:
        loss.item()
        original(loss, *args, **kwargs)

    torch.autograd.backward = torch.compiler.disable(backward)
    loading = torch.utils.data.dataloader._BaseDataLoaderIter
    for owner, name in [(type(model), "__call__"), (loading, "__next__"), (nn.utils, "clip_grad_norm_")]:
        setattr(owner, name, passing_through(getattr(owner, name)))
    for register in (register_optimizer_step_pre_hook, register_optimizer_step_post_hook):
        register(torch.compiler.disable(lambda *_: None))
    for parameter in list(model.parameters())[:2]:
        parameter.register_post_accumulate_grad_hook(lambda _: None)


PEERS = {"msprobe": with_msprobe, "wandb": with_wandb, "denpex": with_denpex, "empty hooks": with_empty_hooks}


def make_step(
    padding: Padding, width: int = 0, layers: int = 0, tokens: int = CONTEXT, tensors: int = 0, peer: str = ""
) -> Callable[[], None]:
    """A step of the example's GPT, or of `Many`: loader, forward, backward, clipping and AdamW."""
    torch.manual_seed(0)
    model = Many(tensors) if tensors else GPT(width, layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    if peer:
        PEERS[peer](model, optimizer)
    model.register_forward_pre_hook(padding)
    optimizer.register_step_pre_hook(padding)
    loader = torch.utils.data.DataLoader(torch.randint(256, (4096, tokens + 1)))
    batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def step() -> None:
        batch = next(batches)
        optimizer.zero_grad()
        loss = model(batch[:, :-1])
        if not tensors:
            loss = nn.functional.cross_entropy(loss.flatten(0, 1), batch[:, 1:].flatten())
        loss.register_hook(padding)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return step


def make_gpu_step(width: int, layers: int, sequences: int, reads_loss: bool) -> Callable[[], None]:
    """The same GPT as people train on a GPU: bfloat16 autocast, pinned batches and a fused AdamW."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = GPT(width, layers)
    for block in model.blocks:
        block.heads = width // 64
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    data = torch.randint(256, (64, sequences, CONTEXT + 1)).pin_memory()
    batches = itertools.chain.from_iterable(itertools.repeat(torch.utils.data.DataLoader(data, None)))

    def step() -> None:
        batch = next(batches).cuda(non_blocking=True)
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if reads_loss:
            loss.item()

    return step


def wall_time_once_gpu_is_idle() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def main() -> None:
    # Peers print too.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    padding = Padding()
    job = json.loads(sys.argv[1])
    on_gpu = job.pop("gpu", False)
    step = make_gpu_step(**job) if on_gpu else make_step(padding, **job)
    clock = wall_time_once_gpu_is_idle if on_gpu else time.thread_time
    session = sys.modules["rankwatch.startup"].session() if "RANKWATCH" in os.environ else None
    for line in sys.stdin:
        steps, padding.per_step_s = json.loads(line)
        if session:
            # The others' turns are no part of this step, and would add to its budget.
            session.step.start_ns = time.time_ns()
        start_s, padding.spent_s = clock(), 0.0
        for _ in range(steps):
            step()
        answer = clock() - start_s - padding.spent_s, time.process_time() - time.thread_time()
        print(json.dumps([*answer, session and session.schedule.wanted]), file=answers, flush=True)


if __name__ == "__main__":
    main()
