"""Minimises Firth's objective, freely or with one linear function of the parameters held fixed.

The ordinary Hessian is close to that of the objective, and L-BFGS mends the difference.
"""

from dataclasses import dataclass

from logitfit.backends import Array
from logitfit.objective.jeffreys import FirthPoint, Jeffreys
from logitfit.solvers.quasi_newton import Memory
from logitfit.solvers.result import Goal, Result, Stop

# The objective is not convex far from its minimum, so no step is longer than this many standard
# errors.
_LONGEST_STEP = 5.0
_HALVINGS = 30


@dataclass(slots=True)
class Outcome:
    """A result, whose point is within `step` of the minimum."""

    result: Result
    point: FirthPoint
    step: Array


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


def minimise(
    jeffreys: Jeffreys, point: FirthPoint, goal: Goal, held: Array | None = None
) -> Outcome:
    """Minimise to a gap of `goal.absolute`, keeping the product of `held` and the parameters fixed.

    The last step is not evaluated if the steps before it show that it will reach the goal.
    """
    backend, memory = jeffreys.objective.backend, Memory(jeffreys.objective)
    values: list[float] = []
    last_gap, stop = 0.0, Stop.MAX_ITER
    while True:
        step = _direction(jeffreys, point, memory, held)
        gap = -0.5 * backend.read(backend.dot(point.gradient, step))[0]
        if gap < 0 and memory.count:
            memory.clear()
            continue
        if gap <= goal.absolute or (
            gap <= 1e4 * goal.absolute and gap * gap <= goal.absolute * last_gap
        ):
            stop = Stop.CONVERGED
            break
        if len(values) >= goal.max_iter:
            break
        # Where the loss is large, it has many rows behind it, and the objective is close to convex.
        longest = max(_LONGEST_STEP, (0.1 * point.loss * jeffreys.unit) ** 0.5)
        moved = _search(
            jeffreys, point, step * min(1.0, longest / (2 * gap * jeffreys.unit) ** 0.5)
        )
        if moved is None:
            stop = Stop.CONVERGED if gap < 1e-12 * point.loss else Stop.STALLED
            break
        memory.remember(moved.theta - point.theta, moved.gradient - point.gradient)
        point, last_gap = moved, gap
        values.append(point.value)
        if goal.report:
            goal.report(point.value, gap)
    return Outcome(Result(point, stop, values or [point.value], gap), point, step)


def _search(jeffreys: Jeffreys, point: FirthPoint, step: Array) -> FirthPoint | None:
    """Halve the step until the value falls, or changes by no more than rounding."""
    for _ in range(_HALVINGS):
        trial = jeffreys.evaluate(point.theta + step, point)
        if trial is not None and trial.value <= point.value + 1e-13 * (
            point.loss + abs(point.value)
        ):
            return trial
        step = 0.5 * step
    return None
