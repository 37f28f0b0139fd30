"""The entries whose gradient a proof cancels exactly, by a Newton step in them alone.

In the block, the lasso term and the bounds are replaced by a tangent, which can only lower F*.
"""

from copy import copy

from logitfit.backends import Array
from logitfit.hessian.base import Request
from logitfit.hessian.cholesky import UnusableHessianError
from logitfit.hessian.whitened import WhitenedHessian, full_hessian
from logitfit.objective import Objective, Point
from logitfit.penalties import clip

_LEAST_CURVATURE = 1e-290  # that is well above what stands in for none
_ROUNDING_DRAWS = 4  # by which the effect of the gradient's rounding on the step is measured


class ExactBlock:
    """Its arrays have the shape of its own columns' parameters, with the intercept."""

    active: Array | None = None  # a mask of the entries in the block, unless all of them are
    subgradient: Array  # the gradient with the tangents, which the step cancels
    shift_slopes: Array | float = (
        0.0  # what is left of the subgradient, as no move changes a class sum
    )
    unresolved = False  # whether an entry has a gradient, but no curvature in these rows
    any_collinear = False

    def __init__(
        self, request: Request, point: Point, sides: Array | None, held: Array | None
    ) -> None:
        """Raise UnusableHessianError if rounding could make the block singular."""
        self.whole, columns, xp = request.objective, request.columns, request.objective.backend.xp
        self.entries = None if columns is None else self.whole.with_intercept_index(columns)
        theta, self.subgradient = self.own(point.theta), self.own(point.gradient)
        self.hessian = full_hessian(request) if theta.shape[1] else None
        if self.hessian is None:
            return
        self.penalty = penalty = self.hessian.objective.penalty
        self.hessian.set_penalty(penalty)
        tangents = xp.zeros_like(theta)
        if sides is not None:
            self.active, tangents = self.own(sides) != 0, penalty.lasso * self.own(sides)
        self._factor()
        if held is not None and xp.any(held := self.own(held & (sides == 0))):
            tangents = self._with_held(theta, tangents, held)
            self.active = self.active | held
            self._factor()
        self.subgradient = self.subgradient + tangents
        # A column that the rows miss has no curvature, and nor has one whose squares underflow.
        unseen = self.hessian.data_diagonal + penalty.ridge < _LEAST_CURVATURE
        self.unresolved = bool(xp.any(unseen & (self.inside(self.subgradient) != 0)))
        if theta.shape[0] > 1:
            self.shift_slopes = self._in_every_class() * xp.abs(
                xp.mean(penalty.gradient(theta) + tangents, axis=0)
            )

    def at(self, objective: Objective, point: Point) -> "ExactBlock":
        """Return a block of all its columns' entries for another point and lasso term."""
        block = copy(self)
        block.subgradient = self.own(
            objective.penalty.min_norm_subgradient(point.theta, point.gradient)
        )
        return block

    def own(self, values: Array) -> Array:
        """Return the part of (..., width) that belongs to the block's columns."""
        return values if self.entries is None else self.whole.narrow(values, self.entries)

    def widened(self, values: Array) -> Array:
        """Undo `own`, with zeros."""
        return values if self.entries is None else self.whole.widen(values, self.entries)

    def _factor(self) -> None:
        assert self.hessian is not None
        if (inverse := self.hessian.inverse_from_above(self.active)) is None:
            raise UnusableHessianError
        self.inverse = inverse
        self.any_collinear = (
            isinstance(self.hessian, WhitenedHessian) and self.hessian.any_collinear
        )

    def _in_every_class(self) -> Array:
        xp = self.whole.backend.xp
        return 1.0 if self.active is None else xp.astype(xp.all(self.active, axis=0), xp.float64)

    def inside(self, values: Array) -> Array:
        """Put zeros outside the block."""
        return (
            values if self.active is None else self.whole.backend.xp.where(self.active, values, 0.0)
        )

    def _without_shift(self, values: Array) -> Array:
        if values.shape[-2] == 1:
            return values
        return values - self._in_every_class() * self.whole.backend.xp.mean(
            values, axis=-2, keepdims=True
        )

    def solve(self, gradients: Array) -> Array:
        """Apply a bound on the inverse of the block's Hessian to a stack."""
        hessian, xp = self.hessian, self.whole.backend.xp
        if hessian is None:
            return gradients
        centred = self.inside(hessian.centred(self._without_shift(gradients)))
        steps = xp.reshape(self.inverse(xp.reshape(centred, (centred.shape[0], -1))), centred.shape)
        return self._without_shift(hessian.uncentred(self.inside(steps)))

    def _with_held(self, theta: Array, tangents: Array, held: Array) -> Array:
        """Give the held entries the tangents that leave them least to gain.

        At zero or at a bound, any slope in an interval is a tangent's. The best one opposes the
        gradient that is left after the free entries' step.
        """
        backend, xp, hessian = self.whole.backend, self.whole.backend.xp, self.hessian
        assert hessian is not None
        step = -self.solve((self.subgradient + tangents)[None, ...])[0, ...]
        # The intercept's own gradient is then zero, so centred coordinates change nothing.
        after = hessian.centred(self.subgradient) + hessian.times(hessian.centred_step(step))
        tangents = xp.where(held, -after, tangents)
        if theta.shape[0] > 1:  # a column's gradients sum to zero over classes, but for rounding
            excess = xp.sum(self.penalty.gradient(theta) + tangents, axis=0)
            excess = xp.where(xp.all(self.active | held, axis=0), excess, 0.0)
            count = xp.maximum(xp.sum(xp.astype(held, xp.float64), axis=0), 1.0)
            tangents = xp.where(held, tangents - excess / count, tangents)
        highest, lowest = self.penalty.slopes(theta, xp.zeros_like(theta))
        return xp.where(held, clip(backend, tangents, -lowest, highest), tangents)

    def rounding_draws(self, lengths: Array) -> Array:
        """Return a stack of gradients with independent normal errors in their sums over the rows.

        `lengths` are the errors' sizes: (scores, all columns + 1), with the margins' constant last.
        """
        backend, xp = self.whole.backend, self.whole.backend.xp
        if self.hessian is None:
            return backend.full((_ROUNDING_DRAWS, *self.subgradient.shape), 0)
        own = self.own(lengths if self.whole.intercept else lengths[:, :-1])
        own = own if self.whole.intercept else xp.concat([own, lengths[:, -1:]], axis=1)
        return self.hessian.for_parameters(backend.normal((_ROUNDING_DRAWS, *own.shape), 0) * own)
