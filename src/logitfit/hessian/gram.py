"""Passes that compute the Hessian, or pieces of it, from all rows or from well-chosen ones."""

from dataclasses import dataclass
from itertools import pairwise

from logitfit.backends import TINY, Array, DType, Namespace
from logitfit.backends.costs import FLOAT64_BYTES
from logitfit.data import Block, Pass, Results
from logitfit.data.dense import even_cuts
from logitfit.data.sampling import draw, importance_of
from logitfit.losses import Loss, weighted
from logitfit.objective.chain_rule import Affine, Objective
from logitfit.objective.curvature import weighted_curvature, weighted_factors


def _leverages(xp: Namespace, curvature: Array, *probed: Array) -> Array:
    squares = sum((xp.square(scores) for scores in probed[1:]), xp.square(probed[0]))
    leverages = curvature * squares / len(probed)
    return xp.where(leverages < 1, leverages, 1.0)  # this also catches NaN


def _importance(
    xp: Namespace, curvature: Array, total: Array, leverage: Array, total_leverage: float
) -> Array:
    """Give curvature and leverage equal shares."""
    share = xp.astype(curvature, xp.float64) * (total_leverage / (total + TINY))
    return importance_of(xp, leverage, share)


@dataclass(frozen=True, slots=True)
class GramPass(Pass):
    """Computes weighted Gram matrices of the rows (x - centre, 1), in the precision `dtype`.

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
    columns: Array | None = None  # the only ones that the matrix has
    floor: float | None = None  # at which the curvature is discounted

    def _measure(self, block: Block) -> tuple[Array, Array, Array | None]:
        """Return the margins, and each class's curvature and leverage, from one product."""
        backend, xp, loss = self.loss.backend, self.loss.backend.xp, self.loss
        scores = xp.reshape(self.affine.scores(block), (-1, loss.n_scores, block.n_rows))
        at_point, *probed = xp.unstack(scores)
        margins = block.with_offset(at_point)
        curvature = loss.fuse(weighted_curvature)(margins, block.weights)
        leverages = backend.fuse(_leverages, xp)(curvature, *probed) if probed else None
        return margins, curvature, leverages

    def _draw(self, block: Block, curvature: Array, leverage: Array | None) -> tuple[Array, Array]:
        backend, xp, n_rows = self.loss.backend, self.loss.backend.xp, block.n_rows
        if leverage is None:
            importance = backend.fuse(importance_of, xp)(curvature)
        else:
            total, expected = backend.total(curvature), self.mean_leverage * n_rows
            importance = backend.fuse(_importance, xp)(curvature, total, leverage, expected)
        return draw(backend, importance, max(1, round(self.fraction * n_rows)), block.start)

    def _gram(self, block: Block, rows: Array | None, factors: Array) -> Results:
        backend, xp = self.loss.backend, self.loss.backend.xp
        corner = backend.gram(xp.astype(factors, xp.float64, copy=False).T)
        if not self.centre.shape[0]:
            return corner[:0, :0], corner[:0, :], corner
        X = block.X if self.columns is None else block.X.take_columns(self.columns)
        X = X if rows is None else X.take_rows(rows)
        return *X.gram(xp.astype(factors, self.dtype, copy=False), self.centre), corner

    def _weighted_gram(self, block: Block, weights: Array, leverage: Array | None) -> Results:
        xp, rows = self.loss.backend.xp, None
        if self.fraction < 1:
            rows, stands_for = self._draw(block, weights, leverage)
            weights = xp.take(weights, rows) * stands_for
        return self._gram(block, rows, xp.sqrt(weights)[None, :])

    def sums(self, objective: Objective) -> Results:
        """Make the pass, over large blocks."""
        (n_scores, width), costs = objective.shape, objective.source.backend.costs
        most_rows = int(costs.gram_rows(width, costs.view_bytes // FLOAT64_BYTES) / self.fraction)
        most_rows = min(most_rows, costs.gram_scores // n_scores + 1)
        return objective.source.sum_large(self, objective.backend, most_rows)

    def matrices(self, objective: Objective) -> list[Array]:
        """Make the pass, and return each of its matrices."""
        results = self.sums(objective)
        return [bordered(objective, *results[k : k + 3]) for k in range(0, len(results), 3)]


class FullGram(GramPass):
    """The Gram matrix from which the loss assembles the whole Hessian."""

    def on_block(self, block: Block) -> Results:
        backend, loss = self.loss.backend, self.loss
        if self.fraction == 1:
            block = block.load() if block.X.entries <= backend.costs.block_bytes // 4 else block
            rest = block.weights, self.floor
            factors = self.affine.of_margins(weighted_factors, loss, block, *rest)
            return self._gram(block, None, factors)
        return self._gram(block, *self._sampled_factors(block))

    def _sampled_factors(self, block: Block) -> tuple[Array, Array]:
        backend, xp, loss = self.loss.backend, self.loss.backend.xp, self.loss
        margins, curvature, leverages = self._measure(block)
        if leverages is not None:
            leverages = backend.class_sums(leverages)[0, :]
            leverages = leverages if loss.n_scores == 1 else leverages / loss.n_scores
        rows, stands_for = self._draw(block, backend.class_sums(curvature)[0, :], leverages)
        weights = None if block.weights is None else xp.take(block.weights, rows)
        margins = xp.take(margins, rows, axis=1)
        return rows, loss.fuse(weighted_factors)(margins, weighted(stands_for, weights))


@dataclass(frozen=True, slots=True)
class WhitenedGram(FullGram):
    """The Hessian itself, in a basis that mixes all classes' parameters. It is all in float64."""

    basis: Array = None

    def _gram(self, block: Block, rows: Array | None, factors: Array) -> Results:
        backend, xp = self.loss.backend, self.loss.backend.xp
        X = block.X if self.columns is None else block.X.take_columns(self.columns)
        X = (X if rows is None else X.take_rows(rows)).astype(xp.float64)
        size, factors = self.basis.shape[0], xp.astype(factors, xp.float64, copy=False)
        total = backend.full((size, size), 0)
        for start, stop in pairwise(
            even_cuts(X.shape[0], backend.costs.gram_rows(size, backend.costs.gram_entries))
        ):
            centred = backend.full((stop - start, self.centre.shape[0] + 1), 1)
            if self.centre.shape[0]:
                centred[:, :-1] = X.slice_rows(start, stop).to_dense() - self.centre
            for root in self.loss.hessian_roots(factors[:, start:stop]):
                scaled = xp.reshape(root.T[:, :, None] * centred[:, None, :], (-1, size))
                total += backend.gram(scaled @ self.basis)
        return (total,)


class ResidualGram(GramPass):
    """The Gram matrix of the gradients of the rows' losses."""

    def on_block(self, block: Block) -> Results:
        roots = None if block.weights is None else self.loss.backend.xp.sqrt(block.weights)
        formula = type(self.loss).loss_and_residual
        _, residuals = self.affine.of_margins(formula, self.loss, block, block.labels, roots)
        return self._gram(block, None, residuals)


class PerClassGrams(GramPass):
    """Each class's own block of the Hessian, one after another."""

    def on_block(self, block: Block) -> Results:
        _, curvature, leverages = self._measure(block)
        grams: Results = ()
        for k in range(curvature.shape[0]):
            leverage = None if leverages is None else leverages[k, :]
            grams += self._weighted_gram(block, curvature[k, :], leverage)
        return grams


class PooledGram(GramPass):
    """The sum of the classes' blocks; then the sums of h and h x, for each class's curvature h."""

    def on_block(self, block: Block) -> Results:
        backend = self.loss.backend
        curvature = self.affine.of_margins(weighted_curvature, self.loss, block, block.weights)
        gram = self._weighted_gram(block, backend.class_sums(curvature)[0, :], None)
        return *gram, backend.row_totals(curvature)[:, None], block.X.transposed_times(curvature)


def bordered(objective: Objective, square: Array, sides: Array, corner: Array) -> Array:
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
