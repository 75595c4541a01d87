"""Measures JAX arrays on their own devices, without a collective and without waiting for them."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import config
from jax.sharding import Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

from rankwatch.tensors.device import WAIT_SECONDS
from rankwatch.tensors.rows import Unreadable, combine, from_sums

_AXIS = "rankwatch"
_POLL_SECONDS = 0.001
# JAX cannot time a launch without waiting for it, so a check is billed at these rates. The first is
# measured; the second is a third of the memory bandwidth of an A100, as the kernel reads three times.
_CPU_BYTES_PER_SECOND, _ACCELERATOR_BYTES_PER_SECOND = 9e8, 5e11


class LocalArray:
    """What this process holds of one array. One launch measures it on all of its devices."""

    def __init__(self, array: jax.Array) -> None:
        self._array: jax.Array | None = array
        self._results: dict[Any, list[jax.Array]] = {}
        self.dtype = array.dtype.name
        self.unbilled_seconds = 0.0

    def start(self) -> dict[Any, list[jax.Array]]:
        """Each device's counts and sums. Lets go of the array."""
        if (array := self._array) is not None:
            if not jnp.issubdtype(array.dtype, jnp.floating) or jnp.finfo(array.dtype).bits < 8:
                raise Unreadable(f"unsupported dtype {array.dtype}")
            shards = array.addressable_shards
            if array.sharding.memory_kind not in (None, shards[0].device.default_memory().kind):
                raise Unreadable("offloaded to the host")
            devices, shape = tuple(shard.device for shard in shards), shards[0].data.shape
            if not math.prod(shape):
                raise Unreadable("no elements")
            sharding, kernel = _compiled_kernel(shape, array.dtype, devices)
            # Declared as replicated, whatever the pieces hold, so that each device reads its own.
            local = jax.make_array_from_single_device_arrays(
                shape, sharding, [shard.data for shard in shards]
            )
            for result in kernel(local):
                for shard in result.addressable_shards:
                    self._results.setdefault(shard.device, []).append(shard.data)
            rate = _CPU_BYTES_PER_SECOND if devices[0].platform == "cpu" else _ACCELERATOR_BYTES_PER_SECOND
            self.unbilled_seconds = shards[0].data.nbytes / rate
            self._array = None
        return self._results


class Copy:
    """The pieces of an array on some devices, end to end. `measure` takes it as one tensor."""

    def __init__(self, local: LocalArray, devices: Sequence[Any]) -> None:
        self._local = local
        self._devices = devices
        self._results: list[list[jax.Array]] = []

    def start_batch(self) -> "Copy":
        results = self._local.start()
        self._results = [results[device] for device in self._devices]
        return self

    def ready(self) -> bool:
        return all(result.is_ready() for pair in self._results for result in pair)

    def rows(self) -> np.ndarray:
        counts, sums = (np.concatenate(_fetch(results)) for results in zip(*self._results, strict=True))
        return np.array(
            [combine(from_sums(counts.view("<u8"), sums.view(_wide(self._local.dtype))), self._local.dtype)]
        )

    def device_seconds(self) -> float:
        # The devices work at the same time, so one copy pays for all.
        seconds, self._local.unbilled_seconds = self._local.unbilled_seconds, 0.0
        return seconds


class ScalarCopy:
    """A copy, since the job may donate the number to its next step before we have read it."""

    def __init__(self, value: jax.Array) -> None:
        if isinstance(value, jax.core.Tracer):
            raise ValueError("a traced value has no number yet")
        piece = value.addressable_data(0)
        if piece.size != 1:
            raise ValueError(f"expected one element, got {piece.size}")
        (device,) = piece.devices()
        self._copy = _compiled_copy(piece.shape, piece.dtype, device)(piece)

    def ready(self) -> bool:
        return self._copy.is_ready()

    def arrays(self) -> list[np.ndarray]:
        return _fetch([self._copy])


def _fetch(results: Sequence[jax.Array]) -> list[np.ndarray]:
    deadline = time.monotonic() + WAIT_SECONDS
    while not all(result.is_ready() for result in results):
        if time.monotonic() > deadline:
            raise TimeoutError(f"the device gave no result within {WAIT_SECONDS:g} s")
        time.sleep(_POLL_SECONDS)
    return jax.device_get(list(results))


