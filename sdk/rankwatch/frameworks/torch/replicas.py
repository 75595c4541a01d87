"""Groups of ranks: which must hold the same bits of a parameter, and where this rank stands in them."""

import functools
from typing import Any

import torch.distributed as dist

from rankwatch.identity import replicas
from rankwatch.schema.records import Axis

# Global ranks in rising order, this process's among them. Empty stands for this rank alone.
Ranks = tuple[int, ...]

# Thousands of parameters share a few groups.
replicas_of = functools.lru_cache(maxsize=256)(replicas.replicas_of)


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def ranks_of(group: Any) -> Ranks:
    if group is None or not in_process_group():
        return ()
    try:
        return tuple(sorted(dist.get_process_group_ranks(group)))
    except (KeyError, ValueError):
        # Whatever holds the group has outlived it.
        return ()


def axis_of(ranks: Ranks) -> Axis:
    return Axis(ranks.index(dist.get_rank()), len(ranks)) if ranks else Axis(0, 1)


@functools.lru_cache(maxsize=256)
def crosses(first: Ranks, second: Ranks) -> bool:
    """Whether two groups lie along different dimensions of the mesh, and so share only this rank."""
    return len(set(first).intersection(second)) <= 1


@functools.lru_cache(maxsize=256)
def product(first: Ranks, second: Ranks) -> Ranks:
    """The ranks that two crossing groups span, in a mesh whose dimensions each have one stride."""
    if len(first) < 2 or len(second) < 2:
        return max(first, second, key=len)
    (own,) = set(first).intersection(second)
    return tuple(sorted(one + other - own for one in first for other in second))
