"""Solves a lasso on the few columns that matter, adding those that violate optimality."""

from dataclasses import replace
from math import inf

from logitfit.backends import Array
from logitfit.objective import Objective, Point
from logitfit.solvers import newton
from logitfit.solvers.result import Goal, Heirloom, Result, Stop, better_of

_FEWEST_COLUMNS = 100


def pulls(objective: Objective, point: Point) -> Array:
    """Return by how much each column's gradient exceeds what the penalty holds at zero."""
    xp, gradient = objective.backend.xp, point.gradient
    if objective.intercept:
        # What is left of the intercept's gradient says nothing about a column.
        by_intercept = gradient[:, -1:]
        gradient = objective.join(gradient[:, :-1] - by_intercept * objective.centre, by_intercept)
    rising, falling = objective.penalty.slopes(point.theta, gradient)
    return objective.coefficients(xp.max(-xp.minimum(rising, falling), axis=0))


def widen(objective: Objective, chosen: Array, theta: Array) -> Array:
    """Put the parameters of the chosen columns back among zeros."""
    backend, xp = objective.backend, objective.backend.xp
    chosen = objective.join(chosen[None, :], backend.full((1, 1), True, xp.bool))[0, :]
    places = xp.maximum(xp.cumulative_sum(xp.astype(chosen, xp.int64)) - 1, 0)
    return xp.where(chosen, xp.take(theta, places, axis=1), 0.0)


def minimise_on(
    objective: Objective, chosen: Array, point: Point, goal: Goal, guess: Array | None = None
) -> Result:
    """Minimise with every column outside a mask held at zero, as it is at `point`.

    The result's parameters are widened again, but its gradient is not.
    """
    xp = objective.backend.xp
    (columns,) = xp.nonzero(chosen)
    entries = objective.with_intercept_index(columns)
    theta, gradient = (xp.take(array, entries, axis=1) for array in (point.theta, point.gradient))
    narrow, guess = (
        objective.take_columns(columns),
        guess if guess is None else xp.take(guess, entries, axis=1),
    )
    result = newton.minimise(
        narrow, better_of(narrow, Point(theta, point.value, gradient, 0.0), guess), goal
    )
    result.point.theta = widen(objective, chosen, result.point.theta)
    if result.separating is not None:
        flags = xp.astype(result.separating, xp.float64)[None, :]
        flags = widen(objective, chosen, objective.join(flags, flags[:, :1]))
        result.separating = objective.coefficients(flags)[0, :] > 0
    result.heirloom = None
    return result


def minimise(
    objective: Objective, point: Point, goal: Goal, heirloom: Heirloom | None, guess: Array | None
) -> Result:
    """Minimise from an evaluated point. Each working set counts as one iteration."""
    backend, xp, n_columns = (
        objective.backend,
        objective.backend.xp,
        objective.source.layout.n_columns,
    )
    values: list[float] = []
    chosen = backend.full(n_columns, False, xp.bool)
    result: Result | None = None
    rough = True
    while True:
        pull = pulls(objective, point)
        kept = xp.any(objective.coefficients(point.theta) != 0, axis=0)
        # Once the sets are solved exactly they only grow, so that they cannot cycle.
        kept = kept if rough else kept | chosen
        n_kept, n_wanting = map(
            int, backend.read(backend.total(kept), backend.total((pull > 0) & ~kept))
        )
        if result is not None and not rough and not n_wanting:
            return replace(result, point=point, values=values)
        if len(values) >= goal.max_iter:
            return Result(point, Stop.MAX_ITER, values)
        # Columns that nearly violate optimality come too, since they often do after the solve.
        room = max(_FEWEST_COLUMNS, n_columns // 20, 2 * n_kept)
        size = n_kept + min(room, 2 * n_wanting + n_kept // 8 + 20)
        if size > 0.6 * n_columns or n_columns < 2 * _FEWEST_COLUMNS:
            result = newton.minimise(
                objective,
                better_of(objective, point, guess),
                replace(goal, max_iter=goal.max_iter - len(values)),
                heirloom,
            )
            return replace(result, values=values + result.values)
        rough = rough and n_wanting > room // 2 and len(values) < 30
        priority = xp.where(kept, inf, pull)
        chosen = priority >= xp.sort(priority, stable=False)[n_columns - size]
        inner = replace(goal, max_iter=Goal().max_iter)
        if rough:
            inner = replace(inner, rough=True, reduction=0.02)
        result = minimise_on(objective, chosen, point, inner, guess)
        point, guess = objective.evaluate(result.point.theta), None
        values.append(point.value)
        if goal.rough and not rough:
            return replace(result, point=point, values=values)
