"""Lists the ways to a proof of the gap, each with the time that it is expected to take.

A proof's block holds either only the entries that need it, or every entry that is free to move. The
first is cheap, but its bound falls late. The second needs a Hessian, from as few rows as will do.
Predictions and costs choose between them and further steps. They decide the time that a fit takes,
and never whether it has converged.
"""

from dataclasses import dataclass, field
from math import inf, log

from logitfit.backends import TINY, Array
from logitfit.hessian.base import Precision
from logitfit.hessian.options import most_matrix_entries, proof_seconds
from logitfit.hessian.policy import HessianPolicy
from logitfit.objective import Objective, Point
from logitfit.solvers import duality
from logitfit.solvers.duality import Bound, Kept
from logitfit.solvers.line_search import Step, rounding_of, rounding_of_margins
from logitfit.solvers.result import StoppingCriteria

_SLACK = 1.5  # a bound from all rows is about this many times the true gap
_SAMPLE_SLACK = 2.0  # and one from every m-th row, this times m
_ROWS_PER_COLUMN, _FEWEST_ROWS, _FEWEST_FOR_INTERCEPT = 4, 1000, 25  # of a sample
_NARROW_STRIDE = 16  # for a block of only the entries that need it
_PARTIAL_OPTIMISM = 10.0  # a partial model predicts about this many times too small a gap
_FLOAT64_STEP = 2.5  # a step on float32 data that is converted, over a plain one
_LASTING_USES = 3  # that it is expected to have
KEPT_SLACK = 0.5  # a bound is expected this much sooner of it, since an attempt is cheap


@dataclass(frozen=True, slots=True)
class Evidence:
    """The best bound so far, and what failed attempts have shown."""

    bound: Bound = field(default_factory=Bound)
    point: Point | None = None  # where it holds
    most_stride: float = inf
    precision: Precision = Precision.FLOAT32
    optimism: tuple[float, float] = (
        1.0,
        1.0,
    )  # of the bounds expected of a narrow and a full block

    lasting: bool = False  # whether to keep a full block's Hessian for later solves
    kept: Kept | None = None
    kept_slack: float = KEPT_SLACK

    def gap_at(self, objective: Objective, point: Point) -> float:
        """Return the bound at the same point or a later one."""
        if self.point is None or point is self.point:
            return self.bound.gap
        change = point.value - self.point.value
        noise = rounding_of(objective, point.value) + rounding_of_margins(objective, point)
        return max(self.bound.gap + change, 0.0) + 2 * noise


@dataclass(frozen=True, slots=True)
class Plan:
    """A way to a proof: some more steps, and then an attempt."""

    full: bool
    stride: int
    expected: float  # the bound that an attempt would give now
    steps: float
    seconds: float
    columns: Array | None
    linear: bool = False  # whether the bound is linear in the gradient, where the gap is quadratic
    in_float64: bool = False  # whether the steps need that
    kept: Kept | None = None  # the Hessian to use


def first_evidence(objective: Objective, criteria: StoppingCriteria) -> Evidence:
    """Return what is known at the start of a solve."""
    penalty, kept = objective.penalty, criteria.kept
    suits = objective.shape[0] == 1 and not (
        penalty.smooth or penalty.any_free or penalty.all_ridged
    )
    if not (criteria.on_path and suits) or objective.backend.xp.any(penalty.ridge > 0):
        return Evidence()
    return Evidence(lasting=True, kept=kept if kept and kept.source is objective.source else None)


def free_sides(objective: Objective, point: Point, direction: Array | None) -> Array | None:
    """Return the side of zero for each entry that is free to move, or that a step moves."""
    penalty, theta, xp = objective.penalty, point.theta, objective.backend.xp
    if penalty.smooth:
        return None
    direction = xp.zeros_like(theta) if direction is None else direction
    free, _, _ = penalty.active_set(theta, -direction)
    negative = xp.astype(xp.where(theta == 0, direction, theta) < 0, xp.float64)
    return xp.where(free, 1.0 - 2.0 * negative, 0.0)


def narrow_columns(objective: Objective, stiff: Array | None) -> Array:
    """Return the columns that the penalty cannot hold: unpenalised ones, and stiff ones."""
    backend, xp, penalty = objective.backend, objective.backend.xp, objective.penalty
    if not penalty.any_free:
        return backend.arange(0, xp.int64) if stiff is None else stiff
    needed = penalty.unpenalised()
    if stiff is not None:
        needed = needed | (objective.widen(backend.full(stiff.shape[0], 1), stiff) > 0)
    return xp.nonzero(objective.coefficients(needed))[0]


def full_columns(objective: Objective, sides: Array | None) -> Array | None:
    """Return the columns with an entry that is free to move, or None for all."""
    if sides is None:
        return None
    xp = objective.backend.xp
    chosen = xp.any(sides != 0, axis=0) | objective.penalty.unpenalised()
    return xp.nonzero(objective.coefficients(chosen))[0]


def block_size(objective: Objective, columns: Array | None) -> int:
    """Count the entries of a block with these columns and the intercept."""
    n_scores, width = objective.shape
    return n_scores * (width if columns is None else columns.shape[0] + objective.intercept)


