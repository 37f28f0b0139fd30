"""Shows that F - F* is small, by evidence that a poor model of the Hessian cannot fake.

The ridge term gives a bound outright. Otherwise the gap is g' H^-1 g / 2 only if H holds along the
way, which an outlying row or a separated category belies: their curvature hides a long descent,
and melts away as they move. So the curvature is looked at again, well beyond the next step.
"""

from math import inf

from logitfit.backends import Array
from logitfit.objective import Objective, Point
from logitfit.objective.curvature import largest_move
from logitfit.objective.hessians import Diagonal, Request
from logitfit.objective.joint import Joint
from logitfit.solvers.line_search import Step
from logitfit.solvers.schedule import Schedule
from logitfit.solvers.separation_watch import SeparationWatch

# A whole Hessian is believed if no row's curvature has fallen by more than this factor since it
# was built, nor would on a step this many times as long as the longest that may remain.
_STEADY = 8.0
_STEPS_AHEAD = 4.0  # at which a partial model is checked
_ROOM = 10.0  # for a change in the intercept's curvature
_LONG_SERVICE = 10  # steps


def ridge_bound(
    objective: Objective, steepest: Array, means: Array | None, totals: Array
) -> list[Array]:
    """Bound the gap by strong convexity, F - F* <= |g|^2 / (2 ridge), if every column has a ridge.

    The intercept has none, so it is eliminated by each class's total curvature and the columns'
    means under it (None if they are zero), with room for those having changed.
    """
    backend, ridge = objective.backend, objective.penalty.ridge
    if not objective.penalty.all_ridged:
        return []
    if not objective.intercept:
        return [0.5 * backend.dot(steepest, steepest / ridge)]
    by_coef, by_intercept = steepest[:, :-1], steepest[:, -1:]
    if means is not None:
        by_coef = by_coef - by_intercept * means
    of_intercept = backend.dot(by_intercept, by_intercept / totals)
    of_coef = backend.total(backend.xp.vecdot(by_coef, by_coef / ridge[:-1]))
    return [0.5 * of_coef + _ROOM * of_intercept]


def penalty_bound(objective: Objective, point: Point, means: Array, totals: Array) -> float:
    """Bound the gap by the ridge, or by a lasso term on every column, whichever does better.

    For a subgradient g, convexity gives F - F* <= sum_j |g_j| |w_j - w*_j|. The lasso terms of w
    and w* are each at most F, so that is at most 2 F max_j |g_j| / lasso_j.
    """
    backend, xp, penalty = objective.backend, objective.backend.xp, objective.penalty
    if penalty.lasso is None:
        return backend.read(*ridge_bound(objective, point.gradient, means, totals))[0]
    gradient, of_intercept = point.gradient, 0.0
    if objective.intercept:
        by_intercept = gradient[:, -1:]
        gradient = objective.join(gradient[:, :-1] - by_intercept * means, by_intercept)
        of_intercept = _ROOM * backend.dot(by_intercept, by_intercept / totals)
    steepest = penalty.steepest(point.theta, gradient)
    worst = xp.max(objective.coefficients(xp.abs(steepest) / (penalty.lasso + 1e-300)))
    by_lasso = 2 * point.value * worst + of_intercept
    return min(backend.read(by_lasso, *ridge_bound(objective, steepest, None, totals)))


class Certificate:
    """The least bound shown on the gap. Steps only lower F, so it stays true."""

    def __init__(self, schedule: Schedule, watch: SeparationWatch) -> None:
        self.schedule, self.watch, self.gap = schedule, watch, inf

    def shows(self, wanted: float, point: Point, step: Step, *, insist: bool) -> bool:
        """Try to show a gap of at most `wanted`. On failure the schedule may change its model."""
        schedule, hessian = self.schedule, self.schedule.hessian
        self.gap = min(self.gap, step.bound)
        credible = step.predicted > -1e-25 * point.value  # a negative gap shows a broken model
        if self.gap <= wanted or not (credible and schedule.doubt * step.predicted <= wanted):
            return self.gap <= wanted
        if not insist and 10 * step.bound * schedule.rate() < wanted:
            return False  # one more step gives the ridge's bound, at the price of a check
        if isinstance(hessian, Joint):
            self.gap = min(self.gap, self._by_whole_hessian(hessian, wanted, point, step))
        else:
            self.gap = min(self.gap, self._by_partial_model(wanted, point, step))
        return self.gap <= wanted

    def _by_whole_hessian(self, hessian: Joint, wanted: float, point: Point, step: Step) -> float:
        schedule, doubt = self.schedule, self.schedule.doubt
        if schedule.mend_precision(point):
            return inf
        gap = doubt * hessian.hidden_factor() * step.predicted
        if gap > wanted and not self.watch.active:
            if len(schedule.gaps) > _LONG_SERVICE:
                schedule.distrust()  # a row that blurred the model may have lost its curvature
            return inf
        fall = hessian.curvature_fall(point.theta + _STEADY * doubt * step.newton, _STEADY)
        if fall <= _STEADY:
            return max(1.0, fall / 2) * gap
        if schedule.fresh:
            self.watch.at_creeping_step(schedule.objective, step)
        else:
            schedule.distrust()
        return inf

    def _by_partial_model(self, wanted: float, point: Point, step: Step) -> float:
        """Check a model that may be old, or blind to single columns, against a fresh diagonal."""
        schedule, objective = self.schedule, self.schedule.objective
        backend, xp, penalty = objective.backend, objective.backend.xp, objective.penalty
        self.watch.look_at_each_column(objective)
        here = Diagonal(Request(objective, point.theta, 1.0, True))
        steepest = penalty.steepest(point.theta, here.centred(point.gradient))
        curvatures = here.of_data + penalty.ridge
        plain = (
            penalty.prox(point.theta - here.centred(point.gradient) / curvatures, 1 / curvatures)
            - point.theta
        )
        gap = max(
            schedule.doubt * step.predicted, -5 * backend.read(backend.dot(steepest, plain))[0]
        )
        far = here.uncentred(_STEPS_AHEAD * plain)
        if gap <= wanted and not largest_move(objective, far) <= 1:
            ahead = Diagonal(Request(objective, point.theta + far, 1.0, True))
            (fall,) = backend.read(xp.max(curvatures / (ahead.of_data + penalty.ridge)))
            gap = gap if fall <= _STEADY else inf
        if not gap <= wanted and not schedule.fresh:
            schedule.sharpen(point)
        return gap
