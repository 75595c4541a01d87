"""What a process of the self-test can be asked to do. Each method's result is JSON."""

import os
import sys
import time
from datetime import timedelta
from typing import Any

import ml_dtypes
import numpy as np
import torch
import torch.distributed as dist

import rankwatch
from rankwatch.safety import guard
from rankwatch_agent.children.selftest.training import Training, compiler_for, flip_bit, plant_faulty_product

_STEPS = 6
_DTYPES = ("float32", "bfloat16", "float16", "float8_e4m3fn", "int8", "int64")
# Several chunks of the GPU kernel, and a ragged end.
_ELEMENTS = 300_007
_FINDING_WAIT_S = 30
# Width, blocks and rows of the timed training.
_SMALL, _LARGE = (256, 4, 2048), (2048, 8, 8192)


class Tasks:
    def __init__(self) -> None:
        self._device = torch.device("cpu")
        if torch.cuda.is_available():
            index = int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count()
            self._device = torch.device("cuda", index)
            torch.cuda.set_device(index)
        self._on_gpu = self._device.type == "cuda"
        self._timed: dict[bool, Training] = {}

    def describe(self) -> dict[str, Any]:
        toolkit = torch.version.cuda and f"CUDA {torch.version.cuda}"
        return {
            "device": torch.cuda.get_device_name() if self._on_gpu else "CPU",
            "on_gpu": self._on_gpu,
            "torch": torch.__version__,
            "toolkit": toolkit or (torch.version.hip and f"ROCm {torch.version.hip}"),
            "compiler": compiler_for(self._device),
            "is_watched": getattr(sys.modules.get("rankwatch.startup"), "_active", False),
            "can_plant_kernel": hasattr(torch.library, "get_kernel"),
        }

    def join(self, name: str) -> None:
        store, rank, size = dist.HashStore(), 0, 1
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            store, rank, size = next(dist.rendezvous("env://"))
        backend = "nccl" if self._on_gpu and dist.is_nccl_available() else "gloo"
        store = dist.PrefixStore(f"selftest/{name}", store)
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=timedelta(minutes=4)
        )

    def gather(self, value: Any) -> list[Any]:
        values = [value] * dist.get_world_size()
        if len(values) > 1:
            dist.all_gather_object(values, value)
        return values

    def leave(self) -> None:
        dist.destroy_process_group()

    def check_kernel(self) -> tuple[list[str], str]:
        """The dtypes on which the device's kernel differs from numpy, and which kernel that is."""
        from rankwatch.tensors import describe_kernels, measure
        from rankwatch.tensors.numpy_kernel import measure_array

        kernel, wrong = describe_kernels()[-1], []
        values = np.random.default_rng(0).normal(0, 30, _ELEMENTS)
        for name in _DTYPES:
            array = values.astype(getattr(ml_dtypes, name, name))
            if "float" in name:
                array[-5] = np.nan
            tensor = torch.from_numpy(array.view(np.uint8)).to(self._device).view(getattr(torch, name))
            # The first reading of a dtype starts the kernel's own trial.
            measure([tensor]).stats()
            for row, part in zip(measure([tensor, tensor[3:]]).stats(), (array, array[3:]), strict=True):
                expected = measure_array(part)
                exact = ("count", "min", "max", "nans", "infs", "zeros", "fingerprint")
                is_right = all(np.array_equal(row[field], expected[field]) for field in exact)
                if not (is_right and np.isclose(row["norm"], expected["norm"], rtol=1e-5)):
                    wrong.append(name)
        return sorted(set(wrong)), kernel

    def train(self, recipe: str) -> str:
        training = Training(self._device, recipe)
        for _ in range(_STEPS):
            training.step()
        return training.digest()

    def runs_ahead(self) -> bool:
        """Whether two steps are queued while the GPU is still busy with earlier work."""
        training = Training(self._device)
        # Loading a kernel for the first time can wait for the GPU, whoever's kernel it is.
        for _ in range(_STEPS):
            training.step()
        torch.cuda.synchronize()
        torch.cuda._sleep(6_000_000_000)
        behind = torch.cuda.current_stream().record_event()
        torch.cuda.set_sync_debug_mode("error")
        try:
            training.step()
            training.step()
            return not behind.query()
        finally:
            torch.cuda.set_sync_debug_mode("default")
            torch.cuda.synchronize()

    def flip(self, step: int, element: int, bit: int) -> dict[str, Any] | None:
        training = Training(self._device)
        for number in range(_STEPS):
            if number == step and _is_last_rank():
                flip_bit(training.model[1].fc.weight, element, bit)
            training.step()
        return _await_finding("weight_corruption")

    def compute_wrongly(self) -> dict[str, Any] | None:
        training, faulty = Training(self._device), [False]
        self._library = plant_faulty_product(self._device, lambda: faulty[0])
        for number in range(2 * _STEPS):
            faulty[0] = number >= 2 and _is_last_rank()
            training.step()
        faulty[0] = False
        return _await_finding("recompute_mismatch")

    def complaints(self) -> tuple[list[dict[str, Any]], dict[str, str]]:
        return [found for found in rankwatch.findings() if found["severity"] != "info"], guard.disabled

    def time_steps(self, steps: int, passes: int, is_large: bool) -> float:
        """Seconds for each: wall time on a GPU, and on a CPU the time of all threads."""
        width, blocks, rows = _LARGE if is_large else _SMALL
        if is_large not in self._timed:
            self._timed[is_large] = Training(self._device, "alone", width, blocks)
        is_mixed = is_large and torch.cuda.is_bf16_supported()
        began = self._clock()
        for _ in range(steps):
            self._timed[is_large].step(rows, passes, is_mixed)
        return (self._clock() - began) / steps

    def _clock(self) -> float:
        if not self._on_gpu:
            return time.process_time()
        torch.cuda.synchronize()
        return time.perf_counter()


def _is_last_rank() -> bool:
    return dist.get_rank() == dist.get_world_size() - 1


def _await_finding(kind: str) -> dict[str, Any] | None:
    deadline = time.monotonic() + _FINDING_WAIT_S
    while time.monotonic() < deadline:
        if found := next((each for each in rankwatch.findings() if each["kind"] == kind), None):
            return found
        time.sleep(0.1)
    return None
