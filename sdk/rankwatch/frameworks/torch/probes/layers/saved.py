"""Reads from an autograd graph how much it keeps for backward. No hook is set, and nothing is unpacked."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from rankwatch.frameworks.torch.layout import local
from rankwatch.tensors.torch_tensors import unobserved


def saved_bytes(
    roots: Iterable[torch.Tensor], weights: Iterable[torch.Tensor]
) -> list[tuple[int, int | None]]:
    """(sequence number of a node, bytes that it keeps). None where a hook of the job's hides them."""
    with unobserved():
        seen = {_storage(weight)[0] for weight in weights}
        found: list[tuple[int, int | None]] = []
        for node in sorted(nodes_of(roots), key=lambda node: node._sequence_nr()):
            for saved in _saved_in(node):
                tensor = saved.data
                if saved.unpack_hook is not None:
                    found.append((node._sequence_nr(), None))
                elif tensor is not None:
                    address, size = _storage(tensor)
                    found.append((node._sequence_nr(), 0 if address in seen else size))
                    seen.add(address)
        return found


def can_read_saved() -> bool:
    return hasattr(torch._C._autograd.SavedTensor, "data")


def _storage(tensor: torch.Tensor) -> tuple[int, int]:
    try:
        storage = local(tensor).untyped_storage()
        return storage.data_ptr(), storage.nbytes()
    except (RuntimeError, NotImplementedError):
        # Sparse tensors and wrapper subclasses have no storage of their own.
        return 0, 0


def nodes_of(roots: Iterable[torch.Tensor]) -> set[Any]:
    pending = [root.grad_fn for root in roots]
    nodes = set()
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [following for following, _ in node.next_functions]
    return nodes


def _saved_in(node: Any) -> Iterator[Any]:
    for name in [name for name in dir(node) if name.startswith("_raw_saved_")]:
        # A part of the graph that an earlier backward has freed raises.
        with contextlib.suppress(RuntimeError):
            saved = getattr(node, name)
            yield from saved if isinstance(saved, tuple) else [saved]
