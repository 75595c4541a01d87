"""Whether a finding stops the job."""

import re
from typing import Any, Literal

from rankwatch.settings.setting import Setting, switch

CRITICAL, HANG = "critical", "hang"


def _causes(value: Any) -> tuple[str, ...] | Literal[False]:
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    words = set(re.findall(r"[^\s,;+]+", text.lower()))
    if words and words <= {CRITICAL, HANG}:
        return tuple(sorted(words))
    try:
        return (CRITICAL,) if switch(value) else False
    except ValueError:
        raise ValueError("expected critical, critical,hang or off") from None


HALT: Setting[tuple[str, ...] | Literal[False]] = Setting(
    "halt",
    _causes,
    False,
    "`critical` stops every rank after any critical finding but a hang, and makes each save wait for a check"
    " first. `critical,hang` also ends a hung job, once it has stood still three times as long as it took"
    " to report.",
)
