"""Names groups of ranks that must hold the same bits."""

import hashlib
from collections.abc import Sequence

from rankwatch.schema.tensors import Replicas


def replicas_of(ranks: Sequence[int]) -> Replicas | None:
    """The group of these global ranks, under a name that each of them arrives at alone."""
    ranks = sorted(ranks)
    if len(ranks) < 2:
        return None
    stride = ranks[1] - ranks[0]
    if ranks == list(range(ranks[0], ranks[-1] + 1, stride)):
        name = f"ranks {ranks[0]}-{ranks[-1]}" + (f" every {stride}" if stride > 1 else "")
    else:
        name = f"ranks {ranks[0]}.. #{hashlib.blake2b(repr(ranks).encode(), digest_size=4).hexdigest()}"
    return Replicas(name, len(ranks))
