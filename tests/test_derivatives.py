"""The hand-derived formulas, against numerical derivatives and closed forms."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.special import log_softmax

from logitfit import LogisticRegression
from logitfit.backends import NUMPY, to_numpy
from logitfit.fitting import Settings
from logitfit.fitting.firth import jeffreys_of
from logitfit.fitting.problem import Problem
from logitfit.hessian.base import Precision, Request
from logitfit.hessian.block_diagonal import BlockDiagonal
from logitfit.hessian.diagonal import Diagonal
from logitfit.hessian.information import exact_hessian
from logitfit.hessian.kronecker import Kronecker
from logitfit.losses import log_loss_for
from logitfit.penalties import Penalty
from tests.reference import make


def problem_for(place, classes, **settings):
    X, y = make(60, 4, classes)
    rng = np.random.default_rng(0)
    X[:, 1] = X[:, 1] * 1e-2 + 20  # far enough from zero to be shifted
    offset = rng.standard_normal((60, classes if classes > 2 else 1))
    with LogisticRegression()._training(place(X), y, rng.random(60), offset) as data:
        return Problem(data.weighted(None).training, Settings(**settings))


def differences(function, theta, step=1e-6):
    units = np.eye(theta.size).reshape(-1, *theta.shape) * step
    return np.array(
        [(function(theta + unit) - function(theta - unit)) / (2 * step) for unit in units]
    )


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("intercept", [True, False])
def test_gradient_and_hessian_match_differences(place, classes, intercept):
    objective = problem_for(place, classes, C=0.5, fit_intercept=intercept).objective
    theta = np.random.default_rng(1).standard_normal(objective.shape) * 0.1

    def gradient(theta):
        return to_numpy(objective.evaluate(objective.backend.asarray(theta)).gradient).ravel()

    numerical = differences(
        lambda theta: objective.evaluate(objective.backend.asarray(theta)).value, theta
    )
    np.testing.assert_allclose(gradient(theta), numerical, rtol=1e-6, atol=1e-6)

    hessian = exact_hessian(objective, objective.backend.asarray(theta))
    centring = np.eye(theta.shape[1])
    if intercept:
        centring[-1, :-1] = to_numpy(hessian.centre)
    centring = np.kron(np.eye(len(theta)), centring)
    ridge = np.diag(np.tile(to_numpy(objective.penalty.ridge), len(theta)))
    whole = centring.T @ to_numpy(hessian.of_data) @ centring + ridge
    np.testing.assert_allclose(whole, differences(gradient, theta), rtol=1e-6, atol=1e-5)


def test_firths_gradient_matches_differences(place):
    jeffreys = jeffreys_of(problem_for(place, 2, C=np.inf))
    objective = jeffreys.objective
    theta = np.random.default_rng(1).standard_normal((1, 5)) * 0.3
    numerical = differences(
        lambda theta: jeffreys.evaluate(objective.backend.asarray(theta)).value, theta
    )
    np.testing.assert_allclose(
        to_numpy(jeffreys.evaluate(objective.backend.asarray(theta)).gradient)[0],
        numerical,
        rtol=1e-6,
        atol=1e-6,
    )


@pytest.mark.parametrize("kind", [Diagonal, Kronecker, BlockDiagonal])
def test_partial_hessians_are_symmetric_and_definite_on_sums_of_zero(place, kind):
    objective = problem_for(place, 3).objective
    hessian = kind(Request(objective, objective.null(), 1.0, Precision.FLOAT64))
    hessian.set_penalty(objective.penalty)
    inverse = to_numpy(
        hessian.solve(objective.backend.asarray(np.eye(15).reshape(15, 3, 5)))
    ).reshape(15, 15)
    np.testing.assert_allclose(inverse, inverse.T, atol=1e-12)
    assert np.sum(np.linalg.eigvalsh(inverse) > 1e-9) == 10


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("size", [30.0, 3000.0, 1e20])
def test_extreme_margins(place, dtype, classes, size):
    loss = log_loss_for(place.backend, classes)
    margins = np.zeros((loss.n_scores, 2), dtype)
    margins[-1] = size  # the last class is all but certain; it is right in the first row only
    tiny = (classes - 1) * np.exp(-size)
    with place.backend.session():
        losses, residuals = map(
            to_numpy, loss.loss_and_residual(place(margins), place([classes - 1, 0]))
        )
        curvature = to_numpy(loss.curvature(place(margins)))
        logs = to_numpy(loss.log_probabilities(place(margins)))
    np.testing.assert_allclose(losses, [[tiny, size]], rtol=1e-5)
    np.testing.assert_allclose(residuals[-1], [-tiny, 1], rtol=1e-5)
    np.testing.assert_allclose(curvature[-1], tiny, rtol=1e-5)
    np.testing.assert_allclose(logs[0], -size, rtol=1e-6)


@given(
    arrays(float, (3, 5), elements=st.floats(-500, 500)), arrays(int, 5, elements=st.integers(0, 2))
)
def test_softmax_loss_is_minus_the_log_probability(margins, labels):
    losses, residuals = log_loss_for(NUMPY, 3).loss_and_residual(margins, labels)
    logs = log_softmax(margins, axis=0)
    np.testing.assert_allclose(losses[0], -logs[labels, range(5)], rtol=1e-12, atol=1e-14)
    np.testing.assert_allclose(residuals, np.exp(logs) - np.eye(3)[labels].T, atol=1e-12)


@given(st.floats(-5, 5), st.floats(0, 3), st.floats(0.1, 2), st.floats(-2, 1))
def test_prox_minimises_its_definition(value, lasso, step, lower):
    bounds = np.array([lower]), np.array([lower + 2])
    (found,) = Penalty(NUMPY, np.zeros(1), np.array([lasso]), bounds).prox(np.array([value]), step)
    grid = np.append(np.linspace(lower, lower + 2, 2001), found)
    costs = (grid - value) ** 2 / (2 * step) + lasso * abs(grid)
    assert lower <= found <= lower + 2
    assert costs[-1] <= costs.min() + 1e-12


@given(
    st.lists(st.floats(-3, 3), min_size=3, max_size=6),
    st.sampled_from([0, 0.2, 5]),
    st.sampled_from([0, 1.0]),
)
def test_best_shift_minimises_the_penalty(values, ridge, lasso):
    theta, penalty = np.array(values)[:, None], Penalty(NUMPY, np.array([ridge]), np.array([lasso]))
    least = min(penalty.value(theta - shift) for shift in np.linspace(-3, 3, 301))
    assert penalty.value(theta - penalty.best_shift(theta)) <= least + 1e-12
