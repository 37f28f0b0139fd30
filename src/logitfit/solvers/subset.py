"""A lasso on some of its columns, with the other coefficients held at zero."""

import logging
from dataclasses import replace
from math import inf

from logitfit.backends import Array
from logitfit.objective import Objective, Point
from logitfit.objective.packed import is_small
from logitfit.solvers import plain_newton
from logitfit.solvers.result import Result, Stop, StoppingCriteria, WorkingSet, better_of

_log = logging.getLogger(__name__)

# The most by which rounding the columns may change F, as a share of the gap, and a column's
# gradient, as a share of its lasso term.
_VALUE_ERROR, _GRADIENT_ERROR = 0.2, 1e-4
_FINEST_GAP = 5e-7  # of F, that is still clear of float32's rounding of it


def may_round(
    objective: Objective, point: Point, criteria: StoppingCriteria, last: WorkingSet | None
) -> bool:
    """Say whether a float32 copy of dense columns, which is read twice as fast, should do."""
    source = objective.source
    if not source.is_float64 or source.layout.is_sparse or objective.penalty.any_free:
        return False
    loose = criteria.polish == inf and criteria.gap(point.value) > _FINEST_GAP * point.value
    return loose and (last is None or last.may_round)


def choose(objective: Objective, priority: Array, size: int, *, rounded: bool) -> WorkingSet:
    """Copy the columns of the highest priority."""
    xp = objective.backend.xp
    chosen = priority >= xp.sort(priority, stable=False)[priority.shape[0] - size]
    (columns,) = xp.nonzero(chosen)
    source = objective.source
    in_float32 = rounded and not is_small(objective, columns.shape[0])
    source = source.astype(source.backend.xp.float32) if in_float32 else source
    _log.debug("route: a working set of %d columns%s", size, " in float32" * in_float32)
    narrow = replace(objective, source=source).take_columns(columns)
    return WorkingSet(chosen, objective.with_intercept_index(columns), narrow, in_float32, rounded)


def minimise(
    objective: Objective,
    subset: WorkingSet,
    point: Point,
    criteria: StoppingCriteria,
    guess: Array | None,
) -> Result:
    """Minimise, as one iteration. The answer's gradient is known only within the set."""
    xp, entries = objective.backend.xp, subset.entries
    narrow = replace(subset.objective, penalty=objective.penalty.take(entries))
    theta, gradient = (xp.take(array, entries, axis=1) for array in (point.theta, point.gradient))
    guess = None if guess is None else xp.take(guess, entries, axis=1)
    start = better_of(narrow, Point(theta, point.value, gradient, 0.0), guess)
    try:
        result = plain_newton.minimise(
            narrow,
            start,
            replace(criteria, max_iter=StoppingCriteria().max_iter),
            subset.warm_start,
        )
    except OverflowError:
        if not subset.rounded:
            raise
        return Result(point, Stop.STALLED, warm_start=subset)
    assert not isinstance(result.warm_start, WorkingSet)
    separating, found = result.separating, result.point
    if separating is not None:
        flags = xp.astype(separating, xp.float64)[None, :]
        flags = objective.widen(objective.join(flags, flags[:, :1]), entries)
        separating = objective.coefficients(flags)[0, :] > 0
    theta, gradient = (objective.widen(v, entries) for v in (found.theta, found.gradient))
    point, subset = (
        Point(theta, found.value, gradient, 0.0),
        replace(subset, warm_start=result.warm_start),
    )
    return Result(point, result.stop, [found.value], result.bound, separating, subset)


def confirmed(
    objective: Objective, result: Result, true: Point, criteria: StoppingCriteria
) -> Result | None:
    """Return a result with its point as evaluated on all columns, unless rounding has misled it."""
    backend, subset, lasso = objective.backend, result.warm_start, objective.penalty.lasso
    assert isinstance(subset, WorkingSet)
    if subset.rounded:
        errors = backend.xp.abs(true.gradient - result.point.gradient) / lasso
        errors = backend.xp.where(subset.chosen, objective.coefficients(errors), 0.0)
        close = abs(true.value - result.point.value) < _VALUE_ERROR * criteria.gap(true.value)
        close = close and backend.read(backend.xp.max(errors))[0] < _GRADIENT_ERROR
        # A proof in float32 allows for the copy's rounding too. One in float64 does not.
        covered = not (result.bound.gap < inf and result.bound.in_float64)
        if not (close and covered) or result.stop is Stop.STALLED:
            _log.debug("route: the float32 copy is rejected")
            return None
    return replace(result, point=true, values=[true.value])
