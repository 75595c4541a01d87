"""The interface of a probe, and the guarded calls to a process's probes."""

from collections import defaultdict
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any, ClassVar, Literal, get_args

from rankwatch.safety import guard
from rankwatch.schema.findings import Finding
from rankwatch.session.plan import EVERYTHING, Plan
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
    # One of `schema.steps.WORK`. It then hears only of steps whose plan has that, and its time is billed.
    work: ClassVar[str | None] = None

    def __init__(self, recorder: "Recorder") -> None:
        self.recorder = recorder

    @property
    def part(self) -> str:
        """Its name for the guard; hooks that the probe installs use it too."""
        return f"the {self.name} probe"

    def start(self) -> None:
        """This process turned out to be a rank."""

    def step_begin(self, step: Step) -> None:
        """`step.number` and `step.plan` can still change, if the framework resumes from a later count."""

    def phase_begin(self, name: str) -> None:
        pass

    def phase_end(self, name: str) -> None:
        pass

    def before_first_update(self, step: Step) -> None:
        """Once in a step: gradients are complete, and no weight has been updated."""

    def before_update(self, step: Step, optimizer: Any) -> None:
        """Once for each optimizer, also when a loss scaler skips it. None where there is no optimizer."""

    def after_last_update(self, step: Step) -> None:
        """It goes by the plan of the next step, which compares with what is read here."""

    def step_end(self, step: Step) -> None:
        """All updates are done."""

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


# By event: the part, the method, and the work that it is billed to.
_Calls = dict[str, list[tuple[str, Callable[..., None], str | None]]]


class Probes:
    """`spent_s` gets the time that each kind of work takes on the training thread."""

    def __init__(self, spent_s: dict[str, float]) -> None:
        # By event, those who hear of it in this step. Asking here first saves a call.
        self.due: _Calls = {}
        # Time that the host spends while a device has work left costs the job nothing.
        self.is_device_busy: Callable[[], bool] = bool
        self.device_was_busy = False
        self._spent_s = spent_s
        self._plan = EVERYTHING
        self._groups: dict[Group, list[Probe]] = {group: [] for group in get_args(Group)}
        self._by_plan: dict[Plan, _Calls] = {}
        self._all: _Calls = {}

    def add(self, group: Group, probe: Probe) -> None:
        self._groups[group].append(probe)
        self._by_plan, self._all = (
            {},
            _by_event([each for members in self._groups.values() for each in members]),
        )
        self.follow(self._plan)

    def follow(self, plan: Plan) -> None:
        self._plan, self.due = plan, self.calls_for(plan)

    def calls_for(self, plan: Plan) -> _Calls:
        if (calls := self._by_plan.get(plan)) is None:
            calls = self._by_plan[plan] = {
                event: planned
                for event, each in self._all.items()
                if (planned := [call for call in each if call[2] is None or getattr(plan, call[2])])
            }
        return calls

    def call(self, event: str, *arguments: Any, due: _Calls | None = None) -> None:
        # The guard is written out, since this runs several times in every step.
        for part, method, work in (self.due if due is None else due).get(event, ()):
            if part not in guard.disabled:
                try:
                    began = perf_counter()
                    method(*arguments)
                    if work:
                        self.device_was_busy = self.is_device_busy()
                        self._spent_s[work] += 0.0 if self.device_was_busy else perf_counter() - began
                except Exception as error:
                    guard.fail(part, error)

    def call_untimed(self, event: str, *arguments: Any) -> None:
        """For an event outside the step: it reaches every probe, and may come from any thread."""
        for part, method, _ in self._all.get(event, ()):
            guard.guarded(part)(method)(*arguments)


def _by_event(probes: list[Probe]) -> _Calls:
    calls = defaultdict(list)
    for probe in probes:
        for event, default in vars(Probe).items():
            if callable(default) and event[0] != "_" and getattr(type(probe), event) is not default:
                calls[event].append((probe.part, getattr(probe, event), probe.work))
    return dict(calls)
