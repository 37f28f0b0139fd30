"""The line search, which has to work down to the rounding error of F."""

from dataclasses import dataclass

from logitfit.backends import Array
from logitfit.objective import Objective, Point

# F cannot tell a step that gains less than this share from none, but the coefficients can.
INVISIBLE = 1e-14
_SUFFICIENT = 1e-4
_STILL_STEEP = 0.25
_MOST_TRIALS = 25


@dataclass(slots=True)
class Step:
    """A proposed move, and what the model that proposed it expects."""

    direction: Array
    slope: float  # of F along it, with the lasso term taken as linear between the two ends
    predicted: float  # gap
    bound: float  # on the gap, whatever the model: from the ridge term, else infinite
    lasso_slope: float = 0.0
    plain: Array | None = None  # minus the Newton step, where the direction differs from it

    @property
    def newton(self) -> Array:
        """The step of the Hessian alone."""
        return self.direction if self.plain is None else -self.plain


def rounding_of(objective: Objective, value: float) -> float:
    """Return the change in F that rounding alone can cause."""
    return value * (1e-14 if objective.source.is_float64 else 3e-7)


def search(objective: Objective, point: Point, step: Step, *, extend: bool) -> Point | None:
    """Return a lower point along the step, or None. With `extend` it may lie beyond the step."""
    slope, noise = step.slope, rounding_of(objective, point.value)
    if not slope < 0:
        return None

    def at(length: float) -> Point:
        theta = point.theta + (step.direction if length == 1 else length * step.direction)
        return objective.evaluate(objective.penalty.clip(theta), step.direction)

    # F is never negative, so a step that promises far more than F is far too long.
    length = min(1.0, 4 * point.value / -slope)
    for _ in range(_MOST_TRIALS):
        trial = at(length)
        change = trial.value - point.value
        # When rounding hides the change, the slopes at the two ends still tell its sign.
        hidden = change <= noise and trial.slope + step.lasso_slope < -0.8 * slope
        if hidden or (change <= _SUFFICIENT * length * slope and change < -noise):
            break
        # Go to the least point of the parabola through what is known.
        curving = (
            2 * (change / length - slope)
            if change > noise
            else trial.slope + step.lasso_slope - slope
        )
        length *= min(0.5, max(0.05, -slope / curving)) if curving > 0 else 0.05
    else:
        return None
    # Where the loss is exponential, a Newton step gains one unit of margin however many are needed.
    while (
        extend
        and length >= 1
        and length < 16
        and trial.slope + step.lasso_slope < _STILL_STEEP * slope / length**3
    ):
        further = at(2 * length)
        if not further.value < trial.value:
            break
        trial, length = further, 2 * length
    return trial
