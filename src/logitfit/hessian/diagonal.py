"""The cheapest model of the Hessian: its diagonal, in centred coordinates."""

from logitfit.backends import TINY, Array
from logitfit.hessian.base import Hessian, Request
from logitfit.hessian.cholesky import (
    FLOAT32_NOISE,
    FLOAT64_NOISE,
    NO_CURVATURE,
    UnusableHessianError,
)
from logitfit.objective.curvature import CurvatureSums
from logitfit.penalties import Penalty

# Columns overlap, so in most directions the data has less curvature than its diagonal says. Taking
# this share of it saves a quarter of the steps on text.
_OVERLAP = 0.25


class Diagonal(Hessian):
    """Each column's variance under each class's curvature. It takes one pass and little memory."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        objective, backend, xp = self.objective, self.backend, self.backend.xp
        job = CurvatureSums(objective.loss, objective.affine(self.theta))
        totals, sums, squares = objective.sum(job, self.theta.shape[0])
        if not backend.read(backend.total(squares))[0] < float("inf"):
            raise UnusableHessianError
        self.totals = totals + TINY
        self.centre = self.means = sums / self.totals
        noise = FLOAT64_NOISE if objective.source.is_float64 else FLOAT32_NOISE
        variances = xp.maximum(squares - sums * self.means, noise * squares)
        if not objective.intercept:
            means = self.means if objective.anchor is None else self.means + objective.anchor
            variances = variances + self.totals * means * means
        self.of_data = objective.join(variances, self.totals) + NO_CURVATURE

    def variances(self) -> Array:
        return self.backend.xp.mean(self.objective.coefficients(self.of_data), axis=0)

    def _prepare(self, penalty: Penalty) -> None:
        self.diagonal = (_OVERLAP if penalty.smooth else 1.0) * self.of_data + penalty.ridge

    def _solve(self, gradient: Array) -> Array:
        return gradient / self.diagonal

    def _unwhiten(self, noise: Array) -> Array:
        return noise / self.backend.xp.sqrt(self.diagonal)
