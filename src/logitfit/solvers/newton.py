"""The exact solver: Newton-type steps, until the gap is shown to be small enough."""

from math import inf

from logitfit.objective import Objective, Point
from logitfit.objective.hessians import Diagonal
from logitfit.objective.joint import Joint
from logitfit.solvers import proximal_newton, quasi_newton
from logitfit.solvers.certificate import Certificate
from logitfit.solvers.line_search import INVISIBLE, Step, rounding_of, search
from logitfit.solvers.result import Goal, Heirloom, Result, Stop
from logitfit.solvers.schedule import Schedule
from logitfit.solvers.separation_watch import SeparationWatch

_MOST_STALLS = 8
_LONG_DESCENT = 10  # steps


def minimise(
    objective: Objective, point: Point, goal: Goal, heirloom: Heirloom | None = None
) -> Result:
    """Minimise from an evaluated point, reusing a similar problem's Hessian if there is one."""
    return _Descent(objective, point, goal, heirloom).run()


class _Descent:
    """The state of one solve."""

    def __init__(
        self, objective: Objective, point: Point, goal: Goal, heirloom: Heirloom | None
    ) -> None:
        self.objective, self.point, self.goal = objective, point, goal
        self.schedule = Schedule(objective, point, heirloom)
        self.hessian = self.schedule.hessian
        self.memory = quasi_newton.Memory(objective)
        self.watch = SeparationWatch(objective)
        self.values: list[float] = []
        self.certificate = Certificate(self.schedule, self.watch)
        self.first_predicted = 0.0
        self.least_predicted = inf
        self.idle = 0  # steps in a row without progress
        self.stalls = 0

    def run(self) -> Result:
        while True:
            self._catch_up()
            step = self._propose()
            stop = self._verdict(step)
            if stop is None and not self._is_behind() and not self._review(step):
                stop = self._advance(step)
            if stop is not None:
                return self._finish(stop, step)

    def _is_behind(self) -> bool:
        """Say whether the schedule has changed the Hessian or the precision since the step."""
        return (
            self.hessian is not self.schedule.hessian
            or self.objective is not self.schedule.objective
        )

    def _catch_up(self) -> None:
        schedule = self.schedule
        if self.objective.penalty.smooth and not self.goal.rough:
            schedule.mend_precision(self.point)
        if self.objective is not schedule.objective:
            self.objective = schedule.objective
            self.point = self.objective.evaluate(self.point.theta)
            self.memory.clear()
        old, self.hessian = self.hessian, schedule.hessian
        renewed = old is not self.hessian and isinstance(self.hessian, Joint)
        # The memory knows less than a new whole Hessian, unless rounding blurs that at the end.
        if renewed and not (self.idle and schedule.is_blurred()):
            self.memory.clear()

    def _propose(self) -> Step:
        objective, hessian, point = self.objective, self.hessian, self.point
        if objective.penalty.smooth:
            # With a whole Hessian, the ridge's bound is of use only in the last steps.
            near = not self.values or self.least_predicted < 1e5 * self.goal.gap(point.value)
            bounded = near or not isinstance(hessian, Joint)
            return quasi_newton.propose(objective, hessian, self.memory, point, bounded=bounded)
        if isinstance(hessian, Diagonal):
            return quasi_newton.propose_on_face(objective, hessian, self.memory, point)
        assert isinstance(hessian, Joint)
        return proximal_newton.propose(objective, hessian, point)

    def _review(self, step: Step) -> bool:
        """Tell the schedule how small the prediction has to get, and say if it rebuilt."""
        goal, value = self.goal, self.point.value
        # A face's rounding shows only after use, and takes a factor of its own to see.
        due = (
            not self.objective.penalty.smooth
            and len(self.values) % _LONG_DESCENT == _LONG_DESCENT - 1
        )
        if due and self.schedule.mend_precision(self.point):
            return True
        doubt = (
            1.0 if goal.rough else min(self.schedule.doubt, step.bound / (step.predicted + 1e-300))
        )
        wanted = min(goal.gap(value) / max(doubt, 1.0), goal.polish * value)
        return self.schedule.review(
            self.point, step.predicted, max(wanted, goal.reduction * self.first_predicted)
        )

    def _verdict(self, step: Step) -> Stop | None:
        """Say why to stop at this point, if there is a reason."""
        goal, wanted = self.goal, self.goal.gap(self.point.value)
        out_of_steps = goal.is_spent(len(self.values), self.point.value)
        if goal.rough:
            self.first_predicted = self.first_predicted or step.predicted
            done = step.predicted <= max(wanted, goal.reduction * self.first_predicted)
        else:
            self.watch.at_point(self.objective, self.point)
            polished = out_of_steps or step.predicted <= goal.polish * self.point.value
            # Separation would never get polished, so it has to be looked for before.
            due = polished or self.watch.active
            shown = due and self.certificate.shows(wanted, self.point, step, insist=out_of_steps)
            done = shown and polished
        if self.watch.columns is not None:
            return Stop.SEPARATED
        return Stop.CONVERGED if done else Stop.MAX_ITER if out_of_steps else None

    def _advance(self, step: Step) -> Stop | None:
        """Take the step, or deal with being unable to."""
        objective, hessian, before = self.objective, self.hessian, self.point
        after = search(
            objective, before, step, extend=self.schedule.fresh and isinstance(hessian, Joint)
        )
        if after is None:
            return self._unstick(step)
        # Once the promise is shown to be kept, only steps that gain much are worth going on for.
        kept = self.certificate.gap <= self.goal.promised_gap(before.value)
        least_gain = max(1e-9 * before.value if kept else 0, rounding_of(objective, before.value))
        gained = before.value - after.value > least_gain
        self.idle = 0 if gained or step.predicted < 0.7 * self.least_predicted else self.idle + 1
        self.least_predicted = self.least_predicted if self.idle else step.predicted
        self.point = objective.with_best_shift(after)
        self.values.append(self.point.value)
        if self.goal.report:
            self.goal.report(self.point.value, step.predicted)
        self.schedule.moved(self.point)
        self._remember(before, after)
        patience = 4 if isinstance(hessian, Joint) else 40
        return None if self.idle < patience else self._unstick(step)

    def _remember(self, before: Point, after: Point) -> None:
        hessian, smooth = self.schedule.hessian, self.objective.penalty.smooth
        if isinstance(hessian, Joint) and (self.schedule.fresh or not smooth):
            return
        s, y = after.theta - before.theta, after.gradient - before.gradient
        self.memory.remember(*((s, y) if smooth else (hessian.centred_step(s), hessian.centred(y))))

    def _unstick(self, step: Step) -> Stop | None:
        """Stop if the promise is kept. Otherwise try a better Hessian, and more precision."""
        schedule, rounding = self.schedule, self.idle > 0 or self.stalls > 0
        promised = self.goal.promised_gap(self.point.value)
        if self.goal.rough or self.certificate.shows(promised, self.point, step, insist=True):
            return Stop.CONVERGED
        self.idle, self.least_predicted, self.stalls = 0, inf, self.stalls + 1
        self.memory.clear()
        if self.stalls > _MOST_STALLS or self.watch.columns is not None:
            return Stop.STALLED
        if self._is_behind() or (rounding and schedule.promote()):
            return None
        return None if schedule.sharpen(self.point) or schedule.promote() else Stop.STALLED

    def _changes_face(self, step: Step) -> bool:
        """Say whether a step puts an entry at zero or at a bound, or takes one off."""
        penalty, theta, backend = self.objective.penalty, self.point.theta, self.objective.backend
        if penalty.smooth:
            return False
        _, low, high = penalty.face(theta, -step.direction)
        changed = (step.direction != 0) & (
            (theta == low)
            | (theta == high)
            | (step.direction <= low - theta)
            | (step.direction >= high - theta)
        )
        return bool(backend.xp.any(changed))

    def _finish(self, stop: Stop, step: Step) -> Result:
        objective, point, hessian, watch = self.objective, self.point, self.hessian, self.watch
        if watch.active and not self.goal.rough and stop is not Stop.MAX_ITER:
            watch.at_end(objective, point, hessian, stalled=stop is Stop.STALLED)
            stop = stop if watch.columns is None else Stop.SEPARATED
        if stop is Stop.CONVERGED and not self.goal.rough:
            if step.predicted < INVISIBLE * point.value:
                point.theta = objective.penalty.clip(point.theta + step.direction)
            elif len(self.values) < self.goal.max_iter and self._changes_face(step):
                # A whole step leaves exact zeros where a shortened one left small numbers.
                point = search(objective, point, step, extend=False) or point
                self.values.append(point.value)
        values = self.values or [point.value]
        return Result(point, stop, values, step.predicted, watch.columns, self.schedule.heirloom())
