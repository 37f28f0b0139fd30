"""Textbook Newton steps, for a ridge problem so small that array calls outweigh their arithmetic.

Nothing is sampled, scheduled or remembered, and the only evidence of the optimum is the ridge's
bound. Whatever that cannot settle is left to `newton`.
"""

from math import inf

from logitfit.backends import Array
from logitfit.objective import Point
from logitfit.objective.packed import Packed
from logitfit.solvers.certificate import ridge_bound
from logitfit.solvers.line_search import INVISIBLE, Step, search
from logitfit.solvers.result import Goal, Result, Stop

_MOST_STEPS = 30


def _bound(objective: Packed, hessian: Array, point: Point) -> float:
    xp = objective.backend.xp
    last_rows = xp.concat([hessian[k, -1:, k, :] for k in range(hessian.shape[0])])
    totals = last_rows[:, -1:]
    bound = ridge_bound(objective, point.gradient, last_rows[:, :-1] / totals, totals)
    return objective.backend.read(*bound)[0]


def minimise(objective: Packed, point: Point, goal: Goal) -> Result:
    """Step from an evaluated point, until the gap is shown. Any other end counts as a stall."""
    backend, xp = objective.backend, objective.backend.xp
    values: list[float] = []
    hessian, fresh, last = objective.hessian(point.theta), True, inf
    triangle = objective.factor(hessian)
    while triangle is not None:
        whitened = triangle.forward(xp.reshape(point.gradient, (1, -1)))
        predicted = 0.5 * backend.read(backend.dot(whitened, whitened))[0]
        wanted = min(goal.gap(point.value), goal.polish * point.value)
        # An earlier point's Hessian serves while two more steps at its rate would be enough.
        serves = predicted < last and predicted * (predicted / last) ** 2 < 0.01 * wanted
        if not (fresh or serves):
            hessian, fresh = objective.hessian(point.theta), True
            triangle = objective.factor(hessian)
            continue
        direction = -xp.reshape(triangle.backward(whitened), point.theta.shape)
        near = predicted <= wanted
        if near and (goal.rough or _bound(objective, hessian, point) <= goal.gap(point.value)):
            if predicted < INVISIBLE * point.value:
                point.theta = point.theta + direction
            return Result(point, Stop.CONVERGED, values or [point.value], predicted)
        if len(values) >= min(goal.max_iter, _MOST_STEPS) or predicted < 1e-26 * point.value:
            break
        step = Step(direction, -2 * predicted, predicted, inf)
        if (after := search(objective, point, step, extend=fresh)) is None:
            break
        point, fresh, last = after, False, predicted
        values.append(point.value)
        if goal.report:
            goal.report(point.value, predicted)
    return Result(point, Stop.STALLED, values)
