"""Keeps a model of the Hessian, and decides when a new one is worth its cost.

A fit starts with the option of the least expected time. It rebuilds, or moves to a better option,
when the progress that it sees makes that a saving. Precision rises as rounding requires: first in
the model, then in the data, and then by whitening.
"""

import logging
from dataclasses import dataclass, replace
from math import log

from logitfit.backends import Array
from logitfit.hessian.base import Hessian, Precision, Request
from logitfit.hessian.cholesky import FLOAT32_NOISE, UnusableHessianError
from logitfit.hessian.options import GRAM_COST, HessianOption, first_option, hessian_options
from logitfit.hessian.stiff import StiffBlock, StiffColumns, stiff_columns
from logitfit.hessian.whitened import full_hessian
from logitfit.objective import Objective, Point

_log = logging.getLogger(__name__)

_FEW_ENTRIES = 50_000  # float32 would save nothing on so few
_MOST_RECENTRINGS = 20
# Below this least eigenvalue, coefficients may be large and opposed, and cancel in float32 margins.
_CANCELLING = 1e-8
_ABSURD = 1e3  # times F: a predicted gap that shows a model to have missed something

# These only tune speed. F falling by these factors puts a partial model and a full one out of date;
_OUTDATED_PARTIAL, _OUTDATED_FULL, _OUTDATED_CHEAP = 1.3, 1.15, 1 + 1e-7
_CHANGED = 1.03  # and by this one, makes building the same model again worth considering.
_LONG_SERVICE = 0.6  # So does a model's having taken this share of a solve's steps,
_CHEAP_BESIDE = 20  # if they cost this many times what it does.
_MOST_INVESTED = 4  # times the steps so far, in a better option
_WINDOW_FULL, _WINDOW_PARTIAL = 2, 10  # steps over which the rate of progress is measured
_FASTEST, _SLOWEST, _UNSEEN = 1e-9, 0.98, 0.1  # limits on that rate, and on one not yet measured
_GRAM_SHARE = 0.3  # of such a short time, that a Gram matrix may take on a device
_WITH_BLOCK = 0.55  # the rate that is expected once stiff columns have their block


@dataclass(frozen=True, slots=True)
class WarmStart:
    """A Hessian that one solve leaves to the next: on more rows, or with another penalty."""

    hessian: Hessian
    option: HessianOption
    outdated: bool = False
    only_a_guide: bool = False  # it may say which rows matter, but is too poor to step with


