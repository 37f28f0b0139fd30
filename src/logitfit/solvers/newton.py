"""The exact solver: Newton-type steps, until the gap is shown to be small enough."""

from math import inf

from logitfit.backends import Array
from logitfit.objective import Objective, Point
from logitfit.objective.hessians import Diagonal, Hessian, Joint
from logitfit.objective.separation import lone_separators, separating_columns
from logitfit.solvers import proximal_newton, quasi_newton
from logitfit.solvers.line_search import Step, rounding_of, search
from logitfit.solvers.result import Goal, Heirloom, Result, Stop
from logitfit.solvers.schedule import Schedule, is_blurred

# A prediction is believed if no row's curvature has fallen by more than this factor since the
# Hessian was built, nor would on a step this many times as long as the longest that may remain.
_STEADY = 8.0
import os
TRACE = os.environ.get("TRACE")


def minimise(objective: Objective, point: Point, goal: Goal, heirloom: Heirloom | None = None) -> Result:
    """Minimise from an evaluated point, reusing the Hessian of a similar problem if there is one."""
    return _Descent(objective, point, goal, heirloom).run()


class _Descent:
    def __init__(self, objective: Objective, point: Point, goal: Goal, heirloom: Heirloom | None) -> None:
        self.point, self.goal = point, goal
        self.schedule = Schedule(objective, point, heirloom)
        self.memory = quasi_newton.Memory(objective)
        self.values: list[float] = []
        self.separating: Array | None = None
        self.certified = inf  # a gap that has been shown not to be exceeded
        self.idle = 0  # steps in a row without progress
        self.least_predicted = inf
        self.first_predicted = 0.0
        self.separated_below = 1e-7 * objective.source.layout.n_rows

    @property
    def objective(self) -> Objective:
        return self.schedule.objective

    def run(self) -> Result:
        while True:
            hessian = self.schedule.hessian
            step = self._propose()
            if TRACE: print(f"   n={self.objective.source.layout.n_rows} p={self.objective.shape} it={len(self.values)} F={self.point.value:.10g} pred={step.predicted:.3g} bound={step.bound:.3g} {type(hessian).__name__} f={self.schedule.rung.fraction:.3g} doubt={self.schedule.doubt:.3g} {'FRESH' if self.schedule.fresh else ''} {hessian.noise}")
            stop = self._verdict(step)
            if stop is None and self.schedule.hessian is hessian and not self._review(step):
                stop = self._advance(step)
            if stop is not None:
                return self._finish(stop, step)
            if self.schedule.hessian is not hessian and isinstance(self.schedule.hessian, Joint):
                self.memory.clear()  # they know less than the new Hessian does

    def _propose(self) -> Step:
        objective, hessian, point = self.objective, self.schedule.hessian, self.point
        if objective.penalty.smooth:
            return quasi_newton.propose(objective, hessian, self.memory, point)
        if isinstance(hessian, Diagonal):
            return quasi_newton.propose_on_face(objective, hessian, self.memory, point)
        assert isinstance(hessian, Joint)
        return proximal_newton.propose(objective, hessian, point)

    def _review(self, step: Step) -> bool:
        goal, schedule = self.goal, self.schedule
        doubt = 1.0 if goal.rough else min(schedule.doubt, step.bound / (step.predicted + 1e-300))
        wanted = min(goal.gap(self.point.value) / max(doubt, 1.0), goal.polish * self.point.value)
        wanted = max(wanted, goal.reduction * self.first_predicted)
        return schedule.review(self.point, step.predicted, wanted)

    def _verdict(self, step: Step) -> Stop | None:
        """Say why to stop at this point, if there is a reason."""
        goal, point, any_free = self.goal, self.point, self.objective.penalty.any_free
        wanted = goal.gap(point.value)
        if goal.rough:
            self.first_predicted = self.first_predicted or step.predicted
            done = step.predicted <= max(wanted, goal.reduction * self.first_predicted)
        else:
            if any_free and point.value < self.separated_below:
                self.separated_below = 1e-3 * point.value
                self.separating = separating_columns(self.objective, point.theta)
            polished = step.predicted <= goal.polish * point.value
            # Separation would never get polished, so it has to be looked for before.
            done = (polished or any_free) and self._gap_is_below(wanted, step) and polished
        if self.separating is not None:
            return Stop.SEPARATED
        if done:
            return Stop.CONVERGED
        return self._short_of_goal(step, Stop.MAX_ITER) if len(self.values) >= goal.max_iter else None

    def _short_of_goal(self, step: Step, reason: Stop) -> Stop:
        value = self.point.value
        wanted = self.goal.promised_gap(value) if reason is Stop.STALLED else self.goal.gap(value)
        return Stop.CONVERGED if self._gap_is_below(wanted, step, insist=True) else reason

    def _gap_is_below(self, wanted: float, step: Step, *, insist: bool = False) -> bool:
        """Try to show that F - F* <= wanted.

        The ridge term gives a bound outright. Otherwise the gap is g' H^-1 g / 2 only if H holds
        along the way, which an outlying row or a separated category belies.
        """
        schedule, point = self.schedule, self.point
        hessian = schedule.hessian
        self.certified = min(self.certified, step.bound)
        doubt = schedule.doubt
        if self.certified <= wanted or not doubt * step.predicted <= wanted:
            return self.certified <= wanted
        if isinstance(hessian, Joint):
            if not insist and step.bound * schedule.rate() < wanted:
                return False  # one more step gives the ridge's bound, at the price of the check
            hessian.factor_last_face()
            if hessian.noise > 1e-9 and is_blurred(hessian):
                schedule.sharpen(point)
                return False
            fall = hessian.curvature_fall(point.theta + _STEADY * doubt * step.direction, _STEADY)
            if TRACE: print("      fall", fall)
            if not fall <= _STEADY:
                if not schedule.fresh:
                    schedule.distrust()
                elif self.objective.penalty.any_free:
                    self.separating = separating_columns(self.objective, step.direction)
                return False
            doubt *= max(1.0, fall / 2)
        elif self.objective.penalty.any_free:
            self.separating = lone_separators(self.objective)
        self.certified = min(self.certified, doubt * step.predicted)
        return self.certified <= wanted

    def _advance(self, step: Step) -> Stop | None:
        """Take the step, or deal with being unable to."""
        objective, schedule, before = self.objective, self.schedule, self.point
        newton = schedule.fresh and isinstance(schedule.hessian, Joint)
        after = search(objective, before, step, extend=newton)
        if after is not None:
            gained = before.value - after.value > rounding_of(objective, before.value)
            self.idle = 0 if gained or step.predicted < 0.7 * self.least_predicted else self.idle + 1
            self.least_predicted = step.predicted if not self.idle else self.least_predicted
            s, y = after.theta - before.theta, after.gradient - before.gradient
            if objective.penalty.smooth:
                self.memory.remember(s, y)
            elif isinstance(schedule.hessian, Diagonal):
                self.memory.remember(schedule.hessian.centred_step(s), schedule.hessian.centred(y))
            self._move(after, step)
            if self.idle < (4 if isinstance(schedule.hessian, Joint) else 40):
                return None
        return self._unstick(step, failed=after is None)

    def _move(self, point: Point, step: Step) -> None:
        self.point = point
        self.values.append(point.value)
        self.schedule.moved(point)
        if self.goal.report:
            self.goal.report(point.value, step.predicted)

    def _unstick(self, step: Step, *, failed: bool) -> Stop | None:
        schedule, hessian = self.schedule, self.schedule.hessian
        stop = self._short_of_goal(step, Stop.STALLED)
        if self.separating is not None:
            return Stop.SEPARATED
        if stop is Stop.CONVERGED or self.goal.rough:
            return stop
        self.idle, self.least_predicted = 0, inf
        self.stalls = getattr(self, "stalls", 0) + 1
        self.memory.clear()
        if self.stalls > 6:
            return stop
        if schedule.hessian is not hessian:
            return None
        if (self.stalls > 1 or not failed) and schedule.promote():
            self.point = self.objective.evaluate(self.point.theta)
            return None
        return None if schedule.sharpen(self.point) or schedule.promote() else stop

    def _finish(self, stop: Stop, step: Step) -> Result:
        objective, point = self.objective, self.point
        if stop is Stop.CONVERGED and not self.goal.rough:
            if step.predicted < 1e-14 * point.value:
                # F cannot tell the last step from none, but the coefficients can.
                point.theta = objective.penalty.clip(point.theta + step.direction)
            elif not objective.penalty.smooth and len(self.values) < self.goal.max_iter:
                # A whole step leaves exact zeros where a shortened one left small numbers.
                self.point = search(objective, point, step, extend=False) or point
                self.values.append(self.point.value)
        values = self.values or [point.value]
        return Result(self.point, stop, values, step.predicted, self.separating, self.schedule.heirloom())
