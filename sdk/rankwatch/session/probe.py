"""The interface of a probe, and the guarded calls to a process's probes."""

from collections import defaultdict
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any, ClassVar, Literal, get_args

from rankwatch.safety import guard
from rankwatch.schema.findings import Finding
from rankwatch.session.step import Step

if TYPE_CHECKING:
    from rankwatch.session.recorder import Recorder

# Probes hear of an event group by group in this order, and within a group in the order of its list.
Group = Literal["adapter", "checks", "monitors", "framework", "last"]


class Probe:
    """Records numbers and never decides. It runs if a list names it: that of `probes`, or of an adapter.

    Launchers and data workers make probes too, so the constructor only installs hooks. Methods run on the
    training thread under the guard, unless they say otherwise; one that is not overridden costs nothing.
    """

    # How warnings and coverage name it: "the ... probe".
    name: ClassVar[str]
    # On an unchecked step it then hears nothing of the step, its phases or its updates.
    only_checked_steps: ClassVar[bool] = False

    def __init__(self, recorder: "Recorder") -> None:
        self.recorder = recorder

    @property
    def part(self) -> str:
        """Its name for the guard; hooks that the probe installs use it too."""
        return f"the {self.name} probe"

    def start(self) -> None:
        """This process turned out to be a rank."""

    def step_begin(self, step: Step) -> None:
        """`step.number` and `step.checked` can still change, if the framework resumes from a later count."""

    def phase_begin(self, name: str) -> None:
        pass

    def phase_end(self, name: str) -> None:
        pass

    def before_first_update(self, step: Step) -> None:
        """Once in a step: gradients are complete, and no weight has been updated."""

    def before_update(self, step: Step, optimizer: Any) -> None:
        """Once for each optimizer, also when a loss scaler skips it. None where there is no optimizer."""

    def step_end(self, step: Step) -> None:
        """All updates are done. `step.precedes_check` is set."""

    def batch(self, origin: str, value: Any) -> None:
        """The step was given `value`: a loader's "batch", or the model's "input". Keep no reference."""

    def evaluation(self) -> None:
        """The model ran, or a batch was fetched, without gradients."""

    def before_save(self) -> None:
        pass

    def background(self) -> None:
        """On the export thread, about once a second. `recorder.identity` is known."""

    def new_findings(self, findings: list[Finding]) -> None:
        """On the export thread."""

    def close(self) -> None:
        """The process is exiting; what is emitted here is still delivered."""


_Calls = dict[str, list[tuple[str, Callable[..., None]]]]


class Probes:
    def __init__(self) -> None:
        # Time spent in probes on the training thread, which the schedule holds to the budget.
        self.spent_s = 0.0
        # By event, those who hear of it in this step. Asking here first saves a call.
        self.due: _Calls = {}
        self._step_is_checked = True
        self._groups: dict[Group, list[Probe]] = {group: [] for group in get_args(Group)}
        self._calls: _Calls = {}
        self._unchecked_calls: _Calls = {}

    def add(self, group: Group, probe: Probe) -> None:
        self._groups[group].append(probe)
        probes = [each for members in self._groups.values() for each in members]
        self._calls = _by_event(probes)
        self._unchecked_calls = _by_event([each for each in probes if not each.only_checked_steps])
        self.note_step(self._step_is_checked)

    def note_step(self, is_checked: bool) -> None:
        self._step_is_checked = is_checked
        self.due = self._calls if is_checked else self._unchecked_calls

    def call(self, event: str, *arguments: Any) -> None:
        began = perf_counter()
        # The guard is written out, since this runs several times in every step.
        for part, method in self.due.get(event, ()):
            if part not in guard.disabled:
                try:
                    method(*arguments)
                except Exception as error:
                    guard.fail(part, error)
        self.spent_s += perf_counter() - began

    def call_untimed(self, event: str, *arguments: Any) -> None:
        """For an event outside the step: it reaches every probe, and may come from any thread."""
        for part, method in self._calls.get(event, ()):
            guard.guarded(part)(method)(*arguments)


def _by_event(probes: list[Probe]) -> _Calls:
    calls = defaultdict(list)
    for probe in probes:
        for event, default in vars(Probe).items():
            if callable(default) and event[0] != "_" and getattr(type(probe), event) is not default:
                calls[event].append((probe.part, getattr(probe, event)))
    return dict(calls)
