"""Holds the JAX kernel to the reference of the other kernels, on whole arrays and on sharded ones."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from rankwatch.frameworks.jax.sharding import describe
from rankwatch.tensors import measure
from rig.tensor_cases import assert_right, numpy_dtype, random_values

jax.config.update("jax_num_cpu_devices", 4)
rng = np.random.default_rng(0)


def rows_of(array):
    watched = describe("w", array)
    measurement = measure([each.tensor for each in watched])
    assert not measurement.skipped
    return [each.info for each in watched], measurement.stats()


for name in ["float32", "bfloat16", "float16", "float8_e4m3fn", "float64"]:
    dtype = numpy_dtype(name)
    for values in [np.zeros(4200, dtype), np.full(4200, np.nan, dtype)] + [
        random_values(rng, dtype, 4200) for _ in range(12)
    ]:
        # XLA computes with subnormal numbers as if they were zero.
        with np.errstate(all="ignore"):
            values[np.abs(values.astype("float64")) < 1e-37] = 0
        with jax.enable_x64(name == "float64"):
            array = jax.device_put(values)
        with jax.debug_nans(True), jax.transfer_guard("disallow"):
            _, (row,) = rows_of(array)
        assert_right(row, values, rounding=1e-5)

mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2)
values = rng.normal(size=(4, 6)).astype("float32")
for spec, names, shape, content in [
    ((), ["w", "w (copy 1)", "w (copy 2)", "w (copy 3)"], (4, 6), values),
    (("data",), ["w", "w (copy 1)"], (4, 6), values),
    ((("model", "data"),), ["w"], (4, 6), values),
    ((None, "model"), ["w", "w (copy 1)"], (2, 4, 3), np.stack(np.split(values, 2, axis=1))),
]:
    with jax.set_mesh(mesh):
        infos, rows = rows_of(jax.device_put(values, NamedSharding(mesh, PartitionSpec(*spec))))
    assert [(info.name, info.shape, info.shard) for info in infos] == [
        (n, shape, len(shape) == 3) for n in names
    ]
    for row in rows:
        assert_right(row, content, rounding=1e-5)

assert rows_of(jax.device_put(np.float32(2.5)))[1]["norm"] == pytest.approx([2.5])
print("true")
