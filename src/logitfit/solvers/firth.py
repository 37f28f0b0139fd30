"""Minimises Firth's objective, freely or with one linear function of the parameters held fixed.

The ordinary Hessian is close to that of the objective, and L-BFGS corrects the difference.
"""

from dataclasses import dataclass

from logitfit.backends import Array
from logitfit.hessian.jeffreys import FirthPoint, Jeffreys
from logitfit.objective import Point
from logitfit.solvers.descent import Descent, Next
from logitfit.solvers.line_search import Step
from logitfit.solvers.quasi_newton import Memory
from logitfit.solvers.result import Result, Stop, StoppingCriteria

# The objective is not convex far from its minimum, so no step is longer than this many standard
# errors.
_LONGEST_STEP = 5.0
# Where the loss is large it has many rows behind it, and a step may gain this share of it.
_CONVEX_SHARE = 0.1
_HALVINGS = 30
_ONE_STEP = (
    1e4  # the most by which a last step, which is not evaluated, is trusted to shrink the gap
)
_ROUNDING, _UNSEEN = 1e-13, 1e-12  # of the loss: its rounding, and a gain that a search cannot see


@dataclass(slots=True)
class Outcome:
    """A result, whose point is within `step` of the minimum."""

    result: Result
    point: FirthPoint
    step: Step


def _direction(jeffreys: Jeffreys, point: FirthPoint, memory: Memory, held: Array | None) -> Array:
    backend, xp, hessian = jeffreys.objective.backend, jeffreys.objective.backend.xp, point.hessian
    if held is None:
        return -memory.solve(hessian.solve, point.gradient)[1]
    across = hessian.solve(held[None, ...])[0, ...]
    across = across / backend.dot(across, held)

    def within(gradients: Array) -> Array:
        steps = hessian.solve(gradients)
        return steps - xp.sum(steps * held, axis=-1, keepdims=True) * across

    return -memory.solve(within, point.gradient - backend.dot(point.gradient, across) * held)[1]


class _Firth(Descent):
    """The last step is not evaluated if the steps before it show that it will reach the gap."""

    point: FirthPoint

    def __init__(
        self, jeffreys: Jeffreys, point: FirthPoint, criteria: StoppingCriteria, held: Array | None
    ) -> None:
        super().__init__(point, criteria)
        self.jeffreys, self.held, self.memory = jeffreys, held, Memory(jeffreys.objective)
        self.last_gap = 0.0

    def propose(self) -> Step:
        backend = self.jeffreys.objective.backend
        direction = _direction(self.jeffreys, self.point, self.memory, self.held)
        (slope,) = backend.read(backend.dot(self.point.gradient, direction))
        return Step(direction, slope, -0.5 * slope)

    def decide(self, step: Step) -> Stop | Next:
        gap, wanted = step.predicted, self.criteria.absolute
        if gap < 0 and self.memory.count:
            self.memory.clear()
            return Next.PROPOSE_AGAIN
        if gap <= wanted or (gap <= _ONE_STEP * wanted and gap * gap <= wanted * self.last_gap):
            return Stop.CONVERGED
        return Stop.MAX_ITER if len(self.values) >= self.criteria.max_iter else Next.TAKE

    def search(self, step: Step) -> Point | None:
        """Halve the step until the value falls, or changes by no more than rounding."""
        point, unit = self.point, self.jeffreys.unit
        longest = max(_LONGEST_STEP, (_CONVEX_SHARE * point.loss * unit) ** 0.5)
        direction = step.direction * min(1.0, longest / (2 * step.predicted * unit) ** 0.5)
        highest = point.value + _ROUNDING * (point.loss + abs(point.value))
        for _ in range(_HALVINGS):
            trial = self.jeffreys.evaluate(point.theta + direction, point)
            if trial is not None and trial.value <= highest:
                return trial
            direction = 0.5 * direction
        return None

    def moved(self, before: Point, step: Step) -> Next:
        self.memory.remember(self.point.theta - before.theta, self.point.gradient - before.gradient)
        self.last_gap = step.predicted
        return Next.PROPOSE_AGAIN

    def stuck(self, step: Step) -> Stop:
        return Stop.CONVERGED if step.predicted < _UNSEEN * self.point.loss else Stop.STALLED

    def finish(self, stop: Stop, step: Step) -> Result:
        self.last_step = step
        return Result(self.point, stop, self.values or [self.point.value])


def minimise(
    jeffreys: Jeffreys, point: FirthPoint, criteria: StoppingCriteria, held: Array | None = None
) -> Outcome:
    """Minimise to the absolute gap, keeping the product of `held` and the parameters fixed."""
    descent = _Firth(jeffreys, point, criteria, held)
    return Outcome(descent.run(), descent.point, descent.last_step)
