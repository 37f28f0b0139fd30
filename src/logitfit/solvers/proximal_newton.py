"""Newton steps for a lasso term or bounds: minimise the quadratic model plus the penalty.

Each round takes accelerated proximal steps (FISTA), which find out which entries are zero, and then
a Newton step on the others. Both are whole-array operations, and neither can raise the model.
"""

from math import inf

from logitfit.backends import Array
from logitfit.objective import Objective, Point
from logitfit.objective.hessians import Joint
from logitfit.penalty import clip
from logitfit.solvers.line_search import Step

_MOST_ROUNDS = 60
_PROXIMAL_STEPS = 12
_LENGTHS = 8


class _Model:
    """q(step) = g . step + step' H step / 2 + the change in the lasso term, in centred coordinates."""

    def __init__(self, objective: Objective, hessian: Joint, point: Point) -> None:
        self.backend, self.xp = objective.backend, objective.backend.xp
        self.penalty, self.hessian = objective.penalty, hessian
        self.theta, self.gradient = point.theta, hessian.centred(point.gradient)
        diagonal = self.xp.linalg.diagonal(hessian.matrix) + hessian.ridge
        self.diagonal = self.xp.reshape(diagonal, self.theta.shape) + 1e-100
        self.rate: Array | None = None

    def times(self, steps: Array) -> Array:
        """Multiply one step, or a stack of them, by H."""
        flat = self.xp.reshape(steps, (-1, self.hessian.matrix.shape[0]))
        return self.xp.reshape(flat @ self.hessian.matrix + flat * self.hessian.ridge, steps.shape)

    def best(self, candidates: Array) -> Array:
        """Return the lowest of a stack of parameters."""
        xp, steps = self.xp, candidates - self.theta
        terms = steps * (self.gradient + 0.5 * self.times(steps))
        values = xp.sum(terms + self.penalty.lasso_change(self.theta, steps), axis=(1, 2))
        index = xp.argmin(xp.where(xp.isnan(values), inf, values), keepdims=True)
        return xp.take(candidates, index, axis=0)[0, ...]

    def gradient_at(self, theta: Array) -> Array:
        return self.gradient + self.times(theta - self.theta)

    def _safe_rate(self) -> Array:
        """Return 1 / (L diagonal), with L the scaled matrix's largest eigenvalue, by power steps."""
        backend = self.backend
        vector = backend.normal(self.theta.shape, 0) / self.xp.sqrt(self.diagonal)
        for _ in range(6):
            vector = self.times(vector) / self.diagonal
        largest = backend.dot(vector, self.times(vector)) / backend.dot(vector, vector * self.diagonal)
        return 1.0 / (1.2 * self.xp.where(largest > 1, largest, 1.0) * self.diagonal)

    def proximal_steps(self, start: Array, count: int) -> Array:
        if self.rate is None:
            self.rate = self._safe_rate()
        theta = ahead = first = start
        for index in range(count):
            previous = theta
            theta = self.penalty.prox(ahead - self.rate * self.gradient_at(ahead), self.rate)
            ahead = theta + index / (index + 3) * (theta - previous)
            first = first if index else theta
        return self.best(self.xp.stack([theta, first, start]))

    def newton_on_face(self, theta: Array, steepest: Array) -> Array:
        backend, xp = self.backend, self.xp
        movable, low, high = self.penalty.face(theta, steepest)
        movable = xp.reshape(movable, (-1,))
        (entries,) = xp.nonzero(movable)
        if not entries.shape[0]:
            return theta
        pull = xp.take(xp.reshape(steepest, (1, -1)), entries, axis=1)
        solution = self.hessian.factor_of(entries).solve(pull)[0, :]
        places = xp.maximum(xp.cumulative_sum(xp.astype(movable, xp.int64)) - 1, 0)
        step = xp.reshape(xp.where(movable, -xp.take(solution, places), 0.0), theta.shape)
        # Try lengths from the whole step down to the first at which an entry meets the face's edge.
        room = xp.where(step > 0, high - theta, low - theta) / step
        shortest = xp.min(xp.where((room > 0) & (room < 1), room, 1.0)) * (1 + 1e-12)
        powers = backend.arange(_LENGTHS, xp.float64) / (_LENGTHS - 1)
        lengths = xp.concat([xp.minimum(shortest, 1.0) ** powers, 0.5 * (1.0 - powers) ** 2])
        return self.best(clip(backend, theta + lengths[:, None, None] * step, low, high))


def propose(objective: Objective, hessian: Joint, point: Point, wanted: float) -> Step:
    """Return the step to the least point of the model, more exactly as the gap nears `wanted`."""
    backend, penalty, model = objective.backend, objective.penalty, _Model(objective, hessian, point)
    theta, enough = point.theta, None
    for index in range(_MOST_ROUNDS):
        if index:
            theta = model.proximal_steps(theta, _PROXIMAL_STEPS)
        steepest = penalty.steepest(theta, model.gradient_at(theta))
        if enough is None:
            enough = 1e-4 * backend.dot(steepest, steepest / model.diagonal)
        theta = model.newton_on_face(theta, steepest)
        steepest = penalty.steepest(theta, model.gradient_at(theta))
        left, limit = backend.read(backend.dot(steepest, steepest / model.diagonal), enough)
        if left <= max(limit, 1e-28 * point.value):
            break
    step = theta - point.theta
    lasso_slope = backend.total(penalty.lasso_change(point.theta, step))
    smooth_slope, curvature, lasso_slope = backend.read(
        backend.dot(model.gradient, step), backend.dot(step, model.times(step)), lasso_slope
    )
    slope = smooth_slope + lasso_slope
    predicted = max(-slope - 0.5 * curvature, 0.0) + 10 * left
    return Step(hessian.uncentred(step), slope, predicted, inf, lasso_slope)
