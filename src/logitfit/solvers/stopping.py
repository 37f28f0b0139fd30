"""Decides when to try for a proof of the gap, and how. It returns a verdict, and changes nothing.

A proof's block holds either only the entries that need it, or every entry that is free to move. The
first is cheap, but its bound falls late. The second needs a Hessian, from as few rows as will do.
Predictions and costs choose between them and further steps. They decide the time that a fit takes,
and never whether it has converged.
"""

import logging
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from math import inf, log

from logitfit.backends import TINY, Array
from logitfit.hessian.base import Hessian, Precision
from logitfit.hessian.options import most_matrix_entries, proof_seconds
from logitfit.hessian.policy import HessianPolicy
from logitfit.objective import Objective, Point
from logitfit.solvers import duality
from logitfit.solvers.duality import Attempt, Bound, Kept, Obstacle
from logitfit.solvers.line_search import Step, rounding_of, rounding_of_margins
from logitfit.solvers.result import PROMISED_ABSOLUTE_GAP, StoppingCriteria

_log = logging.getLogger(__name__)

# Any floor on the curvature gives a valid bound. A row far above it counts in full, and the step's
# rounding error must be well below its root.
_FLOOR_SHARE = 0.1  # of the gap
_FLOOR_ROOM = 3.0  # its root over that error, if it has to be raised
_HIGHEST_FLOOR = 0.25  # which halves the curvature of every row, or more
_TINY_IN_FLOAT32 = 1e-30
_SLACK = 1.5  # a bound from all rows is about this many times the true gap
_SAMPLE_SLACK = 2.0  # and one from every m-th row, this times m
_ROWS_PER_COLUMN, _FEWEST_ROWS, _FEWEST_FOR_INTERCEPT = 4, 1000, 25  # of a sample
_NARROW_STRIDE = 16  # for a block of only the entries that need it
_PARTIAL_OPTIMISM = 10.0  # a partial model predicts about this many times too small a gap
_FLOAT64_STEP = 2.5  # a step on float32 data that is converted, over a plain one
_SPOILING = 0.25  # of the gap: what one entry's term may add to a narrow block's bound
_MOST_NARROW = 1000  # entries in such a block
# A block that is to last along a path has this share more columns than it needs, and this many.
_LIKELY_SHARE, _LIKELY_COLUMNS = 0.3, 10
_LASTING_FLOOR = 3e-3  # later points magnify the step's rounding, so its floor is high
_LASTING_USES = 3  # that it is expected to have
_KEPT_SLACK = 0.5  # a bound is expected this much sooner of it, since an attempt is cheap
_MOST_TRIES = 8  # at one point
_STRIDE_CUT = 4  # after a sample has failed
_MISLED = 100.0  # a bound this many times the one expected shows that the model is poor
_SHORT_FIT = 100  # passes: the most that a proof may cost where a fit was cut short


class Verdict(Enum):
    """What the loop is to do."""

    PROVEN = auto()
    GO_ON = auto()
    REBUILD = auto()  # the model of the Hessian misses something
    RAISE_PRECISION = auto()  # float32 data has to be computed on in float64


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
    kept_slack: float = _KEPT_SLACK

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


def _sides(objective: Objective, point: Point, direction: Array | None) -> Array | None:
    """Return the side of zero for each entry that is free to move, or that a step moves."""
    penalty, theta, xp = objective.penalty, point.theta, objective.backend.xp
    if penalty.smooth:
        return None
    direction = xp.zeros_like(theta) if direction is None else direction
    free, _, _ = penalty.active_set(theta, -direction)
    negative = xp.astype(xp.where(theta == 0, direction, theta) < 0, xp.float64)
    return xp.where(free, 1.0 - 2.0 * negative, 0.0)


def _narrow_columns(objective: Objective, stiff: Array | None) -> Array:
    """Return the columns that the penalty cannot hold: unpenalised ones, and stiff ones."""
    backend, xp, penalty = objective.backend, objective.backend.xp, objective.penalty
    if not penalty.any_free:
        return backend.arange(0, xp.int64) if stiff is None else stiff
    needed = penalty.unpenalised()
    if stiff is not None:
        needed = needed | (objective.widen(backend.full(stiff.shape[0], 1), stiff) > 0)
    return xp.nonzero(objective.coefficients(needed))[0]


def _full_columns(objective: Objective, sides: Array | None) -> Array | None:
    if sides is None:
        return None
    xp = objective.backend.xp
    chosen = xp.any(sides != 0, axis=0) | objective.penalty.unpenalised()
    return xp.nonzero(objective.coefficients(chosen))[0]


def _size(objective: Objective, columns: Array | None) -> int:
    n_scores, width = objective.shape
    return n_scores * (width if columns is None else columns.shape[0] + objective.intercept)


