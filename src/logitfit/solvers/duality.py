"""Proves a bound on F - F*. `docs/mathematics.md` derives it.

For any probabilities q, with c the gradient that they give in place of the model's own p,

    loss(w) >= loss(theta) - sum_i s_i KL(q_i || p_i) + c . (w - theta)    for every w.

So F* is at least the minimum of the right side plus the penalty, which is found entry by entry. For
q = p that would be infinite wherever an entry has no penalty, and useless where it has little. So
those entries form a block, and q is p moved linearly by a Newton step in the block, which cancels
their gradient. The move may use any share of each row's curvature. It uses only every `stride`-th
row, and next to nothing of a row whose curvature is below a floor.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto
from math import inf, sqrt

from logitfit.backends import TINY, Array, Backend
from logitfit.data import Block, Pass, Results
from logitfit.data.sampling import thinned
from logitfit.hessian.base import Hessian, Precision, Request
from logitfit.hessian.cholesky import UnusableHessianError
from logitfit.losses import Loss
from logitfit.objective import Objective, Point
from logitfit.objective.chain_rule import Affine
from logitfit.penalties import Penalty
from logitfit.solvers.exact_block import ExactBlock

# The rounding errors of a sum are taken to be independent, with a total of this many epsilons times
# the root of the sum of its squared terms. A gradient measures 2 to 17.
_SUM_ERROR = 32
# Where rows are sorted by class, the partial sums grow with the run of rows that is added in one
# precision, and so do the errors: by up to this many epsilons for each row of the run.
_SORTED_ERROR, _LONGEST_RUN = 0.12, 1 << 16
_MARGIN_ERROR = 4  # the same for a margin, which has fewer terms
_MOST_CURVATURE = 0.25  # of a row, along any one margin
# No probability may move by more than this share of itself. Beyond 1, q would be no probability;
# and a row that is on its way to being separated moves by 1 exactly, give or take rounding.
MOST_MOVE = 0.9


class Obstacle(Enum):
    """What kept a bound from being smaller."""

    DISTANCE = auto()  # the point is too far from the optimum, or the rows used were too few
    HESSIAN = auto()  # the rounding of the block's Hessian
    GRADIENT = auto()  # the rounding of the gradient


@dataclass(frozen=True, slots=True)
class Attempt:
    """How to try for a bound. Any choice gives a valid one."""

    columns: Array | None  # of the block, beside the intercept; None for all
    stride: int
    precision: Precision
    floor: float
    wanted: float  # if the bound is larger, the obstacle is looked for
    # For a lasso or bounds: +1 or -1 for the side of zero of each entry that is free to move, and a
    # mask of others that belong in the block, though they are held at zero or at a bound.
    sides: Array | None = None
    held: Array | None = None


@dataclass(frozen=True, slots=True)
class Bound:
    """F - F* <= gap."""

    gap: float = inf
    obstacle: Obstacle = Obstacle.DISTANCE
    # q changes the gradient of any column, seen or not, by at most this times its weighted length.
    reach: float = inf
    in_float64: bool = True  # whether only that precision's rounding of the data is allowed for
    step_error: float = 0.0  # from rounding, in the Hessian's norm
    violated: Array | None = None  # a mask of the entries outside the block that spoil the bound


def gradient_error(objective: Objective, sortedness: float = 1.0) -> float:
    """Return the rounding error of a column's gradient, over the root of its squared terms.

    `sortedness` is the correlation between the residuals of neighbouring rows.
    """
    source, layout = objective.source, objective.source.layout
    row_bytes = layout.nbytes(source.backend) / layout.n_rows
    run = min(layout.n_rows, _LONGEST_RUN, source.backend.costs.view_bytes / (row_bytes + TINY))
    return (_SUM_ERROR + _SORTED_ERROR * run * sortedness**2) * source.epsilon


def violations(penalty: Penalty, theta: Array, gradient: Array, error: Array | float) -> Array:
    """Return by how much each entry may violate the KKT conditions, given its gradient's error."""
    xp = penalty.backend.xp
    if penalty.lasso is None:
        return xp.abs(gradient) + error
    return xp.maximum(error - xp.minimum(*penalty.slopes(theta, gradient)), 0.0)


