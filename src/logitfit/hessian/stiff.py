"""A partial model of the Hessian, with the exact block of its stiff columns.

A column is stiff if its curvature dwarfs its penalty, as that of a raw timestamp does. A partial
model cannot see that two such columns nearly cancel. So the stiff columns and the intercept get
their whole Hessian, and are eliminated from the others' steps, as the intercept alone usually is.
"""

from dataclasses import dataclass, replace

from logitfit.backends import TINY, Array
from logitfit.data import Block, Pass, Results
from logitfit.hessian.base import Hessian, Request
from logitfit.hessian.whitened import full_hessian
from logitfit.losses import Loss
from logitfit.objective import Objective
from logitfit.objective.chain_rule import Affine
from logitfit.objective.curvature import weighted_curvature
from logitfit.penalties import Penalty

# Curvature over the penalty's, at which a column gains from the block, and at which it needs it.
_STIFF, _VERY_STIFF = 500.0, 1e7
_ABOVE_MEDIAN = 30.0  # where all columns are alike, a block of a few is of no use
_MOST_PARAMETERS = 600  # in the block
_BUILD_PASSES = 40  # the most that a block of columns that do not need it may cost
_COUPLING_BYTES = (
    32  # for each entry: read in a step, with room to spare, or held while it is built
)
_ROWS_PER_COLUMN = 4  # in a block of the coupling's pass, so that its result is the smaller part


@dataclass(frozen=True, slots=True)
class StiffColumns:
    """The sorted indices of the stiffest columns, and the seconds to build their block."""

    columns: Array
    seconds: float
    urgent: bool  # whether steps without the block would hardly move


def _seconds_per_column(objective: Objective) -> float:
    layout, device = objective.source.layout, objective.source.backend
    return layout.product_seconds(device, 2) - layout.product_seconds(device, 1) + TINY


