"""The models of the Hessian that a problem can afford, from cheap and rough to dear and exact."""

from dataclasses import dataclass, replace
from math import log

from logitfit.backends.costs import FLOAT64_BYTES
from logitfit.hessian.base import Hessian, Precision
from logitfit.hessian.block_diagonal import BlockDiagonal
from logitfit.hessian.diagonal import Diagonal
from logitfit.hessian.full import FullHessian
from logitfit.hessian.kronecker import Kronecker
from logitfit.hessian.low_rank import RANK, SKETCH_ROWS, LowRank
from logitfit.objective import Objective

# What a Gram matrix and its factor cost in each precision, over what they cost in float32.
GRAM_COST = {Precision.FLOAT32: 1.0, Precision.FLOAT64: 1.6, Precision.WHITENED: 7.0}
FACTOR_COST = {Precision.FLOAT32: 1.0, Precision.FLOAT64: 1.0, Precision.WHITENED: 12.0}

# The figures below are rough. They decide which model is tried, and so the time that a fit takes.

# The factor by which a step is expected to multiply the gap, with each model.
_DIAGONAL_RATE, _LOW_RANK_RATE, _KRONECKER_RATE, _BLOCK_RATE = 0.65, 0.58, 0.53, 0.4
_EXACT_RATE = 0.01
_BEST_RATE = 1e-9  # near the optimum; it keeps the rate's logarithm finite
_SAMPLING_ERROR = 1.5  # a sampled Hessian's rate is this times the parameters over the draws,
_WORST_SAMPLED_RATE = 0.5  # up to this

# Array calls.
_FULL_BUILD_CALLS, _FULL_STEP_CALLS = 30, 30
_LOW_RANK_BUILD_CALLS, _BLOCK_BUILD_CALLS = 100, 80  # for each class
_SOLVE_CALLS = 20  # to solve with the low-rank model, or with one class's block
_LBFGS_CALLS = 100  # in a step with any model but the whole Hessian
_ACTIVE_SET_CALLS = 300  # more in a step with the whole Hessian, for a lasso term or bounds
_PROOF_CALLS = 300

# Bytes streamed for each entry of a matrix, as it is assembled, solved with, or diagonalised.
_ASSEMBLY_BYTES, _SOLVE_BYTES, _EIGEN_BYTES = 300, 60, 3000
_LBFGS_BYTES = 1000  # for each parameter, in a step

# Arithmetic, as a number of float32 products or of Cholesky factors of the same size.
_LOW_RANK_BUILD_PRODUCTS, _LOW_RANK_SOLVE_PRODUCTS, _KRONECKER_SOLVE_PRODUCTS = 6, 24, 12
_EIGEN_FACTORISATIONS = 30
_DIAGONAL_LASSO_SLOWDOWN = 1.5  # of a step, with a lasso term or bounds

# Passes' worth of work on the rows, beside any Gram matrix.
_DIAGONAL_PASSES = 2  # for the diagonal, with which every model but the whole Hessian begins
_CURVATURE_PASSES = 0.6  # for the curvature of every row
_PROOF_PASSES = 3.5

# Samples of rows.
_LEAST_DRAWS = 10  # for each parameter of a sampled Hessian
# More rows than the least are drawn, as long as their Gram matrices cost only this many passes.
_KRONECKER_GRAM_PASSES, _BLOCK_GRAM_PASSES, _FULL_GRAM_PASSES = 0.5, 1.5, 0.3
_SAMPLE_GROWTH = 3  # from one sampled Hessian to the next
# A sample is offered only below these shares of the rows, and of the exact Hessian's time.
_MOST_FRACTION, _MOST_BUILD_SHARE = 0.4, 0.7
_LEAST_SECONDS = 1e-12  # keeps the time of an empty Gram matrix from being a zero divisor

# Whole fits.
_USUAL_DISTANCE, _USUAL_BUILDS = 20, 2  # a fit shrinks the gap by about e^20, with two models
_SLOW_FIT_PASSES, _UNNOTICED_SECONDS = 100, 0.2  # together, what an exact Hessian may cost
_BYTES_PER_ENTRY = 4 * FLOAT64_BYTES  # a matrix has a few copies while it is being put together


