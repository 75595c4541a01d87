"""What the live process group says about this rank, and its store."""

import contextlib

import torch
import torch.distributed as dist

from rankwatch.frameworks.torch.replicas import in_process_group
from rankwatch.identity.live_placement import placed_by_runtime
from rankwatch.identity.placement import Placement, Rendezvous


def locate(launcher: Placement) -> Placement | None:
    if torch.utils.data.get_worker_info() is not None:
        return None
    return (
        placed_by_runtime(launcher, dist.get_rank(), dist.get_world_size())
        if in_process_group()
        else launcher
    )


def open_rendezvous(apart: bool = False) -> Rendezvous | None:
    """`apart`: through a connection of its own, where torch can make one."""
    if not in_process_group() or dist.get_world_size() == 1:
        return None
    store = dist.distributed_c10d._get_default_store()
    if apart:
        with contextlib.suppress(AttributeError, RuntimeError):
            store = store.clone()
    return _Store(store)


class _Store:
    """Each call is one round trip, so the job's own use of the client never queues behind a wait."""

    def __init__(self, store: "dist.Store") -> None:
        self._store = store

    def read(self, key: str) -> str | None:
        try:
            return self._store.get(key).decode() if self._store.check([key]) else None
        except RuntimeError:
            # The store's host has exited.
            return None

    def propose(self, key: str, value: str) -> str:
        try:
            return self._store.compare_set(key, "", value).decode()
        except RuntimeError:
            return value

    def write(self, key: str, value: str) -> None:
        self._store.set(key, value)
