"""A diagonal model of the Hessian, plus the few directions in which the columns vary together.

Embeddings, pixels and spectra have most of their variance in a few dozen directions, which no
diagonal can see, and too many columns for a whole matrix to be cheap.
"""

from dataclasses import dataclass
from functools import partial

from logitfit.backends import TINY, Array, Backend
from logitfit.data import Block, Pass, Results, Source
from logitfit.data.columns import effective_rank, weights_row
from logitfit.data.sampling import sample
from logitfit.hessian.base import Request
from logitfit.hessian.cholesky import Factor
from logitfit.hessian.diagonal import Diagonal
from logitfit.losses import Loss
from logitfit.objective.chain_rule import Affine, Objective
from logitfit.penalties import Penalty

# The model is only a preconditioner, so these tune speed. They were chosen by trial.
RANK = 48  # the directions that are kept
SKETCH_ROWS = 16 * RANK  # the rows from which they are found
_CANDIDATE_ROWS = 8 * SKETCH_ROWS  # from which those are drawn by their curvature
_LEAST_SIZE = 4 * RANK  # with fewer rows or columns, the directions save little
# Columns are concentrated if their effective rank is below this, and this share of their number.
_MOST_RANK, _MOST_RANK_SHARE = 3 * RANK, 0.4
_SKETCH_DAMPING = 1e-4  # of the diagonal of Q' C Q, which may be singular and rounded in float32
_STALE = 4.0  # the loadings are found again once the total curvature has fallen by this factor
_LARGEST_SHARE = 0.95  # of a column's variance, that the directions may account for


def is_concentrated(source: Source, backend: Backend, centre: Array) -> bool:
    """Say whether many dense columns vary mostly in a few directions."""
    layout = source.layout
    if layout.is_sparse or min(layout.n_rows, layout.n_columns) < _LEAST_SIZE:
        return False
    most = min(_MOST_RANK, _MOST_RANK_SHARE * layout.n_columns)
    return effective_rank(source, backend, centre) < most


def _by_curvature(loss: Loss, affine: Affine, block: Block) -> Block:
    return block.reweighted(loss.backend.class_sums(loss.curvature(affine.margins(block)))[0, :])


@dataclass(frozen=True, slots=True)
class _CovarianceTimes(Pass):
    """The rows' weighted second moment about a centre, times some directions; and their weight."""

    directions: Array
    centre: Array

    def on_block(self, block: Block) -> Results:
        X, weights = block.X.reframed(self.centre, None).load(), weights_row(block)
        return X.transposed_times(X.times(self.directions) * weights), X.backend.total(weights)


def _loadings(objective: Objective, theta: Array, centre: Array, scale: Array) -> Array:
    """Return B, (RANK, columns), for which B'B is the greater part of a sample's covariance C.

    This is Nystrom's approximation, C Q (Q' C Q)^-1 Q' C for random directions Q.
    """
    backend, xp, layout = objective.backend, objective.backend.xp, objective.source.layout
    directions = backend.normal((RANK, layout.n_columns), 0) / scale
    to_device = objective.source.backend.asarray
    job = _CovarianceTimes(to_device(directions, layout.dtype), to_device(centre))
    rows = sample(objective.source, _CANDIDATE_ROWS, None)
    rows = rows.map(partial(_by_curvature, objective.loss, objective.affine(theta)))
    images, weight = sample(rows, SKETCH_ROWS, None).sum(job, backend, RANK)
    images = images / (weight + TINY)
    square = images @ directions.T
    factor = Factor.of(backend, square, xp.linalg.diagonal(square), _SKETCH_DAMPING)
    return factor.triangle.forward(images.T).T


class LowRank(Diagonal):
    """Class k's block is a diagonal plus a_k B'B, for its total curvature a_k and loadings B."""

    sketch: Array  # the loadings of a sample, which later models inherit
    sketched_at: float  # the total curvature then

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        objective, backend, xp = self.objective, self.backend, self.backend.xp
        variances, total = objective.coefficients(self.of_data), backend.total(self.totals)
        pooled = xp.sum(variances, axis=0) / total + TINY
        previous, (self.sketched_at,) = request.previous, backend.read(total)
        if isinstance(previous, LowRank) and self.sketched_at > previous.sketched_at / _STALE:
            self.sketch, self.sketched_at = previous.sketch, previous.sketched_at
        else:
            centre = objective.origin(self.overall_mean())
            ridge = objective.coefficients(objective.penalty.ridge) / total
            self.sketch = _loadings(objective, self.theta, centre, xp.sqrt(pooled + ridge))
        # The sample's rows may vary more than those that have curvature.
        shares = backend.column_norms(self.sketch) / pooled + TINY
        kept = xp.minimum(shares, _LARGEST_SHARE)
        loadings = self.sketch * xp.sqrt(kept / shares)
        self.loadings = objective.join(loadings, backend.full((RANK, 1), 0))
        self.rest = objective.join(variances * (1 - kept), self.totals)

    def _prepare(self, penalty: Penalty) -> None:
        backend, xp, loadings = self.backend, self.backend.xp, self.loadings
        self.diagonal = self.rest + penalty.ridge
        # By Woodbury's identity, each class needs only the inverse of a RANK x RANK matrix.
        inner = [(loadings / diagonal) @ loadings.T for diagonal in xp.unstack(self.diagonal)]
        self.inner = xp.linalg.inv(xp.stack(inner) + backend.eye(RANK) / self.totals[..., None])

    def _solve(self, gradient: Array) -> Array:
        xp, (count, n_scores, width) = self.backend.xp, gradient.shape
        plain = gradient / self.diagonal
        along = xp.reshape(plain, (-1, width)) @ self.loadings.T
        along = xp.reshape(along, (count, n_scores, 1, RANK)) @ self.inner
        shared = xp.reshape(xp.reshape(along, (-1, RANK)) @ self.loadings, gradient.shape)
        return plain - shared / self.diagonal

    def _unwhiten(self, noise: Array) -> Array:
        # The inverse turns draws whose covariance is the model into the draws that are wanted.
        sqrt, more = self.backend.xp.sqrt, self.backend.normal((*noise.shape[:2], RANK), 1)
        return self._solve(noise * sqrt(self.diagonal) + sqrt(self.totals) * more @ self.loadings)