def gap_by_penalty(penalty: Penalty, point: Point, violation: Array) -> Array:
    """Bound what entries can gain, if the loss were linear and they violate optimality by v.

    With a ridge, each gains at most v^2 / (2 ridge). With a lasso term, each gains at most
    v |w - theta|, and the lasso terms of the optimum add up to at most F.
    """
    backend, xp = penalty.backend, penalty.backend.xp
    by_ridge = 0.5 * backend.dot(violation, violation / (penalty.ridge + TINY))
    if penalty.lasso is None:
        return by_ridge
    worst = xp.max(violation / (penalty.lasso + TINY))
    return xp.minimum(by_ridge, backend.dot(violation, xp.abs(point.theta)) + point.value * worst)


def gap_by_move(length: float, share: float) -> float:
    """Bound the divergence of a move of this length in the Hessian's norm, with its ridge term.

    If no probability changes by more than a share m <= 1 of itself, KL <= (1 + m) chi^2 / 2.
    """
    return 0.5 * (1 + share) * length**2 if share <= MOST_MOVE else inf


def _moves_and_sizes(loss: Loss, margins: Array, changes: Array, *rest: Array) -> Results:
    labels, weights, floor = rest
    moves, shares = loss.discounted_move(margins, changes, weights, floor)
    _, residuals = loss.loss_and_residual(margins, labels, weights)
    sizes = loss.backend.xp.abs(residuals)
    return moves, shares, residuals, sizes * (sizes / (sizes + floor)) * (1.0 + sizes)


@dataclass(frozen=True, slots=True)
class _DualMove(Pass):
    """The change in the gradient from p to q, and the largest share by which q differs from p.

    For the rounding errors, also sums of the residuals r: of r^2 and of the products of neighbours,
    for the first score; and of x^2 r^2 (1 + |r|) / (|r| + floor), which exceed the discounted
    Hessian's diagonal, and bound the sums of the gradient's squared terms.
    """

    loss: Loss
    stacked: Affine  # the point, and the step
    floor: float

    def on_block(self, block: Block) -> Results:
        loss, backend, xp, X = self.loss, self.loss.backend, self.loss.backend.xp, block.X
        scores, n_scores = self.stacked.scores(block), self.loss.n_scores
        margins, changes = block.with_offset(scores[:n_scores, :]), scores[n_scores:, :]
        rest = block.labels, block.weights, self.floor
        moves, shares, residuals, sizes = loss.fuse(_moves_and_sizes)(margins, changes, *rest)
        largest = xp.astype(xp.max(shares)[None], xp.float64)
        squares = X.apply(xp.square).transposed_times(sizes)
        first = residuals[:1, :]
        lags = [backend.product(first[:, :-1], other.T) for other in (first[:, :-1], first[:, 1:])]
        lags = xp.astype(xp.concat(lags), xp.float64)
        return (
            largest,
            lags,
            X.transposed_times(moves),
            backend.row_totals(moves),
            squares,
            backend.row_totals(sizes),
        )

    def combine(self, backend: Backend, left: Results, right: Results) -> Results:
        return backend.xp.maximum(left[0], right[0]), *Pass.combine(
            self, backend, left[1:], right[1:]
        )


def bound_gap(objective: Objective, point: Point, attempt: Attempt, near: Hessian | None) -> Bound:
    """Bound the gap at a point, in two passes over some of the rows. `near` says where they lie."""
    rows = replace(objective, source=thinned(objective.source, attempt.stride))
    request = Request(
        rows, point.theta, 1.0, attempt.precision, near, attempt.columns, attempt.floor
    )
    try:
        block = ExactBlock(request, point, attempt.sides, attempt.held)
    except UnusableHessianError:
        return Bound(obstacle=Obstacle.HESSIAN)
    if attempt.stride > 1 and block.any_collinear:
        return Bound()  # the other rows may tell those columns apart
    return _Move(objective, rows, point, attempt, block).bound()


