"""Findings that the user expects."""

import re
from typing import Any

from rankwatch.schema.findings import KINDS
from rankwatch.settings.setting import Setting


def _kinds_and_rules(value: Any) -> tuple[str, ...]:
    written = " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    names = re.findall(r"[^\s,;]+", written.lower().replace("-", "_"))
    for name in names:
        kind, dot, rule = name.partition(".")
        if kind not in KINDS or (dot and not rule):
            raise ValueError(f"expected kind or kind.rule, not {name!r}; the kinds are {', '.join(KINDS)}")
    return tuple(names)


IGNORE: Setting[tuple[str, ...]] = Setting(
    "ignore",
    _kinds_and_rules,
    (),
    "Kinds of finding, or single rules as `kind.rule`, to report as info only. They halt and spoil nothing.",
)
