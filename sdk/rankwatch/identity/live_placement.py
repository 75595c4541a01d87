"""Corrects a launcher's account of this process with the framework's own."""

import dataclasses
import os

from rankwatch.identity.launchers import SINGLE, agrees
from rankwatch.identity.placement import Placement

_PROCESS_GROUP = "process_group"


def placed_by_runtime(launcher: Placement, rank: int, world_size: int) -> Placement:
    if launcher.source != SINGLE and agrees(launcher, rank, world_size):
        source = _PROCESS_GROUP if launcher.rank is None else launcher.source
        placement = dataclasses.replace(launcher, source=source, rank=rank, world_size=world_size)
    else:
        # The launcher's variables describe some other grouping, such as the one task that spawned us.
        placement = dataclasses.replace(
            launcher,
            source=_PROCESS_GROUP,
            rank=rank,
            world_size=world_size,
            local_rank=None,
            local_world_size=None,
        )
    if placement.local_world_size is None and (world_size == 1 or _has_one_node(launcher)):
        return dataclasses.replace(placement, local_rank=rank, local_world_size=world_size)
    return placement


def _has_one_node(launcher: Placement) -> bool:
    # Ranks that meet at a loopback address share a host.
    meets_here = os.environ.get("MASTER_ADDR", "").strip().startswith(("localhost", "127.", "::1"))
    is_sole_node = launcher.world_size is not None and launcher.world_size == launcher.local_world_size
    return meets_here or (launcher.source != SINGLE and is_sole_node)
