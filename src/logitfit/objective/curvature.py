"""Passes that look at the rows' curvature, without forming a matrix."""

from dataclasses import dataclass

from logitfit.backends import TINY, Array, Backend, Namespace
from logitfit.data import Block, Pass, Results
from logitfit.losses import Loss, weighted
from logitfit.objective.chain_rule import Affine, Objective


def weighted_curvature(loss: Loss, margins: Array, weights: Array | None) -> Array:
    """Return each class's curvature (scores, rows), times the rows' weights."""
    return weighted(loss.curvature(margins), weights)


def weighted_factors(
    loss: Loss, margins: Array, weights: Array | None, floor: float | None = None
) -> Array:
    """Return the factors of the weighted Hessian, which is discounted if there is a floor."""
    if floor is not None:
        return loss.discounted_factors(margins, weights, floor)
    factors = loss.hessian_factors(margins)
    return factors if weights is None else factors * loss.backend.xp.sqrt(weights)


def add_across_classes(
    backend: Backend, matrix: Array, diagonal: Array, ridge: Array, columns: Array | None
) -> Array:
    """Make a softmax Hessian definite, by terms that change no step that sums to zero.

    Adding one number to a column's coefficient in every class changes no probability. For the
    columns in a mask, or for all, the ridge is taken off that direction, and d d' / sum(d) is put
    on it, where d is the column's part of the data's `diagonal` (scores, width) plus the ridge.
    The matrix may be overwritten.
    """
    xp, d = backend.xp, diagonal + ridge
    terms = d[:, None, :] * (d / (xp.sum(d, axis=0) + TINY)) - ridge / diagonal.shape[0]
    return backend.add_block_diagonals(
        matrix, terms if columns is None else xp.where(columns, terms, 0.0)
    )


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
