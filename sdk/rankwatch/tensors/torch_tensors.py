"""Gets from whatever torch calls a tensor to plain memory that a kernel can read."""

import sys
from typing import Any

import torch

from rankwatch.tensors import native
from rankwatch.tensors.rows import Unreadable

_DTYPE_NAMES = """
    float64 float32 float16 bfloat16 complex128 complex64 complex32 bool
    float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
    int64 int32 int16 int8 uint64 uint32 uint16 uint8
"""
DTYPES = {getattr(torch, name): name for name in _DTYPE_NAMES.split() if hasattr(torch, name)}
NATIVE_FORMATS = {dtype: native.FORMATS[name] for dtype, name in DTYPES.items() if name in native.FORMATS}
_ORDINARY_TYPES = (torch.nn.Parameter, torch.Tensor)
# All that the C code knows of torch: see c/torch_tensors.h.
INTERFACE = (
    *(torch.Tensor, torch.nn.Parameter),
    *map(sys.intern, ("_local_tensor", "dtype", "_version", "is_cpu", "is_cuda", "is_nested")),
    *(
        getattr(torch.Tensor, name)
        for name in ("numel", "is_contiguous", "is_neg", "data_ptr", "untyped_storage")
    ),
    *(torch.Tensor.storage_offset, torch.UntypedStorage.nbytes),
)
_COMPRESSED = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
# These record a graph instead of computing, so our operations would become part of the job's program.
_TRACING_DEVICES = ("xla", "lazy")


class unobserved:
    """Hides our operations from autograd, subclasses and the job's modes, such as selective recomputation.

    Written out, since `torch.no_grad` in a generator takes longer than the copy that it often surrounds.
    """

    __slots__ = ("_dispatch", "_function", "_grad_was_enabled")

    def __enter__(self) -> None:
        self._function = torch._C.DisableTorchFunction()
        self._function.__enter__()
        self._dispatch = torch._C._DisableTorchDispatch()
        self._dispatch.__enter__()
        self._grad_was_enabled = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)

    def __exit__(self, *outcome: Any) -> None:
        torch._C._set_grad_enabled(self._grad_was_enabled)
        self._dispatch.__exit__(*outcome)
        self._function.__exit__(*outcome)


def dense_storage(tensor: Any) -> Any:
    """The storage of an ordinary contiguous tensor whose memory is all there, else None."""
    if type(tensor) not in _ORDINARY_TYPES or tensor.is_nested:
        return None
    try:
        storage = tensor.untyped_storage()
        end = tensor.storage_offset() * tensor.itemsize + tensor.nbytes
        usual = (
            tensor.is_contiguous() and not tensor.is_neg() and end <= storage.nbytes() and tensor.data_ptr()
        )
    except RuntimeError:
        return None
    return storage if usual else None


def plain(tensor: Any) -> Any:
    """A dense or coalesced COO tensor with the same values, or `Unreadable`. Call it `unobserved`."""
    # This rank's shard of a DTensor.
    tensor = getattr(tensor, "_local_tensor", tensor)
    if dense_storage(tensor) is not None and tensor.dtype in DTYPES and (tensor.is_cuda or tensor.is_cpu):
        return tensor
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise Unreadable(f"unsupported tensor subclass {type(tensor).__name__}")
    if torch.nn.parameter.is_lazy(tensor):
        raise Unreadable("lazy parameter that is not initialised yet")
    if tensor.is_meta:
        raise Unreadable("meta tensor")
    if tensor.dtype not in DTYPES:
        raise Unreadable(f"unsupported dtype {tensor.dtype}")
    if tensor.is_nested:
        raise Unreadable("nested tensor")
    if tensor.device.type in _TRACING_DEVICES:
        raise Unreadable(f"unsupported device {tensor.device.type}")
    if tensor.is_sparse or tensor.layout in _COMPRESSED:
        return _coalesced(tensor)
    if tensor.layout != torch.strided:
        raise Unreadable(f"unsupported layout {tensor.layout}")
    _check_memory(tensor)
    return tensor


def native_item(tensor: Any) -> native.Item | None:
    """For a `plain` tensor. None where the C kernel cannot read it."""
    code = NATIVE_FORMATS.get(tensor.dtype)
    if code is None or not tensor.is_cpu or tensor.is_sparse or tensor.is_neg():
        return None
    item = tensor.data_ptr(), tensor.numel(), code
    if tensor.is_contiguous():
        return item
    if tensor.dim() > native.MAX_AXES:
        return None
    return *item, tuple(tensor.shape), tuple(stride * tensor.element_size() for stride in tensor.stride())


def _coalesced(sparse: Any) -> Any:
    if sparse.is_sparse and sparse.is_coalesced():
        return sparse
    if not sparse.is_cpu:
        raise Unreadable("sparse tensor that cannot be put in order without waiting for the device")
    try:
        return sparse.to_sparse_coo().coalesce()
    except RuntimeError as error:
        raise Unreadable(f"sparse {sparse.dtype} tensor that torch cannot put in order") from error


def _check_memory(tensor: Any) -> None:
    if not tensor.numel():
        return
    try:
        address, available = tensor.data_ptr(), tensor.untyped_storage().nbytes()
    except RuntimeError as error:
        raise Unreadable("tensor without memory of its own, as inside torch.func") from error
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    # FSDP frees a parameter's memory between uses, and leaves its shape as it was.
    if not address or (tensor.storage_offset() + last + 1) * tensor.element_size() > available:
        raise Unreadable("tensor whose memory is freed")
