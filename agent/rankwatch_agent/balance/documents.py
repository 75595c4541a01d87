"""Reads the planner's input files into typed values, with a one-line cause for what is wrong."""

import difflib
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import msgspec.inspect

from rankwatch.environment.config_files import read_config
from rankwatch.safety.scrub import CUT, scrub, scrub_text
from rankwatch.settings.config_file import ConfigFileError
from rankwatch_agent.balance.costs import MAX_LAYERS
from rankwatch_agent.errors import CommandError

T = TypeVar("T")

# The upper bound also refuses NaN and infinity.
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e15)]
Count = Annotated[int, msgspec.Meta(ge=1, le=MAX_LAYERS)]
Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 40)]
_SLIP_LIKENESS = 0.84


def read_document(path: Path) -> dict[str, Any]:
    try:
        # Scrubbing also bounds what YAML's aliases can unfold into.
        content = scrub(read_config(path))
    except ConfigFileError as error:
        raise CommandError(scrub_text(str(error))) from error
    if CUT in content:
        raise CommandError(f"{path}: more values than the limit of 20,000")
    return _lower_keys(content)


def _lower_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key.strip().lower(): _lower_keys(item) for key, item in value.items() if item is not None}
    return list(map(_lower_keys, value)) if isinstance(value, list) else value


def suggestion(key: str, known: Collection[str]) -> str:
    nearest = difflib.get_close_matches(key, known, n=1)
    return f"did you mean {nearest[0]}?" if nearest else f"the known keys are {', '.join(sorted(known))}"


def _check_keys(content: Any, kind: msgspec.inspect.Type, place: str, is_excerpt: bool) -> None:
    if isinstance(kind, msgspec.inspect.UnionType):
        for each in kind.types:
            _check_keys(content, each, place, is_excerpt)
    elif isinstance(kind, msgspec.inspect.ListType) and isinstance(content, list):
        for index, item in enumerate(content):
            _check_keys(item, kind.item_type, f"{place}[{index}]", is_excerpt)
    elif isinstance(kind, msgspec.inspect.StructType) and isinstance(content, dict):
        known = {field.name: field.type for field in kind.fields}
        for key, item in content.items():
            name = f"{place}.{key}".removeprefix(".")
            if key in known:
                _check_keys(item, known[key], name, is_excerpt)
            elif not is_excerpt or _is_slip(key, known.keys() - content.keys()):
                raise msgspec.ValidationError(f"unknown key {name}; {suggestion(key, known)}")


def _is_slip(key: str, missing: set[str]) -> bool:
    """`context_parallel_algo` is a setting of its own."""
    others = [name for name in missing if not key.startswith(f"{name}_")]
    return bool(difflib.get_close_matches(key, others, n=1, cutoff=_SLIP_LIKENESS))


def typed(content: Any, kind: type[T], path: Path, is_excerpt: bool = False) -> T:
    """Not strict, since YAML reads `1e3` as text and people quote numbers.

    An unknown key is an error. Where `kind` is an excerpt of another program's file, only one that looks
    like a slip for a missing key is.
    """
    try:
        _check_keys(content, msgspec.inspect.type_info(kind), "", is_excerpt)
        return msgspec.convert(content, kind, strict=False)
    except msgspec.ValidationError as error:
        raise CommandError(f"{path}: {str(error).replace('`$.', '`')}") from error
