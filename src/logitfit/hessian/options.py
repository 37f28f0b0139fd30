"""The models of the Hessian that a problem can afford, from cheap and rough to dear and exact."""

from dataclasses import dataclass, replace
from math import log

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
_LEAST_DRAWS = 10  # for each parameter of a sampled Hessian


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
        rate = min(self.rate, gap + 1e-9) if self.is_full and self.fraction == 1 else self.rate
        return builds * self.build + self.step * max(1.0, distance / -log(rate))


def full_option(objective: Objective, fraction: float) -> HessianOption:
    """Describe the whole Hessian, from a fraction of the rows."""
    device, layout = objective.source.backend, objective.source.layout
    n_scores, width = objective.shape
    costs, size, one_pass = objective.backend.costs, n_scores * width, objective.pass_seconds()
    factoring = costs.factorisation * size**3 + 300 * costs.byte * size**2
    build = 30 * device.costs.call + fraction * layout.gram_seconds(device, n_scores) + factoring
    build += (0.6 if fraction == 1 else device.costs.sampling_passes) * one_pass
    build += (fraction < 1) * device.costs.sampling
    step = one_pass + 30 * costs.call + 60 * costs.byte * size**2
    if not objective.penalty.smooth:
        step += 300 * costs.call + 2 * factoring
    rate = 0.01 if fraction == 1 else max(0.01, 1.5 * size / (fraction * layout.n_rows))
    return HessianOption(FullHessian, fraction, build, step, min(rate, 0.5))


def proof_seconds(objective: Objective, n_columns: int, stride: int, precision: Precision) -> float:
    """Estimate the time to bound the gap with a block of some columns, on every few rows."""
    source, costs, n_scores = objective.source, objective.backend.costs, objective.shape[0]
    layout, size = source.layout, n_scores * (n_columns + 1)
    # The columns that matter tend to be the full ones.
    entries = min(layout.entries, layout.n_rows * n_columns)
    block = replace(layout, n_columns=max(n_columns, 1), entries=entries)
    rows = 3.5 * objective.pass_seconds() + GRAM_COST[precision] * block.gram_seconds(
        source.backend, n_scores
    )
    factoring = costs.factorisation * size**3 + 300 * costs.byte * size**2
    return (
        rows / stride
        + FACTOR_COST[precision] * factoring
        + source.pass_overhead()
        + 300 * costs.call
    )


def affords_exact_hessian(objective: Objective) -> bool:
    """Say whether the whole Hessian of all rows costs no more than a slow fit without it would."""
    size = objective.shape[0] * objective.shape[1]
    affordable = full_option(objective, 1.0).build < 100 * objective.pass_seconds() + 0.2
    return affordable and size**2 < most_matrix_entries(objective)


def most_matrix_entries(objective: Objective) -> float:
    """Return the most entries that a matrix of the Hessian may have."""
    # A matrix has a few float64 copies while it is being put together.
    backend, source = objective.backend, objective.source
    beside_rows = (
        source.layout.nbytes(source.backend)
        if source.backend.on_host or backend is source.backend
        else 0
    )
    return max(backend.costs.spare_bytes, beside_rows) / 32


def hessian_options(objective: Objective) -> list[HessianOption]:
    """List the models that fit in memory, from the roughest to the best."""
    device, layout = objective.source.backend, objective.source.layout
    n_scores, width = objective.shape
    costs, size, one_pass = objective.backend.costs, n_scores * width, objective.pass_seconds()
    most_entries = most_matrix_entries(objective)
    step = one_pass + 100 * costs.call + 1000 * costs.byte * size
    options = [
        HessianOption(
            Diagonal, 1.0, 2 * one_pass, step * (1 if objective.penalty.smooth else 1.5), 0.65
        )
    ]
    if objective.concentrated and objective.penalty.smooth and objective.penalty.all_ridged:
        build = 2 * one_pass + costs.multiply_add * RANK * (SKETCH_ROWS * width + 6 * RANK * size)
        solves = 20 * costs.call + 24 * costs.multiply_add * size * RANK
        options = [
            HessianOption(LowRank, 1.0, build + 100 * n_scores * costs.call, step + solves, 0.58)
        ]
    if n_scores > 1 and objective.penalty.smooth:
        fraction = min(1.0, _LEAST_DRAWS * width / layout.n_rows)
        # More rows than the least are drawn if they cost only about a pass.
        gram, factoring = layout.gram_seconds(device, 1) + 1e-12, costs.factorisation * width**3
        if width**2 < most_entries:
            pooled = min(1.0, max(2 * fraction, 0.5 * one_pass / gram))
            build = 2 * one_pass + pooled * gram + 30 * factoring + 3000 * costs.byte * width**2
            solves = 12 * costs.multiply_add * size * width
            options.append(HessianOption(Kronecker, pooled, build, step + solves, 0.55))
        if size * width < most_entries:
            fraction = min(1.0, max(fraction, 1.5 * one_pass / (n_scores * gram)))
            each = (
                fraction * gram + factoring + 300 * costs.byte * width**2 + 80 * device.costs.call
            )
            solves = n_scores * (20 * costs.call + 60 * costs.byte * width**2)
            options.append(
                HessianOption(
                    BlockDiagonal, fraction, 2 * one_pass + n_scores * each, step + solves, 0.4
                )
            )
    if objective.penalty.any_free and affords_exact_hessian(objective):
        options = []  # without a ridge, only the whole Hessian can vouch for an answer
    if size**2 < most_entries:
        fraction = _LEAST_DRAWS * size / layout.n_rows
        fraction = max(fraction, 0.3 * one_pass / (layout.gram_seconds(device, n_scores) + 1e-12))
        exact = full_option(objective, 1.0)
        while (
            fraction < 0.4
            and (sampled := full_option(objective, fraction)).build < 0.7 * exact.build
        ):
            options.append(sampled)
            fraction *= 3
        options.append(exact)
    return options


def first_option(objective: Objective, options: list[HessianOption] | None = None) -> HessianOption:
    """Return the model with the least expected time for a whole fit."""
    return min(
        options or hessian_options(objective), key=lambda option: option.seconds(20, builds=2)
    )
