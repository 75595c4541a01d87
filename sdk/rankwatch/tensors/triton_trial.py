"""Triton gets a device's tensors only after it has built there and agreed with torch operations."""

import math
from typing import Any

import numpy as np
import torch

from rankwatch.safety import guard
from rankwatch.tensors.device import DeviceLost
from rankwatch.tensors.rows import Batch
from rankwatch.tensors.torch_kernel import TorchBatch
from rankwatch.tensors.torch_tensors import DTYPES as NAMES

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# The others are tried when they are first met. Squares of float64 need a scale, which the kernel lacks.
ALL_DTYPES = {dtype for dtype, name in NAMES.items() if name != "float64" and not dtype.is_complex}
# Two chunks of any dtype and a ragged end, so that every path of the kernel runs.
_SAMPLE_BYTES = 280_002

# From the `triton` setting.
allowed = True


class Trial:
    """Starts on one device and dtype. Its verdict comes later, since nothing may wait for the device."""

    def __init__(self, device: Any, dtype: Any) -> None:
        self.passed = False
        self.failure: str | None = None
        self._subject = f"{dtype} on {device}".removeprefix("torch.")
        self._batches: tuple[Batch, Batch] | None = None
        if not allowed:
            self.failure = "the `triton` setting is off"
            return
        try:
            from rankwatch.tensors.triton_kernel import TritonBatch

            sample = _sample(device, dtype)
            self._batches = TritonBatch(sample), TorchBatch(sample)
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and error.name == "triton":
                self.failure = "Triton is not installed"
            else:
                # A compiler's error starts with pages of source.
                cause = str(error).strip().rpartition("\n")[2][:200]
                self._fail(f"it did not build ({type(error).__name__}: {cause})")

    def settle(self, wait: bool = False) -> bool:
        """Whether Triton may be used by now."""
        batches = self._batches
        if batches and (wait or all(batch.ready() for batch in batches)):
            self._batches = None
            try:
                self.passed = _agree(*(batch.rows() for batch in batches))
            except DeviceLost as error:
                self.failure = str(error)
                return False
            if not self.passed:
                self._fail("its results differed from those of torch operations")
        return self.passed

    def _fail(self, reason: str) -> None:
        self.failure = reason
        guard.warn_once(
            f"the Triton kernel is not used for {self._subject}: {reason}."
            " Torch operations take over, so checks are slower, and a large model goes unread"
        )


trials: dict[tuple[Any, Any], Trial] = {}


def trial(device: Any, dtype: Any) -> Trial:
    if (device, dtype) not in trials:
        trials[device, dtype] = Trial(device, dtype)
    return trials[device, dtype]


def describe_kernel(device: Any) -> str:
    """Waits for the verdict on each dtype."""
    tried = [trial(device, dtype) for dtype in DTYPES]
    reasons = dict.fromkeys(str(each.failure) for each in tried if not each.settle(wait=True))
    if not reasons:
        return "GPU: the Triton kernel, which passed its check against torch operations"
    return f"GPU: torch operations, which are far slower than the Triton kernel: {'; '.join(reasons)}"


def _sample(device: Any, dtype: Any) -> list[Any]:
    """Made on the device by arithmetic: a copy would wait for it, and random numbers belong to the job."""
    if dtype not in DTYPES:
        size = _SAMPLE_BYTES // 8 * 8
        noise = torch.arange(size, device=device).mul_(40503).bitwise_right_shift_(8)
        values = noise.bitwise_and_(1 if dtype is torch.bool else 255).to(torch.uint8).view(dtype)
        return [values, values[1:2000], values[:0], values[5:8]]
    values = torch.arange(_SAMPLE_BYTES // 2, dtype=torch.float32, device=device).sin_().to(dtype)
    odd = values[:10_000].clone()
    for first, special in enumerate([math.nan, math.inf, -math.inf, 0.0, torch.finfo(dtype).tiny / 4]):
        odd[first::7].fill_(special)
    return [values, values[1:20_000], values[:0], values[5:8], odd]


def _agree(ours: np.ndarray, theirs: np.ndarray) -> bool:
    exact = ("count", "min", "max", "nans", "infs", "zeros", "fingerprint")
    return all(np.array_equal(ours[field], theirs[field], equal_nan=True) for field in exact) and all(
        np.allclose(ours[field], theirs[field], rtol=1e-5, atol=1e-5, equal_nan=True)
        for field in ("mean", "norm")
    )
