"""Reading from an accelerator without making the training thread wait for it. Never imports torch."""

import contextlib
import ctypes
import functools
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

# A device that is this late is hung, and whoever waits for it has other records to send.
WAIT_SECONDS = 60.0
NO_MEMORY = "the device had no memory to spare"
_POLL_SECONDS = 0.001
_RELAXED_CAPTURE_MODE = 2
# Freeing pinned memory records an event on the stream that filled it, which the job may be capturing by
# then. So it is left to the next copy, and none is made during a capture.
_read_copies: list[Any] = []
_DEVICE_ERROR = re.compile(r"(CUDA|HIP)( driver)? error|Triton Error \[")
# What the host's memory holds until a copy arrives. It is all that tells once the device has failed.
_UNWRITTEN = b"\xa5" * 4

# The first error that a device gave when asked about work of ours.
failure: str | None = None


class DeviceLost(RuntimeError):
    """The device failed before this result had reached the host."""


def is_device_error(error: Exception) -> bool:
    """The job meets such an error by itself, so it is none of ours. The first is kept in `failure`."""
    global failure
    text = str(error).partition("\n")[0]
    # Only the others stay for good.
    if not _DEVICE_ERROR.search(text) or "captur" in text or "out of memory" in text:
        return False
    failure = failure or text[:200]
    return True


@contextlib.contextmanager
def _as_device_lost() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_device_error(error):
            raise DeviceLost(failure) from None
        raise


def capturing() -> bool:
    """Whether this thread is capturing a CUDA graph. Work queued now would be replayed for ever."""
    # Asked several times in every step, so `cuda_in_use` is written out.
    cuda: Any = sys.modules.get("torch.cuda")
    return cuda is not None and cuda.is_initialized() and cuda.is_current_stream_capturing()


def cuda_in_use() -> Any:
    """`torch.cuda` once the job has started it, else None. Asking must not create a context."""
    cuda: Any = sys.modules.get("torch.cuda")
    return cuda if cuda is not None and cuda.is_initialized() else None


@functools.cache
def _capture_mode_exchange() -> Callable[[Any], int]:
    library, function = (
        ("libamdhip64.so", "hipThreadExchangeStreamCaptureMode")
        if sys.modules["torch"].version.hip
        else ("libcuda.so.1", "cuThreadExchangeStreamCaptureMode")
    )
    try:
        return ctypes.CDLL(library)[function]
    except (OSError, AttributeError):
        return lambda _: 0


@contextlib.contextmanager
def _asking_about(event: Any) -> Iterator[None]:
    """By default, a question about an event ruins a graph capture on any other thread. And a new thread's
    device is the first one, where the question would make a context that takes another rank's memory."""
    cuda = cuda_in_use()
    if cuda is None or not isinstance(event, cuda.Event):
        yield
        return
    exchange, mode = _capture_mode_exchange(), ctypes.c_int(_RELAXED_CAPTURE_MODE)
    exchange(ctypes.byref(mode))
    try:
        with cuda.device(event.device):
            yield
    finally:
        exchange(ctypes.byref(mode))


def has_passed(event: Any) -> bool:
    """Raises DeviceLost if the device has failed."""
    with _as_device_lost(), _asking_about(event):
        return event.query()


def all_done(events: Sequence[Any]) -> bool:
    """Whether nothing is left to wait for, which is also so once the device has failed."""
    with contextlib.suppress(DeviceLost), _as_device_lost(), _asking_about(events[0] if events else None):
        return all(event.query() for event in events)
    return True


def seconds_between(first: Any, events: Sequence[Any]) -> list[float]:
    """From one timed event to each of some others. All must be done. Raises DeviceLost."""
    with _as_device_lost(), _asking_about(first):
        return [first.elapsed_time(event) / 1000 for event in events]


def wait_for(event: Any) -> None:
    """Polls, because `synchronize` has no deadline and spins a core."""
    deadline = time.monotonic() + WAIT_SECONDS
    while not all_done([event]):
        if time.monotonic() > deadline:
            raise TimeoutError(f"the device gave no result within {WAIT_SECONDS:g} s")
        time.sleep(_POLL_SECONDS)


def record_event(device: Any, timed: bool = False) -> Any:
    """An event behind all that is queued on the device's current stream."""
    backend = getattr(sys.modules["torch"], device.type)
    event = backend.Event(enable_timing=timed)
    # Apple's backend has one stream, and no name for it.
    event.record(*([backend.current_stream(device)] if hasattr(backend, "current_stream") else []))
    return event


@functools.cache
def _copy_stream(device: Any) -> Any:
    # Torch hands out 32 streams of each priority in turn, and few jobs take any of this one.
    return sys.modules["torch"].cuda.Stream(device, priority=-1)


class HostCopy:
    """Small results of one device on their way to pinned memory, behind the work that makes them.

    `are_ours`: nothing writes to them any more. Others are first copied on the device.
    """

    _keep = _read_copies.append

    def __init__(self, *results: Any, are_ours: bool = False) -> None:
        device = results[0].device
        _read_copies.clear()
        self._event = None
        self._copies: list[Any] = []
        if device.type != "cuda":
            self._copies = [result.to("cpu", non_blocking=True) for result in results]
            self._event = None if device.type == "cpu" else record_event(device)
            return
        with contextlib.suppress(DeviceLost), _as_device_lost():
            self._start(device, [each if are_ours else each.clone() for each in results])

    def _start(self, device: Any, results: list[Any]) -> None:
        """On a stream of our own: behind a checkpoint's bulk copies, the job's stream would stall."""
        torch, stream = sys.modules["torch"], _copy_stream(device)
        copies = [
            torch.empty(each.shape, dtype=each.dtype, device="cpu", pin_memory=True) for each in results
        ]
        stream.wait_event(record_event(device))
        with torch.cuda.stream(stream):
            for copy, result in zip(copies, results, strict=True):
                ctypes.memmove(_tail(copy)[0], _UNWRITTEN, _tail(copy)[1])
                copy.copy_(result, non_blocking=True)
                result.record_stream(stream)
            self._event, self._copies = record_event(device), copies

    def __del__(self) -> None:
        if getattr(self, "_event", None) is not None:
            self._keep(self._copies)

    def ready(self) -> bool:
        return self._event is None or all_done([self._event])

    def tensors(self) -> list[Any]:
        """Raises DeviceLost if they never arrived."""
        if self._event is not None:
            wait_for(self._event)
        if not self._copies or (failure and not self._has_arrived()):
            raise DeviceLost(failure)
        return self._copies

    def _has_arrived(self) -> bool:
        with contextlib.suppress(DeviceLost):
            return self._event is None or has_passed(self._event)
        tails = [ctypes.string_at(*_tail(copy)) for copy in self._copies if copy.nbytes]
        return not any(_UNWRITTEN.startswith(tail) for tail in tails)

    def arrays(self) -> list[np.ndarray]:
        return [copy.numpy() for copy in self.tensors()]


def _tail(tensor: Any) -> tuple[int, int]:
    """The address and number of its last bytes."""
    size = min(tensor.nbytes, len(_UNWRITTEN))
    return tensor.data_ptr() + tensor.nbytes - size, size


def made_current(device: Any) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, wherever its arguments are."""
    return sys.modules["torch"].cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
