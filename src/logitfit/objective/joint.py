"""The whole Hessian, which alone can vouch for a gap without a ridge."""

from functools import cached_property
from math import exp, isfinite, log

from logitfit.backends import TINY, Array
from logitfit.objective.curvature import curvature_falls, largest_move
from logitfit.objective.factor import NO_CURVATURE, Factor, UnusableHessianError
from logitfit.objective.gram import FullGram
from logitfit.objective.hessians import Hessian, Request
from logitfit.penalty import Penalty


class Joint(Hessian):
    """Every class's block, and the coupling between them."""

    face: Array | None
    factor: Factor | None

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        objective, xp, self.centre = self.objective, self.backend.xp, request.centre()
        job = request.gram_pass(FullGram, self.centre)
        gram = objective.local_loss.assemble(*job.matrices(objective))
        last_rows = xp.concat([gram[k, -1:, k, :] for k in range(gram.shape[0])])
        self.totals = last_rows[:, -1:] + TINY
        self.means = self.centre + last_rows[:, :-1] / self.totals
        self.of_data = self.in_parameters(gram)
        # With a lasso term no factor would show an overflow until the steps had gone wrong.
        if not objective.penalty.smooth and not isfinite(*self.backend.read(xp.sum(self.of_data))):
            raise UnusableHessianError

    def _prepare(self, penalty: Penalty) -> None:
        xp, n_scores = self.backend.xp, self.objective.shape[0]
        self.ridge, self.matrix, self.face = penalty.ridge, self.of_data, None
        if n_scores > 1:
            self.ridge = xp.tile(penalty.ridge, (n_scores,))
            self.matrix = self.of_data + self._across_classes(penalty.ridge, penalty.sums_to_zero())
        # With a lasso term, only the block of the entries that may move is ever factored.
        self.factor = self._factor(self.matrix, self.ridge) if penalty.smooth else None

    def _across_classes(self, ridge: Array, columns: Array) -> Array:
        """Return terms that make some columns definite, and change no step that sums to zero.

        Adding one number to a column's coefficient in every class changes no probability. The ridge
        is taken off that direction, and d d' / sum(d), for the column's diagonal d, is put on it.
        """
        backend, xp, (n_scores, width) = self.backend, self.backend.xp, self.objective.shape
        d = xp.reshape(xp.linalg.diagonal(self.of_data), (n_scores, width)) + ridge
        shares = d / (xp.sum(d, axis=0) + TINY)
        terms = d[:, :, None] * shares.T - (ridge / n_scores)[:, None]
        chosen = backend.eye(width) * xp.astype(columns, xp.float64)
        return xp.reshape(terms[..., None] * chosen[:, None, :], self.of_data.shape)

    def _rows(self, stack: Array) -> Array:
        return self.backend.xp.reshape(stack, (-1, self.matrix.shape[0]))

    def times(self, steps: Array) -> Array:
        """Multiply a stack of centred steps by the Hessian."""
        rows = self._rows(steps)
        return self.backend.xp.reshape(rows @ self.matrix + rows * self.ridge, steps.shape)

    @cached_property
    def _damping(self) -> Array:
        return max(self.noise, 1e-12) * self.backend.xp.linalg.diagonal(self.of_data) + NO_CURVATURE

    def solve_on(self, face: Array, gradient: Array) -> Array:
        """Apply the inverse of the block of the entries in a mask, in centred coordinates."""
        self.face, self.factor = self._rows(face)[0, :], None
        step = self.backend.solve_on(
            self.face, self.matrix, self.ridge + self._damping, self._rows(gradient)[0, :]
        )
        return self.backend.xp.reshape(step, gradient.shape)

    def current_factor(self) -> Factor:
        """Return the factor of the matrix, or of the block that `solve_on` last used."""
        if self.factor is None:
            terms = (self.matrix, self.ridge) if self.face is None else self._on_face(self.face)
            self.factor = self._factor(*terms)
        return self.factor

    def _on_face(self, face: Array) -> tuple[Array, Array]:
        xp, matrix, penalty = self.backend.xp, self.matrix, self.penalty
        assert penalty is not None
        if self.objective.shape[0] > 1:
            # Where every class may move, the loss is flat by design, and not by rounding.
            free = xp.all(xp.reshape(face, self.objective.shape), axis=0) & ~penalty.sums_to_zero()
            matrix = matrix + self._across_classes(penalty.ridge, free)
        inside = xp.astype(face, xp.float64)
        return matrix * inside * inside[:, None], self.ridge * inside + (1.0 - inside)

    def is_blurred(self, noise: float = 0.0) -> bool:
        """Say whether its rounding, or some larger noise, hides a direction's curvature."""
        factor = self.current_factor()
        return not factor.least_eigenvalue > 4 * max(noise, factor.noise)

    def is_off_centre(self) -> bool:
        """Say whether the columns were centred so far from their means that digits were lost.

        The centre comes from an earlier model, in which an outlying row may have outweighed all.
        """
        if not self.objective.intercept:
            return False
        xp, objective = self.backend.xp, self.objective
        squares = xp.reshape(xp.linalg.diagonal(self.of_data), objective.shape)[:, :-1]
        of_means = xp.sum(self.totals) * xp.square(self.overall_mean() - self.centre)
        return bool(xp.any(of_means > 0.999 * xp.sum(squares, axis=0) + TINY))

    def hidden_factor(self) -> float:
        """Return by how much the added noise may overstate a direction's curvature."""
        if not self.is_blurred():
            return 1.0
        assert self.penalty is not None
        if not self.penalty.all_ridged:
            return 1e3  # nothing bounds it; what lies further below rounding counts as collinear
        xp, factor = self.backend.xp, self.current_factor()
        ratios = xp.where(self.ridge > 0, factor.diagonal / self.ridge, 0.0)
        return min(1e9, 1 + factor.noise * self.backend.read(xp.max(ratios))[0])

    def curvature_fall(self, theta: Array, limit: float) -> float:
        """Bound the factor by which this overstates the curvature at another point.

        That is the most that any row's has fallen, unless the rows beyond `limit` have next to no
        share in any direction of the Hessian, which their total leverage bounds.
        """
        # A curvature changes by at most exp(the change in the differences between margins).
        move = largest_move(self.objective, theta - self.theta) * (1 if theta.shape[0] == 1 else 4)
        may_hide_ties = theta.shape[0] > 1 and self.is_blurred()
        if move <= log(limit) and not may_hide_ties:
            return exp(move)
        probes = self.probes(6 if theta.shape[0] == 1 else 10)
        largest, leverage = curvature_falls(self.objective, self.theta, theta, probes, limit)
        return min(largest, limit) if leverage < 0.04 else largest

    def _solve(self, gradient: Array) -> Array:
        return self.backend.xp.reshape(
            self.current_factor().solve(self._rows(gradient)), gradient.shape
        )

    def _unwhiten(self, noise: Array) -> Array:
        xp, rows = self.backend.xp, self._rows(noise)
        rows = rows if self.face is None else xp.where(self.face, rows, 0.0)
        return xp.reshape(self.current_factor().triangle.backward(rows), noise.shape)
