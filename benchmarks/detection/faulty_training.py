"""Trains a small model under DistributedDataParallel, and flips one bit in each of many episodes.

`python faulty_training.py PLAN.json`. Every episode starts from the same weights, optimizer state and step
number, so each is what a job of its own would have recorded after the same warm-up.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from cores import share_one_core
from torch import nn
from torch.utils.checkpoint import checkpoint

import rankwatch
from rankwatch.startup import session
from rig.training import RANK, flip_bit

WIDTH, BATCH = 32, 16


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.gelu = nn.GELU()
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden + self.down(self.gelu(self.up(self.norm(hidden))))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Linear(16, WIDTH)
        self.checkpointed, self.plain = Block(), Block()
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.head(self.plain(checkpoint(self.checkpointed, self.stem(inputs), use_reentrant=False)))


# Site -> the modules whose output it strikes.
OUTPUTS = {
    "recomputed activation": ("checkpointed.norm", "checkpointed.up", "checkpointed.gelu"),
    "other activation": (
        "stem",
        "checkpointed.down",
        "plain.norm",
        "plain.up",
        "plain.gelu",
        "plain.down",
        "head",
    ),
}
LINEAR_LAYERS = ("stem", "checkpointed.up", "checkpointed.down", "plain.up", "plain.down", "head")


class Trainer:
    def __init__(self, dtype: torch.dtype) -> None:
        torch.manual_seed(0)
        self.dtype = dtype
        self.model = Model().to(dtype)
        self.called = nn.parallel.DistributedDataParallel(self.model)
        # High enough for every update to show in bf16.
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-3, weight_decay=0.1, fused=True)
        self.centres = torch.randn(10, 16)
        self.fault: dict[str, Any] | None = None
        self.struck: str | None = None
        for name, module in self.model.named_modules():
            module.register_forward_hook(lambda _, __, output, name=name: self._strike_module(name, output))

    def state(self) -> list[tuple[str, torch.Tensor]]:
        return [
            (f"{name}:{key}", tensor)
            for name, parameter in self.model.named_parameters()
            for key, tensor in self.optimizer.state[parameter].items()
        ]

    def step(self, number: int, fault: dict[str, Any] | None = None) -> None:
        self.fault = fault
        random = torch.Generator().manual_seed(number * 100 + RANK)
        labels = torch.randint(10, (BATCH,), generator=random)
        inputs = self.centres[labels] + 2 * torch.randn(BATCH, 16, generator=random)
        self._strike("weight", self.model.named_parameters)
        self._strike(
            "optimizer state", lambda: (each for each in self.state() if each[1].dtype == self.dtype)
        )
        self.optimizer.zero_grad()
        nn.functional.cross_entropy(self.called(inputs.to(self.dtype)).float(), labels).backward()
        self._strike(
            "reduced gradient", lambda: ((name, each.grad) for name, each in self.model.named_parameters())
        )
        nn.utils.clip_grad_norm_(self.model.parameters(), 10.0)
        self.optimizer.step()

    def _is_due(self, site: str) -> bool:
        return self.fault is not None and self.fault["site"] == site

    def _choose(self, options: Any) -> Any:
        assert self.fault
        return options[self.fault["draw"] % len(options)]

    def _flip(self, name: str, tensor: torch.Tensor) -> None:
        assert self.fault
        flat = tensor.as_strided((tensor.numel(),), (1,))
        flip_bit(flat, self.fault["draw"] // 1000 % tensor.numel(), self.fault["bit"])
        self.fault, self.struck = None, name

    def _strike(self, site: str, named_tensors: Any) -> None:
        if self._is_due(site):
            self._flip(*self._choose(list(named_tensors())))

    def _strike_module(self, name: str, output: torch.Tensor) -> None:
        """After the operator has finished, so replay cannot see it. benchmarks/replay.py strikes inside."""
        for site, modules in OUTPUTS.items():
            if self._is_due(site) and name == self._choose(modules):
                self._flip(name, output)
        if self._is_due("local gradient") and name == self._choose(LINEAR_LAYERS) and output.grad_fn:
            output.grad_fn.register_hook(lambda results, _: self._flip(f"{name}.weight", results[-1]))


def main() -> None:
    plan = json.loads(Path(sys.argv[1]).read_text())
    share_one_core()
    dist.init_process_group("gloo")
    trainer = Trainer(getattr(torch, plan["dtype"]))
    for number in plan["warm_up"]:
        session().set_step(number)
        trainer.step(number)
    tensors = [*trainer.model.parameters(), *(tensor for _, tensor in trainer.state())]
    saved = [tensor.detach().clone() for tensor in tensors]

    struck = []
    for fault in plan["faults"]:
        for tensor, original in zip(tensors, saved, strict=True):
            tensor.data.copy_(original)
        rankwatch.event("episode")
        session().set_step(fault["first_step"])
        trainer.struck = None
        for number in range(fault["first_step"], fault["last_step"] + 1):
            trainer.step(number, fault if (number, RANK) == (fault["step"], fault["rank"]) else None)
        struck.append(trainer.struck)
    rankwatch.event("episode")
    # Exit waits only a moment for what is queued. Each call returns after a round of sending.
    for _ in range(2):
        session().await_findings(timeout_s=600)
    print(json.dumps({"interval": session().schedule.wanted, "struck": struck}), flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
