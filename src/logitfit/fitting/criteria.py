"""How far each kind of solver is to go."""

from collections.abc import Callable
from math import inf

from logitfit.backends import TINY
from logitfit.fitting.problem import Problem
from logitfit.hessian.options import affords_exact_hessian
from logitfit.objective import Objective
from logitfit.solvers.result import PROMISED_ABSOLUTE_GAP, PROMISED_GAP, StoppingCriteria

# Predicted gaps, as shares of F, to which Newton steps go on where that is cheap.
_POLISH_SMALL = 1e-16  # float64's rounding of F
_POLISH_FLOAT64 = 1e-15  # a few such roundings
_POLISH_FLOAT32 = 1e-13  # a gap goes with the square of the gradient, which float32 has to 3e-7
# A gap g leaves coefficients within sqrt(2 g) standard errors: here, about a millionth. F is of the
# order of the number of rows.
_INFERENCE_GAP = 1e-12
_LEAST_TOL = 1e-17  # stands in for a smaller `tol`, or zero: it is already below F's rounding


def reporter(problem: Problem) -> Callable[[float, float], None] | None:
    """Return what tells the settings' `report` about F and the gap, in its terms."""
    report, n_rows = problem.settings.report, problem.training.source.layout.n_rows
    if report is None:
        return None
    return lambda value, gap: report(value / n_rows, gap / max(value, TINY))


def exact_criteria(problem: Problem, objective: Objective) -> StoppingCriteria:
    """Return the criteria of the accuracy guarantee for this problem, tightened by `tol`."""
    settings, n_rows, tol = problem.settings, objective.source.layout.n_rows, problem.settings.tol
    polish = inf
    if problem.is_small:
        polish = _POLISH_SMALL
    elif objective.penalty.any_free and affords_exact_hessian(objective):
        polish = (
            min(_POLISH_FLOAT64, _INFERENCE_GAP / n_rows) if problem.is_float64 else _POLISH_FLOAT32
        )
    return StoppingCriteria(
        relative=PROMISED_GAP if tol is None else min(PROMISED_GAP, max(tol, _LEAST_TOL)),
        absolute=PROMISED_ABSOLUTE_GAP if problem.is_float64 else inf,
        polish=polish,
        max_iter=settings.max_iter or StoppingCriteria().max_iter,
        report=reporter(problem),
    )


def first_order_criteria(problem: Problem, steps: int) -> StoppingCriteria:
    """Return when to stop a first-order solver, whose `tol` may also loosen the guarantee."""
    tol = problem.settings.tol
    return StoppingCriteria(
        relative=PROMISED_GAP if tol is None else tol,
        absolute=PROMISED_ABSOLUTE_GAP if tol is None and problem.is_float64 else inf,
        max_iter=problem.settings.max_iter or steps,
        report=reporter(problem),
    )
