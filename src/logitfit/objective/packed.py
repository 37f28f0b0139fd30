"""A small objective on one float64 copy of its columns, with the intercept as a column of ones.

The margins are then theta A, the gradient is R A' and the Hessian is A diag(h) A'.
"""

from dataclasses import replace

from logitfit.backends import Array
from logitfit.backends.costs import FLOAT64_BYTES
from logitfit.objective.chain_rule import Objective, Point
from logitfit.objective.curvature import add_across_classes, weighted_factors

# The time that a Hessian may take, in array calls. A lasso's other solver makes more of them.
_MOST_CALLS, _MOST_CALLS_FOR_LASSO = 75, 300


class Packed(Objective):
    """The same function as the objective that it is made from, in a third of the array calls."""

    def __init__(self, objective: Objective) -> None:
        source, backend, xp = objective.source.in_float64(), objective.backend, objective.backend.xp
        block = source.whole()
        assert block is not None
        assert objective.anchor is None
        shared = objective.loss, objective.penalty, objective.intercept, objective.class_totals
        super().__init__(source, *shared, objective.centre, objective.spread)
        n_scores, width = objective.shape
        self.unpacked = Objective(source, *shared, objective.centre, objective.spread)
        self.block, self.columns = block, backend.full((width, block.n_rows), 1)
        self.columns[: block.X.shape[1], :] = block.X.to_dense().T
        ridge = self.penalty.ridge
        self.fixed = backend.eye(n_scores * width) * xp.concat([ridge] * n_scores)
        if n_scores > 1:
            # Any curvature will do where the loss has none: here, that of equal probabilities.
            squares = backend.total(block.weigh(self.columns**2), 1) / n_scores**2
            self.fixed = add_across_classes(
                backend, self.fixed, xp.stack([squares] * n_scores), ridge, None
            )

    def evaluate(self, theta: Array, direction: Array | None = None) -> Point:
        backend, block, of_ridge = self.backend, self.block, self.penalty.gradient(theta)
        self.source.meter.entries += self.source.layout.entries
        margins = block.with_offset(theta @ self.columns)
        losses, residuals = self.loss.loss_and_residual(margins, block.labels, block.weights)
        gradient = residuals @ self.columns.T + of_ridge
        loss, ridge, slope = backend.read(
            backend.total(losses),
            backend.dot(of_ridge, theta),
            backend.dot(gradient, theta if direction is None else direction),
        )
        lasso = 0.0 if self.penalty.smooth else backend.read(self.penalty.lasso_value(theta))[0]
        return Point(theta, loss + 0.5 * ridge + lasso, gradient, slope)

    def hessian(self, theta: Array, floor: float = 0.0) -> Array:
        """Return the Hessian of F's smooth part, which is discounted if there is a floor."""
        xp, block = self.backend.xp, self.block
        self.source.meter.entries += self.source.layout.entries
        margins = block.with_offset(theta @ self.columns)
        factors = weighted_factors(self.loss, margins, block.weights, floor or None)
        rows = xp.reshape(factors[:, None, :] * self.columns, (-1, block.n_rows))
        hessian = self.loss.assemble(xp.reshape(self.backend.gram(rows.T), theta.shape * 2))
        return xp.reshape(hessian, self.fixed.shape) + self.fixed


def is_small(objective: Objective, n_columns: int) -> bool:
    """Say whether the problem on this many of the columns is one to pack."""
    source, penalty, backend = objective.source, objective.penalty, objective.backend
    layout, n_scores = source.layout, objective.shape[0]
    if penalty.any_free or objective.anchor is not None or (n_scores > 1 and not penalty.smooth):
        return False
    size = n_scores * (n_columns + objective.intercept)
    if n_columns != layout.n_columns:
        layout = replace(
            layout, n_columns=n_columns, entries=layout.entries * n_columns // layout.n_columns
        )
    seconds = layout.gram_seconds(backend, n_scores) + backend.costs.factorisation * size**3
    most_calls = _MOST_CALLS if penalty.smooth else _MOST_CALLS_FOR_LASSO
    nbytes = FLOAT64_BYTES * size * layout.n_rows
    fits = nbytes < source.copy_allowance() and source.whole() is not None
    return fits and seconds < most_calls * backend.costs.call


def packed_if_small(objective: Objective) -> Objective:
    """Pack a small problem in which every column has a penalty."""
    if isinstance(objective, Packed) or not is_small(objective, objective.source.layout.n_columns):
        return objective
    moved = objective.with_rows_on_host()
    return Packed(moved) if moved.source.backend is objective.backend else objective
