"""Firth's fit, and the profile of its penalised likelihood."""

from dataclasses import replace
from math import copysign, inf, log, sqrt

import numpy as np

from logitfit.backends import Array
from logitfit.fitting import exact
from logitfit.fitting.criteria import reporter
from logitfit.fitting.problem import Problem
from logitfit.fitting.settings import Fit
from logitfit.hessian.information import inverse_of
from logitfit.hessian.jeffreys import FirthPoint, Jeffreys
from logitfit.solvers import firth
from logitfit.solvers.result import Stop, StoppingCriteria, first_point

_GAP = 1e-14  # of the penalised log likelihood: about 1e-7 standard errors
_PROFILE_GAP = 1e-10  # leaves a likelihood-ratio statistic within twice this
_STEPS = 500  # only ends an iteration that fails to converge
# Newton's method squares this error in the signed root, with the one step that still follows.
_ROOT_TOLERANCE = 1e-4
_MOST_GROWTH = 3  # a limit's search bisects as if it lay within this many times the last distance
_ERRORS_PER_STAGE, _MOST_EXTRA_STAGES = 4, 3  # on the way to zero, in standard errors. By trial.
# With this many rows a parameter the ordinary fit is close, and its steps cost a tenth as much.
_MANY_ROWS = 100
_ORDINARY_START = StoppingCriteria(relative=1.0, absolute=1e-3, max_iter=12, rough=True)
# That start is dropped if its scaled Hessian has an eigenvalue of about this or less, as separated
# classes or collinear columns give it. By trial.
_NEARLY_SINGULAR = 1e-10


class ProfileError(ArithmeticError):
    """The profile could not be followed."""


def jeffreys_of(problem: Problem) -> Jeffreys:
    """Return Firth's objective. Its determinant needs float64."""
    objective = problem.objective
    return Jeffreys(
        replace(objective, source=objective.source.in_float64()),
        problem.training.weight_unit,
    )


def penalised_log_likelihood(problem: Problem, value: float) -> float:
    """Turn the objective's value into log L + log det(information) / 2, in the user's units."""
    unit, width = problem.training.weight_unit, problem.objective.shape[1]
    return (
        -unit * value + 0.5 * width * log(unit) + float(np.sum(np.log(problem.coordinates.scale)))
    )


def _start(problem: Problem, jeffreys: Jeffreys) -> FirthPoint:
    objective, point = jeffreys.objective, None
    if objective.source.layout.n_rows > _MANY_ROWS * objective.shape[1] and not problem.is_small:
        ordinary = exact.solve(objective, _ORDINARY_START)
        point = jeffreys.evaluate(ordinary.point.theta) if ordinary.stop is Stop.CONVERGED else None
    if point is None or point.hessian.is_ill_conditioned(_NEARLY_SINGULAR):
        point = jeffreys.evaluate(first_point(objective, objective.null()).theta)
        if point is None:
            raise OverflowError
        inverse_of(objective, point.hessian.of_data)  # refuses collinear columns
    return point


def fit(problem: Problem) -> Fit:
    """Maximise the penalised likelihood."""
    jeffreys, settings, unit = jeffreys_of(problem), problem.settings, problem.training.weight_unit
    criteria = StoppingCriteria(
        absolute=_GAP / unit, max_iter=settings.max_iter or _STEPS, report=reporter(problem)
    )
    outcome = firth.minimise(jeffreys, _start(problem, jeffreys), criteria)
    result = outcome.result
    if result.stop is Stop.CONVERGED:
        result.point = replace(outcome.point, theta=outcome.point.theta + outcome.step.direction)
    result.values = [-penalised_log_likelihood(problem, value) / unit for value in result.values]
    return problem.fit_of(result)


class Profile:
    """The least of Firth's objective, as one linear function of the parameters is moved."""

    def __init__(self, jeffreys: Jeffreys, best: FirthPoint, held: Array) -> None:
        self.jeffreys, self.best, self.held = jeffreys, best, held
        self.estimate = self.dot(best.theta)
        self.error = sqrt(self.dot(self._across(best)) / jeffreys.unit)

    def dot(self, vector: Array) -> float:
        """Apply the function that is held."""
        backend = self.jeffreys.objective.backend
        return backend.read(backend.dot(self.held, vector))[0]

    def _across(self, point: FirthPoint) -> Array:
        return point.hessian.solve(self.held[None, ...])[0, ...]

    def _move(self, point: FirthPoint, to: float) -> tuple[FirthPoint, float, float]:
        """Return the best point at a value, twice the log likelihood lost, and its slope."""
        jeffreys = self.jeffreys
        backend = self.jeffreys.objective.backend
        across = self._across(point)
        start = jeffreys.evaluate(
            point.theta + (to - self.dot(point.theta)) / self.dot(across) * across, point
        )
        if start is None:
            raise ProfileError
        criteria = StoppingCriteria(absolute=_PROFILE_GAP / jeffreys.unit, max_iter=_STEPS)
        outcome = firth.minimise(jeffreys, start, criteria, self.held)
        if outcome.result.stop is not Stop.CONVERGED:
            raise ProfileError
        point, across = outcome.point, self._across(outcome.point)
        slope = backend.read(backend.dot(point.gradient, across))[0] / self.dot(across)
        lost = max(point.value - outcome.step.predicted - self.best.value, 0.0)
        return point, 2 * jeffreys.unit * lost, 2 * jeffreys.unit * slope

    def statistic(self) -> float:
        """Return the likelihood-ratio statistic against a value of zero."""
        # A far value is approached in stages, so that each solve starts near its answer.
        extra = int(abs(self.estimate) / self.error / _ERRORS_PER_STAGE)
        stages, point, lost = 1 + min(_MOST_EXTRA_STAGES, extra), self.best, 0.0
        for stage in reversed(range(stages)):
            point, lost, _ = self._move(point, self.estimate * stage / stages)
        return lost

    def limit(self, z: float) -> float:
        """Return the value at which the signed root of the statistic is z.

        That root is nearly linear in the value, so Newton's method finds it in a few solves.
        """
        side = copysign(1, z)
        point, inside, outside, distance = self.best, 0.0, inf, abs(z) * self.error
        for _ in range(_STEPS):
            point, lost, slope = self._move(point, self.estimate + side * distance)
            root, slope = sqrt(lost), slope * side
            inside, outside = (distance, outside) if root < abs(z) else (inside, distance)
            following = distance + 2 * root * (abs(z) - root) / slope if slope > 0 else inf
            if abs(root - abs(z)) < _ROOT_TOLERANCE and slope > 0:
                return float(self.estimate + side * following)
            distance = (
                following
                if inside < following < min(outside, 2 * distance)
                else (inside + min(outside, _MOST_GROWTH * distance)) / 2
            )
        raise ProfileError
