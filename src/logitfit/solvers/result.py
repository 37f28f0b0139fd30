"""What a solver is asked for, and what it answers."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from math import inf, isfinite

from logitfit.backends import Array
from logitfit.data.columns import check_finite
from logitfit.hessian.policy import WarmStart
from logitfit.objective import Objective, Point
from logitfit.solvers.duality import Bound, Kept

PROMISED_GAP = 1e-6  # relative to F
PROMISED_ABSOLUTE_GAP = 0.01  # for float64 data
_MOST_STEPS = 10_000  # far more than any fit that converges has needed
# Of a gap. The rest is for the rounding in taking the model back to the user's units.
_OWN_SHARE = 0.99


class Stop(Enum):
    """Why a solver stopped."""

    CONVERGED = auto()
    MAX_ITER = auto()
    STALLED = auto()  # rounding prevents progress, short of the gap that was asked for
    SEPARATED = auto()  # there is no minimum
    INTERRUPTED = auto()  # by `still_wanted`
    DIVERGED = auto()  # the learning rate is too large


@dataclass(frozen=True, slots=True)
class StoppingCriteria:
    """When to stop. Gaps are F - F*, with weights that have mean 1."""

    relative: float = PROMISED_GAP
    absolute: float = inf
    polish: float = inf  # go on, while rounding allows, until the predicted gap is this share of F
    max_iter: int = _MOST_STEPS
    rough: bool = False  # the answer is only a start for another solve: believe the prediction
    reduction: float = 0.0  # a rough solve may stop at this share of its first predicted gap
    floor: float = 0.0  # give up, as if out of steps, once F is below this
    report: Callable[[float, float], None] | None = None  # told F and the predicted gap
    # Asked at a point that is nearly optimal, before many steps that only serve the proof.
    still_wanted: Callable[[Point], bool] | None = None
    on_path: bool = False  # whether a proof's Hessian may serve for later solves too
    kept: Kept | None = None  # from an earlier one

    def gap(self, value: float) -> float:
        """Return the gap that is asked for."""
        return _OWN_SHARE * min(self.relative * value, self.absolute)

    def after(self, values: list[float]) -> "StoppingCriteria":
        """Return the criteria for the steps that are left, after one for each of these values."""
        return replace(self, max_iter=self.max_iter - len(values))

    def is_spent(self, steps: int, value: float) -> bool:
        """Say whether to stop at this F, whatever the gap."""
        return steps >= self.max_iter or value < self.floor

    def promised_gap(self, value: float) -> float:
        """Return the gap that counts as converged when rounding allows no better."""
        return _OWN_SHARE * min(max(self.relative, PROMISED_GAP) * value, self.absolute)


@dataclass(frozen=True, slots=True)
class WorkingSet:
    """A copy of some columns, which a solve with the next penalty may be able to use again."""

    chosen: Array  # a mask of the columns
    entries: Array  # the indices of their parameters, and of the intercept
    objective: Objective
    rounded: bool  # from float64 to float32
    may_round: bool  # whether later sets may be; this one may only have been too small to gain
    warm_start: WarmStart | None = None


@dataclass(slots=True)
class Result:
    """The last point, and how it was reached."""

    point: Point
    stop: Stop
    values: list[float] = field(default_factory=list)  # F after each iteration
    bound: Bound = field(default_factory=Bound)  # on the gap at the point
    separating: Array | None = None  # a mask of the columns responsible
    warm_start: WarmStart | WorkingSet | None = None

    def after(self, values: list[float]) -> "Result":
        """Return the result with the values of earlier iterations before its own."""
        return replace(self, values=values + self.values)

    def or_else(
        self, go_on: Callable[[Point, StoppingCriteria], "Result"], criteria: StoppingCriteria
    ) -> "Result":
        """Return the result if it is the optimum, or else go on from it with the steps left."""
        if self.stop is Stop.CONVERGED:
            return self
        result = go_on(self.point, criteria.after(self.values)).after(self.values)
        # Taking no step gives a value too.
        return replace(result, values=result.values[: criteria.max_iter])


def first_point(objective: Objective, theta: Array) -> Point:
    """Evaluate a solver's start. This pass doubles as the check that the data is finite."""
    point = objective.evaluate(theta)
    if not isfinite(point.value + point.slope):
        check_finite(objective.source)
        raise OverflowError
    return point


def better_of(objective: Objective, point: Point, guess: Array | None) -> Point:
    """Return the point, or a guess near it if F is lower there."""
    if guess is None:
        return point
    penalty = objective.penalty
    if not penalty.smooth:
        # A coefficient that is zero, or would pass through zero, stays there.
        xp = objective.backend.xp
        guess = penalty.clip(xp.where((guess * point.theta > 0) | (penalty.lasso == 0), guess, 0.0))
    guessed = objective.evaluate(guess)
    return guessed if guessed.value < point.value else point
