"""How long a rank may stand still before that counts as a hang."""

from typing import Literal

_SHORTEST_LIMIT_S = 60.0
# The first step also fills shuffle buffers, tunes kernels and connects the ranks.
_FIRST_STEP_FACTOR = 5


def pause_limit_s(
    chosen_s: float | Literal["auto"], collective_timeout_s: float | None, slowest_pause_s: float | None
) -> float:
    """`slowest_pause_s` is None until the first step has ended."""
    factor = _FIRST_STEP_FACTOR if slowest_pause_s is None else 1
    if chosen_s != "auto":
        # A long limit covers start-up as it is, and five times it would outlast the collective timeout.
        return max(chosen_s, factor * min(chosen_s, _SHORTEST_LIMIT_S))
    limit_s = max(factor * _SHORTEST_LIMIT_S, 5 * (slowest_pause_s or 0))
    if collective_timeout_s:
        # The timeout ends the job and its evidence, but a pause that it has survived is no hang.
        return min(limit_s, max(collective_timeout_s / 2, 1.5 * (slowest_pause_s or 0)))
    return limit_s
