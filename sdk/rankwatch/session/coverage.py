"""Keeps account of what a rank checked and what it left out: unchecked is not clean."""

from rankwatch.safety import guard
from rankwatch.schema.records import STEPS_SEEN, Coverage

_MAX_SKIPPED = 1000


class CoverageLog:
    def __init__(self) -> None:
        self._checked: dict[str, int] = {}
        # Check -> the most tensors that it covered on one step.
        self.tensors: dict[str, int] = {}
        self._skipped: dict[str, str] = {}

    def count(self, check: str, tensors: int = 0) -> None:
        self._checked[check] = self._checked.get(check, 0) + 1
        if tensors > self.tensors.get(check, 0):
            self.tensors[check] = tensors
        self._skipped.pop(check, None)

    def miss(self, check: str, why: str) -> None:
        """The check could not run this time. It is listed as left out until it has run once."""
        if check not in self._checked:
            self.skip(check, why)

    def skip(self, what: str, why: str) -> None:
        if len(self._skipped) < _MAX_SKIPPED or what in self._skipped:
            self._skipped[what] = why
        else:
            self._skipped["others"] = f"only the first {_MAX_SKIPPED} are listed"

    def unskip(self, what: str) -> None:
        self._skipped.pop(what, None)

    def to_record(self, steps: int, dropped_records: int) -> Coverage:
        return Coverage(
            checked={**self._checked, STEPS_SEEN: steps} if steps else dict(self._checked),
            tensors=dict(self.tensors),
            skipped=dict(self._skipped),
            disabled=dict(guard.disabled),
            dropped_records=dropped_records,
            tracebacks=dict(guard.tracebacks),
        )
