"""The exact solver: Newton-type steps, until the gap is proven to be small enough."""

import logging
from dataclasses import replace
from math import inf

from logitfit.backends import TINY
from logitfit.hessian.base import Precision
from logitfit.hessian.policy import HessianPolicy, WarmStart
from logitfit.objective import Objective, Point
from logitfit.solvers import proof_plans, stopping, unproven
from logitfit.solvers.descent import Descent, Next
from logitfit.solvers.directions import Directions
from logitfit.solvers.duality import Bound
from logitfit.solvers.line_search import (
    INVISIBLE,
    Step,
    margin_error,
    rounding_of,
    rounding_of_margins,
    search,
)
from logitfit.solvers.proof_plans import Plan
from logitfit.solvers.result import Result, Stop, StoppingCriteria
from logitfit.solvers.separation_watch import SeparationWatch
from logitfit.solvers.stopping import Verdict

_log = logging.getLogger(__name__)

_MOST_STALLS = 8
_UNDERFLOW = 1e-300  # a smaller F has no digits left for a gap
_FIRST_CHECK, _RECHECK = 2, 3  # steps before an active set is checked for rounding, and between
_PATIENCE_FULL, _PATIENCE_PARTIAL = 4, 40  # steps in a row without progress, before a stall
_PROGRESS = 0.7  # the predicted gap falling to this share of its least counts as progress
_WORTHWHILE = 1e-9  # of F: the least gain worth going on for, once the promise is proven
_FIRST_TARGET = 0.1  # the predicted gap at which a proof is first expected, over the one wanted
_NEAR = 30.0  # a proof is planned at each step once the predicted gap is within this factor of that
_REPLAN = 5  # and before that, with a partial model, at every so many steps
_LONG_PROOF = 4  # steps


def minimise(
    objective: Objective, point: Point, criteria: StoppingCriteria, start: WarmStart | None = None
) -> Result:
    """Minimise from an evaluated point, reusing a similar problem's Hessian if there is one."""
    return _Newton(objective, point, criteria, start).run()


