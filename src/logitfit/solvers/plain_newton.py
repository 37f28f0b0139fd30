"""Textbook Newton steps, for a ridge problem so small that array calls outweigh their arithmetic.

Nothing is sampled, scheduled or remembered, and the only evidence of the optimum is the ridge's
bound. Whatever that cannot settle is left to `newton`.
"""

from math import inf

from logitfit.objective import Objective, Point
from logitfit.objective.packed import Packed
from logitfit.solvers.certificate import ridge_bound
from logitfit.solvers.line_search import Step, search
from logitfit.solvers.result import Goal, Result, Stop

_MOST_STEPS = 30
_MOST_CALLS = 75  # the time that a Hessian may take, in array calls


def suits(objective: Objective) -> bool:
    """Say whether a problem is small enough, and has a ridge on every column and nothing else."""
    source, penalty, (n_scores, width) = objective.source, objective.penalty, objective.shape
    backend, layout = source.backend, source.layout
    if not (penalty.smooth and penalty.all_ridged and objective.anchor is None):
        return False
    seconds = layout.gram_seconds(backend, n_scores)
    seconds += backend.costs.factorisation * (n_scores * width) ** 3
    return (
        seconds < _MOST_CALLS * backend.costs.call
        and 8 * n_scores * width * layout.n_rows < source.copy_allowance()
        and source.whole() is not None
    )


def minimise(objective: Packed, point: Point, goal: Goal) -> Result:
    """Step from an evaluated point, until the gap is shown or the steps stop working."""
    backend, xp = objective.backend, objective.backend.xp
    values: list[float] = []
    hessian, fresh, last = objective.hessian(point.theta), True, inf
    while hessian is not None:
        gradient = xp.reshape(point.gradient, (1, -1))
        whitened = hessian.triangle.forward(gradient)
        predicted = 0.5 * backend.read(backend.dot(whitened, whitened))[0]
        wanted = min(goal.gap(point.value), goal.polish * point.value)
        # The last point's Hessian serves while two more steps at its rate would be enough.
        if not fresh and not predicted * (predicted / last) ** 2 < 0.01 * wanted:
            hessian, fresh = objective.hessian(point.theta), True
            continue
        direction = -xp.reshape(hessian.triangle.backward(whitened), point.theta.shape)
        if predicted <= wanted:
            (bound,) = backend.read(
                *ridge_bound(objective, point.gradient, hessian.means, hessian.totals)
            )
            if goal.rough or bound <= goal.gap(point.value):
                if predicted < 1e-14 * point.value:
                    point.theta = point.theta + direction
                return Result(point, Stop.CONVERGED, values or [point.value], predicted)
        if len(values) >= min(goal.max_iter, _MOST_STEPS):
            break
        after = search(
            objective, point, Step(direction, -2 * predicted, predicted, inf), extend=fresh
        )
        if after is None:
            break
        point, fresh, last = after, False, predicted
        values.append(point.value)
        if goal.report:
            goal.report(point.value, predicted)
    return Result(point, Stop.STALLED, values)
