"""Finds a NaN among the tensors that autograd has saved, and the modules on either side of it."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from rankwatch.frameworks.torch.probes.causes.values import first_not_finite
from rankwatch.frameworks.torch.probes.layers.saved import can_read_saved, nodes_of
from rankwatch.tensors.torch_tensors import unobserved

_SAVED = "_raw_saved_"


class Gap(NamedTuple):
    """The last module that was given finite values, and the next. Only modules with weights show."""

    after: str | None
    before: str | None
    # Checkpointing hides what a module saves, and a compiled graph which module saved it.
    is_hidden: bool = False


def first_gap(loss: torch.Tensor, owners: Mapping[int, str], heads: Mapping[str, str]) -> Gap:
    """Before the loss's backward. `owners` gives the module of each weight, by the weight's id, and
    `heads` the module that is tied to an embedding, by the name of that."""
    if not can_read_saved():
        return Gap(None, None, is_hidden=True)
    after, is_found, is_hidden = None, False, False
    # A weight, and its transposes and casts.
    of_weights: dict[Any, str] = {}
    nodes = nodes_of([loss])
    for node in nodes:
        if (owner := owners.get(id(getattr(node, "variable", None)))) is not None:
            of_weights[node] = owner
    with unobserved():
        for node in sorted(nodes - of_weights.keys(), key=lambda node: node._sequence_nr()):
            used = [of_weights[source] for source, _ in node.next_functions if source in of_weights]
            if "Embedding" not in node.name():
                used = [heads.get(name, name) for name in used]
                if used and len(node.next_functions) == 1:
                    of_weights[node] = used[0]
                    continue
            owner = common_module(used) or None
            if not is_found:
                saved = list(_saved_in(node))
                is_found = bool(first_not_finite([(name, each) for name, each in saved if each is not None]))
                if (
                    "Compiled" in node.name()
                    or "Checkpoint" in node.name()
                    or any(each is None for _, each in saved)
                ):
                    after, owner, is_hidden = None, None, True
                elif owner and not is_found:
                    after, is_hidden = owner, False
            if is_found and (owner or is_hidden):
                return Gap(after, owner, is_hidden)
    return Gap(after, None, is_hidden)


def common_module(names: Iterable[str]) -> str:
    levels = zip(*(name.split(".") for name in names), strict=False)
    return ".".join(level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels))


def _saved_in(node: Any) -> Iterator[tuple[str, torch.Tensor | None]]:
    """None for one that a hook has packed: unpacking would run the job's code."""
    for name in [name for name in dir(node) if name.startswith(_SAVED)]:
        # A part of the graph that an earlier backward has freed raises.
        with contextlib.suppress(RuntimeError):
            saved = getattr(node, name)
            for each in saved if isinstance(saved, tuple) else [saved]:
                if each.unpack_hook is not None:
                    yield name, None
                elif (tensor := each.data) is not None:
                    yield name, tensor
