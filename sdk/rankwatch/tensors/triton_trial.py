"""Triton gets a device's tensors only after it has built there and agreed with torch operations."""

import math
from typing import Any

import numpy as np
import torch

from rankwatch.safety import guard
from rankwatch.tensors.rows import Batch
from rankwatch.tensors.torch_kernel import TorchBatch

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# Two chunks of any dtype and a ragged end, so that every path of the kernel runs.
_SAMPLE_ELEMENTS = 140_001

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
            self.passed = _agree(*(batch.rows() for batch in batches))
            if not self.passed:
                self._fail("its results differed from those of torch operations")
        return self.passed

    def _fail(self, reason: str) -> None:
        self.failure = reason
        guard.warn_once(
            f"the Triton kernel is not used for {self._subject}: {reason}."
            " Torch operations take over, so checks are slower"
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
    values = torch.arange(_SAMPLE_ELEMENTS, dtype=torch.float32, device=device).sin_().to(dtype)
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
