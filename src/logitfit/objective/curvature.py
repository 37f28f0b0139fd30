"""Passes that look at the rows' curvature, without forming a matrix."""

from functools import partial
from math import inf

from logitfit.backends import Array
from logitfit.data import Block
from logitfit.data.source import Results
from logitfit.losses import Loss
from logitfit.objective.chain_rule import Affine, Objective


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
    # A curvature far too small for float32 still counts in a row of huge values.
    scores = xp.astype(stacked.scores(block), xp.float64, copy=False)
    scores = xp.reshape(scores, (-1, loss.n_scores, block.n_rows))
    old, new = (block.weigh(loss.curvature(block.with_offset(scores[i, ...]))) for i in range(2))
    falls = (old + 1e-300) / (new + 1e-300)
    along = loss.curvature_along(block.with_offset(scores[0, ...]), scores[2:, ...])
    leverages = xp.where(falls <= limit, 0.0, block.weigh(xp.mean(along, axis=0)))
    if loss.n_scores > 1:
        # Margins can be huge and yet tied within their rounding error, which no probe resolves.
        vague = xp.max(xp.abs(scores[:2, ...]), axis=1) > 0.1 / float(xp.finfo(block.X.dtype).eps)
        tied = (vague[0, :] & (old > 0)) | (vague[1, :] & (new > 0))
        falls, leverages = xp.where(tied, inf, falls), xp.where(tied, 1.0, leverages)
    return xp.max(falls), total(leverages)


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
    on_block = partial(_largest_score, objective.affine(step))
    combine = partial(_largest_and_total, objective.loss)
    return objective.backend.read(objective.source.sum(on_block, step.shape[0], combine)[0])[0]