@functools.lru_cache(maxsize=1024)
def _compiled_kernel(shape: tuple[int, ...], dtype: np.dtype, devices: tuple[Any, ...]) -> tuple[Any, Any]:
    mesh = Mesh(np.array(devices), (_AXIS,))
    sharding = NamedSharding(mesh, PartitionSpec())
    on_each = jax.shard_map(
        rankwatch_measure,
        mesh=mesh,
        in_specs=PartitionSpec(),
        out_specs=PartitionSpec(_AXIS),
        check_vma=False,
    )
    return sharding, _compile(on_each, jax.ShapeDtypeStruct(shape, dtype, sharding=sharding), mesh)


@functools.lru_cache(maxsize=64)
def _compiled_copy(shape: tuple[int, ...], dtype: np.dtype, device: Any) -> Any:
    argument = jax.ShapeDtypeStruct(shape, dtype, sharding=SingleDeviceSharding(device))
    return _compile(rankwatch_copy, argument, Mesh(np.array([device]), (_AXIS,)))


def _compile(function: Callable[..., Any], argument: Any, mesh: Mesh) -> Any:
    """Ahead of the calls, so that the job's own mesh and modes have to be set aside only here."""
    use_mesh = getattr(jax, "set_mesh", None) or jax.sharding.use_mesh
    with (
        use_mesh(mesh),
        config.enable_x64(True),
        jax.disable_jit(False),
        jax.no_tracing(False),
        jax.numpy_dtype_promotion("standard"),
    ):
        return jax.jit(function).lower(argument).compile()


def _wide(dtype: str) -> str:
    # TPUs have no float64.
    return "float64" if dtype == "float64" else "float32"


# These two names are what the job's profiles and compile logs show.


def rankwatch_copy(value: jax.Array) -> jax.Array:
    return jnp.copy(value)


def rankwatch_measure(piece: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A line of counts and one of sums, as `from_sums` takes them, in words that any mode can carry."""
    word_bits = min(piece.dtype.itemsize, 4) * 8
    words = jax.lax.bitcast_convert_type(piece, f"uint{word_bits}").reshape(-1).astype(jnp.uint64)
    positions = jnp.arange(words.size, dtype=jnp.uint64)
    zero = np.uint64(0)
    fingerprint = jax.lax.reduce(
        (words, words * positions, words * positions * positions, words),
        (zero,) * 4,
        lambda a, b: (a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] ^ b[3]),
        (0,),
    )

    values = piece.reshape(-1).astype(_wide(piece.dtype.name))
    finite = jnp.isfinite(values)
    # By their bits, since devices take subnormal numbers for zero.
    is_zero = jax.lax.bitcast_convert_type(values, f"uint{values.dtype.itemsize * 8}") << 1 == 0
    nans, infs, zeros, low, high = jax.lax.reduce(
        (
            *(flags.astype(jnp.uint64) for flags in (jnp.isnan(values), jnp.isinf(values), is_zero)),
            jnp.where(finite, values, jnp.inf),
            jnp.where(finite, values, -jnp.inf),
        ),
        (zero, zero, zero, values.dtype.type(np.inf), values.dtype.type(-np.inf)),
        lambda a, b: (
            a[0] + b[0],
            a[1] + b[1],
            a[2] + b[2],
            jax.lax.min(a[3], b[3]),
            jax.lax.max(a[4], b[4]),
        ),
        (0,),
    )
    # The bounds keep the scale and its reciprocal normal numbers.
    tiny = float(jnp.finfo(values.dtype).tiny)
    scale = jnp.clip(jnp.maximum(-low, high), tiny, 1 / tiny)
    scaled = jnp.where(finite, values, 0) / scale
    counts = jnp.stack([jnp.uint64(piece.size), nans, infs, zeros, *fingerprint])
    sums = jnp.stack([low, high, scale, scaled.sum(), jnp.square(scaled).sum()])
    return _as_words(counts), _as_words(sums)


def _as_words(line: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(line, jnp.uint32).reshape(1, -1)
