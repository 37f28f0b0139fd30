"""Solves a lasso on the few columns that matter, adding those that violate optimality."""

from dataclasses import replace
from math import inf

from logitfit.backends import Array, Backend
from logitfit.objective import Objective, Point
from logitfit.objective.joint import Joint
from logitfit.solvers import plain_newton, subset
from logitfit.solvers.ladder import first_rung
from logitfit.solvers.result import Goal, Heirloom, Result, Stop, WorkingSet, better_of

_FEWEST_COLUMNS = 100
_MOST_ROUGH_SETS = 30
_LARGEST_SHARE = 0.6  # of the columns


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


def _size(n_columns: int, n_kept: int, n_wanting: int) -> tuple[int, bool]:
    """Return the size of the next set, and whether it is far from having all that want to enter."""
    room = max(_FEWEST_COLUMNS, n_columns // 20, 2 * n_kept)
    # Columns that nearly violate optimality come too, since they often do after the solve.
    return n_kept + min(room, 2 * n_wanting + n_kept // 3 + 30), n_wanting > room // 2


def _non_zero(objective: Objective, point: Point) -> Array:
    return objective.backend.xp.any(objective.coefficients(point.theta) != 0, axis=0)


def _counts(backend: Backend, pull: Array, kept: Array, inside: Array) -> list[int]:
    """Count the columns that are kept, the others that want to enter, and those not inside yet."""
    masks = kept, (pull > 0) & ~kept, (pull > 0) & ~inside
    return [int(count) for count in backend.read(*map(backend.total, masks))]


def minimise(
    objective: Objective,
    point: Point,
    goal: Goal,
    earlier: Heirloom | WorkingSet | None,
    guess: Array | None,
) -> Result:
    """Minimise from an evaluated point. Each working set counts as one iteration."""
    backend, n_columns = objective.backend, objective.source.layout.n_columns
    values: list[float] = []
    result: Result | None = None
    heirloom = earlier if isinstance(earlier, Heirloom) else None
    current = earlier if isinstance(earlier, WorkingSet) else None
    rough, rounded = True, subset.may_round(objective, point, goal, current)
    while True:
        pull, kept = pulls(objective, point), _non_zero(objective, point)
        inside = kept if current is None else current.chosen
        # Once the sets are solved exactly they only grow, so that they cannot cycle.
        kept = kept if rough else inside
        n_kept, n_wanting, n_outside = _counts(backend, pull, kept, inside)
        if result is not None and not rough and (goal.rough or not n_wanting):
            return replace(result, values=values)
        if goal.is_spent(len(values), point.value):
            return Result(point, Stop.MAX_ITER, values)
        size, far = _size(n_columns, n_kept, n_wanting)
        if size > _LARGEST_SHARE * n_columns or _cheap_on_all_columns(objective):
            point = better_of(objective, point, guess)
            result = plain_newton.minimise(objective, point, goal.after(values), heirloom)
            return result.after(values)
        rough = rough and far and len(values) < _MOST_ROUGH_SETS
        if current is None or n_outside or current.rounded != rounded:
            current = result = None  # so that the old copy of columns can go first
            current = subset.choose(
                objective, backend.xp.where(kept, inf, pull), size, rounded=rounded
            )
        inner = replace(goal, rough=True, reduction=0.02) if rough else goal
        result = subset.minimise(objective, current, point, inner, guess)
        result = subset.confirmed(objective, result, objective.evaluate(result.point.theta), goal)
        if result is None:
            rounded = False
            continue
        assert isinstance(result.heirloom, WorkingSet)
        point, current, heirloom, guess = result.point, result.heirloom, None, None
        values += result.values


def for_run(
    objective: Objective, point: Point, goal: Goal, current: WorkingSet
) -> WorkingSet | None:
    """Return a set that should serve until the penalty has weakened to this objective's."""
    backend, n_columns = objective.backend, objective.source.layout.n_columns
    pull, kept = pulls(objective, point), _non_zero(objective, point)
    n_kept, n_wanting, n_outside = _counts(backend, pull, kept, current.chosen)
    rounded = subset.may_round(objective, point, goal, current)
    if not n_outside and rounded == current.rounded:
        return current
    size = n_kept + n_wanting + n_kept // 8 + 30
    if size > _LARGEST_SHARE * n_columns:
        return None
    return subset.choose(objective, backend.xp.where(kept, inf, pull), size, rounded=rounded)


def is_optimal(objective: Objective, result: Result) -> bool:
    """Say whether a confirmed result converged, and no column outside its set wants to enter."""
    assert isinstance(result.heirloom, WorkingSet)
    wanting = (pulls(objective, result.point) > 0) & ~result.heirloom.chosen
    return result.stop is Stop.CONVERGED and not objective.backend.xp.any(wanting)
