"""Decides on which steps the layer monitors collect."""

import functools
from collections.abc import Callable, Sequence

from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step
from rankwatch.settings.monitors import (
    COLLECT_TIMES,
    MONITORED_RANKS,
    MONITORS,
    START_STEP,
    STEP_INTERVAL,
    STOP_STEP,
    Monitor,
)
from rankwatch.tensors.watched import Watched


class Monitoring:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._collections = 0
        self._decided_for: tuple[Step, int] | None = None
        self._collecting: dict[str, Monitor] = {}
        self._offered: list[Callable[[], list[type[Probe]]]] = []

    def offer(self, monitors: Callable[[], list[type[Probe]]]) -> None:
        """They are imported and added only once the settings name a monitor, and cost nothing until then."""
        self._offered.append(monitors)

    def restart(self) -> None:
        """The settings have changed, so the collections are counted anew."""
        wanted = self._recorder.settings[MONITORS]
        while wanted and self._offered:
            self._recorder.add_probes("monitors", self._offered.pop(0)())
        self._collections, self._decided_for, self._collecting = 0, None, {}
        for name in self._on_this_rank():
            self.account(name, False, "none of its steps has come, or it does not serve this framework")

    def active(self, name: str, scope: str | None = None) -> Monitor | None:
        """The monitor's options, if it collects on the step under way; with `scope`, if it collects that."""
        step = self._recorder.step
        if self._decided_for != (step, step.number):
            # A resumed run learns its step's number only at the first update.
            renumbered = self._decided_for is not None and self._decided_for[0] is step
            self._collections += bool(self._collecting) and not renumbered
            self._decided_for, self._collecting = (step, step.number), self._due(step.number)
        monitor = self._collecting.get(name)
        return None if monitor and scope and monitor.scopes and scope not in monitor.scopes else monitor

    def _due(self, step: int) -> dict[str, Monitor]:
        settings = self._recorder.settings
        start, stop, most = settings[START_STEP], settings[STOP_STEP], settings[COLLECT_TIMES]
        if step < start or (step - start) % settings[STEP_INTERVAL]:
            return {}
        if (stop is not None and step >= stop) or (most is not None and self._collections >= most):
            return {}
        return self._on_this_rank()

    def _on_this_rank(self) -> dict[str, Monitor]:
        settings, rank = self._recorder.settings, self._recorder.rank.placement.rank or 0
        return {
            name: monitor
            for name, monitor in settings[MONITORS].items()
            if all(rank in ranks for ranks in (settings[MONITORED_RANKS], monitor.ranks) if ranks)
        }

    def targets(self, name: str, watched: Sequence[Watched]) -> list[Watched]:
        monitor = self.active(name)
        return [each for each in watched if monitor.matches(each.info.name)] if monitor else []

    def account(self, name: str, collected: bool, why_not: str = "nothing matches its targets") -> None:
        """Once for each step on which the monitor was active."""
        if collected:
            self._recorder.coverage.count(f"the {name} monitor")
        else:
            self._recorder.coverage.miss(f"the {name} monitor", why_not)


@functools.cache
def monitoring(recorder: Recorder) -> Monitoring:
    return Monitoring(recorder)
