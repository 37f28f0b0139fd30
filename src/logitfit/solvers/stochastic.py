"""Mini-batch gradient descent. Its answer is approximate.

With a given rate, a step is theta <- theta - rate * (the batch's estimate of the mean gradient).
Otherwise each column is scaled by its variance, the length is the one that suits the batch, and the
answer is an average of the iterates, which takes out most of their noise.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from logitfit.backends import TINY, Array
from logitfit.data import Block
from logitfit.objective import Objective

_MAX_CURVATURE = 0.25  # of the loss in one margin: p (1 - p) at p = 1/2
# The rest shape the steps, and were chosen by trial.
_PATIENCE = 100  # steps after which the length starts to shrink
_RECENCY = 2  # the average weighs step t as t to this power
_CURVATURE_FLOOR = 0.1  # of the most that a row can have, shared among its scores
_TRUSTED_ROWS = 64  # a smaller batch takes a shorter step


@dataclass
class State:
    """All that the descent remembers."""

    theta: Array
    average: Array
    steps: int


def batches(objective: Objective, size: int, seed: int) -> Iterator[Block]:
    """Yield the rows of each part of the source, shuffled, in batches."""
    backend = objective.backend
    objective.source.meter.entries += objective.source.layout.entries
    for part in objective.source.parts():
        order = backend.permutation(part.n_rows, seed + part.start)
        for start in range(0, part.n_rows, size):
            yield part.take(order[start : min(start + size, part.n_rows)]).load()


class Descent:
    """Steps on an objective whose batches are drawn from `total_weight` of rows in all."""

    def __init__(
        self,
        objective: Objective,
        total_weight: float,
        rate: float | None,
        moments: tuple[Array, Array],
    ) -> None:
        self.objective, self.total_weight, self.rate = objective, total_weight, rate
        if rate is None:
            backend, xp, (mean, variance) = objective.backend, objective.backend.xp, moments
            if not objective.intercept:
                mean = mean if objective.anchor is None else mean + objective.anchor
                mean, variance = 0 * mean, variance + mean * mean
            self.mean = objective.join(mean, backend.full(1, 0))
            variances = objective.join(variance, backend.full(1, 1))
            curvature = _MAX_CURVATURE * variances + objective.penalty.ridge / total_weight
            self.scales = xp.where(variances > 0, 1.0 / curvature, 0.0)

    def step(self, state: State, batch: Block) -> None:
        """Take one step, without waiting for the device."""
        objective, penalty, backend = self.objective, self.objective.penalty, self.objective.backend
        _, residuals = objective.affine(state.theta).losses_and_residuals(objective.loss, batch)
        residuals = residuals / batch.n_rows
        gradient = objective.pull_back(
            batch.X.transposed_times(residuals), backend.row_totals(residuals)
        )
        gradient = gradient + penalty.gradient(state.theta) / self.total_weight
        state.steps += 1
        if self.rate is not None:
            state.theta = penalty.prox(
                state.theta - self.rate * gradient, self.rate / self.total_weight
            )
            state.average = state.theta
            return
        if objective.intercept:
            gradient = gradient - gradient[:, -1:] * self.mean
        rates = self.scales * self._length(state, batch, gradient, residuals)
        step = penalty.prox(state.theta - rates * gradient, rates / self.total_weight) - state.theta
        state.theta = state.theta + self._uncentred(step)
        state.average = state.average + (_RECENCY + 1) / (state.steps + _RECENCY) * (
            state.theta - state.average
        )

    def moved_to(self, theta: Array, target: Array) -> Array:
        """Return the target's coefficients, with an intercept that keeps theta's mean margin."""
        return target if self.rate is not None else theta + self._uncentred(target - theta)

    def _uncentred(self, step: Array) -> Array:
        if self.objective.intercept:
            step[:, -1] -= self.objective.backend.xp.vecdot(step, self.mean)
        return step

    def _length(self, state: State, batch: Block, gradient: Array, residuals: Array) -> Array:
        """Return the length that minimises a cautious quadratic model of the batch's loss."""
        objective, backend, xp = self.objective, self.objective.backend, self.objective.backend.xp
        direction = self.scales * gradient
        slope = backend.dot(gradient, direction)
        of_ridge = backend.dot(direction, objective.penalty.gradient(direction)) / self.total_weight
        changes = objective.affine(self._uncentred(direction)).scores(batch)
        # A row's curvature is at most its residual. The floor allows for its growing along the
        # step.
        sizes = xp.abs(residuals)
        most = batch.weigh(xp.ones_like(residuals)) * (_MAX_CURVATURE / batch.n_rows)
        curvatures = xp.minimum(sizes + _CURVATURE_FLOOR * most / residuals.shape[0], most)
        curvature = backend.total(curvatures * xp.square(changes)) + of_ridge
        # A few rows say little, however well a long step would fit them.
        trust = (
            min(1.0, (batch.n_rows / _TRUSTED_ROWS) ** 0.5) / (1 + state.steps / _PATIENCE) ** 0.5
        )
        return 0.5 * trust * slope / (curvature + TINY)
