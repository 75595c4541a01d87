"""Reads settings from a command line whose parser is unknown."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rankwatch.safety.scrub import is_secret_name

POSITIONAL = "positional"

_FLAG = re.compile(r"--?(?P<name>[A-Za-z_][\w.-]*)(?:=(?P<value>.*))?", re.DOTALL)
# As Hydra, OmegaConf and Gin write an override.
_OVERRIDE = re.compile(r"\+{0,2}(?P<name>[A-Za-z_][\w./@-]*)=(?P<value>.*)", re.DOTALL)
_CONFIG_FLAG = re.compile(r"conf|cfg|deepspeed|param|recipe|setting|args|^c$|^opts?$|^positional$")
_NOT_AN_INPUT = re.compile(r"out|save|dump|log")


def parse_arguments(words: Sequence[str]) -> dict[str, Any]:
    """A flag alone is True, and one with several values is a list. The last mention of a flag wins."""
    values: dict[str, list[str]] = {}
    current = POSITIONAL
    for word in words:
        awaits_value = current != POSITIONAL and not values[current]
        # A secret may begin with "-" or hold "=". Taken for a name, it would not be scrubbed.
        is_secret = awaits_value and is_secret_name(current) and len(word) > 2 and not word.startswith("--")
        if not is_secret and (named := _FLAG.fullmatch(word) or _OVERRIDE.fullmatch(word)):
            values[named["name"]] = [] if named["value"] is None else [named["value"]]
            current = named["name"] if named["value"] is None else POSITIONAL
        elif word == "--":
            current = POSITIONAL
        else:
            values.setdefault(current, []).append(word)
    return {name: given[0] if len(given) == 1 else given or True for name, given in values.items()}


def take_config_files(arguments: dict[str, Any], folder: Path) -> list[Path]:
    """Removes the arguments that name a config file, and returns those: only their content counts."""
    files = []
    for name, value in list(arguments.items()):
        words = value if isinstance(value, list) else [value]
        found = [word for word in words if isinstance(word, str) and _is_config(name, word, folder)]
        if found:
            files += [folder / word for word in found]
            rest = [word for word in words if word not in found]
            arguments[name] = rest[0] if len(rest) == 1 else rest or True
            # A switch that a file happens to follow stays.
            if not rest and _CONFIG_FLAG.search(name.lower()):
                del arguments[name]
    return files


def _is_config(flag: str, word: str, folder: Path) -> bool:
    if is_secret_name(flag) or _NOT_AN_INPUT.search(flag.lower()):
        return False
    # A JSON or Python file under another flag is more likely data or code.
    suffixes = (".yaml", ".yml", ".toml", *((".json", ".py") if _CONFIG_FLAG.search(flag.lower()) else ()))
    return word.lower().endswith(suffixes) and os.path.isfile(folder / word)
