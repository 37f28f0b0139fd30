"""Reaches a weak lasso by way of stronger ones.

Where the classes are nearly separable, a weak lasso leaves few rows with any curvature. Newton
steps from afar then overshoot again and again, while each tenfold weakening takes only a few.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from math import log10

from logitfit.objective import Objective, Point
from logitfit.solvers.result import Result, Stop, StoppingCriteria

_log = logging.getLogger(__name__)

_SEPARABLE = 0.3  # F at this share of the null model's is a sign of it
_HOLDING = 0.1  # once the penalty is less than this share of F, the loss alone holds the model
_MOST_STAGES = 12
_ROUGHLY = StoppingCriteria(relative=1e-3, max_iter=30, rough=True)


def _share_of_penalty(objective: Objective, point: Point) -> float:
    return objective.backend.read(objective.penalty.value(point.theta))[0] / (point.value + 1e-300)


def from_null(
    objective: Objective, null: Point, criteria: StoppingCriteria, descend: Callable[..., Result]
) -> Result:
    """Minimise with `descend`, in stages if the classes turn out to be nearly separable.

    Each stage counts as one iteration.
    """
    if objective.penalty.smooth or objective.penalty.any_free:
        return descend(objective, null, criteria)
    result = descend(objective, null, replace(criteria, floor=_SEPARABLE * null.value))
    if result.stop is not Stop.MAX_ITER or len(result.values) >= criteria.max_iter:
        return result
    stage, point, values, previous, guess = objective, result.point, result.values, None, None
    # The first stage's penalty is about as large as the loss.
    n_stages = int(log10(3 / max(_share_of_penalty(objective, point), 10.0**-_MOST_STAGES)))
    for power in range(min(n_stages, (criteria.max_iter - len(values)) // 2), 0, -1):
        _log.debug("route: a stage with the lasso 1e%d times as strong", power)
        stage, point = stage.with_penalty(objective.penalty.times(10.0**power), point)
        result = descend(
            stage, point, replace(_ROUGHLY, report=criteria.report), result.warm_start, guess
        )
        point, guess = result.point, None
        values.append(stage.with_penalty(objective.penalty, point)[1].value)
        if _share_of_penalty(stage, point) < _HOLDING:
            break
        # The coefficients grow in step with log C.
        guess, previous = None if previous is None else 2 * point.theta - previous, point.theta
    _, point = stage.with_penalty(objective.penalty, point)
    result = descend(objective, point, criteria.after(values), result.warm_start, guess)
    return result.after(values)
