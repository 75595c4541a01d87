"""Keys of msprobe's monitor_v2 file that are checked and change nothing, so that such a file works."""

from collections.abc import Callable
from typing import Any

from rankwatch.settings.setting import Setting, switch, text


def _one_of(*words: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if (word := text(value).lower()) not in words:
            raise ValueError(f"expected {', '.join(words)}")
        return word

    return parse


FRAMEWORK: Setting[str | None] = Setting(
    "framework",
    _one_of("pytorch", "torch", "pt", "mindspore", "ms"),
    None,
    "For msprobe files. No effect.",
)
FORMAT = Setting("format", _one_of("csv"), "csv", "For msprobe files. No effect.")
ASYNC_WRITE = Setting("async_write", switch, True, "For msprobe files. No effect.")
PATCH_OPTIMIZER_STEP = Setting(
    "patch_optimizer_step",
    switch,
    True,
    "For msprobe files. No effect.",
)
