"""Decides when a new model of the Hessian is worth its cost.

A fit starts on the rung of the ladder with the least expected time, and rebuilds or climbs when the
progress that it sees makes that a saving.
"""

from math import inf, log

from logitfit.objective import Point
from logitfit.objective.factor import NOISE
from logitfit.objective.joint import Joint
from logitfit.solvers.keeper import Keeper
from logitfit.solvers.ladder import Rung


class Schedule(Keeper):
    """A keeper that watches the steps made with its model."""

    spent = 0.0  # estimated seconds, on the steps of this solve
    due: Rung | None = None  # to be built at the next point

    def rebuild(self, point: Point, rung: Rung) -> None:
        self.due = None
        super().rebuild(point, rung)

    def moved(self, point: Point) -> None:
        """Note that a step was taken, and rebuild at once if the model is plainly out of date."""
        self.fresh = False
        self.spent += self.rung.step
        if self.due or self._is_outdated(point.value):
            self.rebuild(point, self.due or self.rung)

    def _is_outdated(self, value: float) -> bool:
        rung, steps, objective = self.rung, len(self.gaps), self.objective
        if rung.kind is not Joint:
            return self.value > 1.3 * value and rung.build < 0.7 * steps * rung.step
        # Where the time goes on calls and not on rows, plain Newton is fastest until the end.
        if rung.build < rung.step and objective.source.backend.costs.is_mostly_calls(
            objective.pass_seconds()
        ):
            return self.value > (1 + 1e-7) * value
        return self.value > 1.15 * value and rung.build < (1 + steps) * rung.step

    def rate(self) -> float:
        """Return the factor by which recent steps have multiplied the gap."""
        gaps = self.gaps
        window = min(len(gaps) - 1, 2 if self.rung.kind is Joint else 10)
        if window < 1 or not gaps[-1] > 0:
            return max(self.rung.rate, 0.1)
        return float(min(max((gaps[-1] / gaps[-1 - window]) ** (1 / window), 1e-9), 0.98))

    def review(self, point: Point, predicted: float, wanted: float) -> bool:
        """Rebuild or climb if that should save time on the way to a gap, and say so."""
        gaps = self.gaps
        if not predicted < 1e3 * point.value and not (self.fresh and self.rung.fraction == 1):
            return self.sharpen(point)  # no gap is that large: the model has missed something
        gaps.append(min(predicted, gaps[-1]) if gaps else predicted)
        if self.fresh or (len(gaps) == 1 and self.doubt < inf):
            return False
        if not wanted > 0:
            return self.sharpen(point)
        rung = self._faster_rung(point.value, predicted, log(max(gaps[-1] / wanted, 1.0)))
        if rung is None:
            return False
        if not self.objective.penalty.smooth and self.is_blurred(NOISE[4]):
            self.in_float64 = True  # a face's rounding shows only after use
        if self.objective.backend.costs.rounds_per_read > 1 and self.doubt < inf:
            self.due = rung  # where waiting is dear, the step that was waited for is taken first
            return False
        self.rebuild(point, rung)
        return True

    def _faster_rung(self, value: float, predicted: float, distance: float) -> Rung | None:
        """Return a rung that would shrink the gap by exp(distance) sooner than going on would."""
        rung, on_this_model = self.rung, (len(self.gaps) - 1) * self.rung.step
        # No model may cost much more than the steps that it is to improve on.
        higher = self.rungs[self.rungs.index(rung) + 1 :]
        options = [other for other in higher if other.build < 4 * self.spent + rung.step]
        # Building the same model again helps only if the curvature has changed since.
        stale = self.value > 1.03 * value or on_this_model > 0.6 * self.spent > 20 * rung.build
        again = stale or self.improvable or (rung.kind is Joint and rung.fraction == 1)
        if again and rung.build < 2 * on_this_model + rung.step:
            options.insert(0, rung)
        best = min(options, key=lambda other: other.seconds(distance, gap=predicted), default=None)
        staying = rung.step * distance / -log(self.rate())
        return best if best and best.seconds(distance, gap=predicted) < staying else None
