"""The sections that are the same for all ranks of a node, and take files or a child process to read."""

import codecs
import os
import sys
from pathlib import Path

from rankwatch.environment.code import git_state, packages, text_digest
from rankwatch.environment.config_files import read_config
from rankwatch.environment.python_source import variables_read
from rankwatch.environment.system import system
from rankwatch.environment.values import section
from rankwatch.environment.variables import matters
from rankwatch.safety.scrub import is_secret_name
from rankwatch.schema.environment import CODE, PACKAGES, SCRIPT, SCRIPT_VARIABLES, SYSTEM, Sections


def script_sections(script: Path) -> Sections:
    """Raises ConfigFileError."""
    settings = read_config(script)
    names = variables_read(script.read_text(encoding="utf-8-sig"))
    wanted = [name for name in names if name in os.environ and not matters(name) and not is_secret_name(name)]
    return {SCRIPT: section(settings), SCRIPT_VARIABLES: section({name: os.environ[name] for name in wanted})}


def machine_sections() -> Sections:
    return {SYSTEM: system(), PACKAGES: packages(list(sys.path))}


def code_section(script: Path | None, folder: Path) -> Sections:
    """The repository is the script's, or else that of the working folder."""
    if script is None:
        return {CODE: git_state(folder)}
    git = git_state(script.parent) or git_state(folder)
    return {CODE: {"script": text_digest(script.read_bytes().removeprefix(codecs.BOM_UTF8)), **git}}
