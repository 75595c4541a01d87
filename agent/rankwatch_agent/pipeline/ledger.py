"""The findings of one attempt that an agent knows of: its own, and copies from the job's other agents."""

import os
import time
from collections import Counter
from collections.abc import Iterable

from rankwatch.schema.findings import Finding
from rankwatch_agent.pipeline.terminal import Terminal
from rankwatch_agent.store.tables import FindingRow


class Ledger:
    """Exactly one agent prints, counts and exports each finding: the one whose own it is."""

    def __init__(self, earlier: Iterable[FindingRow], terminal: Terminal) -> None:
        self._rows = {row.finding.id: row for row in earlier}
        self.own_counts: Counter[tuple[str, str]] = Counter(
            (finding.kind, finding.severity) for finding in self.own_findings()
        )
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

    def __contains__(self, finding: Finding) -> bool:
        return finding.id in self._rows

    def own_findings(self) -> list[Finding]:
        return [row.finding for row in self._rows.values() if row.own]

    def enter(self, finding: Finding, own: bool) -> FindingRow | None:
        """The row to store, unless the ledger has this version or a later one."""
        known = self._rows.get(finding.id)
        if known and _symptoms(known.finding) >= _symptoms(finding):
            return None
        self._rows[finding.id] = FindingRow(finding, known.own if known else own, time.time_ns())
        self._changes += 1
        if own and not known:
            self.own_counts[finding.kind, finding.severity] += 1
            if finding.severity != "info":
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


def _symptoms(finding: Finding) -> int:
    return len(finding.evidence.get("symptoms", ()))
