"""Reaches a weak lasso by way of stronger ones.

Where the classes are nearly separable, a weak lasso leaves few rows with any curvature. Newton
steps from afar then overshoot again and again, while each tenfold weakening takes only a few.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from math import log10

from logitfit.backends import TINY
from logitfit.objective import Objective, Point
from logitfit.solvers.result import Result, Stop, StoppingCriteria

_log = logging.getLogger(__name__)

# These only tune speed, since the last solve is of the problem itself.
_SEPARABLE = 0.3  # F at this share of the null model's is a sign of nearly separable classes
_NEGLIGIBLE_SHARE = 0.1  # once the penalty is less than this share of F, further stages gain little
# The first stage's penalty is at most this many times F, and at least a tenth of that: about F.
_FIRST_SHARE = 3
_WEAKENING = 10.0  # from one stage to the next
_MOST_STAGES = 12  # bounds the work when the penalty is next to nothing
_ROUGHLY = StoppingCriteria(relative=1e-3, max_iter=30, rough=True)  # a stage is only a start


def _share_of_penalty(objective: Objective, point: Point) -> float:
    return objective.backend.read(objective.penalty.value(point.theta))[0] / (point.value + TINY)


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
    n_stages = int(
        log10(_FIRST_SHARE / max(_share_of_penalty(objective, point), _WEAKENING**-_MOST_STAGES))
    )
    for power in range(min(n_stages, (criteria.max_iter - len(values)) // 2), 0, -1):
        _log.debug("route: a stage with the lasso 1e%d times as strong", power)
        stage, point = stage.with_penalty(objective.penalty.times(_WEAKENING**power), point)
        result = descend(
            stage, point, replace(_ROUGHLY, report=criteria.report), result.warm_start, guess
        )
        point, guess = result.point, None
        values.append(stage.with_penalty(objective.penalty, point)[1].value)
        if _share_of_penalty(stage, point) < _NEGLIGIBLE_SHARE:
            break
        # The coefficients grow in step with log C.
        guess, previous = None if previous is None else 2 * point.theta - previous, point.theta
    _, point = stage.with_penalty(objective.penalty, point)
    result = descend(objective, point, criteria.after(values), result.warm_start, guess)
    return result.after(values)
