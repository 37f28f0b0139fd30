"""Runs the first-order solvers, which cannot tell by themselves how far they have to go."""

from dataclasses import dataclass, replace
from functools import cache
from math import inf, isfinite

from logitfit.backends import Array
from logitfit.data.training import TrainingSet
from logitfit.fitting import exact
from logitfit.fitting.criteria import exact_criteria, first_order_criteria
from logitfit.fitting.problem import Problem
from logitfit.fitting.settings import Fit, Model, Moments, Settings
from logitfit.solvers import gradient_descent as gd
from logitfit.solvers import stochastic
from logitfit.solvers.duality import Bound
from logitfit.solvers.line_search import rounding_of
from logitfit.solvers.result import PROMISED_GAP, Result, Stop, first_point

_STEPS, _EPOCHS = 1000, 10  # what `max_iter` defaults to, for "gd" and for "sgd"
_REFERENCE_TIGHTENING = 100  # so that the error in F* is a hundredth of the gap that is measured
# By default, a batch is sized for about this many steps in an epoch, within these rows. By trial.
_STEPS_PER_EPOCH, _SMALL_BATCH, _LARGE_BATCH = 100, 64, 256
_DIVERGED_RATIO = 1.1  # of the last F to the first; less may be the batches' noise. By trial.


def _optimum(problem: Problem) -> Result:
    """Find F* with the exact solver, so that a gap is measured and not guessed."""
    tol = min(problem.settings.tol or PROMISED_GAP, PROMISED_GAP) / _REFERENCE_TIGHTENING
    settings = replace(problem.settings, solver="auto", tol=tol, max_iter=None, report=None)
    reference = Problem(problem.training, settings)
    return exact.solve(reference.objective, exact_criteria(reference, reference.objective))


def _zero(problem: Problem) -> Array:
    objective = problem.objective
    return objective.penalty.clip(objective.backend.full(objective.shape, 0))


def gradient_descent(problem: Problem, start: Array | None) -> Result:
    """Run batch gradient descent, from zero unless there is a start."""
    start, criteria = (
        _zero(problem) if start is None else start,
        first_order_criteria(problem, _STEPS),
    )
    optimum = cache(lambda: _optimum(problem))
    return gd.minimise(problem.objective, start, criteria, problem.settings.learning_rate, optimum)


def _epoch(problem: Problem, state: stochastic.State, total_weight: float, seed: int) -> Result:
    """Step through every row once, and evaluate the answer on all of them."""
    objective = problem.objective
    settings = problem.settings
    layout = problem.objective.source.layout
    # A batch should have at least as many entries as a step has parameters to update.
    least = layout.n_rows * layout.n_columns // max(layout.entries, 1)
    usual = min(_LARGE_BATCH, layout.n_rows // _STEPS_PER_EPOCH)
    size = settings.batch_size or max(usual, _SMALL_BATCH, least)
    moments, asarray = problem.coordinates.moments, objective.backend.asarray
    mean, variance = asarray(moments.mean - problem.coordinates.shift), asarray(moments.variance)
    descent = stochastic.Descent(objective, total_weight, settings.learning_rate, (mean, variance))
    before = state.average
    for batch in stochastic.batches(objective, size, seed):
        descent.step(state, batch)
    theta, xp = state.average, objective.backend.xp
    if not objective.penalty.smooth:  # an average has no exact zeros
        theta = descent.moved_to(
            theta, objective.penalty.clip(xp.where(state.theta == 0, 0.0, theta))
        )
    point = objective.evaluate(theta)
    if isfinite(point.value + point.slope):
        return Result(point, Stop.MAX_ITER, [point.value])
    point = first_point(objective, before)  # raises if the data is to blame
    return Result(point, Stop.DIVERGED, [point.value])


def stochastic_descent(problem: Problem, start: Array | None) -> Result:
    """Run `max_iter` epochs, or with a `tol`, until the gap is that small."""
    criteria, n_rows = (
        first_order_criteria(problem, _EPOCHS),
        problem.objective.source.layout.n_rows,
    )
    start = _zero(problem) if start is None else start
    state, values, optimum = stochastic.State(start, start, 0), [], cache(lambda: _optimum(problem))
    first_value = (
        None
        if problem.settings.learning_rate is None
        else first_point(problem.objective, start).value
    )
    for epoch in range(criteria.max_iter):
        result = _epoch(problem, state, n_rows, problem.settings.seed + epoch)
        values += result.values
        gain = abs(values[-2] - values[-1]) if epoch else values[-1]
        if criteria.report:
            criteria.report(values[-1], gain)
        if result.stop is Stop.DIVERGED:
            break
        if (
            problem.settings.tol
            and gain <= criteria.gap(values[-1])
            and (gap := gd.gap_beside(values[-1], optimum())) <= criteria.gap(values[-1])
        ):
            bound = Bound(
                gap + rounding_of(problem.objective, values[-1])
                if optimum().bound.gap < inf
                else inf
            )
            return replace(result, stop=Stop.CONVERGED, values=values, bound=bound)
    diverged = first_value is not None and values[-1] > _DIVERGED_RATIO * first_value
    return replace(result, stop=Stop.DIVERGED if diverged else result.stop, values=values)


@dataclass(frozen=True)
class Online:
    """What `update` carries from one call to the next, in the user's units."""

    iterate: Model
    steps: int
    weight: float  # of all rows so far
    moments: Moments | None


def after_fit(fit: Fit, training: TrainingSet) -> Online:
    """Return the state in which `update` gives a fitted model the weight of its rows."""
    n_rows = training.source.layout.n_rows
    return Online(fit.model, n_rows // _SMALL_BATCH, n_rows * training.weight_unit, fit.moments)


def update(
    training: TrainingSet, settings: Settings, model: Model | None, earlier: Online | None
) -> tuple[Fit, Online]:
    """Take one epoch on new rows. The penalty is weighed against all rows so far."""
    problem = Problem(
        training, replace(settings, solver="sgd"), earlier.moments if earlier else None
    )
    average = _zero(problem) if model is None else problem.parameters(model)
    state = stochastic.State(average, average, 0)
    weight = training.source.layout.n_rows * training.weight_unit
    if earlier is not None:
        state.theta = problem.parameters(earlier.iterate)
        state.steps = earlier.steps
        weight = weight + earlier.weight
    result = _epoch(problem, state, weight / training.weight_unit, settings.seed + state.steps)
    iterate = result.point.theta if result.stop is Stop.DIVERGED else state.theta
    # The batch carries only its share of the penalty.
    (penalty,) = problem.backend.read(problem.objective.penalty.value(result.point.theta))
    share = training.source.layout.n_rows * training.weight_unit / weight
    result.values = [result.point.value - (1 - share) * penalty]
    return problem.fit_of(result), Online(
        problem.model(iterate), state.steps, weight, problem.coordinates.moments
    )
