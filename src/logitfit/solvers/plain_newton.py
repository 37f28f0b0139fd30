"""Textbook Newton steps, for a problem so small that array calls outweigh their arithmetic.

Nothing is sampled, scheduled or remembered, and the only evidence of the optimum is a bound that
the penalty gives. Whatever that cannot settle is left to `newton`.
"""

from math import inf

from logitfit.backends import Array
from logitfit.objective import Objective, Point
from logitfit.objective.packed import Packed, packed_if_small
from logitfit.penalty import clip
from logitfit.solvers import newton
from logitfit.solvers.certificate import penalty_bound
from logitfit.solvers.line_search import INVISIBLE, Step, search
from logitfit.solvers.result import Goal, Heirloom, Result, Stop

_MOST_STEPS, _MOST_STEPS_ON_FACES = 30, 12
_MOST_FACES = 8  # in one step
_LARGEST_FACE = 0.8  # entries for each row; a larger face is nearly singular


class _Model:
    """The Hessian at one point, which proposes steps from that point and from later ones."""

    def __init__(self, objective: Packed, theta: Array) -> None:
        self.objective, self.backend = objective, objective.backend
        self.of_data = objective.hessian(theta)
        self.matrix = objective.with_ridge(self.of_data)
        self.triangle = self.backend.cholesky(self.matrix) if objective.penalty.smooth else None

    def step(self, point: Point) -> Step | None:
        """Return Newton's step, unless the problem needs more care."""
        backend, xp = self.backend, self.backend.xp
        if self.triangle is None:
            return None if self.objective.penalty.smooth else self._step_on_face(point)
        whitened = self.triangle.forward(xp.reshape(point.gradient, (1, -1)))
        (fall,) = backend.read(backend.dot(whitened, whitened))
        direction = -xp.reshape(self.triangle.backward(whitened), point.theta.shape)
        return Step(direction, -fall, 0.5 * fall, inf)

    def _step_on_face(self, point: Point) -> Step | None:
        """Hold at zero or at its bound each entry that would cross it, and solve for the rest."""
        backend, xp, penalty = self.backend, self.backend.xp, self.objective.penalty
        theta, gradient = point.theta[0, :], point.gradient[0, :]
        steepest = penalty.steepest(theta, gradient)
        movable, low, high = penalty.face(theta, steepest)
        most = _LARGEST_FACE * self.objective.block.n_rows
        if theta.shape[0] > most and backend.read(backend.total(movable))[0] > most:
            return None
        low, high, damping = low - theta, high - theta, 1e-12 * xp.linalg.diagonal(self.matrix)
        wished = -backend.solve_on(movable, self.matrix, damping, steepest)
        for _ in range(_MOST_FACES):
            step = clip(backend, wished, low, high)
            crossed = step != wished
            if not xp.any(crossed):
                slope, smooth = backend.read(*(backend.dot(g, step) for g in (steepest, gradient)))
                return Step(step[None, :], slope, 0.5 * abs(slope), inf, slope - smooth)
            movable = movable & ~crossed
            held = xp.where(movable, 0.0, step)
            pull = steepest + held @ self.matrix
            wished = held - backend.solve_on(movable, self.matrix, damping, pull)
        return None

    def bound(self, point: Point) -> float:
        """Bound the gap."""
        xp, hessian = self.backend.xp, self.of_data
        last_rows = xp.concat([hessian[k, -1:, k, :] for k in range(hessian.shape[0])])
        totals = last_rows[:, -1:]
        return penalty_bound(self.objective, point, last_rows[:, :-1] / totals, totals)


def _descend(objective: Packed, point: Point, goal: Goal) -> Result:
    """Step until the gap is shown. Any other end counts as a stall."""
    values: list[float] = []
    smooth = objective.penalty.smooth
    most_steps = _MOST_STEPS if smooth else _MOST_STEPS_ON_FACES
    # A lasso's bound is linear in the gradient, so it needs the square of the accuracy.
    polish = goal.polish if objective.penalty.all_ridged or goal.rough else min(goal.polish, 1e-13)
    model, fresh, last = _Model(objective, point.theta), True, inf
    while (step := model.step(point)) is not None:
        predicted, wanted = step.predicted, min(goal.gap(point.value), polish * point.value)
        # An earlier point's Hessian serves while two more steps at its rate would be enough.
        serves = predicted < last and predicted * (predicted / last) ** 2 < 0.01 * wanted
        if not (fresh or serves):
            model, fresh = _Model(objective, point.theta), True
            continue
        near = predicted <= wanted
        if near and (goal.rough or model.bound(point) <= goal.gap(point.value)):
            if predicted < INVISIBLE * point.value:
                point.theta = objective.penalty.clip(point.theta + step.direction)
            return Result(point, Stop.CONVERGED, values or [point.value], predicted)
        spent = goal.is_spent(len(values), point.value) or len(values) >= most_steps
        if spent or predicted < 1e-26 * point.value:
            break
        if (after := search(objective, point, step, extend=fresh)) is None:
            break
        point, fresh, last = after, False, predicted
        values.append(point.value)
        if goal.report:
            goal.report(point.value, predicted)
        if not smooth and predicted > 1e-5 * point.value:  # solving twice would cost more
            model, fresh = _Model(objective, point.theta), True
    return Result(point, Stop.STALLED, values)


def minimise(
    objective: Objective, point: Point, goal: Goal, heirloom: Heirloom | None = None
) -> Result:
    """Like `newton.minimise`, but with plain steps first if the problem is small."""
    packed = packed_if_small(objective)
    if not isinstance(packed, Packed):
        return newton.minimise(objective, point, goal, heirloom)
    if not objective.source.is_float64:
        point = packed.evaluate(point.theta)  # without float32's rounding
    first = _descend(packed, point, goal)
    return first.or_else(lambda point, rest: newton.minimise(packed, point, rest), goal)
