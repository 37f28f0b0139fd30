"""Runs the first-order solvers, which cannot tell by themselves how far they have to go."""

from functools import cache

from logitfit.backends import Array
from logitfit.fitting import exact
from logitfit.fitting.problem import Problem
from logitfit.solvers import gradient_descent as gd
from logitfit.solvers.result import Result

_STEPS = 1000


def gradient_descent(problem: Problem, start: Array | None) -> Result:
    """Run batch gradient descent, from zero unless there is a start."""
    settings, objective = problem.settings, problem.objective
    goal = problem.first_order_goal(_STEPS)
    if start is None:
        start = objective.penalty.clip(objective.backend.full(objective.shape, 0))
    return gd.minimise(objective, start, goal, settings.learning_rate, cache(lambda: optimum(problem)))


def optimum(problem: Problem) -> Result:
    """Find F* with the exact solver, so that a gap is measured and not guessed."""
    reference = problem.for_exact_solver()
    return exact.solve(reference.objective, exact.goal_for(reference, reference.objective))
