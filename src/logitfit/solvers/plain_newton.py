"""Textbook Newton steps, for a problem so small that array calls outweigh their arithmetic.

Nothing is sampled, scheduled or remembered. Whatever cannot be proven from one well-conditioned
Hessian is left to `newton`.
"""

import logging
from math import inf, sqrt

from logitfit.backends import TINY, Array
from logitfit.hessian.cholesky import factor_from_below, on_active_set
from logitfit.hessian.full import DAMPING
from logitfit.hessian.policy import WarmStart
from logitfit.objective import Objective, Point
from logitfit.objective.packed import Packed, packed_if_small
from logitfit.solvers import active_set, duality, newton
from logitfit.solvers.descent import Descent, Next
from logitfit.solvers.duality import Bound, Obstacle
from logitfit.solvers.line_search import INVISIBLE, Step, rounding_of, search
from logitfit.solvers.result import Result, Stop, StoppingCriteria

_log = logging.getLogger(__name__)

# The proof takes this share off the Hessian's diagonal. If it is still definite, then rounding in
# the gradient adds far less to the gap than the rounding of F does.
_WELL_CONDITIONED = 1e-10
# The floor on the curvature, over the predicted gap. No probability then moves by over a quarter.
_FLOOR = 32.0
_LEAST_PREDICTED = 1e-20  # of F: below this, a prediction is rounding
# These only tune speed.
_MOST_STEPS, _MOST_LASSO_STEPS, _LASSO_PATIENCE = 30, 12, 4
_LARGEST_SET = 0.8  # entries for each row; a larger active set is nearly singular
_SLACK = 10.0  # the predicted gap goes this far below the one wanted, since steps are cheap
_WELL_WITHIN = 0.01  # of the gap that is wanted
_FAR = 1e-5  # of F: a lasso with a larger gap gets a new Hessian without first trying the old one


class _Model:
    """The Hessian at one point, which proposes steps from that point and from later ones."""

    def __init__(self, objective: Packed, theta: Array) -> None:
        self.objective, self.backend = objective, objective.backend
        self.matrix = objective.hessian(theta)
        self.triangle = self.backend.cholesky(self.matrix) if objective.penalty.smooth else None

    def centred(self, gradient: Array) -> Array:
        return gradient

    def uncentred(self, step: Array) -> Array:
        return step

    def times(self, steps: Array) -> Array:
        return steps @ self.matrix

    def solve_on(self, active: Array, gradient: Array) -> Array:
        damping = DAMPING * self.backend.xp.linalg.diagonal(self.matrix)
        return self.backend.solve_on(active[0, :], self.matrix, damping, gradient[0, :])[None, :]

    def step(self, point: Point) -> Step:
        """Return Newton's step. It predicts an infinite gap if the problem needs more care."""
        backend, xp, penalty = self.backend, self.backend.xp, self.objective.penalty
        if self.triangle is not None:
            whitened = self.triangle.forward(xp.reshape(point.gradient, (1, -1)))
            (fall,) = backend.read(backend.dot(whitened, whitened))
            direction = -xp.reshape(self.triangle.backward(whitened), point.theta.shape)
            return Step(direction, -fall, 0.5 * fall)
        if penalty.smooth or self._is_crowded(point):
            return Step(point.theta, 0.0, inf)
        return active_set.propose(penalty, self, point, thorough=False)

    def _is_crowded(self, point: Point) -> bool:
        penalty, most = self.objective.penalty, _LARGEST_SET * self.objective.block.n_rows
        if point.theta.shape[1] <= most:
            return False
        moving = penalty.min_norm_subgradient(point.theta, point.gradient) != 0
        return self.backend.read(self.backend.total(moving))[0] > most


