"""Solves a lasso on the few columns that matter, adding those that violate optimality."""

import logging
from dataclasses import replace
from math import inf

from logitfit.backends import Array, Backend
from logitfit.data.sampling import thinned
from logitfit.hessian.options import first_option
from logitfit.hessian.policy import WarmStart
from logitfit.objective import Objective, Point
from logitfit.solvers import duality, plain_newton, subset
from logitfit.solvers.result import Result, Stop, StoppingCriteria, WorkingSet, better_of

_log = logging.getLogger(__name__)

# These only tune speed.
_FEWEST_COLUMNS, _FIRST_SHARE = (
    100,
    20,
)  # a set may grow by that many, or by one in this many of all
# Beside those that want to enter, it takes one near violator for so many columns that it keeps,
_MARGIN, _RUN_MARGIN = 3, 8  # for one solve and for a run along a path,
_SPARE_COLUMNS = 30  # and this many more.
_CHEAP_PASSES = 6  # a Newton step on all columns that takes no more than this needs no set
_ROUGH_REDUCTION = 0.02  # of the gap, on a set that is far from having all that want to enter
_MOST_ROUGH_SETS = 30
_LARGEST_SHARE = 0.6  # of the columns


def kkt_violation(objective: Objective, point: Point) -> Array:
    """Return by how much each column's gradient exceeds what the penalty holds at zero."""
    xp, gradient = objective.backend.xp, point.gradient
    if objective.intercept:
        # What is left of the intercept's gradient says nothing about a column.
        by_intercept = gradient[:, -1:]
        gradient = objective.join(gradient[:, :-1] - by_intercept * objective.centre, by_intercept)
    rising, falling = objective.penalty.slopes(point.theta, gradient)
    return objective.coefficients(xp.max(-xp.minimum(rising, falling), axis=0))


def _cheap_on_all_columns(objective: Objective) -> bool:
    """Say whether a step's time goes on reading the rows, which fewer columns would not spare."""
    if objective.source.layout.n_columns < 2 * _FEWEST_COLUMNS:
        return True
    option = first_option(objective)
    return option.is_full and option.build + option.step < _CHEAP_PASSES * objective.pass_seconds()