class _Move:
    """The move from p to q, as measured, with what rounding may have done to each of its parts."""

    def __init__(
        self, whole: Objective, rows: Objective, point: Point, attempt: Attempt, block: ExactBlock
    ) -> None:
        backend, xp, theta = rows.backend, rows.backend.xp, point.theta
        self.rows, self.point, self.attempt, self.block = rows, point, attempt, block
        step = -block.solve(block.pull[None, ...])[0, ...]
        job = _DualMove(
            rows.loss, rows.affine(xp.concat([theta, block.widened(step)])), attempt.floor
        )
        largest, lags, by_coef, by_constant, of_coef, of_constant = rows.sum(
            job, 2 * theta.shape[0]
        )
        change = rows.pull_back(by_coef, by_constant)
        self.gradient = point.gradient + change
        lengths = xp.sqrt(xp.concat([of_coef, of_constant[:, None]], axis=1))
        self.lengths = lengths if rows.intercept else lengths[:, :-1]
        if rows.anchor is not None:
            self.lengths = self.lengths + lengths[:, -1:] * xp.abs(rows.anchor)
        # The exact step differs from this one by the solution for what is left of the gradient.
        curved = block.own(change) + block.own(rows.penalty.ridge) * step
        left = block.inside(
            xp.concat([(block.pull + curved)[None, ...], block.rounding_draws(lengths)])
        )
        solved, terms = block.solve(left), theta * self.lengths
        self.share, squared, neighbouring, *energies = backend.read(
            largest[0],
            lags[0, 0],
            lags[1, 0],
            backend.dot(step, curved),
            backend.dot(left[0, ...], solved[0, ...]),
            backend.dot(left[1:, ...], solved[1:, ...]) / (left.shape[0] - 1),
            backend.dot(terms, terms),
        )
        self.length, self.by_hessian, by_gradient, terms = (sqrt(abs(e)) for e in energies)
        self.by_margins = attempt.stride * (_MARGIN_ERROR * rows.source.epsilon * terms) ** 2
        # No residual exceeds F, and the rows that were left out are like those that were not.
        size = sqrt(attempt.stride * (min(1.0, point.value) + attempt.floor))
        self.unit = size * gradient_error(whole, min(1.0, abs(neighbouring) / (squared + TINY)))
        self.by_gradient = self.unit * by_gradient

    def _of_move(self, step_error: float) -> float:
        share = self.share + step_error / sqrt(self.attempt.floor)
        return gap_by_move(self.length + step_error, share)

    def _violation(self, error: float) -> Array:
        """Return the violations outside the block, for an error relative to a column's length."""
        block, xp = self.block, self.rows.backend.xp
        inside = block.widened(block.inside(xp.ones_like(block.pull)))
        violation = violations(
            self.rows.penalty, self.point.theta, self.gradient, error * self.lengths
        )
        return xp.where(inside > 0, 0.0, violation)

    def _gap(self, step_error: float, unit: float) -> float:
        """Return the bound, for an error in the step and a relative one in the gradient."""
        block, backend = self.block, self.rows.backend
        gap = self._of_move(step_error) + (self.by_margins if unit else 0.0)
        has_outside, has_shifts = (
            block.entries is not None or block.active is not None,
            self.point.theta.shape[0] > 1,
        )
        if has_outside or has_shifts:
            violation = self._violation(step_error + unit)
            if has_shifts and block.hessian is not None:
                violation = violation + block.widened(block.shift_slopes)
            gap += backend.read(gap_by_penalty(self.rows.penalty, self.point, violation))[0]
        return gap if gap < inf else inf  # and not NaN

    def bound(self) -> Bound:
        """Add up the bound. If it is too large, find what it would have to lose to be small."""
        error, wanted = self.by_hessian + self.by_gradient, self.attempt.wanted
        reach = sqrt(_MOST_CURVATURE) * (self.length + error)
        bound = Bound(
            self._gap(error, self.unit),
            Obstacle.DISTANCE,
            reach,
            self.rows.source.is_float64,
            error,
        )
        if bound.gap <= wanted:
            return bound
        if self._gap(self.by_gradient, self.unit) <= wanted:
            return replace(bound, obstacle=Obstacle.HESSIAN)
        if self._gap(0.0, 0.0) <= wanted:
            bound = replace(bound, obstacle=Obstacle.GRADIENT)
        if self.attempt.sides is not None and self._of_move(error) <= wanted:
            bound = replace(bound, violated=self._violation(error + self.unit) > 0)
        return bound
