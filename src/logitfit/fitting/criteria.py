"""How far each kind of solver is to go."""

from collections.abc import Callable
from math import inf

from logitfit.fitting.problem import Problem
from logitfit.hessian.options import affords_exact_hessian
from logitfit.objective import Objective
from logitfit.solvers.result import PROMISED_ABSOLUTE_GAP, PROMISED_GAP, StoppingCriteria


def reporter(problem: Problem) -> Callable[[float, float], None] | None:
    """Return what tells the settings' `report` about F and the gap, in its terms."""
    report, n_rows = problem.settings.report, problem.training.source.layout.n_rows
    if report is None:
        return None
    return lambda value, gap: report(value / n_rows, gap / max(value, 1e-300))


def exact_criteria(problem: Problem, objective: Objective) -> StoppingCriteria:
    """Return the accuracy promise for this problem, tightened by `tol`."""
    settings, n_rows, tol = problem.settings, objective.source.layout.n_rows, problem.settings.tol
    polish = inf
    if problem.is_small:
        polish = 1e-16
    elif objective.penalty.any_free and affords_exact_hessian(objective):
        # Coefficients to within a millionth of their standard errors, or to float32's rounding.
        polish = min(1e-15, 1e-12 / n_rows) if problem.is_float64 else 1e-13
    return StoppingCriteria(
        relative=PROMISED_GAP if tol is None else min(PROMISED_GAP, max(tol, 1e-17)),
        absolute=PROMISED_ABSOLUTE_GAP if problem.is_float64 else inf,
        polish=polish,
        max_iter=settings.max_iter or StoppingCriteria().max_iter,
        report=reporter(problem),
    )


def first_order_criteria(problem: Problem, steps: int) -> StoppingCriteria:
    """Return the criteria of a solver for which `tol` may also loosen the promise."""
    tol = problem.settings.tol
    return StoppingCriteria(
        relative=PROMISED_GAP if tol is None else tol,
        absolute=PROMISED_ABSOLUTE_GAP if tol is None and problem.is_float64 else inf,
        max_iter=problem.settings.max_iter or steps,
        report=reporter(problem),
    )
