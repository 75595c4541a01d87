"""Records the environment that a rank trains in, once."""

import contextlib
import os
import sys
import threading
from pathlib import Path

from rankwatch.environment import launch
from rankwatch.environment.arguments import parse_arguments, take_config_files
from rankwatch.environment.config_files import file_sections, read_config, unread_digest, unread_lines
from rankwatch.environment.values import section
from rankwatch.environment.variables import variables
from rankwatch.safety.guard import guarded
from rankwatch.safety.scrub import scrub_text
from rankwatch.schema.environment import ARGUMENTS, CODE, FLAGS, VARIABLES, Environment, Sections
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.settings.config_file import ConfigFileError

# Only a job that ends within its first moments waits at all.
_EXIT_WAIT_S = 0.4
_JAX_FLAGS = ("enable_x64", "default_matmul_precision", "default_prng_impl", "threefry_partitionable")


def record_sections(recorder: Recorder, sections: Sections) -> None:
    recorder.emit(Environment(sections=sections), ("environment", *sections))


class EnvironmentProbe(Probe):
    name = "environment"

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        # Taken at import: scripts change folder, and some parsers empty `sys.argv`.
        self._argv = list(sys.argv)
        self._folder = Path(os.getcwd())
        self._node_reader: threading.Thread | None = None

    def start(self) -> None:
        arguments = parse_arguments(self._argv[1:])
        configs = take_config_files(arguments, self._folder)
        sections = {VARIABLES: variables(os.environ), ARGUMENTS: section(arguments)}
        if jax := sys.modules.get("jax"):
            names = [f"jax_{flag}" for flag in _JAX_FLAGS]
            sections[FLAGS] = section({name: getattr(jax.config, name, None) for name in names})
        record_sections(self.recorder, sections)
        if self.recorder.rank.placement.local_rank:
            return
        main = str(getattr(sys.modules.get("__main__"), "__file__", ""))
        script = self._folder / main if main.endswith(".py") and os.path.isfile(self._folder / main) else None
        self._read_files(script, configs)
        # A thread of its own, since git or a network file system may take many seconds.
        self._node_reader = threading.Thread(
            target=guarded(self.part)(self._read_node),
            args=[script],
            name="rankwatch-environment",
            daemon=True,
        )
        self._node_reader.start()

    def close(self) -> None:
        if self._node_reader:
            self._node_reader.join(_EXIT_WAIT_S)

    def _read_files(self, script: Path | None, paths: list[Path]) -> None:
        """On the training thread: in Python 3.11, `ast.parse` on two threads at once can fail on both."""
        configs, unread = [], []
        for path in paths:
            try:
                configs.append((path, read_config(path)))
                unread += unread_lines(path)
            except ConfigFileError as error:
                self.recorder.coverage.skip("a config file", scrub_text(str(error)))
        sections = file_sections(configs)
        if configs:
            sections[CODE] = unread_digest(unread)
        with contextlib.suppress(ConfigFileError):
            sections |= launch.script_sections(script) if script else {}
        record_sections(self.recorder, sections)

    def _read_node(self, script: Path | None) -> None:
        record_sections(self.recorder, launch.machine_sections())
        record_sections(self.recorder, launch.code_section(script, self._folder))
