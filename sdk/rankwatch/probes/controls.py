"""Puts the settings into effect, and again whenever the config file changes.

The monitors and the halt are added only once they are asked for, so that they cost nothing otherwise.
"""

from typing import Any

from rankwatch.probes.config_reload import ConfigReload
from rankwatch.probes.monitoring import monitoring
from rankwatch.schema.integrity import Limits
from rankwatch.schema.monitors import SCOPES, MonitorPlan
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.settings import monitors
from rankwatch.settings.core import BUDGET, INTERVAL
from rankwatch.settings.halt import HALT
from rankwatch.settings.limits import GRADIENT_NORM_LIMIT, MAGNITUDE_LIMIT
from rankwatch.settings.load import Settings
from rankwatch.settings.repeats import COMPARE_RECOMPUTATION, REPLAY_PERCENT
from rankwatch.settings.setting import Setting

_MONITORING: tuple[Setting[Any], ...] = (
    monitors.MONITORS,
    monitors.MONITORED_RANKS,
    monitors.START_STEP,
    monitors.STOP_STEP,
    monitors.STEP_INTERVAL,
    monitors.COLLECT_TIMES,
    monitors.STEPS_PER_FILE,
)
_RELOADED: tuple[Setting[Any], ...] = (
    *_MONITORING,
    *(INTERVAL, BUDGET, HALT, GRADIENT_NORM_LIMIT, MAGNITUDE_LIMIT, COMPARE_RECOMPUTATION, REPLAY_PERCENT),
)


class Controls(Probe):
    name = "settings"

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._has_halt = False
        monitoring(recorder).offer(_monitors)
        if path := recorder.settings.config_path:
            recorder.add_probe("last", ConfigReload(recorder, path, _RELOADED, self._apply))

    def start(self) -> None:
        self._apply(
            changed=[setting for setting in _RELOADED if setting.key in self.recorder.settings.values]
        )

    def _apply(self, changed: list[Setting[Any]]) -> None:
        recorder, settings = self.recorder, self.recorder.settings
        if INTERVAL in changed or BUDGET in changed or REPLAY_PERCENT in changed:
            recorder.schedule.configure(settings[INTERVAL], settings[BUDGET], settings[REPLAY_PERCENT])
        if GRADIENT_NORM_LIMIT in changed or MAGNITUDE_LIMIT in changed:
            limits = Limits(gradient_norm=settings[GRADIENT_NORM_LIMIT], magnitude=settings[MAGNITUDE_LIMIT])
            recorder.emit(limits, "limits")
        if any(setting in _MONITORING for setting in changed):
            monitoring(recorder).restart()
            recorder.emit(_plan(settings), "monitor plan")
        if settings[HALT] and not self._has_halt:
            from rankwatch.probes.halt import Halt

            self._has_halt = True
            recorder.add_probe("last", Halt(recorder))


def _monitors() -> list[type[Probe]]:
    from rankwatch.probes.monitors.around_update import AroundUpdate

    return [AroundUpdate]


def _plan(settings: Settings) -> MonitorPlan:
    return MonitorPlan(
        statistics={
            scope: list(monitor.statistics)
            for name, monitor in settings[monitors.MONITORS].items()
            for scope in SCOPES[name]
        },
        steps_per_file=settings[monitors.STEPS_PER_FILE],
        start_step=settings[monitors.START_STEP],
    )
