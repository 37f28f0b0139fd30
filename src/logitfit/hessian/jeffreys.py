"""Firth's objective for two classes: the log loss minus half the log determinant of its Hessian.

With H = sum_i s_i p_i (1 - p_i) x_i x_i' and leverages h_i = s_i p_i (1 - p_i) x_i' H^-1 x_i,

    d log det H / d theta = trace(H^-1 dH / d theta) = sum_i h_i (1 - 2 p_i) x_i

so the gradient is the usual one, with h_i (p_i - 1/2) added to each residual.
"""

from dataclasses import dataclass
from math import inf

from logitfit.backends import Array
from logitfit.backends.costs import ENTRIES_PER_SCORE
from logitfit.data import Block, Pass, Results
from logitfit.hessian.cholesky import UnusableHessianError
from logitfit.hessian.full import FullHessian
from logitfit.hessian.information import exact_hessian
from logitfit.losses import Loss
from logitfit.objective.chain_rule import Affine, Objective, Point


@dataclass(slots=True)
class FirthPoint(Point):
    """A point, with the ordinary loss and its Hessian there."""

    loss: float
    hessian: FullHessian


@dataclass(frozen=True, slots=True)
class _FirthGradient(Pass):
    """The loss, R X and R 1, where R has the leverages' term. `whitening` maps x to H^-1/2 x."""

    loss: Loss
    affine: Affine
    whitening: Affine

    def on_block(self, block: Block) -> Results:
        loss, backend, xp = self.loss, self.loss.backend, self.loss.backend.xp
        margins, whitened = self.affine.margins(block), self.whitening.scores(block)
        losses, residuals = loss.loss_and_residual(margins, block.labels, block.weights)
        leverages = block.weigh(loss.curvature(margins) * backend.column_norms(whitened))
        residuals = residuals + leverages * 0.5 * xp.tanh(0.5 * margins)
        by_coef = block.X.transposed_times(residuals)
        return backend.total(losses), by_coef, backend.row_totals(residuals)


@dataclass(slots=True)
class Jeffreys:
    """Firth's objective for an unpenalised one, whose weights are the user's over `unit`."""

    objective: Objective
    unit: float

    def evaluate(self, theta: Array, near: FirthPoint | None = None) -> FirthPoint | None:
        """Compute the value and gradient in two passes. There are none where H is singular."""
        objective, backend = self.objective, self.objective.backend
        hessian = exact_hessian(objective, theta, near.hessian if near else None)
        try:
            hessian.set_penalty(objective.penalty)
        except UnusableHessianError:
            return None
        triangle = hessian.current_factor().triangle
        whitening = (
            hessian.uncentred(triangle.backward(backend.eye(theta.shape[1]))) / self.unit**0.5
        )
        job = _FirthGradient(objective.loss, objective.affine(theta), objective.affine(whitening))
        loss, *gradients = objective.sum(job, theta.shape[1] // ENTRIES_PER_SCORE + 1)
        loss, value = backend.read(loss, loss - triangle.log_determinant() / self.unit)
        return (
            FirthPoint(theta, value, objective.pull_back(*gradients), 0.0, loss, hessian)
            if value < inf
            else None
        )
