"""Passes that look at the rows' curvature, without forming a matrix."""

from dataclasses import dataclass
from math import inf

from logitfit.backends import TINY, Array, Backend, Namespace
from logitfit.data import Block, Pass, Results
from logitfit.losses import Loss, weighted
from logitfit.objective.chain_rule import Affine, Objective


def weighted_curvature(loss: Loss, margins: Array, weights: Array | None) -> Array:
    """Return each class's curvature (scores, rows), times the rows' weights."""
    return weighted(loss.curvature(margins), weights)


@dataclass(frozen=True, slots=True)
class CurvatureSums(Pass):
    """The sums of h, h x and h x^2, for each class's curvature h."""

    loss: Loss
    affine: Affine

    def on_block(self, block: Block) -> Results:
        backend, X = self.loss.backend, block.X
        curvature = self.affine.of_margins(weighted_curvature, self.loss, block, block.weights)
        sums = backend.row_totals(curvature)[:, None], X.transposed_times(curvature)
        return *sums, X.apply(backend.xp.square).transposed_times(curvature)


@dataclass(frozen=True, slots=True)
class _CurvatureFalls(Pass):
    """The largest fall in curvature between two stacked points, and a leverage by the probes."""

    loss: Loss
    stacked: Affine
    limit: float

    def on_block(self, block: Block) -> Results:
        loss, xp = self.loss, self.loss.backend.xp
        # A curvature far too small for float32 still counts in a row of huge values.
        scores = xp.astype(self.stacked.scores(block), xp.float64, copy=False)
        scores = xp.reshape(scores, (-1, loss.n_scores, block.n_rows))
        curvature = loss.fuse(weighted_curvature)
        old, new = (curvature(block.with_offset(scores[i, ...]), block.weights) for i in range(2))
        falls = (old + TINY) / (new + TINY)
        along = loss.curvature_along(block.with_offset(scores[0, ...]), scores[2:, ...])
        leverages = xp.where(falls <= self.limit, 0.0, block.weigh(xp.mean(along, axis=0)))
        if loss.n_scores > 1:
            # Margins can be huge and yet tied within their rounding error, which no probe resolves.
            largest = xp.max(xp.abs(scores[:2, ...]), axis=1)
            vague = largest > 0.1 / float(xp.finfo(block.X.dtype).eps)
            tied = (vague[0, :] & (old > 0)) | (vague[1, :] & (new > 0))
            falls, leverages = xp.where(tied, inf, falls), xp.where(tied, 1.0, leverages)
        return xp.max(falls), loss.backend.total(leverages)

    def combine(self, backend: Backend, left: Results, right: Results) -> Results:
        return backend.xp.maximum(left[0], right[0]), left[1] + right[1]


def curvature_falls(
    objective: Objective, before: Array, after: Array, probes: Array, limit: float
) -> list[float]:
    """Compare the rows' curvature at two points.

    Return the largest factor by which one falls, and the total leverage of those that fall by more
    than `limit`.
    """
    stacked = objective.backend.xp.concat([before, after, probes])
    job = _CurvatureFalls(objective.loss, objective.affine(stacked), limit)
    return objective.backend.read(*objective.sum(job, stacked.shape[0]))


class Largest(Pass):
    """A pass whose results are maxima."""

    def combine(self, backend: Backend, left: Results, right: Results) -> Results:
        return tuple(map(backend.xp.maximum, left, right))


def _sizes(xp: Namespace, products: Array, constant: Array) -> Array:
    return xp.abs(products + constant)


@dataclass(frozen=True, slots=True)
class _LargestScore(Largest):
    affine: Affine
    only_multiplies = True

    def on_block(self, block: Block) -> Results:
        backend, xp = block.X.backend, block.X.backend.xp
        sizes = backend.fuse(_sizes, xp)(block.X.times(self.affine.coef), self.affine.constant)
        return (xp.astype(xp.max(sizes)[None], xp.float64),)


def largest_move(objective: Objective, step: Array) -> float:
    """Return the most that a step changes any margin."""
    (largest,) = objective.sum(_LargestScore(objective.affine(step)), step.shape[0])
    return objective.backend.read(largest[0])[0]
