"""The default solver's plan: find a good start cheaply, then minimise to the guaranteed gap."""

import logging
from dataclasses import replace
from functools import partial
from math import inf, isfinite

from logitfit.backends import Array
from logitfit.fitting import continuation, row_space
from logitfit.fitting.warm_up import warm_up
from logitfit.hessian.policy import WarmStart
from logitfit.objective import Objective, Point
from logitfit.objective.packed import Packed, packed_if_small
from logitfit.solvers import newton, plain_newton, working_set
from logitfit.solvers.result import (
    Result,
    StoppingCriteria,
    WorkingSet,
    better_of,
    first_point,
)

_log = logging.getLogger(__name__)

# A wide problem moves to its row space at once if that costs no more passes than this.
_FEW_PASSES = 25
# The intercept's gradient over the root of F is roughly its error in standard errors. Below these,
# it is put down to rounding. They were chosen by trial.
_NULL_SLOPE_FLOAT32, _NULL_SLOPE_FLOAT64 = 1e-4, 1e-9
_TO_ROUNDING = StoppingCriteria(polish=1e-15)  # a few of float64's roundings of F


def _null_value(objective: Objective) -> float:
    """Return F with no coefficients and no offset: the entropy of the labels."""
    backend, totals = objective.backend, objective.class_totals
    return backend.read(-backend.dot(totals, backend.xp.log(totals / backend.total(totals))))[0]


def null_if_optimal(objective: Objective) -> Point | None:
    """Return the null model, unless an offset makes another intercept better."""
    point, backend = first_point(objective, objective.null()), objective.backend
    (slope,) = backend.read(backend.xp.max(backend.xp.abs(point.gradient[:, -1])))
    precision = _NULL_SLOPE_FLOAT64 if objective.source.is_float64 else _NULL_SLOPE_FLOAT32
    return point if not objective.intercept or slope < precision * point.value**0.5 else None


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
    return newton.minimise(narrow, narrow.evaluate(narrow.null()), _TO_ROUNDING).point.value


def _no_worse_than_null(objective: Objective, theta: Array) -> Point:
    """Evaluate a start. A misleading sample or an unrelated model gives way to the null model."""
    point = objective.evaluate(theta)
    if isfinite(point.slope) and point.value <= _null_value(objective):
        return point
    _log.debug("route: the start is no better than the null model")
    null = first_point(objective, objective.null())
    return point if isfinite(point.slope) and point.value < null.value else null


def _by_row_space(objective: Objective, point: Point, criteria: StoppingCriteria) -> Result:
    values: list[float] = []
    _log.debug("route: the row space, of %d rows", objective.source.layout.n_rows)
    if among_rows := row_space.solve_among_rows(objective, criteria, solve):
        found = objective.evaluate(among_rows[0])
        if found.value < point.value:
            values = [value for value in among_rows[1][:-1] if value < point.value]
            point = found
    else:
        _log.debug("route: back from the row space, as the rows' products are unusable")
    # The answer is checked on the data itself, and corrected if rounding has spoilt it.
    rest = replace(criteria, max_iter=max(1, criteria.max_iter - len(values)))
    return newton.minimise(replace(objective, concentrated=False), point, rest).after(values)


def descend(
    objective: Objective,
    point: Point,
    criteria: StoppingCriteria,
    earlier: WarmStart | WorkingSet | None = None,
    guess: Array | None = None,
) -> Result:
    """Minimise from an evaluated point, or from a guess if that proves better."""
    if not objective.penalty.smooth:
        return working_set.minimise(objective, point, criteria, earlier, guess)
    objective = packed_if_small(objective)
    point = better_of(objective, point, guess)
    if isinstance(objective, Packed):
        return plain_newton.minimise(objective, point, criteria)
    warm_start = earlier if isinstance(earlier, WarmStart) else None
    passes = row_space.cost_in_passes(objective)
    if passes >= criteria.max_iter:
        return newton.minimise(objective, point, criteria, warm_start)
    if passes <= _FEW_PASSES:
        return _by_row_space(objective, point, criteria)
    _log.debug("route: up to %d ordinary steps before the row space", passes)
    # Ordinary steps get as long as the change of basis would take, and often need less.
    first = newton.minimise(objective, point, replace(criteria, max_iter=int(passes)), warm_start)
    return first.or_else(partial(_by_row_space, objective), criteria)


def _solve_from(
    objective: Objective,
    criteria: StoppingCriteria,
    start: Array | None,
    warm_start: WarmStart | None,
) -> Result:
    if objective.penalty.smooth:  # a lasso is packed once its columns are chosen
        objective = packed_if_small(objective)
    if start is None:
        null = first_point(objective, objective.null())
        return continuation.from_null(objective, null, criteria, descend)
    point = _no_worse_than_null(objective, start)
    return descend(objective, point, criteria, warm_start if point.theta is start else None)


def solve(objective: Objective, criteria: StoppingCriteria, start: Array | None = None) -> Result:
    """Minimise from `start`, or else from a sample's optimum or the null model."""
    start, warm_start = warm_up(objective, _solve_from) if start is None else (start, None)
    return _solve_from(objective, criteria, start, warm_start)
