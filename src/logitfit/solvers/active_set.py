"""Proximal Newton steps: minimise the quadratic model plus a lasso term, within bounds.

An active set is a choice of which entries are free to move, and of their signs; on it the penalty
is smooth. Each round solves the model on an active set, and moves as far towards that solution as
lowers the model. Entries that met zero or a bound then stay out until a solution meets none, after
which every entry that violates the KKT conditions comes in. No round raises the model, and the sets
shrink until one is solved, so the method cannot cycle.
"""

from math import inf
from typing import Protocol

from logitfit.backends import Array
from logitfit.objective import Point
from logitfit.penalties import Penalty, clip
from logitfit.solvers.line_search import Step

_MOST_ROUNDS = 200
_MOST_HOLDS = 7  # solves that may come before a search
_LENGTHS = 6  # that are tried in a round
_PAST_EDGE = 1 + 1e-12  # so that rounding leaves no entry just short of its edge
_SMALL_SHARE = 0.1  # stop when letting the violators in adds less than this to the model's fall
_UNFINISHED = 1e-3  # of F: the least gap to predict from a solve that ran out of rounds


class Quadratic(Protocol):
    """A whole Hessian, with the ridge, in coordinates that only move the intercept."""

    def centred(self, gradient: Array) -> Array:
        """Return a gradient in those coordinates."""

    def uncentred(self, step: Array) -> Array:
        """Return a step from those coordinates."""

    def times(self, steps: Array) -> Array:
        """Multiply a stack of steps."""

    def solve_on(self, active: Array, gradient: Array) -> Array:
        """Apply the inverse of the block of the entries in a mask."""


class _Model:
    """g . step + step' H step / 2 + the change in the lasso term."""

    def __init__(self, penalty: Penalty, hessian: Quadratic, point: Point, thorough: bool) -> None:
        self.thorough = thorough
        self.backend, self.penalty, self.hessian = penalty.backend, penalty, hessian
        self.start = self.theta = point.theta
        self.start_gradient = self.gradient = hessian.centred(point.gradient)
        self.subgradient = penalty.min_norm_subgradient(point.theta, self.start_gradient)
        self.allowed: Array = True
        self.value: Array = 0.0
        self.value_when_solved: Array = 0.0
        self.done: Array = False

    def _move_to_best(self, candidates: Array) -> None:
        backend, xp, steps = self.backend, self.backend.xp, candidates - self.start
        curved = self.hessian.times(steps)
        terms = steps * (self.start_gradient + 0.5 * curved) + self.penalty.lasso_change(
            self.start, steps
        )
        values = backend.total(xp.reshape(terms, (steps.shape[0], -1)), 1)
        best = xp.argmin(xp.where(values < inf, values, inf), keepdims=True)
        self.theta, curved, self.value = (
            backend.take(v, best, 0)[0, ...] for v in (candidates, curved, values)
        )
        self.gradient = self.start_gradient + curved
        self.subgradient = self.penalty.min_norm_subgradient(self.theta, self.gradient)

    def round(self) -> None:
        """Solve on one active set. Where reading is dear, this does not wait for the device."""
        backend, xp, theta = self.backend, self.backend.xp, self.theta
        movable, low, high = self.penalty.active_set(theta, self.subgradient)
        movable = movable if self.allowed is True else movable & self.allowed
        step = -self.hessian.solve_on(movable, self.subgradient)
        if backend.costs.rounds_per_read == 1 and self._took_whole(step, movable, low, high):
            return
        blocked = (step < low - theta) | (step > high - theta)
        # Try lengths from the whole step down to the first at which an entry meets its edge.
        edge = xp.where(step > 0, high, low)
        room = (edge - theta) / step
        shortest = xp.min(xp.where(blocked & (room > 0), room * _PAST_EDGE, 1.0))
        powers = backend.arange(_LENGTHS, xp.float64)[:, None, None] / (_LENGTHS - 1)
        candidates = clip(backend, theta + shortest**powers * step, low, high)
        self._move_to_best(xp.concat([candidates, theta[None, ...]]))
        solved, at_edge = ~xp.any(blocked), blocked & (self.theta == edge)
        # If only rounding keeps the model from falling, bar every blocked entry.
        self.allowed = solved | (movable & ~xp.where(xp.any(at_edge), at_edge, blocked))
        self.done = self.done | (solved & self._is_finished(movable))
        self.value_when_solved = xp.where(solved, self.value, self.value_when_solved)

    def _took_whole(self, step: Array, movable: Array, low: Array, high: Array) -> bool:
        """Hold at its edge each entry that would cross it, and solve for the rest.

        That usually ends at the right set in far fewer operations than a search. Take the result
        only if it lowers the model, and say so.
        """
        backend, xp, hessian = self.backend, self.backend.xp, self.hessian
        least, most = low - self.theta, high - self.theta
        for count in range(_MOST_HOLDS + 1):
            inside = clip(backend, step, least, most)
            if not xp.any(crossed := inside != step):
                break
            if count == _MOST_HOLDS:
                return False
            movable = movable & ~crossed
            held = xp.where(movable, 0.0, inside)
            step = held - hessian.solve_on(movable, self.subgradient + hessian.times(held))
        curved = hessian.times(step)
        change = backend.dot(self.subgradient + 0.5 * curved, step)
        if count and not change < 0:
            return False
        self.theta, self.gradient = (
            clip(backend, self.theta + step, low, high),
            self.gradient + curved,
        )
        self.value, self.allowed, self.done = self.value + change, True, True
        if self.thorough:
            self.subgradient = self.penalty.min_norm_subgradient(self.theta, self.gradient)
            self.done, self.value_when_solved = self._is_finished(movable), self.value
        return True

    def _is_finished(self, movable: Array) -> Array:
        optimal = ~self.backend.xp.any((self.subgradient != 0) & ~movable)
        return optimal | (self.value - self.value_when_solved >= _SMALL_SHARE * self.value)


def propose(penalty: Penalty, hessian: Quadratic, point: Point, *, thorough: bool = True) -> Step:
    """Return the step to the least point of the model, or if not `thorough`, of its first set."""
    backend, model, done = penalty.backend, _Model(penalty, hessian, point, thorough), False
    for _ in range(_MOST_ROUNDS // backend.costs.rounds_per_read):
        for _ in range(backend.costs.rounds_per_read):
            model.round()
        if done := bool(model.done):
            break
    step = model.theta - point.theta
    slope, lasso_slope, value = backend.read(
        backend.dot(model.start_gradient, step),
        backend.total(penalty.lasso_change(point.theta, step)),
        model.value,
    )
    predicted = -value if done else max(-value, _UNFINISHED * point.value)
    return Step(hessian.uncentred(step), slope + lasso_slope, predicted, lasso_slope)
