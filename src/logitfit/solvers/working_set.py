"""Solves a lasso on the few columns that matter, adding those that violate optimality."""

from dataclasses import replace
from math import inf

from logitfit.backends import Array
from logitfit.objective import Objective, Point
from logitfit.objective.joint import Joint
from logitfit.solvers import newton
from logitfit.solvers.ladder import first_rung
from logitfit.solvers.result import Goal, Heirloom, Result, Stop, WorkingSet, better_of

_FEWEST_COLUMNS = 100
_MOST_ROUGH_SETS = 30


def pulls(objective: Objective, point: Point) -> Array:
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
    rung = first_rung(objective)
    return rung.kind is Joint and rung.build + rung.step < 6 * objective.pass_seconds()


def _widen(objective: Objective, chosen: Array, theta: Array) -> Array:
    """Put the parameters of the chosen columns back among zeros."""
    backend, xp = objective.backend, objective.backend.xp
    chosen = objective.join(chosen[None, :], backend.full((1, 1), True, xp.bool))[0, :]
    places = xp.maximum(xp.cumulative_sum(xp.astype(chosen, xp.int64)) - 1, 0)
    return xp.where(chosen, xp.take(theta, places, axis=1), 0.0)


def _choose(objective: Objective, kept: Array, pull: Array, size: int) -> WorkingSet:
    xp = objective.backend.xp
    priority = xp.where(kept, inf, pull)
    chosen = priority >= xp.sort(priority, stable=False)[priority.shape[0] - size]
    (columns,) = xp.nonzero(chosen)
    return WorkingSet(
        chosen, objective.with_intercept_index(columns), objective.take_columns(columns)
    )


def _minimise_on(
    objective: Objective, subset: WorkingSet, point: Point, goal: Goal, guess: Array | None
) -> Result:
    """Minimise with every column outside a working set held at zero, as it is at `point`."""
    xp, entries = objective.backend.xp, subset.entries
    narrow = replace(subset.objective, penalty=objective.penalty.take(entries))
    theta, gradient = (xp.take(array, entries, axis=1) for array in (point.theta, point.gradient))
    guess = None if guess is None else xp.take(guess, entries, axis=1)
    start = better_of(narrow, Point(theta, point.value, gradient, 0.0), guess)
    result = newton.minimise(narrow, start, goal, subset.heirloom)
    assert not isinstance(result.heirloom, WorkingSet)
    separating = result.separating
    if separating is not None:
        flags = xp.astype(separating, xp.float64)[None, :]
        flags = _widen(objective, subset.chosen, objective.join(flags, flags[:, :1]))
        separating = objective.coefficients(flags)[0, :] > 0
    point = objective.evaluate(_widen(objective, subset.chosen, result.point.theta))
    subset = replace(subset, heirloom=result.heirloom)
    return Result(point, result.stop, [point.value], result.gap, separating, subset)


def minimise(
    objective: Objective,
    point: Point,
    goal: Goal,
    earlier: Heirloom | WorkingSet | None,
    guess: Array | None,
) -> Result:
    """Minimise from an evaluated point. Each working set counts as one iteration."""
    backend = objective.backend
    xp = objective.backend.xp
    n_columns = objective.source.layout.n_columns
    values: list[float] = []
    result: Result | None = None
    rough = True
    while True:
        pull, subset = pulls(objective, point), earlier if isinstance(earlier, WorkingSet) else None
        kept = xp.any(objective.coefficients(point.theta) != 0, axis=0)
        inside = kept if subset is None else subset.chosen
        # Once the sets are solved exactly they only grow, so that they cannot cycle.
        kept = kept if rough else inside
        counts = (backend.total(mask) for mask in (kept, (pull > 0) & ~kept, (pull > 0) & ~inside))
        n_kept, n_wanting, n_outside = map(int, backend.read(*counts))
        if result is not None and not rough and (goal.rough or not n_wanting):
            return replace(result, values=values)
        if goal.is_spent(len(values), point.value):
            return Result(point, Stop.MAX_ITER, values)
        # Columns that nearly violate optimality come too, since they often do after the solve.
        room = max(_FEWEST_COLUMNS, n_columns // 20, 2 * n_kept)
        size = n_kept + min(room, 2 * n_wanting + n_kept // 3 + 30)
        if size > 0.6 * n_columns or _cheap_on_all_columns(objective):
            heirloom = None if isinstance(earlier, WorkingSet) else earlier
            point = better_of(objective, point, guess)
            return newton.minimise(objective, point, goal.after(values), heirloom).after(values)
        rough = rough and n_wanting > room // 2 and len(values) < _MOST_ROUGH_SETS
        if subset is None or n_outside:
            subset = earlier = result = None  # so that the old copy of columns can go first
            subset = _choose(objective, kept, pull, size)
        inner = replace(goal, max_iter=Goal().max_iter)
        result = _minimise_on(
            objective,
            subset,
            point,
            replace(inner, rough=True, reduction=0.02) if rough else inner,
            guess,
        )
        point, earlier, guess = result.point, result.heirloom, None
        values += result.values