def stiff_columns(objective: Objective, hessian: Hessian) -> StiffColumns | None:
    """Return the columns that should have a block of their own, if there are any."""
    backend, xp, penalty = objective.backend, objective.backend.xp, objective.penalty
    (n_scores, width), costs = objective.shape, backend.costs
    # A lasso term holds a column as a ridge of its square would.
    strength = penalty.ridge if penalty.lasso is None else penalty.ridge + xp.square(penalty.lasso)
    ratios = hessian.variances() / (objective.coefficients(strength) + TINY**0.5)
    if not backend.read(xp.max(ratios))[0] > _STIFF:
        return None
    few = ratios[:: ratios.shape[0] // _MOST_PARAMETERS + 1]
    median = xp.sort(few, stable=False)[(few.shape[0] - 1) // 2]
    stands_out = ratios > _ABOVE_MEDIAN * median
    masks = (stands_out & (ratios > level) for level in (_STIFF, _VERY_STIFF))
    n_stiff, n_urgent = backend.read(*map(backend.total, masks))
    one_pass, each = objective.pass_seconds(), _seconds_per_column(objective)
    # A step multiplies by the coupling twice, which should take less than its pass.
    affordable = min(
        _BUILD_PASSES * one_pass / each, one_pass / (_COUPLING_BYTES * costs.byte * width)
    )
    most = min(_MOST_PARAMETERS // n_scores - 1, costs.spare_bytes / (_COUPLING_BYTES * width))
    count = int(min(max(n_urgent, min(n_stiff, affordable)), most))
    if count < 1:
        return None
    (candidates,) = xp.nonzero(stands_out & (ratios > _STIFF))
    columns = xp.sort(xp.take(candidates, xp.argsort(xp.take(ratios, candidates))[-count:]))
    return StiffColumns(columns, 2 * (one_pass + count * each), n_urgent > 0)


@dataclass(frozen=True, slots=True)
class _Coupling(Pass):
    """X' h A and 1' h A, for some columns A and a column of ones, under the total curvature h."""

    loss: Loss
    affine: Affine
    columns: Array

    def on_block(self, block: Block) -> Results:
        backend, block = self.loss.backend, block.load()
        curvature = self.affine.of_margins(weighted_curvature, self.loss, block, block.weights)
        curvature = backend.class_sums(curvature)
        own = block.X.take_columns(self.columns).to_dense()
        vectors = backend.xp.concat([own * curvature.T, curvature.T], axis=1).T
        return block.X.transposed_times(vectors), backend.row_totals(vectors)


class StiffBlock(Hessian):
    """The block is exact. Between it and the rest, all classes share one coupling."""

    def __init__(self, request: Request, rest: Hessian, columns: Array) -> None:
        super().__init__(request)
        objective, backend = self.objective, self.backend
        self.rest, self.columns = rest, columns
        self.totals, self.means = rest.totals, rest.means
        self.entries = objective.with_intercept_index(columns)
        self.block = full_hessian(replace(request, fraction=1.0, previous=rest, columns=columns))
        self.outside = 1.0 - objective.widen(backend.full(self.entries.shape[0], 1), self.entries)
        device, n_columns = objective.source.backend, objective.source.layout.n_columns
        job = _Coupling(objective.loss, objective.affine(self.theta), device.asarray(columns))
        most_rows = device.costs.block_scores // max(columns.shape[0], objective.shape[0])
        if objective.source.layout.is_sparse:
            most_rows = max(most_rows, _ROWS_PER_COLUMN * n_columns)
        by_coef, by_constant = objective.source.sum_large(job, backend, most_rows + 1)
        moments = objective.pull_back(by_coef, by_constant) / (by_constant[-1] + TINY)
        if objective.intercept:  # which takes each class's own means, and leaves the covariances
            moments = moments - moments[:, -1:] * moments[-1:, :]
        self.coupling = self.block.for_parameters(moments.T).T * self.outside
        self.centre = self.means * objective.coefficients(self.outside)

    def variances(self) -> Array:
        return self.rest.variances()

    def _prepare(self, penalty: Penalty) -> None:
        self.rest.set_penalty(penalty)
        self.block.set_penalty(penalty.take(self.entries))

    def of_block(self, values: Array) -> Array:
        """Return the block's part of (..., width)."""
        return self.objective.narrow(values, self.entries)

    def _times(self, stack: Array, matrix: Array) -> Array:
        """Multiply as one product, so that the coupling is read once."""
        xp = self.backend.xp
        return xp.reshape(
            xp.reshape(stack, (-1, stack.shape[-1])) @ matrix, (*stack.shape[:-1], -1)
        )

    def onto_block(self, step: Array) -> Array:
        """Return how a step in the other columns changes the block's gradient."""
        return self.block.of_constants @ self._times(step, self.coupling.T)

    def reduced_by(self, gradient: Array, block_step: Array) -> Array:
        """Return the other columns' gradient after a step in the block, and zero in the block."""
        change = self._times(self.block.of_constants @ block_step, self.coupling)
        return self.centred(gradient) * self.outside + change

    def joined(self, step: Array, block_step: Array) -> Array:
        """Return the whole step, from a centred one in the other columns and one in the block."""
        return self.uncentred(step + self.objective.widen(block_step, self.entries))

    def block_step(self, gradient: Array) -> Array:
        """Return the Newton step in the block's entries that were last free to move."""
        block, own = self.block, self.of_block(gradient)
        if block.active is None:
            return -block.solve(own[None, ...])[0, ...]
        return -block.uncentred(block.solve_on(block.active, block.centred(own)))

    def reduced(self, gradient: Array) -> tuple[Array, Array]:
        step = self.block_step(gradient)
        gain = -0.5 * self.backend.dot(step, self.of_block(gradient))
        return self.reduced_by(gradient, step), gain

    def solve(self, gradient: Array) -> Array:
        gradient = self.objective.identify(gradient)
        own = self.block.solve(self.of_block(gradient))
        rest = self.rest.solve(self.reduced_by(gradient, -own)) * self.outside
        return self.objective.identify(
            self.joined(rest, own - self.block.solve(self.onto_block(rest)))
        )

    def probes(self, count: int) -> Array:
        return self.rest.probes(count)

    def is_ill_conditioned(self, noise: float = 0.0) -> bool:
        return self.block.is_ill_conditioned(noise)

    def is_off_centre(self) -> bool:
        return self.block.is_off_centre()
