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
from logitfit.data import Block, Pass, Results, Source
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
    """How to try for a bound. The choice decides only how tight it is."""

    columns: Array | None  # of the block, beside the intercept; None for all
    stride: int
    precision: Precision
    floor: float
    wanted: float  # if the bound is larger, the obstacle is looked for
    # For a lasso or bounds: +1 or -1 for the side of zero of each entry that is free to move, and a
    # mask of others that belong in the block, though they are held at zero or at a bound.
    sides: Array | None = None
    held: Array | None = None
    # Whether to keep the Hessian for later points. The block then has all entries of its columns,
    # and there must be two classes and no ridge.
    lasting: bool = False


@dataclass(frozen=True, slots=True)
class Kept:
    """A block's factored Hessian. Its curvature serves for a move from any point."""

    source: Source
    attempt: Attempt
    block: ExactBlock
    theta: Array  # where it was computed


@dataclass(frozen=True, slots=True)
class Bound:
    """F - F* <= gap."""

    gap: float = inf
    obstacle: Obstacle = Obstacle.DISTANCE
    # q changes the gradient of any column, seen or not, by at most this times its weighted length
    # in the rows that move: every `stride`-th.
    reach: float = inf
    stride: int = 1
    in_float64: bool = True  # whether only that precision's rounding of the data is allowed for
    step_error: float = 0.0  # from rounding, in the Hessian's norm
    violation: Array | None = None  # of the entries outside the block, if those spoil the bound
    kept: Kept | None = None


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
    earlier, labels, weights, floor = rest
    xp = loss.backend.xp
    moves, shares = loss.discounted_move(
        margins if earlier is None else earlier, changes, weights, floor
    )
    _, residuals = loss.loss_and_residual(margins, labels, weights)
    sizes = xp.abs(residuals)
    results = moves, residuals, sizes * (sizes / (sizes + floor)) * (1.0 + sizes)
    if earlier is None:
        return shares, *results
    growth = xp.exp(xp.abs(margins - earlier))  # bounds a probability there, over that here
    return shares * growth, *results, growth, moves * changes * (growth - 1.0)


@dataclass(frozen=True, slots=True)
class _DualMove(Pass):
    """Measures the move from p to q. Its results are:

    - the largest share by which q differs from p, and the largest growth;
    - the sums of r^2 and of the products of neighbouring r, for the first score's residuals r, and
      what the growth adds to the move's squared length;
    - the change in the gradient, by coefficient and by constant;
    - the same sums of x^2 r^2 (1 + |r|) / (|r| + floor). They exceed the discounted Hessian's
      diagonal, and bound the sums of the gradient's squared terms.

    If the curvature is that of an earlier point, a row's growth is how much larger it may be.
    """  # noqa: D400

    loss: Loss
    stacked: Affine  # the point, the step, and any earlier point
    floor: float

    def on_block(self, block: Block) -> Results:
        loss, backend, xp, X = self.loss, self.loss.backend, self.loss.backend.xp, block.X
        scores = xp.reshape(self.stacked.scores(block), (-1, loss.n_scores, block.n_rows))
        margins, changes, *others = xp.unstack(scores)
        earlier = block.with_offset(others[0]) if others else None
        rest = earlier, block.labels, block.weights, self.floor
        shares, moves, residuals, sizes, *growth = loss.fuse(_moves_and_sizes)(
            block.with_offset(margins), changes, *rest
        )
        first = residuals[:1, :]
        maxima = [xp.max(values)[None] for values in (shares, *growth[:1])]
        sums = [backend.product(first[:, :-1], v.T)[0, :] for v in (first[:, :-1], first[:, 1:])]
        sums += [xp.sum(values)[None] for values in growth[1:]]
        scalars = (
            xp.astype(xp.concat(v) if len(v) > 1 else v[0], xp.float64) for v in (maxima, sums)
        )
        of_sizes = X.apply(xp.square).transposed_times(sizes), backend.row_totals(sizes)
        return *scalars, X.transposed_times(moves), backend.row_totals(moves), *of_sizes

    def combine(self, backend: Backend, left: Results, right: Results) -> Results:
        sums = Pass.combine(self, backend, left[1:], right[1:])
        return backend.xp.maximum(left[0], right[0]), *sums


def _thinned(objective: Objective, attempt: Attempt) -> Objective:
    if attempt.stride == 1:
        return objective
    return replace(objective, source=thinned(objective.source, attempt.stride)).with_rows_on_host()


