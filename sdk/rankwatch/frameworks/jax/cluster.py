"""What the live JAX runtime says about this process, its devices and its mesh."""

import sys
from collections import Counter
from typing import Any

import jax
import numpy as np
from jax._src import distributed

from rankwatch.frameworks.update_steps import Named
from rankwatch.identity.live_placement import placed_by_runtime
from rankwatch.identity.placement import Placement
from rankwatch.schema.records import Axis
from rankwatch.session.session import Session

_AXIS_NAMES = {
    **dict.fromkeys(("data", "batch", "dp"), "data"),
    **dict.fromkeys(("tensor", "model", "tp"), "tensor"),
    **dict.fromkeys(("pipeline", "stage", "pp"), "pipeline"),
}
_SETTINGS = ("jax_enable_x64", "jax_default_matmul_precision", "jax_default_prng_impl", "jax_debug_nans")


def locate(session: Session, launcher: Placement) -> Placement:
    """Asks nothing of a runtime that the job has not started."""
    if not jax.distributed.is_initialized():
        return launcher
    session.rank.use_rendezvous(lambda: _Coordinator(distributed.global_state.client))
    return placed_by_runtime(launcher, jax.process_index(), jax.process_count())


def describe_job(session: Session, weights: Named) -> None:
    shardings = [weight.sharding for _, weight in weights if not weight.is_deleted()]
    named = [sharding for sharding in shardings if isinstance(sharding, jax.sharding.NamedSharding)]
    device = jax.local_devices()[0]
    config: dict[str, Any] = {
        "platform": device.platform,
        "device_kind": device.device_kind,
        "device_count": jax.device_count(),
        "local_device_count": jax.local_device_count(),
        "process_count": jax.process_count(),
        "mesh": dict(named[0].mesh.shape) if named else {},
        "weights_by_partition": dict(Counter(str(tuple(sharding.spec)) for sharding in named)),
        **{name.removeprefix("jax_"): getattr(jax.config, name) for name in _SETTINGS},
    }
    if optax := sys.modules.get("optax"):
        config["optax"] = optax.__version__
    session.record_framework("jax", jax.__version__, config)
    session.rank.set_device(f"{device.platform}:{device.local_hardware_id}")
    if named:
        session.rank.set_axes(_coordinates(named[0].mesh))


def _coordinates(mesh: Any) -> dict[str, Axis]:
    """Only along the axes on which all of this process's devices are at one place."""
    ours = np.nonzero(np.vectorize(lambda device: device.process_index)(mesh.devices) == jax.process_index())
    return {
        _AXIS_NAMES[name]: Axis(int(places[0]), mesh.shape[name])
        for name, places in zip(mesh.axis_names, ours, strict=True)
        if name in _AXIS_NAMES and len(set(places)) == 1
    }


class _Coordinator:
    """The key-value store of `jax.distributed`. Its errors mean a missing key, a set one, or its exit."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def read(self, key: str) -> str | None:
        try:
            return self._client.key_value_try_get(key)
        except RuntimeError:
            return None

    def propose(self, key: str, value: str) -> str:
        try:
            self._client.key_value_set(key, value)
        except RuntimeError:
            return self.read(key) or value
        return value

    def write(self, key: str, value: str) -> None:
        self._client.key_value_set(key, value, allow_overwrite=True)
