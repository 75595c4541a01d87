"""Keeps users' text from running as a formula when a CSV file is opened in a spreadsheet."""

from typing import TypeVar

T = TypeVar("T")

_FORMULA_STARTS = ("=", "+", "-", "@")


def keep_as_text(cell: T) -> T | str:
    """Text that a spreadsheet would evaluate gets a leading apostrophe. Numbers pass unchanged."""
    if isinstance(cell, str) and (cell.lstrip().startswith(_FORMULA_STARTS) or cell.startswith(("\t", "\r"))):
        return f"'{cell}"
    return cell
