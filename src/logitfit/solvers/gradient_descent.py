"""Batch gradient descent on the mean objective f = F / (total weight).

One step is

    theta <- theta - rate * gradient of f

followed, for a lasso term or bounds, by the proximal step that `Penalty.prox` derives.

If no eigenvalue of f's Hessian exceeds L, then f(theta - rate g) <= f(theta) - rate (1 - rate L /
2) |g|^2. So every rate below 2 / L lowers f, and 1 / L guarantees the most.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf

from logitfit.backends import TINY, Array
from logitfit.data import Block, Pass, Results
from logitfit.objective import Objective
from logitfit.objective.chain_rule import Affine
from logitfit.solvers.duality import Bound
from logitfit.solvers.line_search import rounding_of
from logitfit.solvers.result import Result, Stop, StoppingCriteria, first_point

_POWER_STEPS = 8  # `safe_rate` needs the norm only to within a factor of two
# F may rise by this share of its first value before the rate is blamed; less may be rounding.
_RISE = 1e-5
_BLOWN_UP = 1e100  # times its first value, F has diverged; stopping here forestalls overflow


def minimise(
    objective: Objective,
    theta: Array,
    criteria: StoppingCriteria,
    rate: float | None,
    optimum: Callable[[], Result],
) -> Result:
    """Take steps until F is close enough to `optimum()`. With a gap of zero, take every step.

    A small step does not mean a small gap, but a large step does mean a large one. So the optimum
    is asked for only once the steps have become small.
    """
    point = first_point(objective, theta)
    first_value, total_weight = point.value, objective.source.layout.n_rows  # weights have mean 1
    step = (rate or safe_rate(objective)) / total_weight
    values: list[float] = []
    rose, last_rise = False, 0.0
    while len(values) < criteria.max_iter:
        moved = objective.evaluate(
            objective.penalty.prox(point.theta - step * point.gradient, step)
        )
        if not moved.value < _BLOWN_UP * first_value:
            return Result(point, Stop.DIVERGED, values or [point.value])
        gain, point = point.value - moved.value, moved
        values.append(point.value)
        if criteria.report:
            criteria.report(point.value, abs(gain))
        # Too large a rate may also swing for ever, with F rising on every other step.
        rose = len(values) > 1 and max(-gain, last_rise) > _RISE * first_value
        last_rise = -gain if len(values) > 1 else 0.0
        if (
            criteria.relative
            and abs(gain) <= criteria.gap(point.value)
            and gap_beside(point.value, optimum()) <= criteria.gap(point.value)
        ):
            break
    if rose or point.value > first_value * (1 + _RISE):
        return Result(point, Stop.DIVERGED, values)
    if abs(gain) > criteria.promised_gap(point.value):
        return Result(point, Stop.MAX_ITER, values)
    best = optimum()
    if best.stop is Stop.SEPARATED:
        return Result(point, best.stop, values, separating=best.separating)
    gap = gap_beside(point.value, best)
    wanted = criteria.gap(point.value) if criteria.relative else criteria.promised_gap(point.value)
    proven = Bound(gap + rounding_of(objective, point.value) if best.bound.gap < inf else inf)
    return Result(point, Stop.CONVERGED if gap <= wanted else Stop.MAX_ITER, values, proven)


def gap_beside(value: float, best: Result) -> float:
    """Bound a value's gap by the exact solver's answer, or estimate it if that has no proof."""
    unproven = 0.0 if best.stop in {Stop.CONVERGED, Stop.SEPARATED} else inf
    return max(value - best.point.value, 0.0) + (
        best.bound.gap if best.bound.gap < inf else unproven
    )


@dataclass(frozen=True, slots=True)
class _SecondMomentTimes(Pass):
    """X' S X times a vector, where X has a column of ones."""

    vector: Affine
    only_multiplies = True

    def on_block(self, block: Block) -> Results:
        scores = block.weigh(self.vector.scores(block))
        return block.X.transposed_times(scores), block.X.backend.row_totals(scores)


def safe_rate(objective: Objective) -> float:
    """Return 1 / L, where L = (the loss's largest curvature) |X' S X| / (total weight) + the ridge.

    Power iteration approaches the norm from below, which the factor of two in hand makes harmless.
    """
    backend, xp = objective.backend, objective.backend.xp
    vector = backend.normal((1, objective.shape[1]), 0)
    for _ in range(_POWER_STEPS):
        vector = vector / (xp.sqrt(backend.dot(vector, vector)) + TINY)
        vector = objective.pull_back(*objective.sum(_SecondMomentTimes(objective.affine(vector))))
    norm, ridge = backend.read(
        xp.sqrt(backend.dot(vector, vector)), xp.max(objective.penalty.ridge)
    )
    largest = objective.loss.max_curvature * norm + ridge
    return objective.source.layout.n_rows / largest if largest else 1.0
