"""The whole Hessian: every class's block, and the coupling between them."""

from collections.abc import Callable
from functools import cached_property
from math import isfinite, sqrt

from logitfit.backends import TINY, Array
from logitfit.hessian.base import Hessian, Request
from logitfit.hessian.cholesky import (
    FLOAT64_NOISE,
    NO_CURVATURE,
    Factor,
    UnusableHessianError,
    factor_from_below,
    on_active_set,
)
from logitfit.hessian.gram import FullGram
from logitfit.objective.curvature import add_across_classes
from logitfit.penalties import Penalty

# This share of the diagonal is added to an active set's matrix, which may be singular. It is
# beyond float64's noise, and small enough for a step to run along a flat direction to its end.
DAMPING = 1e-12
_RESOLVED = 4  # times the noise: the least eigenvalue that rounding leaves nearly right
_OFF_CENTRE = 0.999  # of a column's sum of squares, that is due to its distance from the centre


class FullHessian(Hessian):
    """A Gram matrix, and its Cholesky factor."""

    is_full = True
    active: Array | None  # the mask that `solve_on` last used
    factor: Factor | None

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._compute(request)
        # With a lasso term no factor would show an overflow until the steps had gone wrong.
        total = None if self.objective.penalty.smooth else self.backend.xp.sum(self.of_data)
        if total is not None and not isfinite(*self.backend.read(total)):
            raise UnusableHessianError

    def _compute(self, request: Request) -> Array:
        """Make the pass, and return the Hessian in (W, the margins' constant)."""
        xp, self.centre = self.backend.xp, request.centre()
        job = request.gram_pass(FullGram, self.centre)
        gram = self.objective.local_loss.assemble(*job.matrices(request.objective))
        last_rows = xp.concat([gram[k, -1:, k, :] for k in range(gram.shape[0])])
        self.totals = last_rows[:, -1:] + TINY
        self.means = self.centre + last_rows[:, :-1] / self.totals
        self.of_constants = xp.asarray(gram[:, -1, :, -1], copy=True)  # (scores, scores)
        self.of_data = self.in_parameters(gram)
        return gram

    @cached_property
    def data_diagonal(self) -> Array:
        """The data's curvature along each parameter, in the parameters' shape."""
        xp = self.backend.xp
        return xp.reshape(xp.linalg.diagonal(self.of_data), self.objective.shape)

    @cached_property
    def uncentring(self) -> Array:
        """What the diagonal had before centring, if its errors are in proportion to that too."""
        objective, xp = self.objective, self.backend.xp
        if not (objective.source.layout.is_sparse and objective.intercept):
            return self.backend.full(self.of_data.shape[0], 0)
        # A sparse Gram matrix is centred afterwards, by algebra, and always in float64.
        share = FLOAT64_NOISE / self.noise
        return xp.reshape(share * self.totals * xp.square(self._padded_centre), (-1,))

    def variances(self) -> Array:
        return self.backend.xp.mean(self.objective.coefficients(self.data_diagonal), axis=0)

    def _prepare(self, penalty: Penalty) -> None:
        n_scores = self.objective.shape[0]
        self.ridge, self.matrix, self.active, self.factor = penalty.ridge, self.of_data, None, None
        if n_scores > 1:
            self.ridge = self.backend.xp.tile(penalty.ridge, (n_scores,))
            self.matrix = self._with_across(self.of_data, penalty.ridge, penalty.sums_to_zero())

    def _with_across(self, matrix: Array, ridge: Array, columns: Array) -> Array:
        matrix = self.backend.xp.asarray(matrix, copy=True)
        return add_across_classes(self.backend, matrix, self.data_diagonal, ridge, columns)

    def _rows(self, stack: Array) -> Array:
        return self.backend.xp.reshape(stack, (-1, self.of_data.shape[0]))

    def times(self, steps: Array) -> Array:
        """Multiply a stack of centred steps by the Hessian."""
        rows = self._rows(steps)
        return self.backend.xp.reshape(rows @ self.matrix + rows * self.ridge, steps.shape)

    @cached_property
    def _damping(self) -> Array:
        diagonal = self.backend.xp.linalg.diagonal(self.of_data) + self.uncentring
        return max(self.noise, DAMPING) * diagonal + NO_CURVATURE

    def solve_on(self, active: Array, gradient: Array) -> Array:
        """Apply the inverse of the block of the entries in a mask, in centred coordinates."""
        self.active, self.factor = active, None
        mask, vector = self._rows(active)[0, :], self._rows(gradient)[0, :]
        step = self.backend.solve_on(mask, self.matrix, self.ridge + self._damping, vector)
        return self.backend.xp.reshape(step, gradient.shape)

    def current_factor(self) -> Factor:
        """Return the factor of the matrix, or of the block that `solve_on` last used."""
        if self.factor is None:
            self.factor = self._factor_on(self.active)
        return self.factor

    def _factor_on(self, active: Array | None) -> Factor:
        matrix = self._definite(active)
        matrix = matrix if active is None else on_active_set(self.backend, matrix, active)
        return self._factor(matrix, self.ridge, self.uncentring)

    def _definite(self, active: Array | None) -> Array:
        """Return the matrix, with no direction in an active set that is flat by design."""
        xp, penalty = self.backend.xp, self.penalty
        assert penalty is not None
        if self.objective.shape[0] == 1 or penalty.smooth:
            return self.matrix
        flat = ~penalty.sums_to_zero()
        flat = flat if active is None else flat & xp.all(active, axis=0)
        return self._with_across(self.matrix, penalty.ridge, flat)

    def inverse_from_above(self, active: Array | None) -> Callable[[Array], Array] | None:
        """Return what applies, to rows, a matrix no smaller than the true inverse of a block.

        There is none if rounding could make the block singular.
        """
        backend, xp, size = self.backend, self.backend.xp, self.of_data.shape[0]
        entries = (
            backend.arange(size) if active is None else xp.nonzero(self._rows(active)[0, :])[0]
        )
        if not entries.shape[0]:
            return xp.zeros_like
        matrix = self._definite(active)
        matrix = (
            xp.asarray(matrix, copy=True)
            if active is None
            else backend.take(backend.take(matrix, entries, 0), entries, 1)
        )
        # Independent errors in the entries have a norm that grows as the root of the size.
        noise = self.noise * sqrt(entries.shape[0])
        matrix = backend.add_diagonal(
            matrix, xp.take(self.ridge - noise * self.uncentring, entries)
        )
        if (triangle := factor_from_below(backend, matrix, noise)) is None:
            return None

        def solve(rows: Array) -> Array:
            solved = triangle.backward(triangle.forward(xp.take(rows, entries, axis=1)))
            return backend.scatter(solved, entries, size)

        return solve

    def is_ill_conditioned(self, noise: float = 0.0) -> bool:
        factor = self.current_factor()
        return not factor.least_eigenvalue > _RESOLVED * max(noise, factor.noise)

    def is_off_centre(self) -> bool:
        # The centre comes from an earlier model, in which an outlying row may have outweighed all.
        if not self.objective.intercept:
            return False
        xp = self.backend.xp
        of_means = xp.sum(self.totals) * xp.square(self.overall_mean() - self.centre)
        squares = xp.sum(self.data_diagonal[:, :-1], axis=0)
        return bool(xp.any(of_means > _OFF_CENTRE * squares + TINY))

    def _solve(self, gradient: Array) -> Array:
        solved = self.current_factor().solve(self._rows(gradient))
        return self.backend.xp.reshape(solved, gradient.shape)

    def _unwhiten(self, noise: Array) -> Array:
        xp = self.backend.xp
        rows = self._rows(noise if self.active is None else xp.where(self.active, noise, 0.0))
        return xp.reshape(self.current_factor().triangle.backward(rows), noise.shape)