class HessianPolicy:
    """The current model, and what is known of it. Methods that return True have changed it."""

    hessian: Hessian
    stiff: StiffColumns | None = None  # as the current model sees them
    fresh: bool  # whether it was built at the current point
    improvable: bool  # whether the same option would give a better one, even at the same point
    outdated: bool  # whether the curvature is known to have changed much since
    value: float  # F where it was built or adopted
    gaps: list[float]  # the least predicted so far, at each point since
    spent = 0.0  # estimated seconds, on the steps of this solve
    due: HessianOption | None = None  # to be built at the next point
    recentrings = 0

    def __init__(
        self,
        objective: Objective,
        point: Point,
        start: WarmStart | None,
        option: HessianOption | None = None,
    ) -> None:
        self.objective, self.options = objective, hessian_options(objective)
        small = objective.source.layout.entries * objective.shape[0] < _FEW_ENTRIES
        in_float64 = small or (
            start is not None and start.hessian.is_ill_conditioned(FLOAT32_NOISE)
        )
        self.precision = Precision.FLOAT64 if in_float64 else Precision.FLOAT32
        self.with_block = start is not None and isinstance(start.hessian, StiffBlock)
        if start is None or start.only_a_guide or not self._adopt(point, start):
            option = option or first_option(objective, self.options)
            self._build(point, option, start.hessian if start else None)

    def _adopt(self, point: Point, start: WarmStart) -> bool:
        like = [option for option in self.options if option.kind is start.option.kind]
        if not like:
            return False
        try:
            start.hessian.set_penalty(self.objective.penalty)
            if self.objective.penalty.smooth:
                start.hessian.is_ill_conditioned()  # this factors it
        except UnusableHessianError:
            return False
        self.option, self.hessian = first_option(self.objective, like), start.hessian
        self.fresh, self.improvable, self.outdated = False, True, start.outdated
        self.value, self.gaps = point.value, []
        if not self.hessian.is_full:
            self.stiff = stiff_columns(self.objective, self.hessian)
        _log.debug("hessian: adopted %s", type(self.hessian).__name__)
        return True

    def _build(self, point: Point, option: HessianOption, previous: Hessian | None) -> None:
        while (hessian := self._attempt(point, option, previous)) is None:
            if self.precision > Precision.FLOAT32 and not self.promote():
                raise OverflowError
            self.precision = max(self.precision, Precision.FLOAT64)
        self.option, self.hessian, self.due = option, hessian, None
        self.fresh, self.outdated, self.value, self.gaps = True, False, point.value, []
        self.improvable = previous is None and option.fraction < 1
        rows = (
            "all rows"
            if option.fraction == 1
            else "rows by leverage"
            if previous
            else "rows by curvature"
        )
        _log.debug(
            "hessian: built %s in %s from %s", type(hessian).__name__, self.precision.name, rows
        )

    def _attempt(
        self, point: Point, option: HessianOption, previous: Hessian | None
    ) -> Hessian | None:
        """Return a model, or None if it needs more precision."""
        objective = self.objective
        request = Request(objective, point.theta, option.fraction, self.precision, previous)
        try:
            hessian = full_hessian(request) if option.is_full else self._partial(option, request)
            hessian.set_penalty(objective.penalty)
            # A lasso's rounding shows only once its active set is known.
            checked = objective.penalty.smooth or not option.is_full
            too_rough = checked and hessian.is_ill_conditioned()
        except UnusableHessianError:
            return None
        return None if too_rough and self.precision is Precision.FLOAT32 else hessian

    def _partial(self, option: HessianOption, request: Request) -> Hessian:
        previous = request.previous
        rest = previous.rest if isinstance(previous, StiffBlock) else previous
        hessian = option.kind(replace(request, previous=rest))
        self.stiff = stiff_columns(self.objective, hessian)
        if self.stiff is None or not (self.with_block or self.stiff.urgent):
            return hessian
        self.with_block = True
        return StiffBlock(request, hessian, self.stiff.columns)

    def _rebuild(self, point: Point, option: HessianOption, reason: str) -> bool:
        _log.debug("hessian: rebuilding, as %s", reason)
        self._build(point, option, self.hessian)
        return True

    def stiff_block_columns(self) -> Array | None:
        """Return the columns that the model treats exactly, if it is a partial one that does."""
        return self.hessian.columns if isinstance(self.hessian, StiffBlock) else None

    def warm_start(self) -> WarmStart:
        """Return the model, for another solve to start with."""
        return WarmStart(self.hessian, self.option, self.outdated)

    # Precision

    def promote(self) -> bool:
        """Compute float32 data in float64 from here on, block by block. Say if that is a change."""
        source = self.objective.source
        if source.is_float64:
            return False
        _log.debug("precision: computing on the data in float64")
        self.objective = replace(self.objective, source=source.in_float64())
        return True

    def raise_precision(self, point: Point) -> bool:
        """Leave float32, a poor centre or the plain Gram matrix, if rounding spoils the model."""
        hessian = self.hessian
        in_float32 = hessian.precision is Precision.FLOAT32
        if not hessian.is_ill_conditioned(0.0 if in_float32 else _CANCELLING):
            return False
        if in_float32:
            self.precision = max(self.precision, Precision.FLOAT64)
            return self._rebuild(point, self.option, "float32 hides some curvature")
        hidden = hessian.is_ill_conditioned()
        if hidden and self.recentrings < _MOST_RECENTRINGS and hessian.is_off_centre():
            self.recentrings += 1
            return self._rebuild(point, self.option, "it is off centre")
        if (promoted := self.promote()) or not hidden:
            return promoted
        self.precision = Precision.WHITENED
        return self._rebuild(point, self.option, "float64 hides some curvature")

    def improve(self, point: Point) -> bool:
        """Get a better model at any cost, since this one has failed. Say if there is one."""
        option = self.option
        in_float32 = option.is_full and self.precision is Precision.FLOAT32
        if in_float32 and (self.fresh or self.hessian.is_ill_conditioned(FLOAT32_NOISE)):
            self.precision = Precision.FLOAT64
        elif self._may_add_block():
            self.with_block = True
        elif self.fresh:
            if option is self.options[-1]:
                return False
            option = self.options[self.options.index(option) + 1]
        return self._rebuild(point, option, "it has failed")

    def _may_add_block(self) -> bool:
        return not (self.option.is_full or self.with_block or self.stiff is None)

    # Speed

    def _build_seconds(self) -> float:
        with_block = self.stiff is not None and isinstance(self.hessian, StiffBlock)
        return self.option.build + (self.stiff.seconds if self.stiff and with_block else 0.0)

    def moved(self, point: Point) -> bool:
        """Note that a step was taken, and rebuild at once if the model is plainly out of date."""
        self.fresh = False
        self.spent += self.option.step
        if not (self.due or self._has_aged(point.value)):
            return False
        return self._rebuild(point, self.due or self.option, "the point has moved")

    def _has_aged(self, value: float) -> bool:
        option, steps, objective = self.option, len(self.gaps), self.objective
        if not option.is_full:
            cheap = self._build_seconds() < steps * option.step / _OUTDATED_PARTIAL
            return cheap and self.value > _OUTDATED_PARTIAL * value
        # Where the time goes on calls and not on rows, plain Newton is fastest until the end.
        device, seconds = objective.source.backend, objective.pass_seconds()
        if device is not objective.backend:  # its passes are short, but a Gram matrix need not be
            seconds += (
                option.fraction * objective.source.layout.gram_seconds(device, 1) / _GRAM_SHARE
            )
        polished = objective.penalty.any_free  # its last digits come from a new Hessian's step
        if (option.build < option.step or polished) and device.costs.is_mostly_calls(seconds):
            return self.value > _OUTDATED_CHEAP * value
        return self.value > _OUTDATED_FULL * value and option.build < (1 + steps) * option.step

    def rate(self) -> float:
        """Return the factor by which recent steps have multiplied the gap."""
        gaps = self.gaps
        window = min(len(gaps) - 1, _WINDOW_FULL if self.option.is_full else _WINDOW_PARTIAL)
        if window < 1 or not gaps[-1] > 0:
            return max(self.option.rate, _UNSEEN)
        return float(min(max((gaps[-1] / gaps[-1 - window]) ** (1 / window), _FASTEST), _SLOWEST))

    def review(self, point: Point, predicted: float, target: float) -> bool:
        """Rebuild if that should save time in bringing the predicted gap down to a target."""
        gaps = self.gaps
        if not abs(predicted) < _ABSURD * point.value and not (
            self.fresh and self.option.fraction == 1
        ):
            return self.improve(point)
        gaps.append(min(abs(predicted), gaps[-1]) if gaps else abs(predicted))
        if self.fresh or (len(gaps) == 1 and not self.outdated):
            return False
        if self.outdated or not target > 0:
            return self.improve(point)
        option = self._faster_option(point.value, predicted, log(max(gaps[-1] / target, 1.0)))
        if option is None:
            return False
        if not self.objective.penalty.smooth and self.hessian.is_ill_conditioned(FLOAT32_NOISE):
            self.precision = max(self.precision, Precision.FLOAT64)
        if self.objective.backend.costs.rounds_per_read > 1:
            self.due = option  # where waiting is dear, the step that was waited for is taken first
            return False
        return self._rebuild(point, option, "that should be faster")

    def _faster_option(
        self, value: float, predicted: float, distance: float
    ) -> HessianOption | None:
        """Return an option that would shrink the gap by exp(distance) sooner than going on."""
        option, on_this_model = self.option, (len(self.gaps) - 1) * self.option.step
        budget, build = _MOST_INVESTED * self.spent + option.step, self._build_seconds()
        better = self.options[self.options.index(option) + 1 :]
        # If the block of stiff columns needs whitening, so would a whole Hessian.
        dearer = (
            GRAM_COST[self.precision]
            if self.precision is Precision.WHITENED and not option.is_full
            else 1.0
        )
        seconds = {
            o: o.seconds(distance, dearer, predicted) for o in better if dearer * o.build < budget
        }
        # Building the same model again helps only if the curvature has changed since.
        served = on_this_model > _LONG_SERVICE * self.spent > _CHEAP_BESIDE * build
        exact = option.is_full and option.fraction == 1
        changed = served or exact or self.improvable or self.value > _CHANGED * value
        if changed and build < 2 * on_this_model + option.step:
            seconds = {
                option: replace(option, build=build).seconds(distance, gap=predicted)
            } | seconds
        best = min(seconds, key=seconds.__getitem__, default=None)
        least = option.step * distance / -log(self.rate())
        best, least = (best, seconds[best]) if best and seconds[best] < least else (None, least)
        if self.stiff and self._may_add_block() and self.stiff.seconds < budget:
            with_block = replace(option, build=build + self.stiff.seconds, rate=_WITH_BLOCK)
            if with_block.seconds(distance) < least:
                self.with_block, best = True, option
        return best
