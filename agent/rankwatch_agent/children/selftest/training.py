"""The small trainings of the self-test, and the faults that it plants in them."""

import hashlib
import random
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

WIDTH, ROWS = 256, 64


class Training:
    """A stack of residual blocks that learns a fixed function of random inputs."""

    def __init__(
        self, device: torch.device, recipe: str = "eager", width: int = WIDTH, blocks: int = 2
    ) -> None:
        torch.manual_seed(0)
        self.model: Any = nn.Sequential(*(_Block(width) for _ in range(blocks))).to(device)
        self._called, self._device, self._width = self.model, device, width
        if recipe == "FSDP":
            from torch.distributed._composable.fsdp import fully_shard
            from torch.distributed.device_mesh import init_device_mesh

            mesh = init_device_mesh(device.type, (dist.get_world_size(),))
            for part in (*self.model, self.model):
                fully_shard(part, mesh=mesh)
        elif recipe != "alone" and dist.get_world_size() > 1:
            self._called = nn.parallel.DistributedDataParallel(self.model)
        if recipe == "compiled":
            self._called = torch.compile(self._called, backend=compiler_for(device))
        self._optimizer = torch.optim.AdamW(self.model.parameters(), fused=device.type == "cuda" or None)
        torch.manual_seed(1 + (dist.get_rank() if dist.is_initialized() else 0))

    def step(self, rows: int = ROWS, passes: int = 1, is_mixed: bool = False) -> None:
        """Never waits for the device."""
        self._optimizer.zero_grad()
        for _ in range(passes):
            inputs = torch.randn(rows, self._width, device=self._device)
            with torch.autocast(self._device.type, torch.bfloat16 if is_mixed else None, enabled=is_mixed):
                loss = nn.functional.mse_loss(self._called(inputs).float(), inputs.sin())
            loss.backward()
        self._optimizer.step()

    def digest(self) -> str:
        """Of the weights, and of where the device's random stream stands."""
        weights = [getattr(each, "to_local", each.detach)().detach() for each in self.model.parameters()]
        values = (each.cpu().numpy().tobytes() for each in (*weights, torch.rand(4, device=self._device)))
        return hashlib.sha256(b"".join(values)).hexdigest()


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.fc, self.drop = nn.LayerNorm(width), nn.Linear(width, width), nn.Dropout(0.1)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden + self.drop(self.fc(self.norm(hidden)).tanh())


def compiler_for(device: torch.device) -> str:
    """On a CPU, Inductor would spend most of the minute in a C++ compiler."""
    from torch.utils._triton import has_triton

    return "inductor" if device.type == "cuda" and has_triton() else "aot_eager"


def flip_bit(tensor: torch.Tensor, element: int, bit: int) -> None:
    """Behind torch's back, as faulty memory would."""
    tensor.data.view(-1).view(torch.int32)[element : element + 1].bitwise_xor_(1 << bit)


def plant_faulty_product(device: torch.device, is_active: Callable[[], bool]) -> Any:
    """Below every hook and mode, a third of the matrix products get a wrong bit. Keep what it returns."""
    key, chance = device.type.upper(), random.Random(0)
    real, library = torch.library.get_kernel("aten::mm", key), torch.library.Library("aten", "IMPL")

    def kernel(keys: Any, *arguments: Any) -> torch.Tensor:
        result = real.call_boxed(keys, *arguments)
        if is_active() and chance.random() < 1 / 3:
            flip_bit(result, chance.randrange(result.numel()), 9)
        return result

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl("mm", kernel, key, with_keyset=True)
    return library
