"""The default solver's plan: find a good start cheaply, then minimise to the promised gap."""

from dataclasses import replace
from functools import partial
from math import inf, isfinite

from logitfit.backends import Array
from logitfit.fitting import continuation, row_space
from logitfit.fitting.warm_up import warm_up
from logitfit.objective import Objective, Point
from logitfit.objective.packed import Packed, packed_if_small
from logitfit.solvers import newton, plain_newton, working_set
from logitfit.solvers.result import (
    Goal,
    Heirloom,
    Result,
    WorkingSet,
    better_of,
    first_point,
)

# A wide problem moves to its row space at once if that costs no more passes than this.
_FEW_PASSES = 25


def _null_value(objective: Objective) -> float:
    """Return F with no coefficients and no offset: the entropy of the labels."""
    backend, totals = objective.backend, objective.class_totals
    return backend.read(-backend.dot(totals, backend.xp.log(totals / backend.total(totals))))[0]


def null_if_optimal(objective: Objective) -> Point | None:
    """Return the null model, unless an offset makes another intercept better."""
    point, backend = first_point(objective, objective.null()), objective.backend
    (pull,) = backend.read(backend.xp.max(backend.xp.abs(point.gradient[:, -1])))
    precision = 1e-9 if objective.source.is_float64 else 1e-4
    return point if not objective.intercept or pull < precision * point.value**0.5 else None


def least_without_features(objective: Objective) -> float:
    """Return the least loss with every coefficient at zero, and the offset in place."""
    backend, xp = objective.backend, objective.backend.xp
    if point := null_if_optimal(objective):
        return point.value
    zero = backend.full(1, 0)
    narrow = objective.take_columns(xp.astype(zero, xp.int64))
    held = objective.join(zero, zero + inf)
    narrow.penalty = replace(
        narrow.penalty, lasso=0 * narrow.penalty.ridge, bounds=(-held, held), any_free=False
    )
    return newton.minimise(narrow, narrow.evaluate(narrow.null()), Goal(polish=1e-15)).point.value


def _no_worse_than_null(objective: Objective, theta: Array) -> Point:
    """Evaluate a start. A misleading sample or an unrelated model gives way to the null model."""
    point = objective.evaluate(theta)
    if isfinite(point.slope) and point.value <= _null_value(objective):
        return point
    null = first_point(objective, objective.null())
    return point if isfinite(point.slope) and point.value < null.value else null


def _by_row_space(objective: Objective, point: Point, goal: Goal) -> Result:
    values: list[float] = []
    if among_rows := row_space.solve_among_rows(objective, goal, solve):
        found = objective.evaluate(among_rows[0])
        if found.value < point.value:
            values = [value for value in among_rows[1][:-1] if value < point.value]
            point = found
    # The answer is checked on the data itself, and mended if rounding has spoilt it.
    rest = replace(goal, max_iter=max(1, goal.max_iter - len(values)))
    return newton.minimise(replace(objective, concentrated=False), point, rest).after(values)


def descend(
    objective: Objective,
    point: Point,
    goal: Goal,
    earlier: Heirloom | WorkingSet | None = None,
    guess: Array | None = None,
) -> Result:
    """Minimise from an evaluated point, or from a guess if that proves better."""
    if not objective.penalty.smooth:
        return working_set.minimise(objective, point, goal, earlier, guess)
    objective = packed_if_small(objective)
    point = better_of(objective, point, guess)
    if isinstance(objective, Packed):
        return plain_newton.minimise(objective, point, goal)
    heirloom = earlier if isinstance(earlier, Heirloom) else None
    passes = row_space.cost_in_passes(objective)
    if passes >= goal.max_iter:
        return newton.minimise(objective, point, goal, heirloom)
    if passes <= _FEW_PASSES:
        return _by_row_space(objective, point, goal)
    # Ordinary steps get as long as the change of basis would take, and often need less.
    first = newton.minimise(objective, point, replace(goal, max_iter=int(passes)), heirloom)
    return first.or_else(partial(_by_row_space, objective), goal)


def _solve_from(
    objective: Objective, goal: Goal, start: Array | None, heirloom: Heirloom | None
) -> Result:
    if objective.penalty.smooth:  # a lasso is packed once its columns are chosen
        objective = packed_if_small(objective)
    if start is None:
        null = first_point(objective, objective.null())
        return continuation.from_null(objective, null, goal, descend)
    point = _no_worse_than_null(objective, start)
    return descend(objective, point, goal, heirloom if point.theta is start else None)


def solve(objective: Objective, goal: Goal, start: Array | None = None) -> Result:
    """Minimise from `start`, or else from a sample's optimum or the null model."""
    start, heirloom = warm_up(objective, _solve_from) if start is None else (start, None)
    return _solve_from(objective, goal, start, heirloom)
