"""The choice of layers and recomputation for each slot, as an integer program for HiGHS."""

import math
import time
from collections.abc import Iterable, Sequence

import numpy as np

from rankwatch_agent.balance.costs import KIND_ORDER, RIVAL_KINDS
from rankwatch_agent.balance.plan import Plan, Problem
from rankwatch_agent.errors import CommandError

try:
    import highspy
except ImportError as error:
    raise CommandError("planning needs the HiGHS solver: install the `balance` extra (highspy)") from error

# Plans whose times differ by less than this share count as equally good.
GAP = 1e-6

_Terms = Iterable[tuple[int, float]]


class Program:
    """Minimises one variable, the *objective*, which `bound_by_memory` or `bound_by_paths` holds up."""

    def __init__(self, problem: Problem, leanest_only: bool = False) -> None:
        self._problem = problem
        self._highs = highspy.Highs()
        self._highs.silent()
        self._highs.setOptionValue("mip_rel_gap", GAP)
        self._highs.setOptionValue("mip_abs_gap", 0.0)
        self._highs.setOptionValue("mip_improving_solution_save", True)
        self._integers: list[int] = []
        self._paths: set[bytes] = set()
        self._objective = self._variable(0, math.inf)
        self._highs.changeColCost(self._objective, 1)
        # [slot][run][kind] is the variable that counts such layers.
        self._counts = [
            [
                {
                    kind: self._integer(0, length)
                    for kind in KIND_ORDER
                    if kind in ([layer.leanest_kind] if leanest_only else layer.activation_mb)
                }
                for layer, length in problem.costs.runs
            ]
            for _ in range(problem.schedule.slots)
        ]
        self._sizes = [self._integer(1, len(problem.costs.body)) for _ in self._counts]
        for size, runs in zip(self._sizes, self._counts, strict=True):
            self._row(0, 0, [(size, -1), *((count, 1) for kinds in runs for count in kinds.values())])
        self._keep_layers_in_order()
        self._keep_rival_kinds_apart()
        # The solver's tolerances are absolute, so times are scaled to make a layer's about 1.
        self._time_unit = float(np.mean([layer.forward + layer.backward for layer in problem.costs.body]))
        self._durations = self._define_durations()
        integer = [highspy.HighsVarType.kInteger] * len(self._integers)
        self._highs.changeColsIntegrality(len(self._integers), np.array(self._integers), np.array(integer))

    def fix_sizes(self, sizes: Sequence[int]) -> None:
        for variable, size in zip(self._sizes, sizes, strict=True):
            self._highs.changeColBounds(variable, size, size)

    def limit_memory(self) -> None:
        if math.isfinite(self._problem.limit_mb):
            for fixed_mb, terms in self._peaks():
                self._row(-math.inf, self._problem.limit_mb - fixed_mb, terms)

    def bound_by_memory(self) -> None:
        for fixed_mb, terms in self._peaks():
            self._row(-math.inf, -fixed_mb, [(self._objective, -1), *terms])

    def bound_by_paths(self, durations: np.ndarray) -> None:
        """A step lasts as long as its longest chain of tasks. Adds the longest under each column."""
        for path in self._problem.schedule.critical_paths(durations).T:
            if path.tobytes() not in self._paths:
                self._paths.add(path.tobytes())
                self._row(-math.inf, 0, [(self._objective, -1), *zip(self._durations, path, strict=True)])

    def solve_fractional(self, deadline: float) -> tuple[float, np.ndarray] | None:
        """The step time and durations if layers could be cut in pieces; None when time ran out."""
        if not self._run(deadline, fractional=True):
            return None
        values = np.array(self._highs.getSolution().col_value) * self._time_unit
        return values[self._objective], values[self._durations]

    def solve_time(self, deadline: float, to_beat: float) -> tuple[list[Plan], float]:
        """Plans that the chains so far make faster than `to_beat`, and a time that no plan can beat."""
        ceiling = to_beat * (1 - GAP)
        self._highs.changeColBounds(self._objective, 0, ceiling / self._time_unit)
        self._run(deadline)
        if self._highs.getModelStatus() == highspy.HighsModelStatus.kInfeasible:
            return [], to_beat
        return self._found(), self._highs.getInfo().mip_dual_bound * self._time_unit

    def solve_memory(self, deadline: float) -> tuple[list[Plan], bool]:
        """Plans with a low peak, and whether the last is proven to have the lowest."""
        proven = self._run(deadline)
        return self._found(), proven

    def _run(self, deadline: float, fractional: bool = False) -> bool:
        # For a linear program HiGHS counts its limit from its first run, for an integer one from this run.
        spent = self._highs.getRunTime() if fractional else 0.0
        self._highs.setOptionValue("time_limit", spent + max(0.001, deadline - time.monotonic()))
        self._highs.setOptionValue("solve_relaxation", fractional)
        if not fractional:
            self._highs.clearSolver()
        self._highs.run()
        return self._highs.getModelStatus() == highspy.HighsModelStatus.kOptimal

    def _found(self) -> list[Plan]:
        last = self._highs.getSolution()
        if self._highs.getInfo().primal_solution_status != highspy.kSolutionStatusFeasible:
            return []
        earlier = [found.col_value for found in self._highs.getSavedMipSolutions()[-8:]]
        return list(map(self._plan, [*earlier, last.col_value]))

    def _plan(self, values: Sequence[float]) -> Plan:
        kinds = [
            kind
            for runs in self._counts
            for counts in runs
            for kind, count in counts.items()
            for _ in range(round(values[count]))
        ]
        return Plan(self._problem, [round(values[size]) for size in self._sizes], kinds)

    def _keep_layers_in_order(self) -> None:
        """A run may begin in a slot only if the run before it is complete by the end of that slot."""
        earlier: list[int] = []
        earlier_length = 0
        for run, (_, length) in enumerate(self._problem.costs.runs):
            placed: list[int] = []
            for slot, runs in enumerate(self._counts):
                so_far = self._variable(length if slot == len(self._counts) - 1 else 0, length)
                added = [*placed[-1:], *runs[run].values()]
                self._row(0, 0, [(so_far, -1), *((variable, 1) for variable in added)])
                placed.append(so_far)
                if earlier:
                    begun = self._integer(0, 1)
                    self._row(-math.inf, 0, [(so_far, 1), (begun, -length)])
                    self._row(0, math.inf, [(earlier[slot], 1), (begun, -earlier_length)])
            earlier, earlier_length = placed, length

    def _keep_rival_kinds_apart(self) -> None:
        one, other = RIVAL_KINDS
        for runs in self._counts:
            for counts, (_, length) in zip(runs, self._problem.costs.runs, strict=True):
                if one in counts and other in counts and length > 1:
                    uses_one = self._integer(0, 1)
                    self._row(-math.inf, 0, [(counts[one], 1), (uses_one, -length)])
                    self._row(-math.inf, length, [(counts[other], 1), (uses_one, length)])

    def _define_durations(self) -> list[int]:
        durations = []
        for backward in (False, True):
            for slot, runs in enumerate(self._counts):
                fixed = sum(end.backward if backward else end.forward for end in self._problem.ends_in(slot))
                terms = [
                    (count, -(layer.backward_with(kind) if backward else layer.forward) / self._time_unit)
                    for counts, (layer, _) in zip(runs, self._problem.costs.runs, strict=True)
                    for kind, count in counts.items()
                ]
                durations.append(self._variable(0, math.inf))
                self._row(fixed / self._time_unit, fixed / self._time_unit, [(durations[-1], 1), *terms])
        return durations

    def _peaks(self) -> Iterable[tuple[float, _Terms]]:
        schedule = self._problem.schedule
        for stage, moments in enumerate(schedule.peaks):
            for held in moments:
                terms = [
                    (count, layer.memory_mb(kind, micro_batches))
                    for slot, micro_batches in zip(schedule.slots_of(stage), held, strict=True)
                    for counts, (layer, _) in zip(self._counts[slot], self._problem.costs.runs, strict=True)
                    for kind, count in counts.items()
                ]
                yield self._problem.fixed_mb(stage, held), terms

    def _variable(self, lowest: float, highest: float) -> int:
        self._highs.addVar(lowest, highest)
        return self._highs.getNumCol() - 1

    def _integer(self, lowest: int, highest: int) -> int:
        self._integers.append(self._variable(lowest, highest))
        return self._integers[-1]

    def _row(self, lowest: float, highest: float, terms: _Terms) -> None:
        variables, factors = zip(*terms, strict=True)
        self._highs.addRow(lowest, highest, len(variables), np.array(variables), np.array(factors, float))
