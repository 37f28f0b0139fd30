"""Columns that vary together, as embeddings do."""

import numpy as np
import pytest
from scipy import linalg

from benchmarks.datasets import embeddings
from logitfit import LogisticRegression, regularization_path
from logitfit.backends import NUMPY, to_numpy
from logitfit.data import Block, Dense, MemorySource
from logitfit.data.columns import choose_transform, effective_rank
from logitfit.fitting import Settings
from logitfit.fitting.problem import Problem
from logitfit.hessian.base import Precision, Request
from logitfit.hessian.low_rank import LowRank
from tests.reference import Truth, assert_keeps_promise, make


@pytest.fixture
def no_whole_hessian(monkeypatch):
    monkeypatch.setattr("logitfit.hessian.options.most_matrix_entries", lambda objective: 0)


def source_of(X):
    return MemorySource([Block(Dense(NUMPY, X, X.dtype), np.zeros(len(X), int))])


@pytest.mark.parametrize("rank", [5, 40, 300])
def test_the_effective_rank_of_a_subspace(rank):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((500, rank)) @ np.linalg.qr(rng.standard_normal((900, rank)))[0].T
    X = X * rng.uniform(1, 100, 900) + 7
    assert effective_rank(source_of(X), NUMPY, X.mean(axis=0)) == pytest.approx(rank, rel=0.25)


def test_the_model_is_near_the_hessian_and_its_probes_have_the_inverse_as_covariance(place):
    X, y = embeddings(700, 200, 2)
    X = X.astype(float)
    with LogisticRegression()._training(place(X), y, None, None) as data:
        objective = Problem(data.training, Settings()).objective
    model = LowRank(Request(objective, objective.backend.full((1, 201), 0), 1.0, Precision.FLOAT64))
    model.set_penalty(objective.penalty)
    inverse = to_numpy(model.solve(objective.backend.asarray(np.eye(201)[:, None, :])))[:, 0]
    rows = np.column_stack([X, np.ones(700)])
    hessian = rows.T @ rows / 4 + np.diag([1] * 200 + [0])
    spectrum = linalg.eigvalsh(hessian, np.linalg.inv(inverse))
    assert np.linalg.cond(np.corrcoef(X.T)) > 1000
    assert spectrum.max() / spectrum.min() < 30
    probes = to_numpy(model.probes(5000))
    ratios = linalg.eigvalsh(probes.T @ probes / 5000, inverse)
    assert 0.55 < ratios.min() < ratios.max() < 1.55  # (1 -+ sqrt(201 / 5000))^2, and some room


@pytest.mark.usefixtures("no_whole_hessian")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("classes", "parameters"),
    [(2, {}), (2, {"fit_intercept": False}), (3, {"standardize": True, "C": 0.01})],
    ids=str,
)
def test_embeddings_reach_the_optimum(place, classes, parameters, dtype):
    X, y = embeddings(1500, 200, classes)
    X, weights = X.astype(dtype), np.linspace(0, 2, 1500)
    X[:, 3], X[:, 4], X[0, 5] = X[:, 3] + 30, 0, 1e4
    model = LogisticRegression(**parameters).fit(place(X), y, weights)
    assert_keeps_promise(model, X, y, weights)


@pytest.mark.usefixtures("no_whole_hessian")
def test_the_shared_directions_save_half_the_passes(monkeypatch):
    X, y = embeddings(2000, 400, 4)
    batches = [(X[:700], y[:700]), (X[700:], y[700:])]
    passes = LogisticRegression().fit(X, y).n_passes_
    assert LogisticRegression().fit_batches(batches).converged_
    monkeypatch.setattr("logitfit.fitting.problem.is_concentrated", lambda *_: False)
    assert passes < 0.6 * LogisticRegression().fit(X, y).n_passes_


def test_dead_columns_are_left_alone_unless_the_penalty_is_weak():
    # Trained encoders have outputs of about 1e-33, and others that hardly vary.
    X, y = make(3000, 8)
    X[:, 0], X[:, 1] = 1e-33 * X[:, 0], 1e-9 * X[:, 1] - 1e-7
    X = X.astype(np.float32)
    transform = choose_transform(source_of(X), NUMPY, negligible=1 / 3000)
    assert (transform.shift, transform.scale) == (None, None)
    assert_keeps_promise(LogisticRegression().fit(X, y), X, y)
    free = LogisticRegression(C=np.inf).fit(X, y)
    path = regularization_path(X, y, Cs=[1, 1e80], l1_ratio=0)
    assert Truth(free, X, y).value() < 0.99 * 3000 * LogisticRegression().fit(X, y).loss_curve_[-1]
    np.testing.assert_allclose(path.coefs[1], free.coef_, rtol=0.01, atol=0.01)
