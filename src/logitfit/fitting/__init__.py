"""Chooses a solver for a training set, and runs it."""

from collections.abc import Callable
from dataclasses import replace

from logitfit.backends import Array
from logitfit.data.training import TrainingSet
from logitfit.fitting import exact, first_order
from logitfit.fitting.criteria import exact_criteria
from logitfit.fitting.problem import Problem
from logitfit.fitting.settings import Fit, Model, Settings
from logitfit.solvers.result import Result, Stop

__all__ = ["SOLVERS", "Fit", "Model", "Settings", "Stop", "describe", "fit"]


def _exact(problem: Problem, start: Array | None) -> Result:
    return exact.solve(problem.objective, exact_criteria(problem, problem.objective), start)


SOLVERS: dict[str, Callable[[Problem, Array | None], Result]] = {
    "auto": _exact,
    "gd": first_order.gradient_descent,
    "sgd": first_order.stochastic_descent,
}


def fit(training: TrainingSet, settings: Settings, start: Model | None = None) -> Fit:
    """Minimise the objective, from an earlier model if one is given."""
    problem = Problem(training, settings, largest_C=settings.C)
    theta = None if start is None else problem.parameters(start)
    return problem.fit_of(problem.with_bound(SOLVERS[settings.solver](problem, theta)))


def describe(training: TrainingSet, settings: Settings, model: Model, stop: Stop) -> Fit:
    """Return a model that was found in some other way as a fit of one step."""
    problem = Problem(training, settings)
    point = problem.objective.evaluate(problem.parameters(model))
    result = problem.with_bound(Result(point, Stop.MAX_ITER, [point.value]))
    return problem.fit_of(replace(result, stop=stop))
