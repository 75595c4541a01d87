"""Settings of the checks that compare two runs of one computation."""

from typing import Any

from rankwatch.settings.setting import Setting, switch


def _percent(value: Any) -> float:
    try:
        if 0 <= (percent := float(str(value).strip().removesuffix("%"))) <= 100:
            return percent
    except ValueError:
        pass
    raise ValueError("expected a number from 0 to 100")


COMPARE_RECOMPUTATION = Setting(
    "compare_recomputation",
    switch,
    True,
    "Compare module outputs with their recomputation under activation checkpointing.",
)
REPLAY_PERCENT: Setting[float | None] = Setting(
    "replay_percent",
    _percent,
    None,
    "Percent of the products, attention and convolutions that are run again on a checked step. "
    "Unset, the budget decides. 0 is off.",
)
