"""Decides when a new model of the Hessian is worth its cost.

A fit starts on the rung of the ladder with the least expected time, and rebuilds or climbs when the
progress that it sees makes that a saving.
"""

from dataclasses import replace
from math import inf, log

from logitfit.objective import Objective, Point
from logitfit.objective.factor import NOISE, UnusableHessianError
from logitfit.objective.hessians import Hessian, Joint, Request
from logitfit.solvers.ladder import Rung, first_rung, joint_rung, ladder
from logitfit.solvers.result import Heirloom

# By how much a model may understate the gap. A sample that took rows by leverage is close to the
# truth; of a model that leaves out parts of the Hessian, little is known.
_EXACT_DOUBT, _SAMPLED_DOUBT, _PARTIAL_DOUBT, _FACE_DOUBT = 2.0, 4.0, 1e6, 100.0


class Schedule:
    """The current model of the Hessian, and the progress made since it was built."""

    hessian: Hessian

    def __init__(
        self,
        objective: Objective,
        point: Point,
        heirloom: Heirloom | None,
        rung: Rung | None = None,
    ) -> None:
        self.objective = objective
        self.rungs = ladder(objective)
        self.rung = rung or first_rung(objective, self.rungs)
        xp, layout = objective.backend.xp, objective.source.layout
        # On a small problem float32 would save nothing.
        small = layout.entries * objective.shape[0] < 50_000
        self.dtype = xp.float64 if small else xp.float32
        self.spent = 0.0
        if heirloom is not None and not small and _needs_float64(heirloom.hessian):
            self.dtype = xp.float64
        if heirloom is None or heirloom.only_a_guide or not self._adopt(point, heirloom):
            self._build(point, self.rung, heirloom.hessian if heirloom else None)

    def _reset(self, point: Point, hessian: Hessian, doubt: float, *, fresh: bool) -> None:
        self.hessian, self.doubt = hessian, doubt
        self.fresh = fresh  # built at the current point
        self.value = point.value
        self.due: Rung | None = None  # to be built at the next point
        self.gaps: list[float] = []  # the least predicted so far, at each point since

    def _adopt(self, point: Point, heirloom: Heirloom) -> bool:
        try:
            heirloom.hessian.set_penalty(self.objective.penalty)
        except UnusableHessianError:
            return False
        self._reset(point, heirloom.hessian, heirloom.doubt, fresh=False)
        self.improvable = True
        like = [rung for rung in self.rungs if rung.kind is type(heirloom.hessian)]
        self.rung = first_rung(self.objective, like) if like else self.rung
        return bool(like)

    def _build(self, point: Point, rung: Rung, previous: Hessian | None) -> None:
        objective, xp = self.objective, self.objective.backend.xp
        try:
            hessian = rung.kind(
                Request(objective, point.theta, rung.fraction, self.dtype, previous)
            )
            hessian.set_penalty(objective.penalty)
            usable = not (
                hessian.in_float32 and objective.penalty.smooth and _needs_float64(hessian)
            )
        except UnusableHessianError:
            if self.dtype == xp.float64 and not self.promote():
                raise OverflowError from None
            usable = False
        if not usable:
            self.dtype = xp.float64
            self._build(point, rung, previous)
            return
        if rung.kind is not Joint:
            doubt = _PARTIAL_DOUBT if objective.penalty.smooth else _FACE_DOUBT
        elif rung.fraction == 1:
            doubt = _EXACT_DOUBT
        else:
            doubt = _SAMPLED_DOUBT if previous else 2 / rung.fraction
        self._reset(point, hessian, doubt, fresh=True)
        # Whether the same rung would give a better model even at the same point.
        self.rung, self.improvable = rung, previous is None and rung.fraction < 1

    def heirloom(self) -> Heirloom:
        """Return the model, for another solve to start with."""
        return Heirloom(self.hessian, self.doubt)

    def promote(self) -> bool:
        """Compute float32 data in float64 from here on, block by block. Say if that is a change."""
        objective, xp = self.objective, self.objective.backend.xp
        if objective.source.layout.dtype == xp.float64:
            return False
        self.objective = replace(objective, source=objective.source.astype(xp.float64))
        return True

    def is_blurred(self) -> bool:
        """Say whether rounding hides a whole Hessian's curvature in some direction."""
        return isinstance(self.hessian, Joint) and self.hessian.is_blurred()

    def mend_precision(self, point: Point) -> bool:
        """Leave float32 if the columns are too nearly collinear for it. Say if anything changed."""
        hessian, xp = self.hessian, self.objective.backend.xp
        if not isinstance(hessian, Joint):
            return False
        if hessian.in_float32:
            return hessian.is_blurred() and self.sharpen(point)
        # The coefficients may then be large and opposed, and cancel in the margins.
        return (
            self.objective.source.layout.dtype == xp.float32
            and hessian.is_blurred(1e-8)
            and self.promote()
        )

    def moved(self, point: Point) -> None:
        """Note that a step was taken, and rebuild at once if the model is plainly out of date."""
        self.fresh = False
        self.spent += self.rung.step
        rung, steps, call = self.rung, len(self.gaps), self.objective.backend.costs.call
        if rung.kind is Joint:
            outdated = self.value > 1.15 * point.value and rung.build < (1 + steps) * rung.step
            # Where the time goes on calls and not on rows, plain Newton is fastest until the end.
            tiny = rung.build < rung.step and self.objective.pass_seconds() < 100 * call
            outdated |= tiny and self.value > (1 + 1e-7) * point.value
        else:
            outdated = self.value > 2 * point.value and rung.build < steps * rung.step * 0.7
        if outdated or self.due:
            self._build(point, self.due or rung, self.hessian)

    def distrust(self) -> None:
        """Note that the curvature has changed too much for the model to vouch for a gap."""
        self.doubt, self.improvable = inf, True

    def sharpen(self, point: Point) -> bool:
        """Get a better model at any cost, since this one has failed. Say if there is one."""
        xp = self.objective.backend.xp
        if (
            self.rung.kind is Joint
            and self.dtype == xp.float32
            and (self.fresh or _needs_float64(self.hessian))
        ):
            self.dtype = xp.float64
        elif self.fresh:
            if self.rung is self.rungs[-1]:
                return False
            self.rung = self.rungs[self.rungs.index(self.rung) + 1]
        self._build(point, self.rung, self.hessian)
        return True

    def rate(self) -> float:
        """Return the factor by which recent steps have multiplied the gap."""
        gaps = self.gaps
        window = min(len(gaps) - 1, 2 if self.rung.kind is Joint else 10)
        if window < 1 or not gaps[-1] > 0:
            return max(self.rung.rate, 0.1)
        return float(min(max((gaps[-1] / gaps[-1 - window]) ** (1 / window), 1e-9), 0.98))

    def review(self, point: Point, predicted: float, wanted: float) -> bool:
        """Rebuild or climb if that should save time on the way to a gap, and say so."""
        gaps, rung = self.gaps, self.rung
        if not predicted < 1e3 * point.value and not (self.fresh and rung.fraction == 1):
            return self.sharpen(point)  # no gap is that large: the model has missed something
        gaps.append(min(predicted, gaps[-1]) if gaps else predicted)
        steps = len(gaps) - 1
        if self.fresh or not (steps or self.doubt == inf):
            return False
        if not wanted > 0:
            return self.sharpen(point)
        distance = log(max(gaps[-1] / wanted, 1.0))
        staying = rung.step * distance / -log(self.rate())
        # Building the same model again helps only if the curvature has changed since.
        stale = (
            self.value > 1.03 * point.value
            or steps * rung.step > 0.6 * self.spent > 20 * rung.build
        )
        again = stale or self.improvable or (rung.kind is Joint and rung.fraction == 1)
        options = [
            other
            for other in self.rungs[self.rungs.index(rung) + (not again) :]
            if other.build
            < (2 * steps * rung.step if other is rung else 4 * self.spent) + rung.step
        ]
        best = min(options, key=lambda other: other.seconds(distance, gap=predicted), default=None)
        if best is None or best.seconds(distance, gap=predicted) >= staying:
            return False
        if not self.objective.penalty.smooth and _needs_float64(self.hessian):
            self.dtype = self.objective.backend.xp.float64  # a face's rounding shows only after use
        if self.objective.backend.costs.rounds_per_read > 1 and self.doubt < inf:
            self.due = best  # where waiting is dear, the step that was waited for is taken first
            return False
        self._build(point, best, self.hessian)
        return True


def _needs_float64(hessian: Hessian) -> bool:
    return isinstance(hessian, Joint) and hessian.is_blurred(NOISE[4])


def bequeath(
    sample: Objective, point: Point, guide: Heirloom | None, wanted: Rung | None, boost: float
) -> Heirloom | None:
    """Return what a fit on `boost` times as many rows should start with, if it wants this rung."""
    serves = wanted is not None and wanted.kind is Joint
    if guide and not serves:
        return guide
    fraction = 3 * wanted.fraction * boost if guide and wanted else 1.0
    schedule = Schedule(sample, point, guide, joint_rung(sample, fraction if fraction < 0.3 else 1))
    # The sample's rows are among all rows, so its Hessian overstates by at most their weight.
    return Heirloom(schedule.hessian, boost * schedule.doubt / _EXACT_DOUBT, not serves)
