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
from logitfit.data.columns import usual_ranges
from logitfit.hessian.base import Precision, Request
from logitfit.hessian.cholesky import Factor, least_curvature
from logitfit.hessian.full import DAMPING, FullHessian
from logitfit.hessian.gram import WhitenedGram
from logitfit.penalties import Penalty

# A column counts as collinear if all but this share of its length is a combination of others. Two
# rounds of noise leave 1e-13 of a column that is truly collinear.
COLLINEAR = 1e-12
_SINGULAR = 1e-14  # a singular value, with columns of length 1, that only rounding can explain
_MOST_HIDDEN = 8  # collinear columns that are found by that, one factor each
# A ridge that adds less than this share to such a column's length is lost in rounding.
_FAINT = 1e-10
# A column this many times as long as its usual values suggest is ruled by outliers. Beside those,
# other rows would look like rounding, so only its usual length counts in calling it collinear.
_OUTLYING = 100.0


class WhitenedHessian(FullHessian):
    """`root` has a column for each parameter, and H = root' root."""

    def _compute(self, request: Request) -> Array:
        backend, xp, objective = self.backend, self.backend.xp, self.objective
        gram = super()._compute(request)
        (n_scores, width), size = gram.shape[:2], gram.shape[0] * gram.shape[1]
        matrix = xp.asarray(xp.reshape(gram, (size, size)), copy=True)
        errors = xp.linalg.diagonal(matrix) + (self.uncentring if objective.intercept else 0.0)
        first = Factor.of(backend, matrix, errors, self.noise).triangle
        basis = objective.source.backend.asarray(first.forward(backend.eye(size)))
        job = replace(request.gram_pass(WhitenedGram, self.centre), basis=basis)
        (matrix,) = job.sums(request.objective)
        second = Factor.of(backend, matrix, xp.linalg.diagonal(matrix), self.noise).triangle
        root = xp.reshape((first.lower @ second.lower).T, (size, n_scores, width))
        self.root = xp.reshape(self.for_parameters(root), (size, -1))
        self.usual = self._rows(self._usual_diagonal(request))[0, :]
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

    def _usual_diagonal(self, request: Request) -> Array:
        """Return the data's diagonal, less what outliers add to it."""
        objective, backend, xp = self.objective, self.backend, self.backend.xp
        if not objective.centre.shape[0]:
            return self.data_diagonal
        ranges = usual_ranges(request.objective.source, backend, request.columns)
        sizes = (
            ranges
            if objective.intercept
            else ranges + xp.abs(objective.origin(ranges) - objective.centre)
        )
        ranges, sizes = (objective.join(v, backend.full(1, 0)) for v in (ranges, sizes))
        most = self.totals * xp.square(_OUTLYING * sizes)
        usual = xp.where(ranges > 0, xp.minimum(self.data_diagonal, most), self.data_diagonal)
        if objective.intercept and xp.any(usual < COLLINEAR * self.data_diagonal):
            # Outliers have dragged that column's centre so far that its usual values look like a
            # constant. They are none, so the intercept must not count as collinear with them.
            return xp.concat([usual[:, :-1], 0 * usual[:, -1:]], axis=1)
        return usual

    def _factor_on(self, active: Array | None, flat: Array | None = None) -> Factor:
        """Factor a block. `flat` are the columns that are to sum to zero over the classes."""
        backend, xp, (n_scores, width) = self.backend, self.backend.xp, self.objective.shape
        assert self.penalty is not None
        inside = backend.full(self.ridge.shape[0], 1)
        inside = inside if active is None else xp.astype(self._rows(active)[0, :], xp.float64)
        squares = inside * self._rows(self.data_diagonal)[0, :]
        rows, least = self.root, least_curvature(backend, self.data_diagonal)
        if n_scores > 1:
            flat = self.penalty.sums_to_zero() if flat is None else flat
            lengths = xp.where(flat, xp.sqrt(xp.mean(self.data_diagonal, axis=0) / n_scores), 0.0)
            rows = xp.concat([rows, xp.tile(backend.eye(width) * lengths, (1, n_scores))])

        def with_diagonal(diagonal: Array) -> Factor:
            roots = xp.sqrt(inside * diagonal + (1.0 - inside) + least)
            stacked = xp.concat([rows * inside, backend.eye(roots.shape[0]) * roots])
            return Factor(backend, backend.qr_triangle(stacked), squares, 0.0)

        def below(factor: Factor, share: float) -> Array:
            pivots = xp.linalg.diagonal(factor.triangle.lower)
            return inside * usual * share**2 > xp.square(pivots) + TINY

        factor, usual = with_diagonal(self.ridge), self.usual
        collinear = below(factor, _FAINT)
        if xp.any(collinear):
            alone = with_diagonal(0 * self.ridge) if xp.any(self.ridge > 0) else factor
            collinear = collinear & below(alone, COLLINEAR)
        self.any_collinear = bool(xp.any(collinear))
        if not self.any_collinear:
            return factor
        # Rounding in one collinear column's pivot can hide another, so those are looked for too.
        for _ in range(_MOST_HIDDEN):
            factor = with_diagonal(self.ridge + xp.where(collinear, DAMPING * usual, 0.0))
            direction, curvature = Factor(backend, factor.triangle, inside * usual, 0.0).weakest()
            if not backend.read(curvature)[0] < _SINGULAR**2:
                break
            sizes = xp.abs(direction[0, :])
            collinear = collinear | (sizes == xp.max(sizes))
        return factor

    def inverse_from_above(self, active: Array | None) -> Callable[[Array], Array] | None:
        flat = None if active is None else self.backend.xp.all(active, axis=0)
        factor = self._factor_on(active, flat)
        # Two rounds of noise overstate the curvature, harmlessly only where it is well above them.
        return factor.solve if factor.least_eigenvalue > (COLLINEAR / 2) ** 2 else None

    def is_ill_conditioned(self, noise: float = 0.0) -> bool:
        return noise > 0  # it is built only where that is so, and has no noise of its own to fear


def full_hessian(request: Request) -> FullHessian:
    """Return the whole Hessian, in the form that its precision needs."""
    return (WhitenedHessian if request.precision is Precision.WHITENED else FullHessian)(request)
