"""Makes each step's plan."""

from collections import deque
from collections.abc import Callable
from typing import Literal

from rankwatch.schema.steps import DETAILS, GRADIENTS, REPLAY, STATE, WEIGHTS, WORK
from rankwatch.session.budget import PERIODIC, Cost, divide, usual
from rankwatch.session.plan import EVERYTHING, NOTHING, Plan

# About what the hooks of any step cost, and the export thread's share of the time. Both are paid first.
_EVERY_STEP_S, _EXPORT_SHARE = 0.0006, 0.0014
# A training opens with all work, which also measures it, and then reads on while that stays this cheap.
_OPENING_STEPS = 3
_CHEAP_OPENING_STEPS, _CHEAP_OPENING_S = 16, 0.05
# A device's first times come late. Steps that never get any, as under a graph, wait no longer than this.
_STEPS_WITHOUT_DEVICE_TIMES = 64
_REPLAN_S = 0.5
_TRACE_PERIOD_S = 5.0
# Replay may save up for an operator that costs this many steps' allowance.
_REPLAY_SAVINGS_STEPS = 256
# Suspicion lasts to the end of the next block of so many steps, which ranks that hear of it apart share.
_SUSPICION_STEPS = 8
# A job that keeps giving warnings gets this many in a row, and then one in so many steps.
_SUSPICIONS_IN_A_ROW, _STEPS_PER_SUSPICION = 3, 1024
_BACKLOG_BYTES, _LONGEST_BACKLOG_INTERVAL = 4 << 20, 1024
_REPLAY_ALONE = NOTHING._replace(replay=True)
_SUSPICIOUS = EVERYTHING._replace(suspicious=True)