def bound_gap(objective: Objective, point: Point, attempt: Attempt, near: Hessian | None) -> Bound:
    """Bound the gap at a point, in two passes over some of the rows. `near` says where they lie."""
    rows = _thinned(objective, attempt)
    request = Request(
        rows, point.theta, 1.0, attempt.precision, near, attempt.columns, attempt.floor
    )
    try:
        block = ExactBlock(request, point, None if attempt.lasting else attempt.sides, attempt.held)
    except UnusableHessianError:
        return Bound(obstacle=Obstacle.HESSIAN)
    if block.unresolved or (attempt.stride > 1 and block.any_collinear):
        return Bound()  # other rows may show those columns, or tell them apart
    if not attempt.lasting:
        return _Move((objective, rows), point, attempt, block).bound()
    bound = _Move((objective, rows), point, attempt, block.at(objective, point)).bound()
    return replace(bound, kept=Kept(objective.source, attempt, block, point.theta))


def bound_gap_again(objective: Objective, point: Point, kept: Kept, wanted: float) -> Bound:
    """Bound the gap with an earlier point's Hessian, in one pass over the same rows."""
    attempt, block = replace(kept.attempt, wanted=wanted), kept.block.at(objective, point)
    move = _Move((objective, _thinned(objective, attempt)), point, attempt, block, kept.theta)
    return replace(move.bound(), kept=kept)


class _Move:
    """The move from p to q, as measured, with what rounding may have done to each of its parts."""

    def __init__(
        self,
        objectives: tuple[Objective, Objective],
        point: Point,
        attempt: Attempt,
        block: ExactBlock,
        earlier: Array | None = None,
    ) -> None:
        """The objectives are those of all rows, and of the rows that move."""
        (whole, rows), theta = objectives, point.theta
        backend, xp = rows.backend, rows.backend.xp
        self.rows, self.point, self.attempt, self.block = rows, point, attempt, block
        step = -block.solve(block.subgradient[None, ...])[0, ...]
        stacked = xp.concat([theta, block.widened(step), *([] if earlier is None else [earlier])])
        job = _DualMove(rows.loss, rows.affine(stacked), attempt.floor)
        maxima, sums, by_coef, by_constant, of_coef, of_constant = rows.sum(job, stacked.shape[0])
        self.growth, added = (1.0, 0.0) if earlier is None else backend.read(maxima[1], sums[2])
        change = rows.pull_back(by_coef, by_constant)
        self.gradient = point.gradient + change
        lengths = xp.sqrt(xp.concat([of_coef, of_constant[:, None]], axis=1))
        self.lengths = lengths if rows.intercept else lengths[:, :-1]
        if rows.anchor is not None:
            self.lengths = self.lengths + lengths[:, -1:] * xp.abs(rows.anchor)
        # The exact step differs from this one by the solution for what is left of the gradient.
        curved = block.own(change) + block.own(rows.penalty.ridge) * step
        left = block.inside(
            xp.concat([(block.subgradient + curved)[None, ...], block.rounding_draws(lengths)])
        )
        solved, terms = block.solve(left), theta * self.lengths
        self.share, squared, neighbouring, *energies = backend.read(
            maxima[0],
            sums[0],
            sums[1],
            backend.dot(step, curved) + added,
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
        share = self.share + self.growth * step_error / sqrt(self.attempt.floor)
        return gap_by_move(self.length + self.growth**0.5 * step_error, share)

    def _violation(self, error: float) -> Array:
        """Return the violations outside the block, for an error relative to a column's length."""
        block, xp = self.block, self.rows.backend.xp
        inside = block.widened(block.inside(xp.ones_like(block.subgradient)))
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
            violation = self._violation(self.growth**0.5 * step_error + unit)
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
            self.attempt.stride,
            self.rows.source.is_float64,
            error,
        )
        if bound.gap <= wanted:
            return bound
        if self._gap(self.by_gradient, self.unit) <= wanted:
            return replace(bound, obstacle=Obstacle.HESSIAN)
        if self._gap(0.0, 0.0) <= wanted:
            bound = replace(bound, obstacle=Obstacle.GRADIENT)
        if self._of_move(error) <= wanted:
            bound = replace(bound, violation=self._violation(self.growth**0.5 * error + self.unit))
        return bound
