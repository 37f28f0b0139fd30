"""A model of a softmax Hessian with one block for each class."""

from logitfit.backends import TINY, Array
from logitfit.hessian.base import Hessian, Request
from logitfit.hessian.gram import PerClassGrams
from logitfit.penalties import Penalty


class BlockDiagonal(Hessian):
    """Each class's own block of the Hessian, without the coupling between classes."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        xp, self.centre = self.backend.xp, request.centre()
        grams = request.gram_pass(PerClassGrams, self.centre).matrices(self.objective)
        last_rows = xp.stack([gram[0, -1, 0, :] for gram in grams])
        self.totals = last_rows[:, -1:] + TINY
        self.means = self.centre + last_rows[:, :-1] / self.totals
        self.of_data = [self.in_parameters(gram) for gram in grams]

    def variances(self) -> Array:
        xp = self.backend.xp
        diagonals = xp.stack([xp.linalg.diagonal(matrix) for matrix in self.of_data])
        return xp.mean(self.objective.coefficients(diagonals), axis=0)

    def _prepare(self, penalty: Penalty) -> None:
        self.factors = self.backend.map(lambda m: self._factor(m, penalty.ridge), self.of_data)

    def _solve(self, gradient: Array) -> Array:
        rows = [factor.solve(gradient[:, k, :]) for k, factor in enumerate(self.factors)]
        return self.backend.xp.stack(rows, axis=1)

    def _unwhiten(self, noise: Array) -> Array:
        rows = [f.triangle.backward(noise[:, k, :]) for k, f in enumerate(self.factors)]
        return self.backend.xp.stack(rows, axis=1)