def bound_gap(objective: Packed, point: Point, predicted: float) -> Bound:
    """Bound the gap as `duality` does, with every entry that may move in the block.

    No pass is needed to measure the move. A step of length v in the Hessian's norm changes no
    probability by more than a share v / sqrt(floor), nor any gradient by more than v sqrt(H_jj).
    """
    backend, xp, penalty, theta = (
        objective.backend,
        objective.backend.xp,
        objective.penalty,
        point.theta,
    )
    floor = _FLOOR * max(predicted, _LEAST_PREDICTED * point.value) + TINY
    matrix, subgradient, active = objective.hessian(theta, floor), point.gradient, None
    if not penalty.smooth:
        subgradient, lengths = (
            penalty.min_norm_subgradient(theta, subgradient),
            xp.sqrt(xp.linalg.diagonal(matrix)),
        )
        active, _, _ = penalty.active_set(theta, subgradient)
        matrix = on_active_set(backend, matrix, active)
    triangle = factor_from_below(backend, matrix, _WELL_CONDITIONED)
    if triangle is None:
        return Bound(obstacle=Obstacle.HESSIAN)
    whitened = triangle.forward(xp.reshape(subgradient, (1, -1)))
    length = sqrt(backend.read(backend.dot(whitened, whitened))[0])
    gap = duality.gap_by_move(length, length / sqrt(floor)) + rounding_of(objective, point.value)
    if active is not None:
        error = (length + duality.gradient_error(objective)) * lengths
        violation = xp.where(active, 0.0, duality.violations(penalty, theta, point.gradient, error))
        gap += backend.read(duality.gap_by_penalty(penalty, point, violation))[0]
    return Bound(gap if gap < inf else inf, reach=0.5 * length)


class _PlainNewton(Descent):
    """Steps until the gap is proven. Any other end counts as a stall."""

    def __init__(self, objective: Packed, point: Point, criteria: StoppingCriteria) -> None:
        super().__init__(point, criteria)
        self.objective, self.bound, self.last = objective, Bound(), inf
        self._rebuild()

    def _rebuild(self) -> Next:
        self.model, self.fresh = _Model(self.objective, self.point.theta), True
        return Next.PROPOSE_AGAIN

    def propose(self) -> Step:
        return self.model.step(self.point)

    def decide(self, step: Step) -> Stop | Next:
        criteria, value, predicted = self.criteria, self.point.value, step.predicted
        gap = criteria.gap(value)
        wanted = min(gap if criteria.rough else gap / _SLACK, criteria.polish * value)
        # An earlier point's Hessian serves while two more steps at its rate would be enough.
        serves = (
            predicted < self.last
            and predicted * (predicted / self.last) ** 2 < _WELL_WITHIN * wanted
        )
        if not (self.fresh or serves):
            return self._rebuild()
        if predicted <= wanted:
            self.bound = (
                self.bound if criteria.rough else bound_gap(self.objective, self.point, predicted)
            )
            if criteria.rough or self.bound.gap <= gap:
                return Stop.CONVERGED
        most_steps = _MOST_STEPS if self.objective.penalty.smooth else _MOST_LASSO_STEPS
        spent = self.out_of_steps or len(self.values) >= most_steps
        # So near the optimum, only rounding keeps a Newton step from shrinking the gap.
        spent = spent or _WELL_WITHIN * gap > predicted > 0.5 * self.last
        # A lasso's steps are damped, and crawl where columns are nearly collinear.
        crawls = len(self.values) >= _LASSO_PATIENCE and predicted > 0.5 * self.last
        spent = spent or (crawls and not self.objective.penalty.smooth)
        hopeless = predicted <= wanted and self.bound.obstacle is Obstacle.HESSIAN
        return (
            Stop.STALLED
            if spent or hopeless or not _LEAST_PREDICTED * value < predicted < inf
            else Next.TAKE
        )

    def search(self, step: Step) -> Point | None:
        return search(self.objective, self.point, step, extend=self.fresh)

    def moved(self, before: Point, step: Step) -> Next:
        self.fresh, self.last = False, step.predicted
        far = not self.objective.penalty.smooth and step.predicted > _FAR * self.point.value
        return self._rebuild() if far else Next.PROPOSE_AGAIN

    def finish(self, stop: Stop, step: Step) -> Result:
        point = self.point
        _log.debug("solver: plain Newton: %s after %d steps", stop.name, len(self.values))
        if stop is not Stop.CONVERGED:
            return Result(point, stop, self.values)
        if step.predicted < INVISIBLE * point.value:
            point.theta = self.objective.penalty.clip(point.theta + step.direction)
        return Result(point, stop, self.values or [point.value], self.bound)


def minimise(
    objective: Objective, point: Point, criteria: StoppingCriteria, start: WarmStart | None = None
) -> Result:
    """Like `newton.minimise`, but with plain steps first if the problem is small."""
    packed = packed_if_small(objective)
    if not isinstance(packed, Packed):
        return newton.minimise(objective, point, criteria, start)
    if not objective.source.is_float64:
        point = packed.evaluate(point.theta)  # without float32's rounding
    first = _PlainNewton(packed, point, criteria).run()
    return first.or_else(
        lambda point, rest: newton.minimise(packed.unpacked, point, rest), criteria
    )