def _largest_stride(objective: Objective, size: int, known: Evidence) -> int:
    width = size // objective.shape[0]
    least_rows = max(_ROWS_PER_COLUMN * width, _FEWEST_ROWS if width > 1 else _FEWEST_FOR_INTERCEPT)
    return int(max(1, min(objective.source.layout.n_rows // least_rows, known.most_stride)))


def least_precision(policy: HessianPolicy, known: Evidence) -> Precision:
    """Return the precision that the model or an earlier attempt has needed."""
    return max(known.precision, policy.hessian.precision)


def _slack(stride: int) -> float:
    return _SLACK if stride == 1 else _SAMPLE_SLACK * stride


def _steps(expected: float, wanted: float, rate: float) -> float:
    return (
        0.0
        if expected <= wanted
        else max(1.0, log(min(expected / (wanted + TINY), 1 / TINY)) / -log(rate))
    )


def _narrow_plan(
    policy: HessianPolicy, point: Point, wanted: float, known: Evidence
) -> Plan | None:
    objective, backend, xp = policy.objective, policy.objective.backend, policy.objective.backend.xp
    penalty, columns = objective.penalty, narrow_columns(objective, policy.stiff_block_columns())
    size = block_size(objective, columns)
    if size**2 >= most_matrix_entries(objective) and columns.shape[0]:
        return None
    gradient, inside = point.gradient, None
    if columns.shape[0]:
        inside = objective.widen(backend.full(columns.shape[0], 1), columns) > 0
        gradient = xp.where(inside, penalty.min_norm_subgradient(point.theta, gradient), gradient)
    gradient, gain = policy.hessian.reduced(gradient)
    violation = duality.violations(penalty, point.theta, gradient, 0.0)
    violation = violation if inside is None else xp.where(inside, 0.0, violation)
    rest, gain = backend.read(duality.gap_by_penalty(penalty, point, violation), xp.abs(gain))
    stride = min(_largest_stride(objective, size, known), 1 if columns.shape[0] else _NARROW_STRIDE)
    stride = int(max(1, min(stride, 0.5 * wanted / (_SAMPLE_SLACK * gain + TINY))))
    expected = (rest + _SAMPLE_SLACK * stride * gain + TINY) * known.optimism[0]
    # A lasso's bound is linear in the gradient, so it falls at the root of the gap's rate, and it
    # needs more digits than float32 has.
    linear = not penalty.smooth and not penalty.all_ridged
    steps = _steps(expected, wanted, policy.rate() ** (0.5 if linear else 1))
    converting = linear and not objective.source.is_float64
    seconds = (steps + converting) * policy.option.step * (_FLOAT64_STEP if converting else 1)
    seconds += proof_seconds(objective, columns.shape[0], stride, least_precision(policy, known))
    return Plan(False, stride, expected, steps, seconds, columns, linear, converting)


def _full_plans(
    policy: HessianPolicy, step: Step, columns: Array | None, wanted: float, known: Evidence
) -> list[Plan]:
    objective, size = policy.objective, block_size(policy.objective, columns)
    if size**2 >= most_matrix_entries(objective):
        return []
    gap = abs(step.predicted) * known.optimism[1]
    gap *= 1 if policy.hessian.is_full else _PARTIAL_OPTIMISM
    largest, rate, plans = _largest_stride(objective, size, known), policy.rate(), []
    n_columns = size // objective.shape[0] - objective.intercept
    for later in (1.0, rate, rate**2, 0.0):  # as few rows as would do now, or after some steps
        stride = int(max(1, min(largest, wanted / (_SAMPLE_SLACK * gap * later + TINY))))
        expected = gap * _slack(stride)
        steps = _steps(expected, wanted, rate)
        attempt = proof_seconds(objective, n_columns, stride, least_precision(policy, known))
        seconds = steps * policy.option.step + attempt / (_LASTING_USES if known.lasting else 1)
        plans.append(Plan(True, stride, expected, steps, seconds, columns))
    return plans


def _kept_plans(
    policy: HessianPolicy, step: Step, columns: Array | None, wanted: float, known: Evidence
) -> list[Plan]:
    objective, kept = policy.objective, known.kept
    if kept is None or columns is None or kept.source is not objective.source:
        return []
    inside = kept.block.widened(objective.backend.full(kept.block.subgradient.shape[1], 1))
    if not objective.backend.all(
        objective.narrow(inside, objective.with_intercept_index(columns)) > 0
    ):
        return []
    stride, optimism = kept.attempt.stride, 1 if policy.hessian.is_full else _PARTIAL_OPTIMISM
    expected = abs(step.predicted) * optimism * known.kept_slack * _slack(stride)
    steps = _steps(expected, wanted, policy.rate())
    seconds = steps * policy.option.step + proof_seconds(objective, 0, stride, Precision.FLOAT32)
    return [Plan(True, stride, expected, steps, seconds, columns, kept=kept)]


def plans(
    policy: HessianPolicy, point: Point, step: Step, wanted: float, known: Evidence
) -> list[Plan]:
    """List the ways to prove a gap, the fastest first."""
    objective = policy.objective
    columns = full_columns(objective, free_sides(objective, point, step.direction))
    found = _kept_plans(policy, step, columns, wanted, known)
    found = found or _full_plans(policy, step, columns, wanted, known)
    if narrow := _narrow_plan(policy, point, wanted, known):
        found.append(narrow)
    return sorted(found, key=lambda plan: plan.seconds)


def progress_needed(plan: Plan, wanted: float) -> float:
    """Return the factor by which the true gap has to fall for a plan's bound to be as wanted."""
    return min(1.0, wanted / (plan.expected + TINY)) ** (2 if plan.linear else 1)
