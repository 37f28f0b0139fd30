"""Solves a wide ridge problem among its rows, at a cost set by their number.

The optimal coefficients are a combination of the rows, W = A Z. With Z Z' = L L', the margins and
the penalty of W are those of V = A L on the square matrix L, which the same solver then fits.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import inf

from logitfit.backends import Array
from logitfit.backends.costs import FLOAT64_BYTES
from logitfit.data import Block, Dense, MemorySource, Pass, Results
from logitfit.hessian.cholesky import FLOAT64_NOISE, Factor, UnusableHessianError
from logitfit.objective import Objective
from logitfit.solvers.result import Result, StoppingCriteria

_BYTES_PER_ENTRY = 4 * FLOAT64_BYTES  # room for four rows x rows matrices at once
_FACTORISATIONS = 4  # one for L, and three times its arithmetic to apply L^-1 to the kernel
_GAP_SHARE = 0.1  # of the gap that is asked for; the rest allows for rounding on the way back


def cost_in_passes(objective: Objective) -> float:
    """Estimate what the change of basis costs, which is infinite where it does not apply."""
    backend, layout, penalty = objective.source.backend, objective.source.layout, objective.penalty
    n_rows = layout.n_rows
    if layout.n_columns < 2 * n_rows or _BYTES_PER_ENTRY * n_rows**2 > backend.costs.spare_bytes:
        return inf
    if not (penalty.smooth and penalty.all_ridged) or objective.source.whole() is None:
        return inf
    if n_rows**2 > layout.entries:
        return inf  # the square matrix would be larger than the sparse one
    algebra = _FACTORISATIONS * backend.costs.factorisation * n_rows**3
    seconds = layout.kernel_seconds(backend) + algebra
    return seconds / objective.pass_seconds()


@dataclass(frozen=True, slots=True)
class _CombinedRows(Pass):
    """A X, for a mixture A of all the rows."""

    mixture: Array

    def on_block(self, block: Block) -> Results:
        own = self.mixture[:, block.start : block.start + block.n_rows]
        return (block.X.transposed_times(own),)


def solve_among_rows(
    objective: Objective,
    criteria: StoppingCriteria,
    solve: Callable[[Objective, StoppingCriteria], Result],
) -> tuple[Array, list[float]] | None:
    """Return the optimum and the values on the way, or None if the rows' products are unusable."""
    source, to_parameters = objective.source, objective.backend.asarray
    backend, xp, rows = source.backend, source.backend.xp, source.whole()
    assert rows is not None
    scale = objective.coefficients(objective.penalty.ridge) ** -0.5
    centre = objective.origin(objective.centre)
    kernel = rows.X.kernel(backend.asarray(centre), backend.asarray(scale))
    source.meter.entries += source.layout.entries
    diagonal = xp.linalg.diagonal(kernel)
    try:
        factor = Factor.of(
            backend,
            xp.asarray(kernel, copy=True),
            diagonal + xp.mean(diagonal),
            FLOAT64_NOISE,
        )
    except UnusableHessianError:
        return None
    square = backend.pack(factor.triangle.forward(kernel), xp.float64)
    ones = objective.backend.full((1, rows.n_rows), 1)
    reduced = replace(
        objective,
        source=MemorySource([rows.with_matrix(Dense(backend, square, xp.float64))], source.meter),
        penalty=replace(objective.penalty, ridge=objective.join(ones, 0 * ones[:, :1])[0, :]),
        centre=to_parameters(xp.mean(square, axis=0)),
        spread=0 * ones[0, :],
        anchor=None,
    )
    relative, absolute = _GAP_SHARE * criteria.relative, _GAP_SHARE * criteria.absolute
    result = solve(reduced, replace(criteria, relative=relative, absolute=absolute))
    theta = result.point.theta
    mixture = factor.triangle.backward(backend.asarray(objective.coefficients(theta)))
    (combined,) = source.in_float64().sum(_CombinedRows(mixture), objective.backend)
    coef = (combined - to_parameters(xp.sum(mixture, axis=1, keepdims=True)) * centre) * scale**2
    return objective.join(coef, theta[:, -1:] - coef @ centre[:, None]), result.values
