"""Reads a training job's YAML, JSON, TOML and Python config files."""

import functools
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rankwatch.environment.code import text_digest
from rankwatch.environment.python_source import python_settings, unread_python
from rankwatch.environment.values import section
from rankwatch.safety.scrub import scrub_text
from rankwatch.schema.environment import FILE, Sections
from rankwatch.settings.config_file import read_config_file

_JSON_STRING = r'("(?:[^"\\\n]|\\.)*"?)'
_JSON_COMMENT = re.compile(_JSON_STRING + r"|(?://|#)[^\n]*|/\*(?s:.*?)(?:\*/|\Z)")
_JSON_TRAILING_COMMA = re.compile(_JSON_STRING + r"|,(?=\s*[\]}])")
# What reading a config leaves out: a tag, as in `!new:torch.optim.SGD`, and a key with nothing in it.
_YAML_TAG = re.compile(r"(?<!\S)![A-Za-z!][\w:./!]*")
_EMPTY_MAPPING = re.compile(r"""(?<![\w-])([\w-]+)["']?\s?[:=]\s?\{\s?\}""")
_COMMENT = re.compile(r"(?<!\S)#.*")

# In the section `code`: a digest of the text of config files and launch scripts that gave no setting.
UNREAD = "text not understood"


def read_config(path: Path) -> dict[Any, Any]:
    """Raises ConfigFileError. Nothing in the file is executed."""
    return read_config_file(path, _PARSERS.get(path.suffix.lower()))


def unread_lines(path: Path) -> list[str]:
    """What `read_config` does not account for. Raises ConfigFileError."""

    def find(text: str) -> dict[str, list[str]]:
        if path.suffix.lower() == ".py":
            return {UNREAD: unread_python(text)}
        text = _COMMENT.sub("", text)
        tags = _YAML_TAG.findall(text) if path.suffix.lower() in (".yaml", ".yml") else []
        return {UNREAD: tags + sorted(f"{name}: {{}}" for name in _EMPTY_MAPPING.findall(text))}

    return read_config_file(path, find).get(UNREAD, [])


def unread_digest(lines: list[str]) -> dict[str, str]:
    return {UNREAD: text_digest(scrub_text("\n".join(lines)).encode(errors="backslashreplace"))}


def file_sections(configs: Iterable[tuple[Path, dict[Any, Any]]]) -> Sections:
    sections: Sections = {}
    for path, content in configs:
        name = FILE + path.name
        sections[f"{name} ({len(sections) + 1})" if name in sections else name] = section(content)
    return sections


def _parse_json(text: str) -> Any:
    """With the comments and trailing commas that DeepSpeed and editors allow."""
    for extra in (_JSON_COMMENT, _JSON_TRAILING_COMMA):
        text = extra.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text)
    return json.loads(text)


def _parse_yaml(text: str) -> Any:
    import yaml

    try:
        documents = [each for each in yaml.load_all(text, _yaml_loader()) if each is not None]
    except yaml.MarkedYAMLError as error:
        # Its own text quotes the line, which may hold a secret.
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise ValueError(f"{line}{error.problem}") from error
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from error
    except (AttributeError, LookupError) as error:
        # How PyYAML fails on `!!bool maybe` and `!!timestamp soon`.
        raise ValueError("a value does not fit its !! tag") from error
    return dict(enumerate(documents)) if len(documents) > 1 else next(iter(documents), None)


@functools.cache
def _yaml_loader() -> Any:
    import yaml

    class TagsIgnored(yaml.SafeLoader):
        """Reads `!ref x` and `!!python/tuple [1, 2]` as plain values."""

    def untagged(loader: yaml.SafeLoader, _tag: str, node: Any) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return node.value
        is_mapping = isinstance(node, yaml.MappingNode)
        return loader.construct_mapping(node, True) if is_mapping else loader.construct_sequence(node, True)

    TagsIgnored.add_multi_constructor("", untagged)
    return TagsIgnored


_PARSERS = {".json": _parse_json, ".yaml": _parse_yaml, ".yml": _parse_yaml, ".py": python_settings}
