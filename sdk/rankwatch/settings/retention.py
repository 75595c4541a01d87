"""How long run folders are kept."""

import re
from typing import Any

from rankwatch.settings.setting import Setting

_UNITS = {
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86_400: "d day days",
    604_800: "w week weeks",
}


def duration_s(value: Any) -> float:
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) *([A-Za-z]+)", str(value).strip())
    # Whoever writes 6M may mean months, and must not lose all runs that are over six minutes old.
    if match and match[2] != "M":
        for seconds, names in _UNITS.items():
            if match[2].lower() in names.split():
                return float(match[1]) * seconds
    raise ValueError("expected a number and a unit (s, min, h, d or w), such as 30d")


RETENTION: Setting[float | None] = Setting(
    "retention",
    duration_s,
    None,
    "A long-lived agent prunes runs of this age, such as `30d`. By default it keeps them all.",
)
