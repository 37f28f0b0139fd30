"""Passes that compute the Hessian, or pieces of it, from all rows or from well-chosen ones."""

from dataclasses import dataclass
from functools import partial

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


def run_gram_pass(objective: Objective, job: GramPass, kind: str) -> Results:
    """Run one of GramPass's methods on blocks large enough for efficient products."""
    n_scores, width = objective.shape
    costs = objective.backend.costs
    draws = costs.gram_rows(width, 8)
    most_rows = min(int(draws / job.fraction), 8 * costs.block_scores // n_scores + 1)
    return objective.source.sum_large(getattr(job, kind), most_rows)


def border(objective: Objective, square: Array, sides: Array, corner: Array) -> Array:
    """Put a GramPass's results together, as (j, columns + 1, j, columns + 1)."""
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


def _curvature_sums(loss: Loss, affine: Affine, squares: bool, block: Block) -> Results:
    curvature = block.weigh(loss.curvature(affine.margins(block)))
    sums = loss.backend.total(curvature, 1)[:, None], block.X.transposed_times(curvature)
    if not squares:
        return sums
    return (*sums, block.X.apply(loss.backend.xp.square).transposed_times(curvature))


def curvature_sums(objective: Objective, theta: Array, *, squares: bool) -> Results:
    """Return the sums of h, h x and, if asked, h x^2, for each class's curvature h."""
    on_block = partial(_curvature_sums, objective.loss, objective.affine(theta), squares)
    return objective.source.sum(on_block, theta.shape[0])


def _falls(loss: Loss, stacked: Affine, limit: float, block: Block) -> Results:
    xp, total = loss.backend.xp, loss.backend.total
    scores = xp.reshape(stacked.scores(block), (-1, loss.n_scores, block.n_rows))
    old, new = (block.weigh(loss.curvature(block.with_offset(scores[i, ...]))) for i in range(2))
    # Rows whose curvature is below 1e-30 have no say in any Hessian.
    falls = (old + 1e-30) / (new + 1e-30)
    along = loss.curvature_along(block.with_offset(scores[0, ...]), scores[2:, ...])
    leverages = block.weigh(xp.mean(along, axis=0))
    return xp.astype(xp.max(falls), xp.float64), total(xp.where(falls <= limit, 0.0, leverages))


def _largest_and_total(loss: Loss, left: Results, right: Results) -> Results:
    return loss.backend.xp.maximum(left[0], right[0]), left[1] + right[1]


def curvature_falls(
    objective: Objective, before: Array, after: Array, probes: Array, limit: float
) -> list[float]:
    """Compare the rows' curvature at two points.

    Return the largest factor by which one falls, and the total leverage of those that fall by more
    than `limit`.
    """
    loss, stacked = objective.loss, objective.backend.xp.concat([before, after, probes])
    on_block = partial(_falls, loss, objective.affine(stacked), limit)
    return objective.backend.read(
        *objective.source.sum(on_block, stacked.shape[0], partial(_largest_and_total, loss))
    )


def _largest_score(affine: Affine, block: Block) -> Results:
    xp = block.X.backend.xp
    return xp.astype(xp.max(xp.abs(affine.scores(block))), xp.float64), 0


def largest_move(objective: Objective, step: Array) -> float:
    """Return the most that a step changes any margin."""
    on_block, combine = (
        partial(_largest_score, objective.affine(step)),
        partial(_largest_and_total, objective.loss),
    )
    return objective.backend.read(objective.source.sum(on_block, step.shape[0], combine)[0])[0]
