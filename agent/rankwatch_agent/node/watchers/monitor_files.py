"""Writes the monitors' figures to `output_dir` while the job runs."""

import itertools
import logging
from pathlib import Path

from rankwatch.schema.monitors import SCOPES
from rankwatch.schema.records import Record, Source
from rankwatch.settings.monitors import OUTPUT_DIR
from rankwatch_agent.node.watcher import WatchContext, Watcher
from rankwatch_agent.store.tensor_csv import RECORD_TYPES, TensorCsv

_log = logging.getLogger(__name__)


class MonitorFiles(Watcher):
    wants = RECORD_TYPES
    period_s = 3600.0

    def __init__(self, context: WatchContext) -> None:
        super().__init__(context)
        self._files: TensorCsv | None = None
        if folder := context.settings[OUTPUT_DIR]:
            scopes = set(itertools.chain(*SCOPES.values()))
            # A later attempt of the run adds to the same files.
            self._files = TensorCsv(Path(folder).expanduser() / context.run_dir.name, scopes, append=True)

    def observe(self, source: Source, record: Record) -> None:
        try:
            if self._files:
                self._files.add(source, record)
        except OSError as error:
            self._files = None
            _log.warning("output_dir cannot be written (%s); rankwatch export gives the same files", error)
