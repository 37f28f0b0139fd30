"""A model of a softmax Hessian in which all classes share one covariance."""

from logitfit.backends import TINY, Array
from logitfit.hessian.base import Hessian, Request
from logitfit.hessian.gram import PooledGram, bordered
from logitfit.penalties import Penalty


class Kronecker(Hessian):
    """One covariance B of the columns, which class k scales by its total curvature a_k.

    Class k's block is a_k B + diag(ridge). One change of basis makes B and the ridge both diagonal,
    so all the blocks are inverted by two products, however many classes there are.
    """

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        objective = self.objective
        job = request.gram_pass(PooledGram, request.centre(), by_leverage=False)
        *parts, totals, sums = job.sums(objective)
        self.totals = totals + TINY
        self.means = sums / self.totals
        matrix = self.in_parameters(bordered(objective, *parts)) / self.totals.shape[0]
        if objective.intercept:  # eliminating it centres the columns on their means
            matrix = matrix[:-1, :-1] - matrix[:-1, -1:] * (
                matrix[-1:, :-1] / (matrix[-1, -1] + TINY)
            )
        self.of_data = matrix
        self.centre = self.means

    def variances(self) -> Array:
        return self.backend.xp.linalg.diagonal(self.of_data)

    def _prepare(self, penalty: Penalty) -> None:
        xp, ridge = self.backend.xp, self.objective.coefficients(penalty.ridge)
        triangle = self._factor(self.of_data, ridge).triangle
        whitened = triangle.forward(self.backend.eye(ridge.shape[0]))
        ridge_share, basis = xp.linalg.eigh((whitened.T * ridge) @ whitened)
        self.basis = whitened @ basis
        sizes = self.totals / xp.mean(self.totals)
        self.spectrum = sizes * xp.maximum(1.0 - ridge_share, 0.0) + xp.abs(ridge_share)

    def _solve(self, gradient: Array) -> Array:
        coef = (self.objective.coefficients(gradient) @ self.basis / self.spectrum) @ self.basis.T
        return self.objective.join(coef, gradient[..., -1:] / self.totals)

    def _unwhiten(self, noise: Array) -> Array:
        sqrt = self.backend.xp.sqrt
        coef = (self.objective.coefficients(noise) / sqrt(self.spectrum)) @ self.basis.T
        return self.objective.join(coef, noise[..., -1:] / sqrt(self.totals))
