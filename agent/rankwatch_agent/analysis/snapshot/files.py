"""Takes a snapshot from this machine, launch files and runs, and reads and writes it as a file."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from rankwatch.environment import launch
from rankwatch.environment.arguments import take_config_files
from rankwatch.environment.code import text_digest
from rankwatch.environment.config_files import file_sections, read_config, unread_digest, unread_lines
from rankwatch.environment.values import section
from rankwatch.environment.variables import matters, variables
from rankwatch.safety.scrub import CUT, scrub_text
from rankwatch.schema.environment import ARGUMENTS, CODE, VARIABLES, Sections
from rankwatch.schema.findings import strict_json
from rankwatch.settings.config_file import ConfigFileError, read_config_file
from rankwatch_agent.analysis.snapshot.shell import SHELL_SUFFIXES, ShellScript
from rankwatch_agent.errors import CommandError
from rankwatch_agent.store.run_folder import open_run
from rankwatch_agent.store.snapshots import run_environment

FORMAT_VERSION = 1

_MARKER = b'"rankwatch_snapshot"'
_MAX_SNAPSHOT_BYTES = 64 << 20
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".py")


class _Version(msgspec.Struct):
    rankwatch_snapshot: int


class _SnapshotFile(_Version):
    sections: Sections


def take_snapshot(paths: Sequence[Path]) -> Sections:
    """A run among `paths` stands in for this machine."""
    runs = [path for path in paths if path.is_dir()]
    if len(runs) > 1:
        raise CommandError(f"a snapshot holds one run; got {runs[0]} and {runs[1]}")
    files = [path for path in paths if path not in runs]
    written, unread = read_written(files)
    if runs:
        found = run_environment(open_run(runs[0]))
        if not found:
            raise CommandError(f"{runs[0]} recorded no environment")
    else:
        found = {VARIABLES: variables(os.environ), **launch.machine_sections()}
        found |= launch.code_section(_script_among(files), Path.cwd())
    if files and not runs:
        found[CODE] |= unread_digest(unread)
    return found | {name: found.get(name, {}) | values for name, values in written.items()}


def written_sections(paths: Sequence[Path]) -> Sections:
    return read_written(paths)[0]


def read_written(paths: Sequence[Path]) -> tuple[Sections, list[str]]:
    """What config files and scripts say, and their lines that gave no setting.

    A shell script's config files are read too.
    """
    try:
        return _read_written(paths)
    except ConfigFileError as error:
        raise CommandError(scrub_text(str(error))) from error


def _read_written(paths: Sequence[Path]) -> tuple[Sections, list[str]]:
    script = _script_among(paths)
    sections = launch.script_sections(script) if script else {}
    unread = unread_lines(script) if script else []
    configs = [path for path in paths if path.suffix.lower() in _CONFIG_SUFFIXES and path != script]
    for path in paths:
        if path.suffix.lower() in SHELL_SUFFIXES:
            shell = ShellScript("")
            shell = read_config_file(path, lambda text: {"script": ShellScript(text)}).get("script", shell)
            settings = shell.settings
            unread += shell.unread
            configs += take_config_files(settings, path.parent) + take_config_files(settings, Path.cwd())
            sections.setdefault(VARIABLES, {}).update(variables(settings))
            flags = {name: value for name, value in settings.items() if not matters(name)}
            sections.setdefault(ARGUMENTS, {}).update(section(flags))
        elif path.suffix.lower() not in _CONFIG_SUFFIXES:
            raise ConfigFileError(
                f"{path}: expected a run, or a YAML, JSON, TOML, Python or shell (.sh) file"
            )
    once = {path.resolve(): path for path in configs}.values()
    sections |= file_sections((path, read_config(path)) for path in once)
    unread += [line for path in once for line in unread_lines(path)]
    if any(_is_cut(value) for values in sections.values() for value in values.values()):
        digests = (text_digest(path.read_bytes()) for path in [*paths, *once])
        unread.append(f"values beyond the limits of size, in files with the digests {', '.join(digests)}")
    return sections, unread


def _is_cut(value: Any) -> bool:
    return (
        any(map(_is_cut, value))
        if isinstance(value, list)
        else isinstance(value, str) and value.endswith(CUT)
    )


def _script_among(paths: Sequence[Path]) -> Path | None:
    """The first Python file is the training script, and any other is a config."""
    return next((path for path in paths if path.suffix.lower() == ".py"), None)


def encode_snapshot(sections: Sections) -> bytes:
    content = _SnapshotFile(FORMAT_VERSION, strict_json(sections))
    return msgspec.json.format(msgspec.json.encode(content)) + b"\n"


def is_snapshot(path: Path) -> bool:
    with path.open("rb") as file:
        return _MARKER in file.read(256)


def read_snapshot(path: Path) -> Sections:
    if path.stat().st_size > _MAX_SNAPSHOT_BYTES:
        raise CommandError(f"{path}: larger than the limit of 64 MiB")

    def decode(kind: type) -> Any:
        try:
            return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise CommandError(f"{path} is a damaged snapshot: {error}") from error

    if (version := decode(_Version).rankwatch_snapshot) > FORMAT_VERSION:
        raise CommandError(
            f"{path} has snapshot format {version}, and this rankwatch reads up to {FORMAT_VERSION}: "
            "upgrade rankwatch"
        )
    return decode(_SnapshotFile).sections
