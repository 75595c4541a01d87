"""Gives this process the simulated device: loads the library, and fills in `torch.cuda`."""

import contextlib
import ctypes
import importlib.util
import itertools
import sys
import time
import types
import warnings
from pathlib import Path

from rig.simulated_cuda import library

assert "torch" not in sys.modules, "the device must be there before torch looks for one"
assert library().exists(), "run scripts/install/frameworks-simulated-cuda.sh"
ctypes.CDLL(str(Path(importlib.util.find_spec("torch").origin).parent / "lib/libtorch_cpu.so"))
native = ctypes.CDLL(str(library()), mode=ctypes.RTLD_GLOBAL)
native.new_mark.restype, native.time_of.restype = ctypes.c_void_p, ctypes.c_double
native.races.restype = ctypes.c_char_p

import torch  # noqa: E402

from rig.simulated_cuda import collectives, triton_stand_in  # noqa: E402

DEVICE = torch.device("cuda", 0)
_COUNTERS = {name: ctypes.c_long.in_dll(native, name) for name in ("launches", "copies", "syncs", "events")}
_errors = []


def counts():
    """So far: operators and kernels, copies to and from the host, waits of the host, and events."""
    return {name: counter.value for name, counter in _COUNTERS.items()}


def races():
    """Each access that was not ordered after an earlier one of another stream."""
    return native.races().decode().splitlines()


def print_races():
    for race in dict.fromkeys(races()):
        print(f"simulated device: {race}", file=sys.stderr)


def occupy(seconds):
    """Queue work that takes this long on the current stream."""
    native.occupy(ctypes.c_double(seconds))


def occupy_link(seconds):
    """Start a bulk copy to the host on a stream of its own, as an asynchronous save does."""
    native.occupy_link(ctypes.c_double(seconds))


def fail(text="an illegal memory access was encountered"):
    """From now on the device does nothing, and each question about it raises."""
    native.fail()
    _errors.append(f"CUDA error: {text}")


def _check():
    if _errors:
        raise torch.AcceleratorError(_errors[0])


class Event:
    device, _mark, _time = DEVICE, None, 0.0

    def __init__(self, enable_timing=False, **_):
        self._is_timed = enable_timing

    def __del__(self, free=native.free_mark):
        free(self._mark)

    def record(self, stream=None):
        _check()
        _COUNTERS["events"].value += 1
        self._mark = ctypes.c_void_p(native.new_mark((stream or current_stream()).stream_id))
        self._time = native.time_of(self._mark)

    def query(self):
        _check()
        is_done = time.monotonic() >= self._time
        native.deliver()
        return is_done

    def elapsed_time(self, end):
        assert self._is_timed and end._is_timed and self.query() and end.query()
        return (end._time - self._time) * 1000

    def wait(self, stream=None):
        if self._mark:
            native.stream_waits((stream or current_stream()).stream_id, self._mark)

    def synchronize(self):
        _check()
        if self._mark:
            native.host_waits(self._mark)


class Stream(torch.Stream):
    # As in torch, they come from a pool of 32.
    _pool = itertools.cycle(range(1, 33))

    def __new__(cls, device=None, priority=0, stream_id=None):
        number = next(cls._pool) if stream_id is None else stream_id
        return super().__new__(cls, stream_id=number, device_index=0, device_type=1)

    @property
    def cuda_stream(self):
        return self.stream_id

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, other):
        self.wait_event(other.record_event())


def current_stream(device=None):
    return Stream(stream_id=native.current_stream())


class StreamContext(contextlib.ContextDecorator):
    def __init__(self, stream):
        self._stream = stream

    def __enter__(self):
        self._earlier = native.current_stream()
        if self._stream is not None:
            native.set_stream(self._stream.stream_id)

    def __exit__(self, *_):
        native.set_stream(self._earlier)


class DeviceContext(contextlib.nullcontext):
    def __init__(self, device):
        super().__init__()


def _stream_time():
    """When the current stream will fall idle."""
    mark = ctypes.c_void_p(native.new_mark(native.current_stream()))
    seconds = native.time_of(mark)
    native.free_mark(mark)
    return seconds


def synchronize(device=None):
    _check()
    native.synchronize(-1)


_PROPERTIES = types.SimpleNamespace(
    uuid="0000", name="Simulated GPU", major=9, minor=0, multi_processor_count=132, total_memory=80 << 30
)
_CUDA = {
    "Event": Event,
    "Stream": Stream,
    "_lazy_init": lambda: None,
    "_sleep": lambda cycles: occupy(cycles / 2e9),
    "current_device": lambda: 0,
    "current_stream": current_stream,
    "device": DeviceContext,
    "device_count": lambda: 1,
    "get_device_name": lambda device=None: _PROPERTIES.name,
    "get_device_properties": lambda device=None: _PROPERTIES,
    "get_rng_state": lambda *_: torch.zeros(16, dtype=torch.uint8),
    "is_available": lambda: True,
    "is_bf16_supported": lambda *_, **__: True,
    "is_current_stream_capturing": lambda: False,
    "is_initialized": lambda: True,
    "manual_seed_all": lambda seed: None,
    "memory_stats": lambda device=None: {},
    "memory_stats_as_nested_dict": lambda device=None: {},
    "set_device": lambda device: None,
    "set_rng_state": lambda *_: None,
    "set_sync_debug_mode": lambda mode: native.forbid_syncs(mode == "error"),
    "stream": StreamContext,
    "synchronize": synchronize,
}
for _name, _value in _CUDA.items():
    setattr(torch.cuda, _name, _value)
torch.Tensor.pin_memory = torch.Tensor.clone
warnings.filterwarnings("ignore", message=".*view operator.*")
warnings.filterwarnings("ignore", message="An output with one or more elements was resized")

_matmul = torch.matmul


def _matmul_in_float32(left, right, **options):
    """A CPU may only emulate half precision, and would take minutes over the canary's product."""
    if left.dtype in (torch.float16, torch.bfloat16) and not options:
        return _matmul(left.float(), right.float()).to(left.dtype)
    return _matmul(left, right, **options)


def _resize(storage, size, on_the_host=torch.UntypedStorage.resize_):
    if not storage.is_cuda:
        return on_the_host(storage, size)
    native.resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size))
    return storage


def _new_storage(kind, *size, **options):
    if torch.device(options.get("device") or "cpu").type != "cuda":
        return torch._C.StorageBase.__new__(kind, *size, **options)
    return torch.empty(size or 0, dtype=torch.uint8, device=DEVICE).untyped_storage()


torch.UntypedStorage.__new__ = _new_storage
torch.UntypedStorage.resize_ = _resize
torch.matmul = _matmul_in_float32
collectives.install(native, _stream_time)
triton_stand_in.install(native, _COUNTERS["launches"])
