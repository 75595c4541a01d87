"""How findings, summaries and comparisons write ranks and long lists."""

import itertools
from collections.abc import Sequence

_MOST_LISTED = 8


def format_ranks(ranks: Sequence[int | None], as_ranges: bool = False) -> str:
    """Such as "rank 1", "ranks 0, 1, 7" or, as ranges, "ranks 0-3, 7"."""
    numbers = [rank for rank in ranks if rank is not None]
    if not numbers:
        return "an unknown rank"
    groups = itertools.groupby(enumerate(numbers), lambda at: at[1] - at[0] if as_ranges else at[0])
    runs = [[rank for _, rank in run] for _, run in itertools.islice(groups, _MOST_LISTED)]
    listed = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank{'s' if len(numbers) > 1 else ''} {listed}{_more(len(numbers) - sum(map(len, runs)))}"


def abridged(names: Sequence[str], most: int = _MOST_LISTED) -> str:
    return ", ".join(names[:most]) + _more(len(names) - most)


def and_more_tensors(first: str, count: int) -> str:
    """`count` includes the first."""
    return f"{first}{_more(count - 1)} tensors" if count > 1 else first


def _more(count: int) -> str:
    return f" and {count} more" if count > 0 else ""
