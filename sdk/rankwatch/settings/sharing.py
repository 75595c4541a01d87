"""Who else may read run folders."""

import grp
from typing import Any

from rankwatch.settings.setting import Setting, text


def _group_id(value: Any) -> int:
    name = text(value)
    try:
        return grp.getgrnam(name).gr_gid
    except KeyError:
        # In a container, a group often has only its number.
        if name.isdecimal() and int(name) < 2**32 - 1:
            return int(name)
        raise ValueError("expected the name or number of a Unix group") from None


GROUP: Setting[int | None] = Setting(
    "group", _group_id, None, "A Unix group of yours that may read your run folders and preflight history."
)
