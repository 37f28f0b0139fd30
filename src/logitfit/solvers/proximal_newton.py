"""Newton steps for a lasso term or bounds: minimise the quadratic model plus the penalty.

A face is a choice of which entries are zero or at a bound, and of the others' signs; on it the
penalty is smooth. Each round solves the model on a face, and moves as far towards that solution as
lowers the model. Entries that met the face's edge then stay out until a solution meets none, after
which every entry that violates optimality comes in. No round raises the model, and the faces shrink
until one is solved, so the method cannot cycle.
"""

from math import inf

from logitfit.backends import Array
from logitfit.objective import Objective, Point
from logitfit.objective.joint import Joint
from logitfit.penalty import clip
from logitfit.solvers.line_search import Step

_MOST_ROUNDS = 200
_LENGTHS = 6
# Stop when letting the violators in adds less than this share to the model's fall.
_SMALL_SHARE = 0.1


class _Model:
    """g . step + step' H step / 2 + the change in the lasso term, in centred coordinates."""

    def __init__(self, objective: Objective, hessian: Joint, point: Point) -> None:
        self.backend = backend = objective.backend
        self.penalty, self.hessian = objective.penalty, hessian
        self.start, self.start_gradient = point.theta, hessian.centred(point.gradient)
        self.theta = point.theta
        self.steepest = self.penalty.steepest(point.theta, self.start_gradient)
        self.barred = backend.full(point.theta.shape, False, backend.xp.bool)
        self.value = self.value_when_solved = backend.full((), 0)
        self.done = backend.full((), False, backend.xp.bool)
        self.powers = backend.arange(_LENGTHS, backend.xp.float64)[:, None, None] / (_LENGTHS - 1)

    def _move_to_best(self, candidates: Array) -> None:
        xp, steps = self.backend.xp, candidates - self.start
        curved = self.hessian.times(steps)
        terms = steps * (self.start_gradient + 0.5 * curved) + self.penalty.lasso_change(
            self.start, steps
        )
        values = self.backend.total(xp.reshape(terms, (steps.shape[0], -1)), 1)
        best = xp.argmin(xp.where(values < inf, values, inf), keepdims=True)
        self.theta, curved, self.value = (
            self.backend.take(v, best, 0)[0, ...] for v in (candidates, curved, values)
        )
        self.steepest = self.penalty.steepest(self.theta, self.start_gradient + curved)

    def round(self) -> None:
        """Solve on one face, without waiting for the device."""
        backend, xp, theta = self.backend, self.backend.xp, self.theta
        movable, low, high = self.penalty.face(theta, self.steepest)
        movable = movable & ~self.barred
        step = -self.hessian.solve_on(movable, self.steepest)
        room = xp.where(step > 0, high - theta, low - theta) / step
        blocked = movable & (room < 1) & (step != 0)
        # Try lengths from the whole step down to the first at which an entry meets the edge.
        shortest = xp.min(xp.where(blocked & (room > 0), room * (1 + 1e-12), 1.0))
        candidates = clip(backend, theta + shortest**self.powers * step, low, high)
        self._move_to_best(xp.concat([candidates, theta[None, ...]]))
        solved = ~xp.any(blocked)
        at_edge = blocked & (self.theta == xp.where(step > 0, high, low))
        # If only rounding keeps the model from falling, bar every blocked entry.
        self.barred = ~solved & (~movable | xp.where(xp.any(at_edge), at_edge, blocked))
        optimal = ~xp.any((self.steepest != 0) & ~movable)
        slowing = self.value - self.value_when_solved >= _SMALL_SHARE * self.value
        self.done = self.done | (solved & (optimal | slowing))
        self.value_when_solved = xp.where(solved, self.value, self.value_when_solved)

    def single_steps(self) -> Array:
        """Return how far each entry would still move if it moved alone: 0 in a solved model."""
        xp, hessian = self.backend.xp, self.hessian
        diagonal = xp.reshape(xp.linalg.diagonal(hessian.matrix) + hessian.ridge, self.theta.shape)
        _, low, high = self.penalty.face(self.theta, self.steepest)
        wished = -self.steepest / (xp.abs(diagonal) + 1e-100)
        return clip(self.backend, wished, low - self.theta, high - self.theta)


def propose(objective: Objective, hessian: Joint, point: Point) -> Step:
    """Return the step to the least point of the model."""
    backend, model = objective.backend, _Model(objective, hessian, point)
    done = False
    for _ in range(_MOST_ROUNDS // backend.costs.rounds_per_read):
        for _ in range(backend.costs.rounds_per_read):
            model.round()
        if done := bool(model.done):
            break
    step, left = model.theta - point.theta, model.single_steps()
    slope, lasso_slope, value = backend.read(
        backend.dot(model.start_gradient, step),
        backend.total(objective.penalty.lasso_change(point.theta, step)),
        model.value + 0.5 * backend.xp.min(model.steepest * left),
    )
    # An unfinished solve says nothing about the gap.
    predicted = -value if done else max(-value, 1e-3 * point.value)
    # A move that gains less than the rounding of the others is not taken, but may free an outlier.
    plain = -hessian.uncentred(step + left)
    return Step(hessian.uncentred(step), slope + lasso_slope, predicted, inf, lasso_slope, plain)
