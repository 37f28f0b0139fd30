"""A small objective on one float64 copy of its columns, with the intercept as a column of ones.

The margins are then theta A, the gradient is R A' and the Hessian is A diag(h) A'.
"""

from logitfit.backends import Array
from logitfit.objective.chain_rule import Objective, Point

# The time that a Hessian may take, in array calls. A lasso's other solver makes more of them.
_MOST_CALLS, _MOST_CALLS_FOR_LASSO = 75, 300


class Packed(Objective):
    """The same function as the objective that it is made from, in a third of the array calls."""

    def __init__(self, objective: Objective) -> None:
        source, backend, xp = objective.source.in_float64(), objective.backend, objective.backend.xp
        block = source.whole()
        assert block is not None
        assert objective.anchor is None
        super().__init__(
            source,
            objective.loss,
            objective.penalty,
            objective.intercept,
            objective.class_totals,
            objective.centre,
        )
        n_scores, width = objective.shape
        self.block, self.columns = block, backend.full((width, block.n_rows), 1)
        self.columns[: block.X.shape[1], :] = block.X.to_dense().T
        self.fixed = backend.eye(width) * self.penalty.ridge
        if n_scores > 1:
            # Adding one number to every class changes no probability, and no step goes that way.
            # Any curvature there keeps the matrix definite.
            across = backend.eye(width) * backend.total(block.weigh(self.columns**2), 1)
            same = backend.eye(n_scores)[:, None, :, None]
            self.fixed = same * self.fixed[:, None, :] + across[:, None, :] / n_scores**3
            self.fixed = xp.reshape(self.fixed, (n_scores * width, -1))

    def evaluate(self, theta: Array, direction: Array | None = None) -> Point:
        backend, block, pull = self.backend, self.block, self.penalty.gradient(theta)
        self.source.meter.entries += self.source.layout.entries
        margins = block.with_offset(theta @ self.columns)
        losses, residuals = self.loss.loss_and_residual(margins, block.labels, block.weights)
        gradient = residuals @ self.columns.T + pull
        loss, ridge, slope = backend.read(
            backend.total(losses),
            backend.dot(pull, theta),
            backend.dot(gradient, theta if direction is None else direction),
        )
        lasso = 0.0 if self.penalty.smooth else backend.read(self.penalty.lasso_value(theta))[0]
        return Point(theta, loss + 0.5 * ridge + lasso, gradient, slope)

    def hessian(self, theta: Array) -> Array:
        """Return the Hessian of the loss, as (scores, width, scores, width)."""
        xp, block = self.backend.xp, self.block
        self.source.meter.entries += self.source.layout.entries
        factors = self.loss.hessian_factors(block.with_offset(theta @ self.columns))
        factors = factors if block.weights is None else factors * xp.sqrt(block.weights)
        rows = xp.reshape(factors[:, None, :] * self.columns, (-1, block.n_rows))
        return self.loss.assemble(xp.reshape(self.backend.gram(rows.T), theta.shape * 2))

    def with_ridge(self, hessian: Array) -> Array:
        """Add the penalty's Hessian to that of the loss, and return a matrix."""
        return self.backend.xp.reshape(hessian, self.fixed.shape) + self.fixed


def packed_if_small(objective: Objective) -> Objective:
    """Pack a small problem whose penalty can bound its gap."""
    source, penalty, backend = objective.source, objective.penalty, objective.backend
    suits = (
        penalty.all_ridged if penalty.smooth else not penalty.any_free and objective.shape[0] == 1
    )
    if isinstance(objective, Packed) or not suits:
        return objective
    n_scores, width = objective.shape
    seconds = source.layout.gram_seconds(backend, n_scores)
    seconds += backend.costs.factorisation * (n_scores * width) ** 3
    small = (
        seconds < (_MOST_CALLS if penalty.smooth else _MOST_CALLS_FOR_LASSO) * backend.costs.call
    )
    small = small and 8 * n_scores * width * source.layout.n_rows < source.copy_allowance()
    if not (small and objective.anchor is None and source.whole()):
        return objective
    moved = objective.with_rows_on_host()
    return Packed(moved) if moved.source.backend is backend else objective
