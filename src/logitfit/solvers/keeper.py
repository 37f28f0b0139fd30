"""Keeps the current model of the Hessian, in the precision that it needs."""

from dataclasses import replace
from math import inf

from logitfit.objective import Objective, Point
from logitfit.objective.factor import NOISE, UnusableHessianError
from logitfit.objective.hessians import Hessian, Request
from logitfit.objective.joint import Joint
from logitfit.solvers.ladder import Rung, first_rung, ladder
from logitfit.solvers.result import Heirloom

# By how much a model may understate the gap. A sample that took rows by leverage is close to the
# truth; of a model that leaves out parts of the Hessian, little is known.
EXACT_DOUBT, _SAMPLED_DOUBT, _PARTIAL_DOUBT, _FACE_DOUBT = 2.0, 4.0, 1e6, 100.0
_FEW_ENTRIES = 50_000  # float32 would save nothing on so few
_MOST_RECENTRINGS = 20


def _needs_float64(hessian: Hessian) -> bool:
    return isinstance(hessian, Joint) and hessian.is_blurred(NOISE[4])


class Keeper:
    """A model, and what is known of it. Precision rises first in the model, then in the data."""

    hessian: Hessian
    doubt: float  # the factor by which it may understate the gap
    fresh: bool  # whether it was built at the current point
    improvable: bool  # whether the same rung would give a better one, even at the same point
    value: float  # F where it was built or adopted
    gaps: list[float]  # the least predicted so far, at each point since
    recentrings = 0

    def __init__(
        self,
        objective: Objective,
        point: Point,
        heirloom: Heirloom | None,
        rung: Rung | None = None,
    ) -> None:
        self.objective, self.rungs = objective, ladder(objective)
        self.rung = rung or first_rung(objective, self.rungs)
        small = objective.source.layout.entries * objective.shape[0] < _FEW_ENTRIES
        self.in_float64 = small or (heirloom is not None and _needs_float64(heirloom.hessian))
        if heirloom is None or heirloom.only_a_guide or not self._adopt(point, heirloom):
            self._build(point, self.rung, heirloom.hessian if heirloom else None)

    def _adopt(self, point: Point, heirloom: Heirloom) -> bool:
        like = [rung for rung in self.rungs if rung.kind is type(heirloom.hessian)]
        if not like:
            return False
        try:
            heirloom.hessian.set_penalty(self.objective.penalty)
        except UnusableHessianError:
            return False
        self.rung, self.hessian = first_rung(self.objective, like), heirloom.hessian
        self.doubt, self.fresh, self.improvable = heirloom.doubt, False, True
        self.value, self.gaps = point.value, []
        return True

    def _build(self, point: Point, rung: Rung, previous: Hessian | None) -> None:
        while (hessian := self._attempt(point, rung, previous)) is None:
            if self.in_float64 and not self.promote():
                raise OverflowError
            self.in_float64 = True
        unguided = previous is None and rung.fraction < 1
        if rung.kind is not Joint:
            self.doubt = _PARTIAL_DOUBT if self.objective.penalty.smooth else _FACE_DOUBT
        elif unguided:
            self.doubt = EXACT_DOUBT / rung.fraction
        else:
            self.doubt = EXACT_DOUBT if rung.fraction == 1 else _SAMPLED_DOUBT
        self.rung, self.hessian, self.fresh, self.improvable = rung, hessian, True, unguided
        self.value, self.gaps = point.value, []

    def _attempt(self, point: Point, rung: Rung, previous: Hessian | None) -> Hessian | None:
        """Return a model, or None if it needs more precision."""
        objective = self.objective
        request = Request(objective, point.theta, rung.fraction, self.in_float64, previous)
        try:
            hessian = rung.kind(request)
            hessian.set_penalty(objective.penalty)
            blurred = hessian.in_float32 and objective.penalty.smooth and _needs_float64(hessian)
        except UnusableHessianError:
            return None
        return None if blurred else hessian

    def rebuild(self, point: Point, rung: Rung) -> None:
        """Build a model at this point, guided by the last one."""
        self._build(point, rung, self.hessian)

    def sharpen(self, point: Point) -> bool:
        """Get a better model at any cost, since this one has failed. Say if there is one."""
        rung = self.rung
        if (
            rung.kind is Joint
            and not self.in_float64
            and (self.fresh or _needs_float64(self.hessian))
        ):
            self.in_float64 = True
        elif self.fresh:
            if rung is self.rungs[-1]:
                return False
            rung = self.rungs[self.rungs.index(rung) + 1]
        self.rebuild(point, rung)
        return True

    def promote(self) -> bool:
        """Compute float32 data in float64 from here on, block by block. Say if that is a change."""
        if self.objective.source.is_float64:
            return False
        self.objective = replace(self.objective, source=self.objective.source.in_float64())
        return True

    def is_blurred(self, noise: float = 0.0) -> bool:
        """Say whether rounding, or a larger noise, hides some curvature of a whole Hessian."""
        return isinstance(self.hessian, Joint) and self.hessian.is_blurred(noise)

    def mend_precision(self, point: Point) -> bool:
        """Leave float32 or a poor centre, if that blurs the model. Say if anything changed."""
        hessian = self.hessian
        if hessian.in_float32:
            return self.is_blurred() and self.sharpen(point)
        may_recentre = self.recentrings < _MOST_RECENTRINGS and self.is_blurred()
        if isinstance(hessian, Joint) and may_recentre and hessian.is_off_centre():
            self.recentrings += 1
            self.rebuild(point, self.rung)
            return True
        # The coefficients may then be large and opposed, and cancel in the margins.
        return not self.objective.source.is_float64 and self.is_blurred(1e-8) and self.promote()

    def distrust(self) -> None:
        """Note that the curvature has changed too much for the model to vouch for a gap."""
        self.doubt, self.improvable = inf, True

    def heirloom(self) -> Heirloom:
        """Return the model, for another solve to start with."""
        return Heirloom(self.hessian, self.doubt)