@dataclass(frozen=True, slots=True)
class HessianOption:
    """A way to model the Hessian, with estimated seconds to build it and to take a step with it."""

    kind: type[Hessian]
    fraction: float
    build: float
    step: float
    rate: float  # by which each step is expected to multiply the gap

    @property
    def is_full(self) -> bool:
        """Whether the model has every entry."""
        return self.kind.is_full

    def seconds(self, distance: float, builds: float = 1, gap: float = 1.0) -> float:
        """Estimate the time to build the model and then shrink a gap by exp(distance)."""
        # With the exact Hessian, convergence is quadratic.
        is_exact = self.is_full and self.fraction == 1
        rate = min(self.rate, abs(gap) + _BEST_RATE) if is_exact else self.rate
        return builds * self.build + self.step * max(1.0, distance / -log(rate))


def full_option(objective: Objective, fraction: float) -> HessianOption:
    """Describe the whole Hessian, from a fraction of the rows."""
    device, layout = objective.source.backend, objective.source.layout
    n_scores, width = objective.shape
    costs, size, one_pass = objective.backend.costs, n_scores * width, objective.pass_seconds()
    factoring = costs.factorisation * size**3 + _ASSEMBLY_BYTES * costs.byte * size**2
    gram = fraction * layout.gram_seconds(device, n_scores)
    build = _FULL_BUILD_CALLS * device.costs.call + gram + factoring
    build += (_CURVATURE_PASSES if fraction == 1 else device.costs.sampling_passes) * one_pass
    build += (fraction < 1) * device.costs.sampling
    step = one_pass + _FULL_STEP_CALLS * costs.call + _SOLVE_BYTES * costs.byte * size**2
    if not objective.penalty.smooth:
        step += _ACTIVE_SET_CALLS * costs.call + 2 * factoring
    rate = _EXACT_RATE
    if fraction != 1:
        rate = max(rate, _SAMPLING_ERROR * size / (fraction * layout.n_rows))
    return HessianOption(FullHessian, fraction, build, step, min(rate, _WORST_SAMPLED_RATE))


def proof_seconds(objective: Objective, n_columns: int, stride: int, precision: Precision) -> float:
    """Estimate the time to bound the gap with a block of some columns, on every few rows."""
    source, costs, n_scores = objective.source, objective.backend.costs, objective.shape[0]
    layout, size = source.layout, n_scores * (n_columns + 1)
    # The columns that matter tend to be the full ones.
    entries = min(layout.entries, layout.n_rows * n_columns)
    block = replace(layout, n_columns=max(n_columns, 1), entries=entries)
    gram = GRAM_COST[precision] * block.gram_seconds(source.backend, n_scores)
    rows = _PROOF_PASSES * objective.pass_seconds() + gram
    factoring = costs.factorisation * size**3 + _ASSEMBLY_BYTES * costs.byte * size**2
    return (
        rows / stride
        + FACTOR_COST[precision] * factoring
        + source.pass_overhead()
        + _PROOF_CALLS * costs.call
    )


def affords_exact_hessian(objective: Objective) -> bool:
    """Say whether the whole Hessian of all rows costs no more than a slow fit without it would."""
    size = objective.shape[0] * objective.shape[1]
    slow_fit = _SLOW_FIT_PASSES * objective.pass_seconds() + _UNNOTICED_SECONDS
    affordable = full_option(objective, 1.0).build < slow_fit
    return affordable and size**2 < most_matrix_entries(objective)


def most_matrix_entries(objective: Objective) -> float:
    """Return the most entries that a matrix of the Hessian may have."""
    backend, source = objective.backend, objective.source
    beside_rows = (
        source.layout.nbytes(source.backend)
        if source.backend.on_host or backend is source.backend
        else 0
    )
    return max(backend.costs.spare_bytes, beside_rows) / _BYTES_PER_ENTRY


def _diagonal_option(objective: Objective, one_pass: float, step: float) -> HessianOption:
    slowdown = 1 if objective.penalty.smooth else _DIAGONAL_LASSO_SLOWDOWN
    return HessianOption(
        Diagonal, 1.0, _DIAGONAL_PASSES * one_pass, step * slowdown, _DIAGONAL_RATE
    )


def _low_rank_option(objective: Objective, one_pass: float, step: float) -> HessianOption:
    costs, (n_scores, width) = objective.backend.costs, objective.shape
    size = n_scores * width
    per_direction = SKETCH_ROWS * width + _LOW_RANK_BUILD_PRODUCTS * RANK * size
    build = _DIAGONAL_PASSES * one_pass + costs.multiply_add * RANK * per_direction
    build += _LOW_RANK_BUILD_CALLS * n_scores * costs.call
    solves = _SOLVE_CALLS * costs.call + _LOW_RANK_SOLVE_PRODUCTS * costs.multiply_add * size * RANK
    return HessianOption(LowRank, 1.0, build, step + solves, _LOW_RANK_RATE)


