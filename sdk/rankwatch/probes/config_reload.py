"""Reads the config file again when it changes, and hands the new values over between two steps."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rankwatch.safety import guard
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step
from rankwatch.settings.load import CONFIG_VARIABLE, Settings, load_settings
from rankwatch.settings.setting import Setting

RELOAD_EVENT = "rankwatch.config.reloaded"


class ConfigReload(Probe):
    name = "config reload"

    def __init__(
        self,
        recorder: Recorder,
        path: Path,
        reloaded: Sequence[Setting[Any]],
        apply: Callable[[list[Setting[Any]]], None],
    ) -> None:
        """`apply` is given those of `reloaded` that have changed in `recorder.settings`."""
        super().__init__(recorder)
        self._path, self._reloaded, self._apply = path, reloaded, apply
        self._file_state = self._read_file_state()
        self._last_read = recorder.settings
        self._waiting: Settings | None = None

    def background(self) -> None:
        state = self._read_file_state()
        if state in (None, self._file_state):
            return
        self._file_state = state
        settings = load_settings({**os.environ, CONFIG_VARIABLE: str(self._path)})
        if problems := [problem for problem in settings.problems if problem not in self._last_read.problems]:
            guard.warn_once(f"{'; '.join(problems)}; the settings stay as they were")
            return
        for key in sorted(
            {*settings.values, *self._last_read.values} - {each.key for each in self._reloaded}
        ):
            if settings.values.get(key) != self._last_read.values.get(key):
                guard.warn_once(f"{self._path}: a change to {key} takes effect when the job starts again")
        self._last_read = self._waiting = settings

    def _read_file_state(self) -> tuple[int, int, int] | None:
        """None while the file is gone or empty, as it is for a moment when an editor saves it."""
        try:
            status = self._path.stat()
        except OSError:
            return None
        return (status.st_mtime_ns, status.st_size, status.st_ino) if status.st_size else None

    def step_end(self, step: Step) -> None:
        if self._waiting is None:
            return
        new, self._waiting, current = self._waiting, None, self.recorder.settings
        if changed := [setting for setting in self._reloaded if new[setting] != current[setting]]:
            current.values = {**current.values, **{setting.key: new[setting] for setting in changed}}
            self._apply(changed)
            self.recorder.record_event(RELOAD_EVENT, {"changed": ", ".join(each.key for each in changed)})
