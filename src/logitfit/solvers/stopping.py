"""Tries for a proof of the gap by a plan. It returns a verdict, and changes nothing."""

import logging
from dataclasses import replace
from enum import Enum, auto
from math import inf

from logitfit.backends import TINY, Array
from logitfit.hessian.base import Hessian, Precision
from logitfit.hessian.options import most_matrix_entries, proof_seconds
from logitfit.hessian.policy import HessianPolicy
from logitfit.objective import Objective, Point
from logitfit.solvers import duality
from logitfit.solvers.duality import Attempt, Bound, Obstacle
from logitfit.solvers.line_search import Step
from logitfit.solvers.proof_plans import (
    KEPT_SLACK,
    Evidence,
    Plan,
    block_size,
    free_sides,
    full_columns,
    least_precision,
    narrow_columns,
)
from logitfit.solvers.result import PROMISED_ABSOLUTE_GAP

_log = logging.getLogger(__name__)

# Any floor on the curvature gives a valid bound. A row far above it counts in full, and the step's
# rounding error must be well below its root.
_FLOOR_SHARE = 0.1  # of the gap
_FLOOR_ROOM = 3.0  # its root over that error, if it has to be raised
_HIGHEST_FLOOR = 0.25  # which halves the curvature of every row, or more
_TINY_IN_FLOAT32 = 1e-30
_SPOILING = 0.25  # of the gap: what one entry's term may add to a narrow block's bound
_MOST_NARROW = 1000  # entries in such a block
# A block that is to last along a path has this share more columns than it needs, and this many.
_LIKELY_SHARE, _LIKELY_COLUMNS = 0.3, 10
_LASTING_FLOOR = 3e-3  # later points magnify the step's rounding, so its floor is high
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
    size = block_size(objective, columns)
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
        block_size(objective, attempt.columns),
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
        least_precision(policy, known), Precision.FLOAT32 if plan.full else Precision.FLOAT64
    )
    sides = free_sides(objective, point, step.direction)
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
            known, kept=None, kept_slack=KEPT_SLACK, lasting=lasting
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
    sides = free_sides(objective, point, None)
    held = None if sides is None else sides == 0
    budget, most = _SHORT_FIT * objective.pass_seconds(), most_matrix_entries(objective)
    for columns in (full_columns(objective, sides), narrow_columns(objective, None)):
        size = block_size(objective, columns)
        n_columns = size // objective.shape[0] - objective.intercept
        if size**2 < most and proof_seconds(objective, n_columns, 1, Precision.FLOAT64) < budget:
            floor = _floor(objective, PROMISED_ABSOLUTE_GAP * point.value)
            attempt = Attempt(columns, 1, Precision.FLOAT64, floor, point.value, sides, held)
            return _try(objective, point, attempt, None, full=False)[0].gap
    return inf