def _one_class(objective: Objective) -> tuple[float, float, float]:
    """Return the least fraction of rows for one class's block, and its Gram and factor seconds."""
    source, width = objective.source, objective.shape[1]
    return (
        min(1.0, _LEAST_DRAWS * width / source.layout.n_rows),
        source.layout.gram_seconds(source.backend, 1) + _LEAST_SECONDS,
        objective.backend.costs.factorisation * width**3,
    )


def _kronecker_option(objective: Objective, one_pass: float, step: float) -> HessianOption:
    costs, (n_scores, width) = objective.backend.costs, objective.shape
    size, (least, gram, factoring) = n_scores * width, _one_class(objective)
    fraction = min(1.0, max(2 * least, _KRONECKER_GRAM_PASSES * one_pass / gram))
    build = _DIAGONAL_PASSES * one_pass + fraction * gram + _EIGEN_FACTORISATIONS * factoring
    build += _EIGEN_BYTES * costs.byte * width**2
    solves = _KRONECKER_SOLVE_PRODUCTS * costs.multiply_add * size * width
    return HessianOption(Kronecker, fraction, build, step + solves, _KRONECKER_RATE)


def _block_diagonal_option(objective: Objective, one_pass: float, step: float) -> HessianOption:
    costs, (n_scores, width) = objective.backend.costs, objective.shape
    least, gram, factoring = _one_class(objective)
    fraction = min(1.0, max(least, _BLOCK_GRAM_PASSES * one_pass / (n_scores * gram)))
    each = fraction * gram + factoring + _ASSEMBLY_BYTES * costs.byte * width**2
    each += _BLOCK_BUILD_CALLS * objective.source.backend.costs.call
    build = _DIAGONAL_PASSES * one_pass + n_scores * each
    solves = n_scores * (_SOLVE_CALLS * costs.call + _SOLVE_BYTES * costs.byte * width**2)
    return HessianOption(BlockDiagonal, fraction, build, step + solves, _BLOCK_RATE)


def _full_options(objective: Objective, one_pass: float) -> list[HessianOption]:
    """List whole Hessians from growing samples, and last the exact one."""
    layout, (n_scores, width) = objective.source.layout, objective.shape
    size = n_scores * width
    gram = layout.gram_seconds(objective.source.backend, n_scores) + _LEAST_SECONDS
    fraction = max(_LEAST_DRAWS * size / layout.n_rows, _FULL_GRAM_PASSES * one_pass / gram)
    exact, options = full_option(objective, 1.0), []
    while (
        fraction < _MOST_FRACTION
        and (sampled := full_option(objective, fraction)).build < _MOST_BUILD_SHARE * exact.build
    ):
        options.append(sampled)
        fraction *= _SAMPLE_GROWTH
    return [*options, exact]


def hessian_options(objective: Objective) -> list[HessianOption]:
    """List the models that fit in memory, from the roughest to the best."""
    penalty, (n_scores, width) = objective.penalty, objective.shape
    costs, size, one_pass = objective.backend.costs, n_scores * width, objective.pass_seconds()
    most_entries = most_matrix_entries(objective)
    step = one_pass + _LBFGS_CALLS * costs.call + _LBFGS_BYTES * costs.byte * size
    if objective.concentrated and penalty.smooth and penalty.all_ridged:
        options = [_low_rank_option(objective, one_pass, step)]
    else:
        options = [_diagonal_option(objective, one_pass, step)]
    if n_scores > 1 and penalty.smooth:
        if width**2 < most_entries:
            options.append(_kronecker_option(objective, one_pass, step))
        if size * width < most_entries:
            options.append(_block_diagonal_option(objective, one_pass, step))
    if penalty.any_free and affords_exact_hessian(objective):
        options = []  # without a ridge, only the whole Hessian can bound the gap
    if size**2 < most_entries:
        options += _full_options(objective, one_pass)
    return options


def first_option(objective: Objective, options: list[HessianOption] | None = None) -> HessianOption:
    """Return the model with the least expected time for a whole fit."""
    return min(
        options or hessian_options(objective),
        key=lambda option: option.seconds(_USUAL_DISTANCE, _USUAL_BUILDS),
    )