def _largest_stride(objective: Objective, size: int, known: Evidence) -> int:
    width = size // objective.shape[0]
    least_rows = max(_ROWS_PER_COLUMN * width, _FEWEST_ROWS if width > 1 else _FEWEST_FOR_INTERCEPT)
    return int(max(1, min(objective.source.layout.n_rows // least_rows, known.most_stride)))


def _precision(policy: HessianPolicy, known: Evidence) -> Precision:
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
    penalty, columns = objective.penalty, _narrow_columns(objective, policy.stiff_block_columns())
    size = _size(objective, columns)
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
    seconds += proof_seconds(objective, columns.shape[0], stride, _precision(policy, known))
    return Plan(False, stride, expected, steps, seconds, columns, linear, converting)


def _full_plans(
    policy: HessianPolicy, step: Step, columns: Array | None, wanted: float, known: Evidence
) -> list[Plan]:
    objective, size = policy.objective, _size(policy.objective, columns)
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
        attempt = proof_seconds(objective, n_columns, stride, _precision(policy, known))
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
    columns = _full_columns(objective, _sides(objective, point, step.direction))
    found = _kept_plans(policy, step, columns, wanted, known)
    found = found or _full_plans(policy, step, columns, wanted, known)
    if narrow := _narrow_plan(policy, point, wanted, known):
        found.append(narrow)
    return sorted(found, key=lambda plan: plan.seconds)


def progress_needed(plan: Plan, wanted: float) -> float:
    """Return the factor by which the true gap has to fall for a plan's bound to be as wanted."""
    return min(1.0, wanted / (plan.expected + TINY)) ** (2 if plan.linear else 1)


def _floor(objective: Objective, gap: float) -> float:
    tiny = TINY if objective.source.is_float64 else _TINY_IN_FLOAT32
    return max(_FLOOR_SHARE * min(gap, PROMISED_ABSOLUTE_GAP) / objective.shape[0], tiny)


def _with_violators(
    objective: Objective, point: Point, attempt: Attempt, violation: Array, *, full: bool
) -> Attempt | None:
    """Return an attempt whose block also holds the entries that spoilt the bound.

    In a full block, those are on the edge of entering. In a narrow one, they are too long for their
    penalty to hold the rounding errors.
    """
    xp, penalty = objective.backend.xp, objective.penalty
    spoil = violation > 0
    if not full:
        spoil = xp.square(violation) > _SPOILING * attempt.wanted * penalty.ridge
        if penalty.lasso is not None:
            spoil = spoil & (violation * point.value > _SPOILING * attempt.wanted * penalty.lasso)
    if attempt.columns is None or not xp.any(spoil):
        return None
    known = objective.widen(objective.backend.full(attempt.columns.shape[0], 1), attempt.columns)
    columns = xp.nonzero(objective.coefficients(xp.any(spoil, axis=0) | (known > 0)))[0]
    size = _size(objective, columns)
    if size**2 >= most_matrix_entries(objective) or (not full and size > _MOST_NARROW):
        return None
    held = (
        attempt.held
        if attempt.sides is None or not full
        else spoil
        if attempt.held is None
        else spoil | attempt.held
    )
    return replace(attempt, held=held, columns=columns)


def _next_attempt(
    objective: Objective, point: Point, attempt: Attempt, bound: Bound, *, full: bool
) -> Attempt | None:
    """Return an attempt with more of what the last one lacked, if that was not a better point."""
    if bound.obstacle is Obstacle.HESSIAN:
        if attempt.precision is Precision.FLOAT64 and attempt.stride > 1:
            return replace(attempt, stride=max(1, attempt.stride // _STRIDE_CUT**2))
        if attempt.precision < Precision.WHITENED:
            return replace(attempt, precision=Precision(attempt.precision + 1))
    floor = (_FLOOR_ROOM * bound.step_error) ** 2
    if bound.obstacle is not Obstacle.DISTANCE and 2 * attempt.floor < floor < _HIGHEST_FLOOR:
        return replace(attempt, floor=floor)
    if bound.violation is None or not (full or bound.obstacle is Obstacle.GRADIENT):
        return None
    return _with_violators(objective, point, attempt, bound.violation, full=full)


def _log_attempt(
    objective: Objective, kind: str, attempt: Attempt, bound: Bound, wanted: float
) -> None:
    _log.debug(
        "proof: %s block of %d, every %d rows, in %s: gap <= %.1e, for %.1e (%s)",
        kind,
        _size(objective, attempt.columns),
        attempt.stride,
        attempt.precision.name,
        bound.gap,
        wanted,
        "proven" if bound.gap <= wanted else bound.obstacle.name,
    )


def _try_lasting(objective: Objective, point: Point, attempt: Attempt, near: Hessian) -> Bound:
    """Bound the gap with a block that also has the columns which are likely to enter next."""
    xp, penalty = objective.backend.xp, objective.penalty
    assert attempt.columns is not None
    assert penalty.lasso is not None
    nearness = xp.where(attempt.sides != 0, inf, xp.abs(point.gradient) / (penalty.lasso + TINY))
    count = int(attempt.columns.shape[0] * (1 + _LIKELY_SHARE)) + _LIKELY_COLUMNS
    columns = xp.sort(xp.argsort(objective.coefficients(nearness)[0, :])[-count:])
    floor = max(attempt.floor, _LASTING_FLOOR * min(1.0, point.value))
    attempt = replace(attempt, columns=columns, floor=floor, lasting=True)
    bound = duality.bound_gap(objective, point, attempt, near)
    _log_attempt(objective, "lasting", attempt, bound, attempt.wanted)
    return bound


def _try(
    objective: Objective, point: Point, attempt: Attempt, near: Hessian | None, *, full: bool
) -> tuple[Bound, Attempt]:
    """Bound the gap, again with more rows, digits or entries while those are what is lacking."""
    for _ in range(_MOST_TRIES):
        bound = duality.bound_gap(objective, point, attempt, near)
        _log_attempt(objective, "full" if full else "narrow", attempt, bound, attempt.wanted)
        if bound.gap <= attempt.wanted:
            break
        if (following := _next_attempt(objective, point, attempt, bound, full=full)) is None:
            break
        attempt = following
    return bound, attempt


def judge(
    policy: HessianPolicy, point: Point, step: Step, wanted: float, known: Evidence, plan: Plan
) -> tuple[Verdict, Evidence]:
    """Try to prove a gap by a plan, and return what to do next and all that is now known."""
    objective, hessian = policy.objective, policy.hessian
    precision = max(
        _precision(policy, known), Precision.FLOAT32 if plan.full else Precision.FLOAT64
    )
    sides = _sides(objective, point, step.direction)
    held = None if plan.full or sides is None else sides == 0
    floor = _floor(objective, wanted)
    attempt = Attempt(plan.columns, plan.stride, precision, floor, wanted, sides, held)
    if plan.kept is not None:
        bound = duality.bound_gap_again(objective, point, plan.kept, wanted)
        _log_attempt(objective, "kept", plan.kept.attempt, bound, wanted)
    elif plan.full and known.lasting:
        bound = _try_lasting(objective, point, attempt, hessian)
    else:
        bound, attempt = _try(objective, point, attempt, hessian, full=plan.full)
    if bound.gap < known.gap_at(objective, point):
        known = replace(known, bound=bound, point=point)
    if bound.gap <= wanted:
        return Verdict.PROVEN, known
    if plan.kept is not None or (plan.full and known.lasting):
        # One more step is cheaper than another Hessian, if the bound is only a little too large.
        near = bound.gap <= _MISLED * wanted and bound.obstacle is Obstacle.DISTANCE
        slack = known.kept_slack * max(2.0, bound.gap / (plan.expected + TINY))
        retry = replace(known, kept=bound.kept, kept_slack=slack)
        lasting = plan.kept is not None
        return Verdict.GO_ON, retry if near else replace(
            known, kept=None, kept_slack=_KEPT_SLACK, lasting=lasting
        )
    known = replace(known, precision=attempt.precision if plan.full else known.precision)
    if bound.obstacle is not Obstacle.DISTANCE and not objective.source.is_float64:
        return Verdict.RAISE_PRECISION, known
    if attempt.stride > 1:
        return Verdict.GO_ON, replace(known, most_stride=attempt.stride / _STRIDE_CUT)
    miss = min(max(bound.gap / (plan.expected + TINY), 2.0), _MISLED**2)
    if bound.obstacle is Obstacle.GRADIENT and not plan.full:  # which no step would change
        return Verdict.GO_ON, replace(known, optimism=(inf, known.optimism[1]))
    narrow, full = known.optimism
    known = replace(known, optimism=(narrow, full * miss) if plan.full else (narrow * miss, full))
    return Verdict.REBUILD if miss > _MISLED else Verdict.GO_ON, known


def bound_without_model(objective: Objective, point: Point) -> float:
    """Bound the gap at a point that a solver left unproven, by one attempt on all rows."""
    sides = _sides(objective, point, None)
    held = None if sides is None else sides == 0
    budget, most = _SHORT_FIT * objective.pass_seconds(), most_matrix_entries(objective)
    for columns in (_full_columns(objective, sides), _narrow_columns(objective, None)):
        size = _size(objective, columns)
        n_columns = size // objective.shape[0] - objective.intercept
        if size**2 < most and proof_seconds(objective, n_columns, 1, Precision.FLOAT64) < budget:
            floor = _floor(objective, PROMISED_ABSOLUTE_GAP * point.value)
            attempt = Attempt(columns, 1, Precision.FLOAT64, floor, point.value, sides, held)
            return _try(objective, point, attempt, None, full=False)[0].gap
    return inf
