"""The findings of one attempt that an agent knows of: its own, and copies from the job's other agents."""

import os
import time
from collections.abc import Iterable

from rankwatch.schema.findings import GRAVITY, Finding
from rankwatch_agent.pipeline.terminal import Terminal
from rankwatch_agent.store.tables import FindingRow


class Ledger:
    """Exactly one agent prints, counts and exports each finding: the one whose own it is."""

    def __init__(self, earlier: Iterable[FindingRow], terminal: Terminal) -> None:
        self._rows = {row.finding.id: row for row in earlier}
        self._terminal = terminal
        self._unprinted: list[str] = []
        self._instance = os.urandom(4).hex()
        self._changes = 0

    @property
    def findings(self) -> list[Finding]:
        return [row.finding for row in self._rows.values()]

    @property
    def revision(self) -> str:
        return f"{self._instance}-{self._changes}"

    def is_news(self, finding: Finding) -> bool:
        """It is unknown, or graver than the version that is known."""
        known = self._rows.get(finding.id)
        return finding.is_news(known.finding if known else None)

    def own_findings(self) -> list[Finding]:
        return [row.finding for row in self._rows.values() if row.own]

    def enter(self, finding: Finding, own: bool) -> FindingRow | None:
        """The row to store, unless the ledger has this version or a later one."""
        known, is_news = self._rows.get(finding.id), self.is_news(finding)
        if known and _version(known.finding) >= _version(finding):
            return None
        # Whichever agent raises a finding's severity reports that.
        own = known.own if known and not is_news else own
        self._rows[finding.id] = FindingRow(finding, own, time.time_ns())
        self._changes += 1
        if own and is_news and finding.severity != "info":
            self.announce(finding.id)
        return self._rows[finding.id]

    def announce(self, finding_id: str) -> None:
        """On the job's stderr: directly, or through the next rank or node that asks."""
        if not self._terminal.belongs_to_job:
            self._unprinted.append(finding_id)
            self._changes += 1
        self._terminal.print(self._rows[finding_id].finding.line())

    def take_unprinted(self) -> list[str]:
        unprinted, self._unprinted = self._unprinted, []
        return unprinted


def _version(finding: Finding) -> tuple[int, int, int]:
    return GRAVITY[finding.severity], finding.revision, len(finding.evidence.get("symptoms", ()))
