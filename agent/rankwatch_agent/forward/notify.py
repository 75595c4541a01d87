"""Tells the user's own systems of a finding."""

from rankwatch.schema.findings import Finding
from rankwatch.schema.records import Source
from rankwatch.settings.load import Settings


class Notifier:
    """One for each agent."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def announce(self, source: Source, finding: Finding) -> None:
        """On the pipeline's thread, whenever a finding that this agent made is new or has changed."""

    def close(self) -> None:
        """The agent is about to exit."""
