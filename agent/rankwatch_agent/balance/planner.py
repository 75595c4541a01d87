"""Finds the plan with the shortest simulated step under a memory limit.

The step time is the longest chain of tasks through the schedule. There are too many chains to list, so the
integer program starts with a few. Each plan that it proposes is simulated, and the chain that it overlooked
is added, until no plan is left that could beat the best one.
"""

import math
import time
from dataclasses import dataclass

import numpy as np

from rankwatch_agent.balance.costs import NONE
from rankwatch_agent.balance.plan import Plan, Problem
from rankwatch_agent.balance.program import GAP, Program
from rankwatch_agent.balance.search import Search
from rankwatch_agent.errors import CommandError

# Merely building a larger program would take longer than the default time limit.
_MAX_PROGRAM_CELLS = 10_000
_MAX_PROBES = 16


@dataclass(frozen=True)
class Outcome:
    best: Plan
    # The even split with the fastest recomputation that fits, or the leanest where none does.
    even: Plan
    # No plan is faster than this.
    lower_bound: float

    @property
    def optimal(self) -> bool:
        return self.best.step_time <= self.lower_bound * (1 + 2 * GAP)


def find_plan(problem: Problem, seconds: float) -> Outcome:
    start = time.monotonic()
    search = Search(problem)
    even = search.plan_for(problem.even_sizes)
    best = search.improve(problem.even_sizes, start + 0.4 * seconds)
    if not best.fits:
        best = search.improve(_leanest(best, start + 0.8 * seconds).sizes, start + 0.9 * seconds)
    if even.fits and even.step_time > Plan(problem, even.sizes, [NONE] * len(even.kinds)).step_time:
        even, _ = _prove(
            even, search, min(start + seconds, time.monotonic() + 0.15 * seconds), keep_sizes=True
        )
    best, lower_bound = _prove(_fastest([best, even]), search, start + seconds)
    return Outcome(best, even, lower_bound)


def _solvable(problem: Problem) -> bool:
    return problem.schedule.slots * len(problem.costs.runs) <= _MAX_PROGRAM_CELLS


def _fastest(plans: list[Plan]) -> Plan:
    return min((plan for plan in plans if plan.fits), key=lambda plan: plan.step_time)


def _leanest(known: Plan, deadline: float) -> Plan:
    """A plan that fits, or the refusal that names the smallest limit for which there is one."""
    problem = known.problem
    plans: list[Plan] = []
    proven = False
    if _solvable(problem):
        program = Program(problem, leanest_only=True)
        program.bound_by_memory()
        plans, proven = program.solve_memory(deadline)
    leanest = min([known, *plans], key=lambda plan: max(plan.memory_mb))
    if leanest.fits:
        return leanest
    needed = math.ceil(round(max(leanest.memory_mb), 6))
    if proven:
        raise CommandError(
            f"no plan fits in {problem.limit_mb:g} MB; the smallest limit that works is {needed} MB"
        )
    raise CommandError(
        f"found no plan for {problem.limit_mb:g} MB within --time-limit; "
        f"the smallest limit known to work is {needed} MB"
    )


def _prove(best: Plan, search: Search, deadline: float, keep_sizes: bool = False) -> tuple[Plan, float]:
    """Improve on `best` until that is proven impossible or time is up. Also returns the lower bound."""
    problem = best.problem
    schedule = problem.schedule
    work = sum(layer.forward + layer.backward for layer in problem.costs.body)
    lower_bound = work * schedule.micro_batches / schedule.stages
    if not _solvable(problem):
        return best, lower_bound
    program = Program(problem)
    program.limit_memory()
    if keep_sizes:
        program.fix_sizes(best.sizes)
    for growth in (1.02, 1.2, 3):
        program.bound_by_paths(_with_one_stage_slower(best.durations, schedule.stages, growth))
    # Fractional solutions take milliseconds, and find most of the chains that matter.
    fractional_deadline = (2 * time.monotonic() + deadline) / 3
    while time.monotonic() < fractional_deadline and (found := program.solve_fractional(fractional_deadline)):
        bound, durations = found
        lower_bound = max(lower_bound, bound)
        if schedule.end_times(durations)[-1] <= bound * 1.001:
            break
        program.bound_by_paths(durations[:, None])
    while best.step_time > lower_bound * (1 + GAP) and time.monotonic() < deadline:
        plans, bound = program.solve_time(deadline, best.step_time)
        lower_bound = max(lower_bound, bound)
        if not plans:
            break
        best = _fastest([best, *(_without_needless_recomputation(plan, search) for plan in plans)])
        for plan in plans:
            program.bound_by_paths(_with_one_stage_slower(plan.durations, schedule.stages, 1.15))
    return best, min(lower_bound, best.step_time)


def _with_one_stage_slower(durations: np.ndarray, stages: int, growth: float) -> np.ndarray:
    """The durations as they are, and then with one stage after another made slower."""
    slowed = np.linspace(0, stages - 1, min(stages, _MAX_PROBES)).round()
    is_slowed = (np.arange(len(durations)) % stages)[:, None] == [-1, *slowed]
    return durations[:, None] * np.where(is_slowed, growth, 1)


def _without_needless_recomputation(plan: Plan, search: Search) -> Plan:
    """The solver is indifferent to recomputation on a stage that has time to spare."""
    schedule = plan.problem.schedule
    sparing = search.plan_for(plan.sizes)
    kinds = list(plan.kinds)
    for stage in range(schedule.stages):
        rows = slice(stage, None, schedule.stages)
        if (sparing.durations[rows] <= plan.durations[rows]).all():
            for span in plan.spans[rows]:
                kinds[span.start : span.stop] = sparing.kinds[span.start : span.stop]
    return Plan(plan.problem, plan.sizes, kinds)
