"""Where a step ends, for every framework: once each optimizer that is expected to update has."""

import time
from collections.abc import Callable, Hashable

from rankwatch.session.session import Session
from rankwatch.session.step import Step


class StepEnds:
    """An optimizer that turns out to be idle or occasional stops being expected as soon as another updates
    for the second time. The step then ends where its last update did."""

    def __init__(self, session: Session, is_live: Callable[[Hashable], bool]) -> None:
        self.expected: set[Hashable] = set()
        # While a trainer runs a batch, so that its logs go with the step that made them.
        self.held = False
        self._session = session
        self._is_live = is_live
        self._updated: set[Hashable] = set()
        self._marked: tuple[Step, int] | None = None

    def before_update(self, key: Hashable) -> None:
        if key in self._updated:
            self.finish()

    def after_update(self, *keys: Hashable) -> None:
        if not self._session.updates_end_steps:
            return
        self._updated.update(keys)
        if self.held:
            return
        if any(map(self._is_live, self.expected - self._updated)):
            self._marked = (self._session.step.mark(), time.time_ns())
        else:
            self._end(None)

    def finish(self) -> bool:
        """End a step that has had an update, without waiting for the others. Returns whether it did."""
        if not self._updated or self.held or not self._session.updates_end_steps:
            return False
        self.expected = (self.expected & self._updated) or set(self._updated)
        self._end(self._marked)
        return True

    def _end(self, marked: tuple[Step, int] | None) -> None:
        self._updated.clear()
        self._marked = None
        self._session.end_step(marked)
