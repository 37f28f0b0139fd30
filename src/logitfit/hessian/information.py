"""The exact Fisher information, and the sums of scores that robust standard errors need."""

from dataclasses import dataclass

from logitfit.backends import Array, Backend
from logitfit.backends.costs import ENTRIES_PER_SCORE, FLOAT64_BYTES
from logitfit.data import Block, Pass, Results
from logitfit.data.columns import weights_row
from logitfit.hessian.base import Precision, Request
from logitfit.hessian.full import FullHessian
from logitfit.hessian.gram import ResidualGram
from logitfit.losses import Loss
from logitfit.objective.chain_rule import Affine, Objective

# Columns are collinear if, at unit variance, some combination of them has less variance than this.
# That is some thousands of float64's roundings, so an inverse would have few digits left.
_COLLINEAR = 1e-12
# A column is named if its squared weight in such combinations exceeds this, and so is more than
# rounding. By trial.
_INVOLVED = 1e-8


class CollinearError(ValueError):
    """Some parameters cannot be told apart. `columns` is a mask over the features."""

    def __init__(self, columns: Array) -> None:
        super().__init__(columns)
        self.columns = columns


class TooManyParametersError(ValueError):
    """A parameters x parameters matrix would not fit in memory."""


def exact_hessian(
    objective: Objective, theta: Array, previous: FullHessian | None = None
) -> FullHessian:
    """Return the data's Hessian from all rows, in float64."""
    size = objective.shape[0] * objective.shape[1]
    if FLOAT64_BYTES * size**2 > objective.backend.costs.spare_bytes:
        raise TooManyParametersError(size)
    return FullHessian(Request(objective, theta, 1.0, Precision.FLOAT64, previous))


def inverse_of(objective: Objective, matrix: Array) -> Array:
    """Invert an information matrix over whole classes' parameters, or raise CollinearError."""
    backend, xp = objective.backend, objective.backend.xp
    diagonal = xp.linalg.diagonal(matrix)
    scale = xp.where(diagonal > 0, diagonal, 1.0) ** -0.5
    spectrum, basis = xp.linalg.eigh(matrix * scale * scale[:, None])
    if backend.read(spectrum[0])[0] < _COLLINEAR:
        shares = xp.sum(xp.where(spectrum < _COLLINEAR, basis**2, 0.0), axis=1)
        shares = xp.max(xp.reshape(shares, (-1, objective.shape[1])), axis=0)
        raise CollinearError(objective.coefficients(shares > _INVOLVED))
    basis = basis * scale[:, None]
    return (basis / spectrum) @ basis.T


def score_products(hessian: FullHessian) -> Array:
    """Return sum_i s_i g_i g_i' for the rows' gradients g_i, in centred coordinates."""
    objective = hessian.objective
    job = Request(objective, hessian.theta, 1.0, Precision.FLOAT64).gram_pass(
        ResidualGram, hessian.centre
    )
    return hessian.in_parameters(*job.matrices(objective))


@dataclass(frozen=True, slots=True)
class _GroupSums(Pass):
    """Each group's sum of s_i r_i (x) (x_i - centre, 1), and its size.

    A block's results are its own groups and their sums. Combined, they are the sums of all groups.
    """

    loss: Loss
    affine: Affine
    centre: Array
    groups: Array
    n_groups: int

    def on_block(self, block: Block) -> Results:
        backend, xp = self.loss.backend, self.loss.backend.xp
        own = self.groups[block.start : block.start + block.n_rows]
        order = xp.argsort(own)
        own, block = xp.take(own, order), block.take(order).load()
        _, residuals = self.affine.losses_and_residuals(self.loss, block)
        ones = backend.full((block.n_rows, 1), 1)
        rows = xp.concat([block.X.to_dense() - self.centre, ones], axis=1)
        scores = xp.reshape(residuals.T[:, :, None] * rows[:, None, :], (block.n_rows, -1))
        counted = xp.astype(weights_row(block).T > 0, xp.float64)
        scores = xp.concat([scores, counted], axis=1)
        (last,) = xp.nonzero(xp.concat([own[1:] != own[:-1], backend.full(1, True, xp.bool)]))
        running = xp.take(xp.cumulative_sum(scores, axis=0), last, axis=0)
        return xp.take(own, last), xp.concat([running[:1, :], running[1:, :] - running[:-1, :]])

    def of_all_groups(self, results: Results) -> Array:
        backend = self.loss.backend
        if len(results) == 1:
            return results[0]
        return backend.add_rows(backend.full((self.n_groups, results[1].shape[1]), 0), *results)

    def combine(self, backend: Backend, left: Results, right: Results) -> Results:
        total = self.of_all_groups(left)
        return (total + right[0] if len(right) == 1 else backend.add_rows(total, *right),)


def cluster_products(hessian: FullHessian, groups: Array, n_groups: int) -> tuple[Array, int]:
    """Return sum_c g_c g_c' for the clusters' gradients, and how many clusters have weight."""
    objective, device = hessian.objective, hessian.objective.source.backend
    n_scores, width = objective.loss.n_scores, objective.source.layout.n_columns + 1
    centre, groups = device.asarray(hessian.centre), device.asarray(groups)
    job = _GroupSums(objective.loss, objective.affine(hessian.theta), centre, groups, n_groups)
    sums = job.of_all_groups(
        objective.source.sum(job, device, n_scores * width // ENTRIES_PER_SCORE + 1)
    )
    (count,) = device.read(device.total(sums[:, -1] > 0))
    products = hessian.backend.asarray(device.gram(sums[:, :-1]))
    shape = n_scores, width, n_scores, width
    return hessian.in_parameters(hessian.backend.xp.reshape(products, shape)), int(count)
