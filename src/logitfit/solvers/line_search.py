"""A backtracking line search with Armijo's condition, which works down to the rounding of F."""

from collections.abc import Callable
from dataclasses import dataclass
from math import log

from logitfit.backends import Array
from logitfit.objective import Objective, Point

# F cannot tell a step that gains less than this share from none, but the coefficients can.
INVISIBLE = 1e-14
_ARMIJO = 1e-4  # the share of the fall that the slope promises, which a step must achieve
# Where rounding hides F's change, the slope must not have turned by more than this share.
_MOST_REVERSAL = 0.8
_ROUNDING = {False: 3e-7, True: 1e-14}  # of F, relative, in float32 and in float64
# These only tune speed.
_MOST_PROMISE = 4.0  # F is never negative, so a step that promises more than this times F is cut
_SHRINK = 0.05, 0.5  # the limits on the factor by which a failed trial is shortened
_STILL_STEEP, _LONGEST = 0.25, 16  # a step is doubled while this share of its slope is left
_FAR_BELOW = 1e6  # times the penalty: how near to it a falling loss is taken in one trial
_BEFORE_THE_BEND = 0.7  # a shortened step with this share of its slope left stopped too soon
_MOST_TRIALS, _MOST_CROSSINGS = 25, 4


@dataclass(slots=True)
class Step:
    """A proposed move, and what the model that proposed it expects."""

    direction: Array
    slope: float  # of F along it, with the lasso term taken as linear between the two ends
    predicted: float  # gap
    lasso_slope: float = 0.0


def rounding_of(objective: Objective, value: float) -> float:
    """Return the change in F that the rounding of the rows' losses can cause."""
    return value * _ROUNDING[objective.source.is_float64]


def margin_error(objective: Objective, theta: Array) -> float:
    """Return about the rounding error of a usual margin, which is large if its terms cancel."""
    backend, xp = objective.backend, objective.backend.xp
    sizes = xp.abs(objective.centre) + objective.spread
    sizes = sizes if objective.anchor is None else sizes + xp.abs(objective.anchor)
    (terms,) = backend.read(xp.max(xp.abs(objective.coefficients(theta)) @ sizes))
    return objective.source.epsilon * terms


def rounding_of_margins(objective: Objective, point: Point) -> float:
    """Return about the change in F that the rounding of the margins can cause."""
    # The rows' errors are independent, and their squared residuals add up to less than F.
    return margin_error(objective, point.theta) * point.value**0.5


def search(objective: Objective, point: Point, step: Step, *, extend: bool) -> Point | None:
    """Return a lower point along the step, or None. With `extend` it may lie beyond the step."""
    slope, noise = step.slope, rounding_of(objective, point.value)
    if not slope < 0:
        return None

    def at(length: float) -> Point:
        theta = point.theta + (step.direction if length == 1 else length * step.direction)
        return objective.evaluate(objective.penalty.clip(theta), step.direction)

    length, failed = min(1.0, _MOST_PROMISE * point.value / -slope), None
    for count in range(_MOST_TRIALS):
        trial = at(length)
        change, end_slope = trial.value - point.value, trial.slope + step.lasso_slope
        if change <= _ARMIJO * length * slope and change < -noise:
            break
        noise += 0.0 if count else rounding_of_margins(objective, point)
        # When rounding hides the change, the slopes at the two ends still tell its sign.
        if change <= noise and end_slope < -_MOST_REVERSAL * slope:
            break
        failed = length, trial
        # Go to the least point of the parabola through what is known.
        curving = 2 * (change / length - slope) if change > noise else end_slope - slope
        length *= min(_SHRINK[1], max(_SHRINK[0], -slope / curving if curving > 0 else 0))
    else:
        return None
    if failed is not None and change < -noise:
        return _towards_the_bend(at, step, (length, trial), failed)
    # Where the loss is exponential, a Newton step gains one unit of margin however many are needed.
    while extend and length >= 1 and (longer := _longer(objective, point, step, trial, length)):
        further = at(longer)
        if not further.value < trial.value:
            break
        trial, length = further, longer
    return trial


def _towards_the_bend(
    at: Callable[[float], Point], step: Step, short: tuple[float, Point], long: tuple[float, Point]
) -> Point:
    """Lengthen a shortened step that is still steep, to where the tangents at two trials cross.

    An outlying row bends F sharply, and its curvature is seen only from a point within the bend.
    """
    for _ in range(_MOST_CROSSINGS):
        (near, low), (far, high) = short, long
        falling, rising = low.slope + step.lasso_slope, high.slope + step.lasso_slope
        if not (falling < _BEFORE_THE_BEND * step.slope and rising > 0):
            break
        length = near + (low.value - high.value + rising * (far - near)) / (rising - falling)
        if not near < length < far:
            break
        trial = at(length)
        if trial.value < low.value:
            short = length, trial
        else:
            long = length, trial
    return short[1]


def _longer(objective: Objective, start: Point, step: Step, trial: Point, length: float) -> float:
    """Return a greater length that is worth a trial, or 0."""
    penalty = objective.penalty
    if 0 < trial.value < start.value / 2**length and length > 1 and not penalty.any_free:
        # All of the loss is falling exponentially. It will until it meets the penalty.
        (held,) = objective.backend.read(penalty.value(trial.theta))
        rate = log(start.value / trial.value) / length
        if 0 < _FAR_BELOW * held < trial.value:
            return length + log(trial.value / (_FAR_BELOW * held)) / rate
    steep = trial.slope + step.lasso_slope < _STILL_STEEP * step.slope / length**3
    return 2 * length if steep and length < _LONGEST else 0.0