class Schedule:
    """Automatic intervals are powers of two, so a rank that checks less often still shares its checked
    steps with the others. `backlog_bytes` tells how much the agent has yet to take."""

    def __init__(
        self, interval: int | Literal["auto"], budget_percent: float, backlog_bytes: Callable[[], int] = int
    ) -> None:
        # The training thread's seconds for each kind of work, since that last ended a step.
        self.spent_s = dict.fromkeys(WORK, 0.0)
        # What replay may spend from here on. It may go below zero.
        self.replay_credit_s = 0.0
        self._backlog_bytes = backlog_bytes
        self._job_interval = self._backlog_interval = self._trace_interval = 1
        self._is_suspected = False
        self._suspicious_until = self._steps = self._suspicion_paid_by = 0
        self._since_replan_s = self._replay_s = 0.0
        self._is_on_device = self._host_is_ahead = False
        self._replay_percent: float | None = None
        self._step_times_s: deque[float] = deque(maxlen=15)
        self._device_step_times_s: deque[float] = deque(maxlen=15)
        self.configure(interval, budget_percent)
        self.open_training()

    def configure(
        self, interval: int | Literal["auto"], budget_percent: float, replay_percent: float | None = None
    ) -> None:
        """With `replay_percent`, replay is one of the details, and has no share of its own."""
        self.automatic = interval == "auto"
        # The interval for weights that this rank asks for.
        self.wanted = 1 if interval == "auto" else interval
        self.intervals = dict.fromkeys(PERIODIC, self.wanted)
        self._budget = budget_percent / 100
        self._replay_percent = replay_percent

    def open_training(self) -> None:
        """Another model has other costs."""
        self._costs = {work: Cost() for work in PERIODIC}
        if self.automatic:
            self.wanted, self.intervals = self._backlog_interval, dict.fromkeys(PERIODIC, 1)
        self._opened_at, self._opening_s = self._steps, 0.0
        self._step_times_s.clear()
        self._device_step_times_s.clear()

    def plan(self, step: int) -> Plan:
        intervals = self.intervals
        if not self.automatic:
            return NOTHING if step % intervals[WEIGHTS] else EVERYTHING
        if self._is_suspected:
            self._raise(step)
        if self._steps < self._suspicious_until:
            return _SUSPICIOUS
        age = self._steps - self._opened_at
        if step % self.wanted and step % self._trace_interval and age >= _CHEAP_OPENING_STEPS:
            return _REPLAY_ALONE if self.replay_credit_s > 0 and self._replay_percent is None else NOTHING
        if age < _OPENING_STEPS:
            return EVERYTHING
        is_opening = age < _CHEAP_OPENING_STEPS and self._opening_s < _CHEAP_OPENING_S
        is_due = not step % max(self.wanted, self._job_interval)
        is_due = is_due and self._agent_keeps_up()
        details = is_due and not step % intervals[DETAILS]
        return Plan(
            is_opening or is_due,
            is_opening or (is_due and not step % intervals[STATE]),
            is_opening or details or (is_due and not step % intervals[GRADIENTS]),
            self.replay_credit_s > 0 if self._replay_percent is None else details,
            details,
            is_opening or not step % self._trace_interval,
        )

    def begin_next(self, step_s: float, step: int) -> Plan:
        """As a step of `step_s` ends: the plan of the next, whose number is `step`."""
        self._steps += 1
        self._step_times_s.append(step_s)
        self._since_replan_s += step_s
        age = self._steps - self._opened_at
        if self._since_replan_s >= _REPLAN_S or _OPENING_STEPS <= age <= _CHEAP_OPENING_STEPS:
            self._replan()
        if self.replay_credit_s < self._replay_s * _REPLAY_SAVINGS_STEPS:
            self.replay_credit_s += self._replay_s
        return self.plan(step)

    def note_costs(self, plan: Plan) -> None:
        """Once a step with this plan has ended."""
        spent_s = self.spent_s
        if plan.replay:
            if self._replay_percent is not None:
                spent_s[DETAILS] += spent_s[REPLAY]
            elif plan is not EVERYTHING and not plan.suspicious:
                self.replay_credit_s -= spent_s[REPLAY]
            spent_s[REPLAY] = 0.0
        if plan.weights:
            for work, planned in zip(PERIODIC, (True, plan.state, plan.gradients, plan.details), strict=True):
                if planned:
                    cost = self._costs[work]
                    cost.host_s.append(spent_s[work])
                    cost.new_samples += 1
                    if _OPENING_STEPS < self._steps - self._opened_at < _CHEAP_OPENING_STEPS:
                        # The least, since a wait for a core is no cost of the work.
                        self._opening_s += min(cost.host_s)
                    spent_s[work] = 0.0

    # These may be called from any thread.

    def charge(self, work: str, step: int, seconds: float) -> None:
        """Bill a device's time for the work of a step."""
        if work != REPLAY:
            self._costs[work].charge(step, seconds)
        elif self._replay_percent is not None:
            self._costs[DETAILS].charge(step, seconds)
        else:
            # The debt is bounded, since part of it comes from steps that the budget did not plan.
            self.replay_credit_s = max(
                self.replay_credit_s - seconds, -self._replay_s * _REPLAY_SAVINGS_STEPS
            )

    def await_device_times(self) -> None:
        self._is_on_device = True

    def note_device_step(self, seconds: float, host_is_ahead: bool) -> None:
        """A host that runs ahead of its device sees most steps as far shorter than they are."""
        self._device_step_times_s.append(seconds)
        self._host_is_ahead = host_is_ahead

    def follow_job(self, interval: int) -> None:
        """The longest interval for weights that any rank of the job asks for."""
        self._job_interval = interval

    def suspect(self) -> None:
        """Do all work on the next few steps."""
        self._is_suspected = True

    def _raise(self, step: int) -> None:
        self._is_suspected = False
        owed_steps = max(self._suspicion_paid_by - self._steps, 0)
        if (
            self._steps >= self._suspicious_until
            and owed_steps <= (_SUSPICIONS_IN_A_ROW - 1) * _STEPS_PER_SUSPICION
        ):
            self._suspicion_paid_by = self._steps + owed_steps + _STEPS_PER_SUSPICION
            self._suspicious_until = self._steps + 2 * _SUSPICION_STEPS - step % _SUSPICION_STEPS

    def _agent_keeps_up(self) -> bool:
        backlog = self._backlog_bytes()
        if backlog > _BACKLOG_BYTES:
            self._backlog_interval = min(2 * self.wanted, _LONGEST_BACKLOG_INTERVAL)
        elif self._backlog_interval > 1 and backlog < _BACKLOG_BYTES // 4:
            self._backlog_interval //= 2
        self.wanted = max(self.intervals[WEIGHTS], self._backlog_interval)
        return backlog <= _BACKLOG_BYTES

    def _replan(self) -> None:
        self._since_replan_s = 0.0
        # Without the device's times, the host's mean is nearest to them.
        host_s = sum(self._step_times_s) / len(self._step_times_s) if self._is_on_device else 0.0
        step_s = usual(list(self._device_step_times_s)) or host_s or usual(self._step_times_s)
        self._trace_interval = 1 << int(_TRACE_PERIOD_S / max(step_s, 1e-4)).bit_length()
        costs_s = {work: cost.usual_s() for work, cost in self._costs.items()}
        every_step_s = 0.0 if self._host_is_ahead else _EVERY_STEP_S + _EXPORT_SHARE * step_s
        intervals, self._replay_s = divide(
            self._budget * step_s, every_step_s, costs_s, self.intervals, self._replay_percent is None
        )
        awaits_device = self._is_on_device and not self._device_step_times_s
        first_age = _STEPS_WITHOUT_DEVICE_TIMES if awaits_device else _OPENING_STEPS
        if not self.automatic or self._steps - self._opened_at < first_age:
            return
        for work, cost in self._costs.items():
            # One doubling for each measurement: a few slow ones must not put the next out of sight.
            self.intervals[work] = min(intervals[work], self.intervals[work] << min(cost.new_samples, 16))
            cost.new_samples = 0
        self.wanted = max(self.intervals[WEIGHTS], self._backlog_interval)
