"""Proposes a step, by the method that suits the penalty and the model of the Hessian.

smooth penalty                      L-BFGS, with the model as its preconditioner
lasso or bounds, whole Hessian      proximal Newton, by `active_set`
lasso or bounds, diagonal           projected L-BFGS
the same, with a stiff block        projected L-BFGS, and proximal Newton in the block
"""

from logitfit.backends import Array
from logitfit.hessian.base import Hessian
from logitfit.hessian.diagonal import Diagonal
from logitfit.hessian.full import FullHessian
from logitfit.hessian.stiff import StiffBlock
from logitfit.objective import Objective, Point
from logitfit.penalties import clip
from logitfit.solvers import active_set
from logitfit.solvers.line_search import Step
from logitfit.solvers.quasi_newton import Memory

_SHORTER = 0.25  # of a step that projection has turned uphill
_ENOUGH_SLOPE = 0.01  # of the diagonal step's


class Directions:
    """Keeps L-BFGS's memory. With a lasso or bounds, that is of a diagonal's entries."""

    def __init__(self, objective: Objective) -> None:
        self.backend, self.smooth = objective.backend, objective.penalty.smooth
        self.memory = Memory(objective)

    def forget(self) -> None:
        """Clear the memory."""
        self.memory.clear()

    def learn(self, hessian: Hessian, before: Point, after: Point) -> None:
        """Remember the curvature along a step."""
        if hessian.is_full and not self.smooth:
            return
        s, y = after.theta - before.theta, after.gradient - before.gradient
        if self.smooth:
            self.memory.remember(s, y)
        elif isinstance(hessian, StiffBlock):
            self.memory.remember(s * hessian.outside, hessian.reduced(y)[0])
        else:
            self.memory.remember(hessian.centred_step(s), hessian.centred(y))

    def propose(self, objective: Objective, hessian: Hessian, point: Point) -> Step:
        """Return the step to the least point of the model."""
        if self.smooth:
            return self._quasi_newton(hessian, point.gradient)
        if isinstance(hessian, FullHessian):
            return active_set.propose(objective.penalty, hessian, point)
        if isinstance(hessian, StiffBlock):
            return self._around_block(objective, hessian, point)
        assert isinstance(hessian, Diagonal)
        step = self._projected(objective, hessian, point.theta, hessian.centred(point.gradient))
        step.direction = hessian.uncentred(step.direction)
        return step

    def _quasi_newton(self, hessian: Hessian, gradient: Array) -> Step:
        backend = self.backend
        plain, corrected = self.memory.solve(hessian.solve, gradient)
        # Each is the square of a Newton decrement.
        by_plain, by_corrected = backend.read(
            *(backend.dot(gradient, v) for v in (plain, corrected))
        )
        if not by_corrected > 0:
            corrected, by_corrected = plain, by_plain
        return Step(-corrected, -by_corrected, 0.5 * max(by_plain, by_corrected))

    def _projected(
        self,
        objective: Objective,
        hessian: Diagonal,
        theta: Array,
        gradient: Array,
        only: Array | None = None,
    ) -> Step:
        """Return a step in centred coordinates, in `only` the entries where that is 1.

        Entries that a plain diagonal step would carry to zero or to a bound go there. The others
        take the L-BFGS step, cut off where the penalty stops being smooth.
        """
        backend, xp, penalty = self.backend, self.backend.xp, objective.penalty
        subgradient = penalty.min_norm_subgradient(theta, gradient)
        subgradient = subgradient if only is None else subgradient * only
        movable, low, high = penalty.active_set(theta, subgradient)
        low, high = low - theta, high - theta
        wished = -subgradient / hessian.diagonal
        plain = clip(backend, wished, low, high)
        steps = [plain]
        if self.memory.count:
            free = xp.astype(movable & (plain == wished), xp.float64)
            free = free if only is None else free * only
            inverse = free / hessian.diagonal
            _, solved = self.memory.solve(lambda v: v * inverse, subgradient * free)
            corrected = plain - free * (plain + solved)
            steps = [clip(backend, v, low, high) for v in (corrected, _SHORTER * corrected)] + steps
        slopes = backend.read(
            *(backend.dot(v, step) for step in steps for v in (subgradient, gradient))
        )
        totals, smooth = slopes[0::2], slopes[1::2]
        first = next(
            (i for i, slope in enumerate(totals) if slope < _ENOUGH_SLOPE * totals[-1]), -1
        )
        return Step(steps[first], totals[first], -0.5 * min(totals), totals[first] - smooth[first])

    def _around_block(self, objective: Objective, hessian: StiffBlock, point: Point) -> Step:
        """Step in the other columns as if the block were at its best, and then put it there."""
        backend, block, penalty = self.backend, hessian.block, objective.penalty
        assert block.penalty is not None
        assert isinstance(hessian.rest, Diagonal)
        theta, gradient = hessian.of_block(point.theta), hessian.of_block(point.gradient)
        alone = active_set.propose(block.penalty, block, Point(theta, point.value, gradient, 0.0))
        reduced = hessian.reduced_by(point.gradient, alone.direction)
        rest = self._projected(objective, hessian.rest, point.theta, reduced, hessian.outside)
        moved = Point(theta, point.value, gradient + hessian.onto_block(rest.direction), 0.0)
        direction = hessian.joined(
            rest.direction, active_set.propose(block.penalty, block, moved).direction
        )
        lasso_change = backend.total(penalty.lasso_change(point.theta, direction))
        slope, lasso_slope = backend.read(backend.dot(point.gradient, direction), lasso_change)
        predicted = alone.predicted + rest.predicted
        if slope + lasso_slope < 0:
            return Step(direction, slope + lasso_slope, predicted, lasso_slope)
        direction = hessian.joined(0 * direction, alone.direction)
        return Step(direction, alone.slope, predicted, alone.lasso_slope)
