"""Fits a sequence of penalties, each from the last answer."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from logitfit.backends import Array, to_numpy
from logitfit.fitting import Fit, Stop, exact
from logitfit.fitting.goals import exact_goal
from logitfit.fitting.problem import Problem
from logitfit.fitting.settings import HostArray
from logitfit.solvers import working_set
from logitfit.solvers.result import Result

_CRUSHING_C = 1e-100


def default_grid(count: int) -> HostArray:
    """Return values of C that do not depend on the data."""
    return np.logspace(-4, 4, count)


def automatic_grid(
    problem: Problem, l1_ratio: float, count: int, span: float
) -> tuple[HostArray, Array | None]:
    """Return values of C from the largest that zeroes every penalised coefficient, up by `span`.

    Also return the optimum at the first, if it was found on the way.
    """
    if l1_ratio == 0:
        return default_grid(count), None  # a ridge zeroes nothing
    objective = replace(problem.objective, penalty=problem.penalty(_CRUSHING_C, 1.0))
    goal = replace(exact_goal(problem, objective), polish=1e-15, report=None)
    point = None if objective.penalty.any_free else exact.null_if_optimal(objective)
    point = point or exact.solve(objective, goal, objective.null()).point
    unit = problem.penalty(1.0, l1_ratio)
    if unit.lasso is None:
        return default_grid(count), None
    # With no lasso term to hold it, a column's pull is its gradient, where the bounds let it move.
    loose = replace(objective, penalty=replace(unit, lasso=0 * unit.lasso))
    pulls = to_numpy(working_set.pulls(loose, point))
    strengths = to_numpy(objective.coefficients(unit.lasso))
    steepest = np.max(pulls[strengths > 0] / strengths[strengths > 0], initial=0)
    if not steepest > 0:
        return default_grid(count), None
    margin = 1e-9 if problem.is_float64 else 1e-5  # for the rounding of the gradient
    return np.geomspace(1, span, count) / steepest * (1 - margin), point.theta


def trace(
    problem: Problem, Cs: HostArray, l1_ratio: float, start: Array | None = None
) -> Iterator[tuple[int, Fit]]:
    """Yield each C's place and its fit, from the strongest penalty to the weakest."""
    objective = problem.objective
    history: list[tuple[float, Result]] = []
    for place in np.argsort(Cs, kind="stable").tolist():
        C = float(Cs[place])
        penalty = problem.penalty(C, l1_ratio)
        if history:
            last = history[-1][1]
            objective, point = objective.with_penalty(penalty, last.point)
            goal = exact_goal(problem, objective)
            result = exact.descend(objective, point, goal, last.heirloom, _extrapolate(history, C))
        else:
            objective = replace(objective, penalty=penalty)
            result, start = exact.solve(objective, exact_goal(problem, objective), start), None
        # Only the newest result's Hessian and working set are of use, so the older ones are let go.
        older = [(at, replace(earlier, heirloom=None)) for at, earlier in history[-1:]]
        history = [*older, (C, result)] if result.stop is Stop.CONVERGED else []
        yield place, problem.fit_of(result, objective)


def _extrapolate(history: list[tuple[float, Result]], C: float) -> Array | None:
    """Guess the next optimum by continuing the path as a straight line in log C."""
    if len(history) < 2 or np.inf == C or history[0][0] == history[1][0]:
        return None
    (older_C, older), (last_C, last) = history
    reach = min(1.0, float(np.log(C / last_C) / np.log(last_C / older_C)))
    return last.point.theta + reach * (last.point.theta - older.point.theta)
