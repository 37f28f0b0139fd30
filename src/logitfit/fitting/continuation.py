"""Reaches a weak lasso by way of stronger ones.

Where the classes are nearly separable, a weak lasso leaves few rows with any curvature. Newton
steps from afar then overshoot again and again, while each tenfold weakening takes only a few.
"""

from collections.abc import Callable
from math import inf, log10

from logitfit.objective import Objective, Point
from logitfit.solvers.result import Goal, Result

_MOST_STAGES = 12
# Once the penalty is less than this share of F, the loss alone holds the coefficients.
_HOLDING = 0.1
_ROUGHLY = Goal(relative=1e-3, max_iter=30, rough=True)


def _stages(objective: Objective, null: Point) -> int:
    """Return how many tenfold steps lie between the lasso and one that matters to most columns."""
    backend, xp, lasso = objective.backend, objective.backend.xp, objective.penalty.lasso
    if lasso is None or objective.penalty.any_free:
        return 0
    pulls = xp.where(lasso > 0, xp.max(xp.abs(null.gradient), axis=0) / lasso, 0.0)
    (median,) = backend.read(xp.sort(pulls, stable=False)[pulls.shape[0] // 2])
    return min(int(log10(median)) - 1, _MOST_STAGES) if 10 < median < inf else 0


def ease_in(
    objective: Objective, null: Point, goal: Goal, descend: Callable[..., Result]
) -> Result:
    """Minimise from the null model, with `descend` for each stage."""
    stage, point, earlier, guess, previous = objective, null, None, None, None
    for power in range(_stages(objective, null), 0, -1):
        stage, point = stage.with_penalty(objective.penalty.times(10.0**power), point)
        result = descend(stage, point, _ROUGHLY, earlier, guess)
        point, earlier = result.point, result.heirloom
        if objective.backend.read(stage.penalty.value(point.theta))[0] < _HOLDING * point.value:
            guess = None
            break
        guess, previous = None if previous is None else 2 * point.theta - previous, point.theta
    if stage is not objective:
        _, point = stage.with_penalty(objective.penalty, point)
    return descend(objective, point, goal, earlier, guess)