class _Newton(Descent):
    """Steps by a model that a policy keeps, and stops on a proof."""

    def __init__(
        self,
        objective: Objective,
        point: Point,
        criteria: StoppingCriteria,
        start: WarmStart | None,
    ) -> None:
        super().__init__(point, criteria)
        self.policy = HessianPolicy(objective, point, start)
        self.in_float64 = objective.source.is_float64  # as the point was evaluated
        self.directions, self.watch = Directions(objective), SeparationWatch(objective)
        self.evidence, self.check = (
            proof_plans.first_evidence(objective, criteria),
            criteria.still_wanted,
        )
        self.target = (
            _FIRST_TARGET  # the predicted gap at which a proof is due, over the one wanted
        )
        self.first_predicted, self.least_predicted = 0.0, inf
        self.idle = self.stalls = 0  # steps in a row without progress, and times that it has ceased
        self.settled = False  # whether a step was taken only to put entries at zero or at a bound
        self._renewed()

    @property
    def objective(self) -> Objective:
        return self.policy.objective

    def _renewed(self) -> Next:
        """Catch up with a change of the model, or of the precision."""
        policy = self.policy
        while (
            self.objective.penalty.smooth
            and not self.criteria.rough
            and policy.raise_precision(self.point)
        ):
            pass
        if self.objective.source.is_float64 != self.in_float64:
            self.point, self.in_float64 = self.objective.evaluate(self.point.theta), True
            self.directions.forget()
            # F has changed by its rounding, which must not pass for progress.
            self.evidence = replace(self.evidence, bound=Bound(), point=None)
        # The memory knows less than a new whole Hessian, unless rounding blurs that at the end.
        if policy.hessian.is_full and not (self.idle and policy.hessian.is_ill_conditioned()):
            self.directions.forget()
        return Next.PROPOSE_AGAIN

    def propose(self) -> Step:
        self.untried = True  # whether nothing is known against the last step proposed
        return self.directions.propose(self.objective, self.policy.hessian, self.point)

    def decide(self, step: Step) -> Stop | Next:
        wanted = self.criteria.gap(self.point.value)
        decision = self._roughly(step, wanted) if self.criteria.rough else self._test(step, wanted)
        if self.watch.columns is not None:
            return Stop.SEPARATED
        if decision is not None:
            return decision
        if self.out_of_steps or self.point.value < _UNDERFLOW:
            return Stop.MAX_ITER if self.out_of_steps else Stop.STALLED
        # An active set's rounding shows only after use, and takes a factor of its own to see.
        due = not self.objective.penalty.smooth and len(self.values) % _RECHECK == _FIRST_CHECK
        if due and self.policy.raise_precision(self.point):
            return self._renewed()
        target = min(self.target * wanted, self._polish())
        return (
            self._renewed() if self.policy.review(self.point, step.predicted, target) else Next.TAKE
        )

    def _roughly(self, step: Step, wanted: float) -> Stop | None:
        """Believe the prediction, since the answer is only a start for another solve."""
        self.first_predicted = self.first_predicted or step.predicted
        self.target = max(1.0, self.criteria.reduction * self.first_predicted / (wanted + TINY))
        return Stop.CONVERGED if step.predicted <= self.target * wanted else None

    def _polish(self) -> float:
        """Return the predicted gap to which to go on, as far as the margins' rounding allows."""
        gap = self.criteria.polish * self.point.value
        if self.policy.hessian.precision is not Precision.WHITENED:
            return gap
        return max(gap, self.point.value * margin_error(self.objective, self.point.theta) ** 2)

    def _test(self, step: Step, wanted: float) -> Stop | Next | None:
        """Try for a proof if one is due, and stop once there is one and the point is polished."""
        self.watch.at_point(self.objective, self.point)
        polished = self.out_of_steps or step.predicted <= self._polish()
        # Planning reads every parameter a few times, so it is not done at every step.
        near = step.predicted <= _NEAR * self.target * wanted or self.out_of_steps or self.idle
        decision: Stop | Next | None = None
        if self.evidence.gap_at(self.objective, self.point) <= wanted:
            decision = Stop.CONVERGED
        elif near or not (self.policy.hessian.is_full or len(self.values) % _REPLAN):
            # Separation would never get polished, so it has to be looked for before.
            decision = self._follow_plan(step, wanted, may_attempt=polished or self.watch.active)
        return None if decision is Stop.CONVERGED and not polished else decision

    def _follow_plan(self, step: Step, wanted: float, *, may_attempt: bool) -> Stop | Next | None:
        """Find the fastest way to a proof, and do what it needs at this point."""
        plans, last = (
            proof_plans.plans(self.policy, self.point, step, wanted, self.evidence),
            self.out_of_steps,
        )
        if not plans:
            self.target = 1 / unproven.SAFETY_FACTOR
            return Stop.CONVERGED if self._estimate(step, wanted) else None
        plan = next((plan for plan in plans if not plan.steps), plans[0]) if last else plans[0]
        if step.predicted > 0:
            self.target = min(
                1.0, step.predicted * proof_plans.progress_needed(plan, wanted) / wanted
            )
        if step.predicted < wanted:
            if plan.steps > _LONG_PROOF and not self._still_wanted():
                return Stop.INTERRUPTED
            if plan.in_float64 and self.policy.promote():
                return self._renewed()
        if plan.steps or not may_attempt:
            return None
        if not (self.settled or last) and self._changes_active_set(step):
            self.settled = True  # a whole step leaves exact zeros where a shortened one did not
            return None
        return self._attempt(step, wanted, plan)

    def _still_wanted(self) -> bool:
        """Ask the caller, once, whether many more steps on this problem would be of use."""
        check, self.check = self.check, None
        return check is None or check(self.point)

    def _attempt(self, step: Step, wanted: float, plan: Plan) -> Stop | Next | None:
        """Ask the stopping test, and act on its verdict."""
        policy, point = self.policy, self.point
        verdict, self.evidence = stopping.judge(policy, point, step, wanted, self.evidence, plan)
        if verdict is Verdict.PROVEN:
            return Stop.CONVERGED
        if policy.fresh:
            self.watch.at_creeping_step(self.objective, step)
        elif self.watch.active:
            policy.outdated = True  # only a fresh Hessian's step can show separation
        if verdict is Verdict.RAISE_PRECISION and policy.promote():
            return self._renewed()
        if verdict is Verdict.REBUILD and (
            policy.raise_precision(point) or (not policy.fresh and policy.improve(point))
        ):
            return self._renewed()
        return None

    def _estimate(self, step: Step, wanted: float) -> bool:
        """Say whether a gap that cannot be proven is estimated to be small enough."""
        if not 0 <= unproven.SAFETY_FACTOR * step.predicted <= wanted:
            return False
        self.watch.look_at_each_column(self.objective)
        gap = unproven.checked_estimate(self.objective, self.point, step.predicted, wanted)
        _log.debug("proof: none, as the unpenalised block is too large; estimated gap %.1e", gap)
        self.policy.outdated = not gap <= wanted and not self.policy.fresh
        return gap <= wanted

    def _changes_active_set(self, step: Step) -> bool:
        """Say whether a step puts an entry at zero or at a bound, or takes one off."""
        penalty, theta, move = self.objective.penalty, self.point.theta, step.direction
        if penalty.smooth:
            return False
        _, low, high = penalty.active_set(theta, -move)
        at_edge = (theta == low) | (theta == high) | (move <= low - theta) | (move >= high - theta)
        return bool(self.objective.backend.xp.any((move != 0) & at_edge))

    def search(self, step: Step) -> Point | None:
        extend = self.policy.fresh and self.policy.hessian.is_full
        return search(self.objective, self.point, step, extend=extend)

    def moved(self, before: Point, step: Step) -> Stop | Next:
        objective, policy, after = self.objective, self.policy, self.point
        kept = self.evidence.bound.gap <= self.criteria.promised_gap(before.value)
        least_gain = max(_WORTHWHILE * before.value * kept, rounding_of(objective, before.value))
        if policy.hessian.precision is Precision.WHITENED:
            least_gain += rounding_of_margins(objective, before)
        gained = before.value - after.value > least_gain
        self.idle = (
            0 if gained or step.predicted < _PROGRESS * self.least_predicted else self.idle + 1
        )
        self.least_predicted = self.least_predicted if self.idle else step.predicted
        self.point = objective.with_best_shift(after)
        if policy.moved(self.point):
            self._renewed()
        if not (policy.hessian.is_full and policy.fresh):
            self.directions.learn(policy.hessian, before, after)
        patience = _PATIENCE_FULL if policy.hessian.is_full else _PATIENCE_PARTIAL
        return Next.PROPOSE_AGAIN if self.idle < patience else self.stuck(self.propose())

    def stuck(self, step: Step) -> Stop | Next:
        """Stop if the promise is kept. Otherwise try a better Hessian, and more precision."""
        self.untried = False
        policy, point, rounding = self.policy, self.point, self.idle > 0 or self.stalls > 0
        promised, decision = self.criteria.promised_gap(point.value), None
        if self.criteria.rough or self.evidence.gap_at(self.objective, point) <= promised:
            return Stop.CONVERGED
        _log.debug("solver: no progress at F = %.17g", point.value)
        if plans := proof_plans.plans(policy, point, step, promised, self.evidence):
            best = min(plans, key=lambda plan: (plan.expected + TINY, plan.seconds))
            decision = self._attempt(step, promised, next((p for p in plans if not p.steps), best))
        elif self._estimate(step, promised):
            decision = Stop.CONVERGED
        if decision is Stop.CONVERGED:
            return decision
        self.idle, self.least_predicted, self.stalls = 0, inf, self.stalls + 1
        self.directions.forget()
        if self.stalls > _MOST_STALLS or self.watch.columns is not None:
            return Stop.STALLED
        changed = decision is not None or (rounding and policy.promote())
        changed = (
            changed or policy.raise_precision(point) or policy.improve(point) or policy.promote()
        )
        # With the best model already, there may still be other ways to a proof.
        return self._renewed() if changed or self.stalls < len(plans) else Stop.STALLED

    def finish(self, stop: Stop, step: Step) -> Result:
        objective, point, watch = self.objective, self.point, self.watch
        bound = replace(self.evidence.bound, gap=self.evidence.gap_at(objective, point))
        if watch.active and not self.criteria.rough and stop is not Stop.MAX_ITER:
            watch.at_end(objective, point, self.policy.hessian, stalled=stop is Stop.STALLED)
            stop = stop if watch.columns is None else Stop.SEPARATED
        if (
            stop is Stop.CONVERGED
            and self.untried
            and not self.criteria.rough
            and 0 <= step.predicted < INVISIBLE * point.value
        ):
            point.theta = objective.penalty.clip(point.theta + step.direction)
        _log.debug("solver: %s after %d steps", stop.name, len(self.values))
        values = self.values or [point.value]
        return Result(point, stop, values, bound, watch.columns, self.policy.warm_start())
