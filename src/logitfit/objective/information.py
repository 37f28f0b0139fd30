"""The exact Fisher information, and the sums of scores that robust standard errors need."""

from functools import partial

from logitfit.backends import Array
from logitfit.data import Block
from logitfit.data.columns import weights_row
from logitfit.data.source import Results
from logitfit.losses import Loss
from logitfit.objective.chain_rule import Affine, Objective
from logitfit.objective.gram import GramPass
from logitfit.objective.hessians import Request
from logitfit.objective.joint import Joint

# Columns are collinear if, at unit variance, some combination of them has less variance than this.
_COLLINEAR = 1e-12


class CollinearError(ValueError):
    """Some parameters cannot be told apart. `columns` is a mask over the features."""

    def __init__(self, columns: Array) -> None:
        super().__init__(columns)
        self.columns = columns


class TooManyParametersError(ValueError):
    """A parameters x parameters matrix would not fit in memory."""


def exact_hessian(objective: Objective, theta: Array, previous: Joint | None = None) -> Joint:
    """Return the data's Hessian from all rows, in float64."""
    size = objective.shape[0] * objective.shape[1]
    if 8 * size**2 > objective.backend.costs.spare_bytes:
        raise TooManyParametersError(size)
    return Joint(Request(objective, theta, 1.0, objective.backend.xp.float64, previous))


def inverse_of(objective: Objective, matrix: Array) -> Array:
    """Invert an information matrix over whole classes' parameters, or raise CollinearError."""
    backend, xp = objective.backend, objective.backend.xp
    diagonal = xp.linalg.diagonal(matrix)
    scale = xp.where(diagonal > 0, diagonal, 1.0) ** -0.5
    spectrum, basis = xp.linalg.eigh(matrix * scale * scale[:, None])
    if backend.read(spectrum[0])[0] < _COLLINEAR:
        shares = xp.sum(xp.where(spectrum < _COLLINEAR, basis**2, 0.0), axis=1)
        shares = xp.max(xp.reshape(shares, (-1, objective.shape[1])), axis=0)
        raise CollinearError(objective.coefficients(shares > 1e-8))
    basis = basis * scale[:, None]
    return (basis / spectrum) @ basis.T


def score_products(hessian: Joint) -> Array:
    """Return sum_i s_i g_i g_i' for the rows' gradients g_i, in centred coordinates."""
    objective = hessian.objective
    affine = objective.affine(hessian.theta)
    job = GramPass(objective.loss, affine, hessian.centre, objective.backend.xp.float64)
    return hessian.in_parameters(*job.run(objective, job.of_residuals))


def _group_sums(loss: Loss, affine: Affine, centre: Array, groups: Array, block: Block) -> Results:
    """Return a block's groups, with each one's sum of s_i r_i (x) (x_i - centre, 1) and size."""
    backend, xp = loss.backend, loss.backend.xp
    own = groups[block.start : block.start + block.n_rows]
    order = xp.argsort(own)
    own, block = xp.take(own, order), block.take(order).load()
    residuals = block.weigh(loss.loss_and_residual(affine.margins(block), block.labels)[1])
    rows = xp.concat([block.X.to_dense() - centre, backend.full((block.n_rows, 1), 1)], axis=1)
    scores = xp.reshape(residuals.T[:, :, None] * rows[:, None, :], (block.n_rows, -1))
    counted = xp.astype(weights_row(block).T > 0, xp.float64)
    scores = xp.concat([scores, counted], axis=1)
    (last,) = xp.nonzero(xp.concat([own[1:] != own[:-1], backend.full(1, True, xp.bool)]))
    running = xp.take(xp.cumulative_sum(scores, axis=0), last, axis=0)
    return xp.take(own, last), xp.concat([running[:1, :], running[1:, :] - running[:-1, :]])


def _spread_out(loss: Loss, n_groups: int, results: Results) -> Array:
    if len(results) == 1:
        return results[0]
    return loss.backend.add_rows(loss.backend.full((n_groups, results[1].shape[1]), 0), *results)


def _add_groups(loss: Loss, n_groups: int, left: Results, right: Results) -> Results:
    total = _spread_out(loss, n_groups, left)
    return (total + right[0] if len(right) == 1 else loss.backend.add_rows(total, *right),)


def cluster_products(hessian: Joint, groups: Array, n_groups: int) -> tuple[Array, int]:
    """Return sum_c g_c g_c' for the clusters' gradients, and how many clusters have weight."""
    objective, backend, xp = hessian.objective, hessian.backend, hessian.backend.xp
    loss = objective.loss
    n_scores = objective.loss.n_scores
    width = objective.source.layout.n_columns + 1
    on_block = partial(_group_sums, loss, objective.affine(hessian.theta), hessian.centre, groups)
    results = objective.source.sum(
        on_block, n_scores * width // 4 + 1, partial(_add_groups, loss, n_groups)
    )
    sums = _spread_out(loss, n_groups, results)
    sums, (count,) = sums[:, :-1], backend.read(backend.total(sums[:, -1] > 0))
    return hessian.in_parameters(
        xp.reshape(backend.gram(sums), (n_scores, width, n_scores, width))
    ), int(count)
