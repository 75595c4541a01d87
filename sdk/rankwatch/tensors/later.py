"""One number, such as a loss, read without waiting for the device that computes it."""

import sys
from typing import Any, Protocol

import numpy as np

from rankwatch.tensors.device import HostCopy, capturing


class Copy(Protocol):
    """One array of one element, on its way to the host."""

    def ready(self) -> bool: ...

    def arrays(self) -> list[np.ndarray]: ...


class Later:
    __slots__ = ("_source",)

    def __init__(self, source: float | Copy) -> None:
        self._source = source

    def ready(self) -> bool:
        """Whether `value` would return at once."""
        return isinstance(self._source, float) or self._source.ready()

    def value(self) -> float:
        if not isinstance(self._source, float):
            self._source = float(self._source.arrays()[0].item())
        return self._source


def read_later(value: Any) -> Later:
    """Takes a number or a one-element tensor as it is now. Raises ValueError for one that has no value."""
    if type(value) is float:
        return Later(value)
    torch = sys.modules.get("torch")
    if torch is not None and type(value) is torch.Tensor and value.is_cpu and value.numel() == 1:
        return Later(float(value.item()))
    if "jax" in sys.modules and isinstance(value, getattr(sys.modules["jax"], "Array", ())):
        from rankwatch.tensors.jax_kernel import ScalarCopy

        return Later(ScalarCopy(value))
    if torch is None or not isinstance(value, torch.Tensor):
        return Later(float(value.item() if hasattr(value, "item") else value))

    from rankwatch.tensors.torch_tensors import plain, unobserved

    with unobserved():
        tensor = plain(value)
        if tensor.numel() != 1:
            raise ValueError(f"expected one element, got {tensor.numel()}")
        if tensor.is_cpu:
            return Later(float(tensor.item()))
        if capturing():
            raise ValueError("a CUDA graph is being captured")
        # numpy has no bfloat16.
        is_narrow = tensor.element_size() < 4
        return Later(HostCopy(tensor.float() if is_narrow else tensor.detach(), are_ours=is_narrow))
