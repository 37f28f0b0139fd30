"""Passes that compute the Hessian, or pieces of it, from all rows or from well-chosen ones."""

from collections.abc import Callable
from dataclasses import dataclass

from logitfit.backends import Array, DType
from logitfit.data import Block
from logitfit.data.sampling import draw
from logitfit.data.source import Results
from logitfit.losses import Loss
from logitfit.objective.chain_rule import Affine, Objective


@dataclass(slots=True)
class GramPass:
    """Where and how to compute weighted Gram matrices of the rows (x - centre, 1).

    A sample takes rows in proportion to their curvature and their leverage h x' H^-1 x, so that it
    misses no rare column, rare class, heavy weight or outlier. For v drawn from N(0, H^-1), the
    mean of (x . v)^2 is x' H^-1 x; the probes are a few such draws, from an earlier and rougher
    Hessian.
    """

    loss: Loss
    affine: Affine  # of the point, with any probes stacked under it
    centre: Array
    dtype: DType
    fraction: float = 1.0
    mean_leverage: float = 0.0

    def _survey(self, block: Block) -> tuple[Array, Array, Array | None]:
        """Return the margins, and each class's curvature and leverage, from one product."""
        xp, loss = self.loss.backend.xp, self.loss
        scores = xp.reshape(self.affine.scores(block), (-1, loss.n_scores, block.n_rows))
        margins = block.with_offset(scores[0, ...])
        curvature = block.weigh(loss.curvature(margins))
        if scores.shape[0] == 1:
            return margins, curvature, None
        leverages = curvature * xp.mean(xp.square(scores[1:, ...]), axis=0)
        return margins, curvature, xp.where(leverages < 1, leverages, 1.0)  # this also catches NaN

    def _draw(self, block: Block, curvature: Array, leverage: Array | None) -> tuple[Array, Array]:
        backend, n_rows = self.loss.backend, block.n_rows
        importance = curvature
        if leverage is not None:
            usual = self.mean_leverage * n_rows / (backend.total(curvature) + 1e-300)
            importance = backend.xp.astype(curvature, backend.xp.float64) * usual + leverage
        return draw(backend, importance, max(1, round(self.fraction * n_rows)), block.start)

    def _gram(self, block: Block, rows: Array | None, factors: Array) -> Results:
        xp = self.loss.backend.xp
        X = block.X if rows is None else block.X.take_rows(rows)
        corner = xp.astype(factors, xp.float64, copy=False)
        square, sides = X.gram(xp.astype(factors, self.dtype, copy=False), self.centre)
        return square, sides, corner @ corner.T

    def _weighted_gram(self, block: Block, weights: Array, leverage: Array | None) -> Results:
        xp, rows = self.loss.backend.xp, None
        if self.fraction < 1:
            rows, stands_for = self._draw(block, weights, leverage)
            weights = xp.take(weights, rows) * stands_for
        return self._gram(block, rows, xp.sqrt(weights)[None, :])

    def joint(self, block: Block) -> Results:
        """Return the Gram matrix from which the loss assembles the whole Hessian."""
        xp, loss = self.loss.backend.xp, self.loss
        weights, rows = block.weights, None
        if self.fraction == 1:
            block = (
                block.load() if block.X.entries <= loss.backend.costs.block_bytes // 4 else block
            )
            margins = self.affine.margins(block)
        else:
            margins, curvature, leverages = self._survey(block)
            leverage = None if leverages is None else xp.mean(leverages, axis=0)
            rows, stands_for = self._draw(block, xp.sum(curvature, axis=0), leverage)
            margins = xp.take(margins, rows, axis=1)
            weights = stands_for if weights is None else xp.take(weights, rows) * stands_for
        factors = loss.hessian_factors(margins)
        return self._gram(block, rows, factors if weights is None else factors * xp.sqrt(weights))

    def of_residuals(self, block: Block) -> Results:
        """Return the Gram matrix of the gradients of the rows' losses."""
        _, residuals = self.loss.loss_and_residual(self.affine.margins(block), block.labels)
        weights = block.weights
        return self._gram(
            block,
            None,
            residuals if weights is None else residuals * self.loss.backend.xp.sqrt(weights),
        )

    def per_class(self, block: Block) -> Results:
        """Return each class's own block of the Hessian, one after another."""
        _, curvature, leverages = self._survey(block)
        grams: Results = ()
        for k in range(curvature.shape[0]):
            leverage = None if leverages is None else leverages[k, :]
            grams += self._weighted_gram(block, curvature[k, :], leverage)
        return grams

    def pooled(self, block: Block) -> Results:
        """Return the sum of the classes' blocks."""
        return self._weighted_gram(
            block, self.loss.backend.xp.sum(self._survey(block)[1], axis=0), None
        )

    def run(self, objective: Objective, on_block: Callable[[Block], Results]) -> list[Array]:
        """Sum one of the methods above over large blocks, and return each of its matrices."""
        (n_scores, width), costs = objective.shape, objective.backend.costs
        most_rows = int(costs.gram_rows(width, 8) / self.fraction)
        most_rows = min(most_rows, 8 * costs.block_scores // n_scores + 1)
        results = objective.source.sum_large(on_block, most_rows)
        return [_border(objective, *results[k : k + 3]) for k in range(0, len(results), 3)]


def _border(objective: Objective, square: Array, sides: Array, corner: Array) -> Array:
    """Put one matrix together, as (j, columns + 1, j, columns + 1)."""
    xp, j = objective.backend.xp, corner.shape[0]
    n_columns = square.shape[0] // j
    gram = xp.empty(
        (j, n_columns + 1, j, n_columns + 1), dtype=xp.float64, device=objective.backend.device
    )
    sides = xp.reshape(sides, (j, n_columns, j))
    gram[:, :-1, :, :-1] = xp.reshape(square, (j, n_columns, j, n_columns))
    gram[:, :-1, :, -1] = sides
    gram[:, -1, :, :-1] = xp.permute_dims(sides, (2, 0, 1))
    gram[:, -1, :, -1] = corner
    return gram
