"""Reads the planner's input files into typed values, with a one-line cause for what is wrong."""

from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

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


def typed(content: Any, kind: type[T], path: Path) -> T:
    """Not strict, since YAML reads `1e3` as text and people quote numbers."""
    try:
        return msgspec.convert(content, kind, strict=False)
    except msgspec.ValidationError as error:
        raise CommandError(f"{path}: {str(error).replace('`$.', '`')}") from error
