"""The whole Hessian of columns that are nearly collinear, held as a square root.

A Gram matrix squares the condition number, so float64 loses the difference between two columns that
agree to seven digits. This is Cholesky QR done twice. The first Gram matrix,
with its noise added, gives a change of basis that is wrong only by making some columns too short.
The Gram matrix in that basis resolves them. The product R of the two factors has H = R'R, and is
only ever factored further by QR.
"""

from collections.abc import Callable
from dataclasses import replace

from logitfit.backends import TINY, Array
from logitfit.hessian.base import Precision, Request
from logitfit.hessian.cholesky import Factor, least_curvature
from logitfit.hessian.full import DAMPING, FullHessian
from logitfit.hessian.gram import FullGram
from logitfit.penalties import Penalty

# A column counts as collinear if all but this share of its length is a combination of others. Two
# rounds of noise leave 1e-13 of a column that is truly collinear.
COLLINEAR = 1e-12
# A ridge that adds less than this share to such a column's length is lost in rounding.
_FAINT = 1e-10
# A column this many times as long as its usual values suggest is ruled by outliers. Beside those,
# other rows would look like rounding, so only its usual length counts in calling it collinear.
_OUTLYING = 1e3


class WhitenedHessian(FullHessian):
    """`root` has a column for each parameter, and H = root' root."""

    def _compute(self, request: Request) -> Array:
        backend, xp, objective = self.backend, self.backend.xp, self.objective
        gram = super()._compute(request)
        n_scores, width = gram.shape[:2]
        pooled = sum(gram[k, :-1, k, :-1] for k in range(n_scores))
        errors = xp.sum(xp.reshape(self.uncentring, objective.shape), axis=0)[: width - 1]
        errors = errors + xp.linalg.diagonal(pooled)
        first = Factor.of(backend, 1.0 * pooled, errors, self.noise).triangle
        if width > 1:
            basis = objective.source.backend.asarray(first.forward(backend.eye(width - 1)))
            job = replace(request.gram_pass(FullGram, self.centre), basis=basis)
            gram = objective.local_loss.assemble(*job.matrices(request.objective))
        matrix = xp.asarray(xp.reshape(gram, (n_scores * width, -1)), copy=True)
        second = Factor.of(backend, matrix, xp.linalg.diagonal(matrix), self.noise).triangle
        root = xp.reshape(second.lower.T, (-1, n_scores, width))
        root = xp.concat([root[..., :-1] @ first.lower.T, root[..., -1:]], axis=-1)
        if n_scores > 1:  # the noise must not resist what is added to every class
            root = root - xp.mean(root, axis=1, keepdims=True)
        self.root = xp.reshape(self.for_parameters(root), (root.shape[0], -1))
        return gram

    def _prepare(self, penalty: Penalty) -> None:
        self.ridge = self.backend.xp.tile(penalty.ridge, (self.objective.shape[0],))
        self.active, self.factor = None, None

    def times(self, steps: Array) -> Array:
        rows = self._rows(steps)
        products = (rows @ self.root.T) @ self.root + rows * self.ridge
        return self.backend.xp.reshape(products, steps.shape)

    def solve_on(self, active: Array, gradient: Array) -> Array:
        xp = self.backend.xp
        if self.active is None or xp.any(active != self.active):
            self.active, self.factor = active, None
        return xp.where(active, self._solve(xp.where(active, gradient, 0.0)), 0.0)

    def _usual_diagonal(self) -> Array:
        """Return the data's diagonal, less what outliers add to it."""
        objective, xp = self.objective, self.backend.xp
        spread = objective.spread + (0.0 if objective.anchor is None else xp.abs(objective.anchor))
        spread = objective.join(spread, self.backend.full(1, 0))
        most = self.totals * xp.square(_OUTLYING * spread)
        return xp.where(spread > 0, xp.minimum(self.data_diagonal, most), self.data_diagonal)

    def _factor_on(self, active: Array | None, flat: Array | None = None) -> Factor:
        """Factor a block. `flat` are the columns that are to sum to zero over the classes."""
        backend, xp, (n_scores, width) = self.backend, self.backend.xp, self.objective.shape
        assert self.penalty is not None
        inside = backend.full(self.ridge.shape[0], 1)
        inside = inside if active is None else xp.astype(self._rows(active)[0, :], xp.float64)
        rows, least = self.root, least_curvature(backend, self.data_diagonal)
        if n_scores > 1:
            flat = self.penalty.sums_to_zero() if flat is None else flat
            lengths = xp.where(flat, xp.sqrt(xp.mean(self.data_diagonal, axis=0) / n_scores), 0.0)
            rows = xp.concat([rows, xp.tile(backend.eye(width) * lengths, (1, n_scores))])

        def with_diagonal(diagonal: Array) -> Factor:
            roots = xp.sqrt(inside * diagonal + (1.0 - inside) + least)
            stacked = xp.concat([rows * inside, backend.eye(roots.shape[0]) * roots])
            return Factor(backend, backend.qr_triangle(stacked), roots, 0.0)

        def below(factor: Factor, share: float) -> Array:
            pivots = xp.linalg.diagonal(factor.triangle.lower)
            return inside * usual * share**2 > xp.square(pivots) + TINY

        factor, usual = with_diagonal(self.ridge), self._rows(self._usual_diagonal())[0, :]
        collinear = below(factor, _FAINT)
        if xp.any(collinear):
            alone = with_diagonal(0 * self.ridge) if xp.any(self.ridge > 0) else factor
            collinear = collinear & below(alone, COLLINEAR)
        self.any_collinear = bool(xp.any(collinear))
        if not self.any_collinear:
            return factor
        return with_diagonal(self.ridge + xp.where(collinear, DAMPING * usual, 0.0))

    def inverse_from_above(self, active: Array | None) -> Callable[[Array], Array] | None:
        flat = None if active is None else self.backend.xp.all(active, axis=0)
        return self._factor_on(active, flat).solve

    def is_ill_conditioned(self, noise: float = 0.0) -> bool:
        return noise > 0  # it is built only where that is so, and has no noise of its own to fear


def full_hessian(request: Request) -> FullHessian:
    """Return the whole Hessian, in the form that its precision needs."""
    return (WhitenedHessian if request.precision is Precision.WHITENED else FullHessian)(request)
