"""A checked estimate of the gap, for unpenalised columns that are too many to factor.

No bound can be proven there, so the fit's `gap_` is infinite. A partial model may be old, or blind
to single columns, so its prediction is checked against a fresh diagonal, and that diagonal is
checked to hold some way along its own step.
"""

from math import inf

from logitfit.hessian.base import Precision, Request
from logitfit.hessian.diagonal import Diagonal
from logitfit.objective import Objective, Point
from logitfit.objective.curvature import largest_move

SAFETY_FACTOR = 1e6  # on the gap that a partial model predicts
_DIAGONAL_SAFETY = 10.0  # on that of the fresh diagonal
_STEPS_AHEAD = 4.0  # of the diagonal's, at which the curvature is looked at again
_STEADY = 8.0  # the most by which it may have fallen there


def checked_estimate(objective: Objective, point: Point, predicted: float, wanted: float) -> float:
    """Return a cautious estimate of the gap, which is infinite if the curvature melts away."""
    backend, xp, penalty = objective.backend, objective.backend.xp, objective.penalty
    here = Diagonal(Request(objective, point.theta, 1.0, Precision.FLOAT64))
    gradient, curvatures = here.centred(point.gradient), here.of_data + penalty.ridge
    step = penalty.prox(point.theta - gradient / curvatures, 1 / curvatures) - point.theta
    (slope,) = backend.read(backend.dot(penalty.min_norm_subgradient(point.theta, gradient), step))
    gap = max(SAFETY_FACTOR * predicted, -0.5 * _DIAGONAL_SAFETY * slope)
    far = here.uncentred(_STEPS_AHEAD * step)
    if gap > wanted or largest_move(objective, far) <= 1:
        return gap
    ahead = Diagonal(Request(objective, point.theta + far, 1.0, Precision.FLOAT64))
    (fall,) = backend.read(xp.max(curvatures / (ahead.of_data + penalty.ridge)))
    return gap if fall <= _STEADY else inf
