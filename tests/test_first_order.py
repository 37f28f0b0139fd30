"""Gradient descent, mini-batches and online updates."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import SGDClassifier
from sklearn.metrics import log_loss

from logitfit import LogisticRegression
from tests.reference import Truth, assert_keeps_promise, make, make_sparse


def by_hand(X, y, weights, rate, steps, penalty):
    (ridge, lasso), w, b = np.divide(penalty, weights.sum()), np.zeros(X.shape[1]), 0.0
    for _ in range(steps):
        residuals = weights * (expit(X @ w + b) - y) / weights.sum()
        w, b = w - rate * (residuals @ X + ridge * w), b - rate * residuals.sum()
        w = np.sign(w) * np.maximum(abs(w) - rate * lasso, 0)
    return w, b


@pytest.mark.parametrize(
    ("parameters", "penalty"),
    [({"penalty": None}, (0, 0)), ({"C": 0.1}, (10, 0)), ({"C": 0.1, "penalty": "l1"}, (0, 10))],
)
@pytest.mark.parametrize(
    "solver", [{"solver": "gd"}, {"solver": "sgd", "batch_size": 100}], ids=str
)
def test_a_numeric_rate_gives_the_textbook_steps(place, solver, parameters, penalty):
    X, y = make(100, 4)
    X[:, 3] = 2 + 1e-4 * X[:, 3]  # computed on in a shifted frame, which must not show
    weights = np.random.default_rng(0).random(100) * 5
    model = LogisticRegression(learning_rate=0.3, max_iter=25, tol=0, **solver, **parameters)
    model.fit(place(X), y, weights)
    w, b = by_hand(X, y, weights, 0.3, 25, penalty)
    np.testing.assert_allclose([*model.coef_[0], *model.intercept_], [*w, b], atol=1e-12)
    assert model.n_iter_[0] == len(model.loss_curve_) == 25
    assert not model.converged_


def test_standardized_steps_are_taken_on_the_training_columns_standardized():
    X, y = make(100, 3)
    X = X * [1, 100, 0.01] + [0, 500, 70]
    model = LogisticRegression(
        solver="gd", learning_rate=0.5, max_iter=10, tol=0, standardize=True
    ).fit(X, y)
    w, b = by_hand((X - X.mean(0)) / X.std(0), y, np.ones(100), 0.5, 10, (1, 0))
    new = X[:5] * 1.01
    np.testing.assert_allclose(
        model.decision_function(new), (new - X.mean(0)) / X.std(0) @ w + b, rtol=1e-8
    )


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_the_automatic_rate_descends_and_stops_at_the_optimum(place, classes, l1_ratio):
    X, y = make(300, 4, classes, strength=1)
    model = LogisticRegression(solver="gd", l1_ratio=l1_ratio, C=0.1).fit(place(X), y)
    assert_keeps_promise(model, X, y)
    assert (np.diff(model.loss_curve_) < 0).all()
    assert model.n_iter_[0] < 1000


def test_small_steps_are_not_taken_for_convergence():
    X, y = make(300, 2)
    with pytest.warns(ConvergenceWarning, match="did not converge"):
        assert not LogisticRegression(solver="gd").fit(X * [1, 1e5], y).converged_


def test_tol_can_loosen_gradient_descent():
    X, y = make(300, 4)
    model = LogisticRegression(solver="gd", tol=1e-2).fit(X, y)
    truth = Truth(model, X, y)
    assert 1e-4 < truth.value() / truth.least() - 1 <= 1e-2


@pytest.mark.parametrize(
    ("solver", "rate"), [("gd", 15.0), ("gd", 1e3), ("gd", 1e200), ("sgd", 1e3), ("sgd", 1e200)]
)
def test_divergence_is_named(solver, rate):
    with pytest.warns(ConvergenceWarning, match="diverged.*learning_rate"):
        model = LogisticRegression(solver=solver, learning_rate=rate, random_state=0).fit(
            *make(300, 4, strength=1)
        )
    assert np.isfinite(model.coef_).all()


def unscaled(n, p, classes=2, rho=0.5):
    X, y = make(n, p, classes, rho=rho)
    return (X + np.linspace(-20, 20, p)) * np.logspace(-1, 3, p), y


@pytest.mark.parametrize(
    ("n", "classes", "rho"), [(2000, 2, 0.5), (100_000, 2, 0.9), (20_000, 4, 0)]
)
def test_one_epoch_beats_sgdclassifier_on_scaled_columns(n, classes, rho):
    X, y = unscaled(n + 20_000, 20, classes, rho)
    scaled = (X - X[:n].mean(0)) / X[:n].std(0)
    peer = SGDClassifier("log_loss", random_state=0).partial_fit(scaled[:n], y[:n], range(classes))
    epoch = LogisticRegression(solver="sgd", max_iter=1, random_state=0).fit(X[:n], y[:n])
    online = LogisticRegression(random_state=0)
    for rows in np.array_split(np.arange(n), 20):
        online.partial_fit(X[rows], y[rows], classes=range(classes))
    theirs = log_loss(y[n:], peer.predict_proba(scaled[n:]))
    assert log_loss(y[n:], epoch.predict_proba(X[n:])) < theirs
    assert log_loss(y[n:], online.predict_proba(X[n:])) < theirs


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    "parameters", [{}, {"l1_ratio": 1, "C": 0.01}, {"bounds": (0, None)}], ids=str
)
def test_sgd_comes_near_the_optimum(place, classes, parameters):
    X, y = unscaled(3000, 5, classes)
    order = np.argsort(y)
    model = LogisticRegression(solver="sgd", max_iter=3, random_state=0, **parameters).fit(
        place(X[order]), y[order]
    )
    truth = Truth(model, X, y)
    assert truth.value() < 1.01 * truth.least()


def test_sgd_on_sparse_counts_stops_at_tol():
    X, y = make_sparse(4000, 300, 8)
    model = LogisticRegression(solver="sgd", tol=0.01, max_iter=100, random_state=0).fit(X, y)
    truth = Truth(model, X, y)
    assert model.converged_
    assert truth.value() <= 1.01 * truth.least()


def test_partial_fit_takes_single_rows_and_goes_on_from_a_fit():
    X, y = unscaled(3000, 3)
    exact = LogisticRegression().fit(X[:2000], y[:2000])
    best, online = log_loss(y, exact.predict_proba(X)), LogisticRegression()
    for i in range(1000):
        online.partial_fit(X[i : i + 1], y[i : i + 1], classes=[0, 1])
    assert log_loss(y, online.predict_proba(X)) < 1.1 * best
    assert log_loss(y, exact.partial_fit(X[2000:2020], y[2000:2020]).predict_proba(X)) < 1.01 * best


def test_partial_fit_refuses_what_it_cannot_do_and_keeps_the_model():
    X, y = make(50, 2)
    with pytest.raises(ValueError, match="classes must be passed"):
        LogisticRegression().partial_fit(X, y)
    with pytest.raises(ValueError, match="balanced"):
        LogisticRegression(class_weight="balanced").partial_fit(X, y, [0, 1])
    model = LogisticRegression().partial_fit(X, y, [0, 1])
    before = model.coef_.copy()
    for arguments, message in [
        ((X, y + 1), r"labels \[2\]"),
        ((X, y, [0, 2]), "not the same"),
        ((X * np.nan, y), "NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.partial_fit(*arguments)
    np.testing.assert_array_equal(model.coef_, before)


@pytest.mark.parametrize(
    "parameters", [{"l1_ratio": 1, "C": 0.003}, {"bounds": (0, None)}], ids=str
)
def test_exact_zeros_do_not_upset_the_intercept_of_uncentred_columns(parameters):
    X, y = make(6000, 10, strength=0.7)
    model = LogisticRegression(solver="sgd", random_state=0, **parameters).fit(X + 500, y)
    truth = Truth(model, X + 500, y)
    assert truth.value() < 1.01 * truth.least()


def test_a_few_late_rows_do_not_spoil_a_fit_with_a_drifting_column():
    X, y = make(100_000, 2)
    X[:, 1] = np.arange(100_000)
    model = LogisticRegression(random_state=0).fit(X, y)
    before = log_loss(y, model.predict_proba(X))
    assert log_loss(y, model.partial_fit(X[-50:], y[-50:]).predict_proba(X)) < 1.01 * before