def _size(n_columns: int, n_kept: int, n_wanting: int) -> tuple[int, bool]:
    """Return the size of the next set, and whether it is far from having all that want to enter."""
    room = max(_FEWEST_COLUMNS, n_columns // _FIRST_SHARE, 2 * n_kept)
    # Columns that nearly violate optimality come too, since they often do after the solve.
    return n_kept + min(
        room, 2 * n_wanting + n_kept // _MARGIN + _SPARE_COLUMNS
    ), n_wanting > room // 2


def _non_zero(objective: Objective, point: Point) -> Array:
    return objective.backend.xp.any(objective.coefficients(point.theta) != 0, axis=0)


def _counts(backend: Backend, violation: Array, kept: Array, inside: Array) -> list[int]:
    """Count the columns that are kept, the others that want to enter, and those not inside yet."""
    masks = kept, (violation > 0) & ~kept, (violation > 0) & ~inside
    return [int(count) for count in backend.read(*map(backend.total, masks))]


def screened(objective: Objective, result: Result) -> Array:
    """Return by how much each column outside a result's set may violate the KKT conditions.

    Where that is nowhere positive, the result's bound holds for all columns: its proof changes a
    column's gradient by at most its reach times the column's length. This is gap-safe screening.
    """
    assert isinstance(result.warm_start, WorkingSet)
    backend, xp, point = objective.backend, objective.backend.xp, result.point
    if not result.bound.gap < inf:
        return xp.where(result.warm_start.chosen, 0.0, kkt_violation(objective, point))
    # Only rows that lie together in memory are sure to come in the order that the proof saw.
    stride = result.bound.stride if objective.source.whole() else 1
    lengths = thinned(objective.source, stride).column_lengths(backend)
    if objective.anchor is not None:
        lengths = lengths + xp.abs(objective.anchor) * objective.source.layout.n_rows**0.5
    error = (result.bound.reach + duality.gradient_error(objective) * stride**0.5) * lengths
    error = objective.join(error, backend.full(1, 0))
    violation = duality.violations(objective.penalty, point.theta, point.gradient, error)
    return xp.where(
        result.warm_start.chosen, 0.0, objective.coefficients(xp.max(violation, axis=0))
    )


class _Lookout:
    """Says whether no column outside a set wants to enter, at a point of the set's own."""

    point: Point  # on all columns

    def __init__(self, objective: Objective, current: WorkingSet) -> None:
        self.objective, self.entries, self.chosen = objective, current.entries, current.chosen

    def __call__(self, inner: Point) -> bool:
        objective = self.objective
        self.point = objective.evaluate(objective.widen(inner.theta, self.entries))
        return not objective.backend.xp.any(
            (kkt_violation(objective, self.point) > 0) & ~self.chosen
        )


def minimise(
    objective: Objective,
    point: Point,
    criteria: StoppingCriteria,
    earlier: WarmStart | WorkingSet | None,
    guess: Array | None,
) -> Result:
    """Minimise from an evaluated point. Each working set counts as one iteration."""
    backend, xp, n_columns = (
        objective.backend,
        objective.backend.xp,
        objective.source.layout.n_columns,
    )
    values: list[float] = []
    start = earlier if isinstance(earlier, WarmStart) else None
    current = earlier if isinstance(earlier, WorkingSet) else None
    rough, rounded = True, subset.may_round(objective, point, criteria, current)
    doubtful = None  # how far columns outside the set may violate optimality, by the last proof
    while True:
        violation, kept = kkt_violation(objective, point), _non_zero(objective, point)
        violation = violation if doubtful is None else xp.where(doubtful > 0, doubtful, violation)
        inside = kept if current is None else current.chosen
        # Once the sets are solved exactly they only grow, so that they cannot cycle.
        kept = kept if rough else inside
        n_kept, n_wanting, n_outside = _counts(backend, violation, kept, inside)
        if criteria.is_spent(len(values), point.value):
            return Result(point, Stop.MAX_ITER, values)
        size, far = _size(n_columns, n_kept, n_wanting)
        if size > _LARGEST_SHARE * n_columns or _cheap_on_all_columns(objective):
            _log.debug("route: a lasso on all %d columns", n_columns)
            point = better_of(objective, point, guess)
            return plain_newton.minimise(objective, point, criteria.after(values), start).after(
                values
            )
        rough = rough and far and len(values) < _MOST_ROUGH_SETS
        if current is None or n_outside or (current.rounded and not rounded):
            current = result = None  # so that the old copy of columns can go first
            current = subset.choose(
                objective, xp.where(kept, inf, violation), size, rounded=rounded
            )
        inner = replace(criteria, rough=True, reduction=_ROUGH_REDUCTION) if rough else criteria
        lookout = _Lookout(objective, current)
        result = subset.minimise(
            objective, current, point, replace(inner, still_wanted=lookout), guess
        )
        interrupted = result.stop is Stop.INTERRUPTED
        true = lookout.point if interrupted else objective.evaluate(result.point.theta)
        if (result := subset.confirmed(objective, result, true, criteria)) is None:
            point, rounded = true if true.value < point.value else point, False
            continue
        assert isinstance(result.warm_start, WorkingSet)
        point, current, start, guess = result.point, result.warm_start, None, None
        values += result.values
        if rough or interrupted:
            continue
        if criteria.rough or not xp.any((doubtful := screened(objective, result)) > 0):
            return replace(result, values=values)


def for_run(
    objective: Objective, point: Point, criteria: StoppingCriteria, last: Result
) -> WorkingSet | None:
    """Return a set that should serve until the penalty has weakened to this objective's."""
    backend, n_columns = objective.backend, objective.source.layout.n_columns
    current = last.warm_start
    assert isinstance(current, WorkingSet)
    violation, kept = kkt_violation(objective, point), _non_zero(objective, point)
    if last.bound.gap < inf:  # a long column may be far from entering, and still fail screening
        violation = violation + last.bound.reach * objective.source.column_lengths(backend)
    n_kept, n_wanting, n_outside = _counts(backend, violation, kept, current.chosen)
    rounded = subset.may_round(objective, point, criteria, current)
    if not n_outside and (rounded or not current.rounded):
        return current
    size = n_kept + n_wanting + n_kept // _RUN_MARGIN + _SPARE_COLUMNS
    if size > _LARGEST_SHARE * n_columns:
        return None
    return subset.choose(objective, backend.xp.where(kept, inf, violation), size, rounded=rounded)
