"""Fits a sequence of penalties, each from the last answer."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from logitfit.backends import Array, to_numpy
from logitfit.fitting import Fit, Stop, exact
from logitfit.fitting.criteria import exact_criteria
from logitfit.fitting.problem import Problem
from logitfit.fitting.settings import HostArray
from logitfit.objective import Objective, Point
from logitfit.solvers import subset, working_set
from logitfit.solvers.result import Result, StoppingCriteria, WorkingSet

_log = logging.getLogger(__name__)

_DECADES = 4  # on each side of 1, as in scikit-learn's grid
_CRUSHING_C = 1e-100  # zeroes every penalised coefficient
_TO_ROUNDING = 1e-15  # of F
# The first C is this share below the one at which a coefficient enters, for rounding.
_FLOAT64_MARGIN, _FLOAT32_MARGIN = 1e-9, 1e-5
_SHORTEST_RUN, _LONGEST_RUN = 3, 8  # points that share a working set, and the pass that checks them
_RUN_SPAN = 1.35  # the factor by which C may rise in a run


def default_grid(count: int) -> HostArray:
    """Return values of C that do not depend on the data."""
    return np.logspace(-_DECADES, _DECADES, count)


def automatic_grid(
    problem: Problem, l1_ratio: float, count: int, span: float
) -> tuple[HostArray, Array | None]:
    """Return values of C from the largest that zeroes every penalised coefficient, up by `span`.

    Also return the optimum at the first, if it was found on the way.
    """
    if l1_ratio == 0:
        return default_grid(count), None  # a ridge zeroes nothing
    objective = replace(problem.objective, penalty=problem.penalty(_CRUSHING_C, 1.0))
    criteria = replace(exact_criteria(problem, objective), polish=_TO_ROUNDING, report=None)
    point = None if objective.penalty.any_free else exact.null_if_optimal(objective)
    point = point or exact.solve(objective, criteria, objective.null()).point
    unit = problem.penalty(1.0, l1_ratio)
    if unit.lasso is None:
        return default_grid(count), None
    # With no lasso term, a column's KKT violation is its gradient, where the bounds let it move.
    loose = replace(objective, penalty=replace(unit, lasso=0 * unit.lasso))
    violations = to_numpy(working_set.kkt_violation(loose, point))
    strengths = to_numpy(objective.coefficients(unit.lasso))
    largest = np.max(violations[strengths > 0] / strengths[strengths > 0], initial=0)
    if not largest > 0:
        return default_grid(count), None
    margin = _FLOAT64_MARGIN if problem.is_float64 else _FLOAT32_MARGIN
    return np.geomspace(1, span, count) / largest * (1 - margin), point.theta


@dataclass(frozen=True, slots=True)
class _Solved:
    C: float
    objective: Objective
    result: Result


class _Tracer:
    """Solves one C after another, and remembers the last two."""

    def __init__(self, problem: Problem, l1_ratio: float, start: Array | None) -> None:
        self.problem, self.l1_ratio, self.start = problem, l1_ratio, start
        self.history: list[_Solved] = []

    def note(self, solved: _Solved) -> None:
        # Only the newest result's Hessian and working set are of use, so the older ones are let go.
        older = [replace(s, result=replace(s.result, warm_start=None)) for s in self.history[-1:]]
        self.history = [*older, solved] if solved.result.stop is Stop.CONVERGED else []

    def _moved(self, last: _Solved, C: float) -> tuple[Objective, Point, StoppingCriteria]:
        penalty = self.problem.penalty(C, self.l1_ratio)
        objective, point = last.objective.with_penalty(penalty, last.result.point)
        criteria = exact_criteria(self.problem, objective)
        return objective, point, replace(criteria, on_path=True, kept=last.result.bound.kept)

    def solve(self, C: float) -> _Solved:
        if self.history:
            objective, point, criteria = self._moved(self.history[-1], C)
            earlier, guess = self.history[-1].result.warm_start, _extrapolate(self.history, C)
            return _Solved(C, objective, exact.descend(objective, point, criteria, earlier, guess))
        objective = replace(self.problem.objective, penalty=self.problem.penalty(C, self.l1_ratio))
        start, self.start = self.start, None
        return _Solved(
            C, objective, exact.solve(objective, exact_criteria(self.problem, objective), start)
        )

    def solve_run(self, Cs: list[float]) -> list[_Solved]:
        """Solve the next few on one working set, and check them on all columns in one pass.

        Return those before the first that fails, which may be none.
        """
        last = self.history[-1] if self.history else None
        if last is None or not isinstance(last.result.warm_start, WorkingSet):
            return []
        Cs = [C for C in Cs if C < _RUN_SPAN * last.C]
        if len(Cs) < _SHORTEST_RUN:
            return []
        chosen: object = working_set.for_run(*self._moved(last, Cs[-1]), last.result)
        run = list(self.history)
        for C in Cs:
            if not isinstance(chosen, WorkingSet) or run[-1].result.stop is not Stop.CONVERGED:
                break
            objective, point, criteria = self._moved(run[-1], C)
            result = subset.minimise(objective, chosen, point, criteria, _extrapolate(run, C))
            run.append(_Solved(C, objective, result))
            chosen = result.warm_start
        return self._checked(run[len(self.history) :]) if chosen else []

    def _checked(self, run: list[_Solved]) -> list[_Solved]:
        thetas, penalties = [s.result.point.theta for s in run], [s.objective.penalty for s in run]
        accepted = []
        for solved, point in zip(
            run, self.problem.objective.evaluate_each(thetas, penalties), strict=True
        ):
            criteria = exact_criteria(self.problem, solved.objective)
            result = subset.confirmed(solved.objective, solved.result, point, criteria)
            if result is None or result.stop is not Stop.CONVERGED:
                break
            if solved.objective.backend.xp.any(working_set.screened(solved.objective, result) > 0):
                break
            accepted.append(replace(solved, result=result))
        _log.debug(
            "route: a run of %d points on one working set, %d accepted", len(run), len(accepted)
        )
        return accepted


def trace(
    problem: Problem, Cs: HostArray, l1_ratio: float, start: Array | None = None
) -> Iterator[tuple[int, Fit]]:
    """Yield each C's place and its fit, from the strongest penalty to the weakest."""
    tracer, places = _Tracer(problem, l1_ratio, start), np.argsort(Cs, kind="stable").tolist()
    while places:
        left = Cs[places[:_LONGEST_RUN]].tolist()
        for solved in tracer.solve_run(left) or [tracer.solve(left[0])]:
            tracer.note(solved)
            result = problem.with_bound(solved.result, solved.objective)
            yield places.pop(0), problem.fit_of(result, solved.objective)


def _extrapolate(history: list[_Solved], C: float) -> Array | None:
    """Guess the next optimum by continuing the path as a straight line in log C."""
    if len(history) < 2 or np.inf == C or history[-2].C == history[-1].C:
        return None
    older, last = history[-2:]
    reach = min(1.0, float(np.log(C / last.C) / np.log(last.C / older.C)))
    theta = last.result.point.theta
    return theta + reach * (theta - older.result.point.theta)
