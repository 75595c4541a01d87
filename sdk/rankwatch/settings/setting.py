"""A setting's declaration, and the parsers that settings share."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any, Generic, Literal, TypeVar

from rankwatch.schema.discovery import import_modules

T = TypeVar("T")

_MAX_DIGITS = 30

_declared: dict[str, "Setting[Any]"] = {}


@dataclass(frozen=True, eq=False)
class Setting(Generic[T]):
    """`key` in the config file, `RANKWATCH_<KEY>` in the environment. Defining one registers it."""

    key: str
    # Takes a variable's text or a file's value. Raises ValueError with what it expects.
    parse: Callable[[Any], T]
    default: T
    description: str

    def __post_init__(self) -> None:
        if _declared.setdefault(self.key, self) is not self:
            raise ValueError(f"setting {self.key} is declared twice")

    @property
    def variable(self) -> str:
        return f"RANKWATCH_{self.key.upper()}"


def declared() -> dict[str, Setting[Any]]:
    """Every setting, by key."""
    import_modules("rankwatch.settings")
    return _declared


def text(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError("expected text")
    return str(value).strip()


def switch(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("expected 1, true, yes, on, or 0, false, no, off")
    return word in ("1", "true", "yes", "on")


def positive_number(value: Any) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise ValueError("expected a number above 0")
    return number


def whole_number(value: Any) -> int | None:
    """Also where it is written `100.0` or `1e2`, as templates and YAML writers do."""
    try:
        number = Decimal(str(value))
    except InvalidOperation:
        return None
    is_whole = number.is_finite() and number.adjusted() < _MAX_DIGITS and number == number.to_integral_value()
    return int(number) if is_whole else None


def positive_integer(value: Any) -> int:
    number = whole_number(value)
    if number is None or number < 1:
        raise ValueError("expected a whole number, 1 or more")
    return number


def auto_or(parse: Callable[[Any], T]) -> Callable[[Any], T | Literal["auto"]]:
    def parse_or_auto(value: Any) -> T | Literal["auto"]:
        if str(value).strip().lower() == "auto":
            return "auto"
        try:
            return parse(value)
        except ValueError as error:
            raise ValueError(f"{error}, or auto") from None

    return parse_or_auto
