"""Saves one tree through Orbax in each of its storage forms, and as safetensors."""

import os

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from safetensors.numpy import save_file

params = {"kernel": jnp.arange(3000.0).reshape(30, 100), "bias": jnp.zeros(3, jnp.bfloat16)}
with ocp.CheckpointManager(os.path.abspath("steps")) as manager:
    for step in (9, 10):
        manager.save(step, args=ocp.args.StandardSave({"params": params}))
for name, options in (("plain", {"use_ocdbt": False}), ("zarr3", {"use_zarr3": True})):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)) as checkpointer:
        checkpointer.save(os.path.abspath(name), {"params": params})
save_file({name: np.asarray(array) for name, array in params.items()}, "model.safetensors")
