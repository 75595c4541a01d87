"""When two written values mean the same, and how a value is shown."""

import json
import math
import re
from collections.abc import Hashable
from typing import Any

from rankwatch.schema.findings import printable

_NUMBER = re.compile(r"[-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:e[-+]?\d+)?")
_TIME = re.compile(
    r"(?<!\d)20\d\d([-_/]?)[01]\d\1[0-3]\d[t_ /-]?[0-2]\d[-:_]?[0-5]\d(?:[-:_]?[0-5]\d(?:\.\d+)?)?", re.I
)
_WORDS: dict[str, Hashable] = {
    **dict.fromkeys(("true", "yes", "on"), 1),
    **dict.fromkeys(("false", "no", "off"), 0),
    **dict.fromkeys(("", "none", "null", "~"), None),
    **dict.fromkeys(("bf16", "bfloat16", "torch.bfloat16"), "bfloat16"),
    **dict.fromkeys(("fp16", "float16", "half", "torch.float16"), "float16"),
    **dict.fromkeys(("fp32", "float32", "torch.float32"), "float32"),
    **dict.fromkeys(("inf", "infinity"), math.inf),
    **dict.fromkeys(("-inf", "-infinity"), -math.inf),
    "nan": "nan",
}
_MAX_NESTING = 16


def meaning(value: Any, times_count: bool, nesting: int = 0) -> Hashable:
    """Equal for `1e-3` and 0.001, `on` and True, `1,2` and [1, 2], `Ring` and `RING`. None is unset."""
    if isinstance(value, list) and nesting < _MAX_NESTING:
        items = tuple(meaning(item, times_count, nesting + 1) for item in value)
        return items[0] if len(items) == 1 else items or None
    if value is None or isinstance(value, int) or (isinstance(value, float) and not math.isnan(value)):
        return value
    text = str(value).strip()
    word = text.lower()
    if word in _WORDS:
        return _WORDS[word]
    if len(word) < 64 and _NUMBER.fullmatch(word):
        digits = word.replace("_", "")
        return int(digits) if digits.lstrip("+-").isdecimal() else float(digits)
    if not nesting and ("," in text or text[0] + text[-1] in ("[]", "()")):
        return meaning([item.strip(" '\"") for item in text.strip("[]()").split(",")], times_count, 1)
    if not times_count and _TIME.search(text):
        return _TIME.sub("TIME", text)
    # A path's case matters, and a choice's does not.
    return word if word.replace("_", "").isalnum() else text


def shown(value: Any) -> str:
    """On one line, with no terminal escapes."""
    text = "(unset)" if value is None else value if isinstance(value, str) else json.dumps(value)
    return printable(text)
