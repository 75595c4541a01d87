"""Flags and hyperparameters from a live torch process. It starts no device and waits for none."""

import contextlib
import operator
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from rankwatch.safety.scrub import scrub
from rankwatch.schema.environment import UNSEEDED
from rankwatch.tensors.device import cuda_in_use

# A generator that nobody seeded starts from 64 random bits; people choose smaller numbers.
_LARGEST_CHOSEN_SEED = 1 << 48
_BACKEND_FLAGS = (
    "cudnn.enabled",
    "cudnn.deterministic",
    "cudnn.benchmark",
    "cudnn.allow_tf32",
    "cudnn.conv.fp32_precision",
    "cuda.matmul.allow_tf32",
    "cuda.matmul.fp32_precision",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.flash_sdp_enabled",
    "cuda.mem_efficient_sdp_enabled",
    "cuda.cudnn_sdp_enabled",
    "mkldnn.enabled",
    "mkldnn.matmul.fp32_precision",
    "cpu.get_cpu_capability",
)
_GROUP_CONTENTS = ("params", "param_names", "initial_lr", "step")


def flags() -> dict[str, Any]:
    seed = torch.initial_seed()
    found = {
        "seed": seed if seed < _LARGEST_CHOSEN_SEED else UNSEEDED,
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        "default_dtype": torch.get_default_dtype(),
        "threads": torch.get_num_threads(),
    }
    readers: dict[str, Any] = {name: operator.attrgetter(name) for name in _BACKEND_FLAGS}
    readers["float32_matmul_precision"] = lambda _: torch.get_float32_matmul_precision
    for name, read in readers.items():
        # Versions differ in their flags, and refuse the old TF32 ones once the new ones have been set.
        with contextlib.suppress(AttributeError, RuntimeError):
            value = read(torch.backends)
            found[name.replace(".get_cpu_", ".")] = value() if callable(value) else value
    return found


def autocast_dtype(device: str) -> Any:
    """None where autocast is off at this moment."""
    kind = device.partition(":")[0] or "cpu"
    enabled = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if enabled else None


def libraries() -> dict[str, Any]:
    found = {"cuda": torch.version.cuda, "rocm": torch.version.hip}
    if cuda := cuda_in_use():
        found["gpu"] = cuda.get_device_name()
        # Asking raises where the build lacks the library, or finds another version of it.
        with contextlib.suppress(AttributeError, RuntimeError):
            found["nccl"] = ".".join(map(str, cuda.nccl.version()))
        with contextlib.suppress(RuntimeError):
            found["cudnn"] = torch.backends.cudnn.version()
    return {name: value for name, value in found.items() if value}


def hyperparameters(optimizers: Iterable[Any]) -> dict[str, Any]:
    """Where groups or optimizers differ in one, its distinct values in their order."""
    values: dict[str, list[Any]] = {}
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            settings = {name: value for name, value in group.items() if name not in _GROUP_CONTENTS}
            # A warm-up has scaled the rate already.
            if "initial_lr" in group:
                settings["lr"] = group["initial_lr"]
            for name, value in {"optimizer": type(optimizer).__name__, **settings}.items():
                values.setdefault(name, []).append(_without_device_values(value))
    return {name: _distinct(scrub(found)) for name, found in values.items()}


def model_summary(roots: Iterable[torch.nn.Module]) -> dict[str, Any]:
    modules = [module for root in roots for module in root.modules()]
    weights = {
        id(each): each for module in modules for each in module._parameters.values() if each is not None
    }
    counts: Counter[bool] = Counter()
    for weight in weights.values():
        if not torch.nn.parameter.is_lazy(weight):
            counts[weight.requires_grad] += weight.numel()
    dropouts = [module for module in modules if isinstance(module, torch.nn.modules.dropout._DropoutNd)]
    return {
        "parameters": counts.total(),
        "frozen_parameters": counts[False],
        "weight_dtype": _distinct([str(weight.dtype) for weight in weights.values()]),
        "dropout": _distinct([module.p if module.training else 0.0 for module in dropouts]),
    }


def _without_device_values(value: Any) -> Any:
    is_readable = type(value) is torch.Tensor and value.is_cpu and value.numel() == 1
    return value.item() if is_readable else value


def _distinct(values: list[Any]) -> Any:
    distinct = list({repr(value): value for value in values}.values())
    return distinct[0] if len(distinct) == 1 else distinct or None
