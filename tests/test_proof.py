"""`gap_` is never below the true gap, and stiff columns are neither wrong nor slow."""

import warnings

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.special import rel_entr, softmax
from sklearn.exceptions import ConvergenceWarning

from benchmarks.workloads import objective
from logitfit import (
    FirthLogisticRegression,
    LogisticRegression,
    LogisticRegressionCV,
    regularization_path,
)
from logitfit.backends import NUMPY
from logitfit.losses import log_loss_for
from logitfit.solvers.duality import gap_by_move
from tests.hostile import SharpTruth, events, hostile_fit, orthogonal, survey
from tests.reference import make, make_sparse

LASSO = {"l1_ratio": 1}
PENALTIES = [{}, LASSO | {"C": 0.1}, {"l1_ratio": 0.5}, {"bounds": (0, None)}, {"C": np.inf}]


def quietly(model, *data):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        return model.fit(*data)


def assert_bounds_the_gap(model, X, y, weights=None):
    assert model.gap_ <= 1e-6 or not model.converged_
    if model.gap_ < np.inf:
        with np.errstate(all="ignore"):
            assert SharpTruth(model, X, y, weights).relative_gap() <= model.gap_


@settings(max_examples=40)
@given(st.integers(0, 500))
@example(2954)  # terms of 1e9 cancel in the intercept
def test_the_gap_is_bounded_on_hostile_tables(seed):
    X, y, weights, given, parameters = hostile_fit(seed)
    model = quietly(LogisticRegression(**parameters), given, y, weights)
    assert_bounds_the_gap(model, X, y, weights)
    # Without an intercept, nearly equal timestamps cannot be centred, and a softmax lasso may warn.
    uncentred = len(model.coef_) > 1 and model.l1_ratio and not model.fit_intercept
    assert model.converged_ or "max_iter" in parameters or np.isinf(model.C) or uncentred


@pytest.mark.parametrize("parameters", PENALTIES, ids=str)
@pytest.mark.parametrize("classes", [2, 3])
def test_a_fit_that_is_cut_short_has_a_bound_that_is_close(place, classes, parameters):
    X, y = make(3000, 8, classes, strength=0.7)
    model = quietly(LogisticRegression(max_iter=2, tol=1e-12, **parameters), place(X), y)
    true = SharpTruth(model, X, y).relative_gap()
    assert not model.converged_
    assert true <= model.gap_ < 10 * true


@pytest.mark.parametrize("parameters", PENALTIES[:4], ids=str)
@pytest.mark.parametrize("classes", [2, 3])
def test_a_partial_hessian_has_a_proof_too(place, monkeypatch, classes, parameters):
    for module in ("hessian.options", "solvers.proof_plans", "solvers.stopping"):
        monkeypatch.setattr(f"logitfit.{module}.most_matrix_entries", lambda objective: 100)
    X, y = make(1500, 60, classes)
    model = LogisticRegression(**parameters).fit(place(X), y)
    assert model.converged_
    assert_bounds_the_gap(model, X, y)


@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
def test_each_point_of_a_path_has_a_bound(l1_ratio):
    X, y = make(200, 700)
    path = regularization_path(X, y, Cs=np.geomspace(0.03, 0.1, 25), l1_ratio=l1_ratio)
    assert (path.gaps <= 1e-6).all()
    model = LogisticRegression(l1_ratio=l1_ratio)
    model.classes_, model.converged_ = path.classes, True
    for i in (3, 14, 24):
        model.C, model.gap_ = path.Cs[i], path.gaps[i]
        model.coef_, model.intercept_ = path.coefs[i], path.intercepts[i]
        assert_bounds_the_gap(model, X, y)


@pytest.mark.usefixtures("small_machine")
@pytest.mark.parametrize("parameters", PENALTIES, ids=str)
def test_a_stream_in_changing_order_has_a_bound(parameters):
    X, y = make(40_000, 6)
    rng = np.random.default_rng(0)

    def batches():
        return ((X[rows], y[rows]) for rows in np.array_split(rng.permutation(len(y)), 7))

    model = LogisticRegression(**parameters).fit_batches(batches)
    assert model.converged_
    assert_bounds_the_gap(model, X, y)


def test_float32_rows_that_are_sorted_by_class_have_a_bound():
    X, y = make(200_000, 4)
    X, y = (X[np.argsort(y)] + 10).astype(np.float32), np.sort(y)
    assert_bounds_the_gap(LogisticRegression(tol=1e-12).fit(X, y), X, y)


def test_other_solvers_and_estimators_have_a_bound_or_none():
    X, y = make(500, 4)
    for model in (LogisticRegression(solver="gd"), LogisticRegression(solver="gd", max_iter=25)):
        assert quietly(model, X, y).gap_ < 1e-2
        assert_bounds_the_gap(model, X, y)
    assert LogisticRegressionCV(Cs=3).fit(X, y).gap_ <= 1e-6
    assert LogisticRegression().partial_fit(X, y, [0, 1]).gap_ == np.inf
    assert FirthLogisticRegression().fit(X, y).gap_ == np.inf
    assert quietly(LogisticRegression(C=np.inf), X, X[:, 0] > 0).gap_ == np.inf


def test_an_unpenalised_block_that_is_too_large_has_only_an_estimate(monkeypatch):
    for module in ("hessian.options", "solvers.proof_plans", "solvers.stopping"):
        monkeypatch.setattr(f"logitfit.{module}.most_matrix_entries", lambda objective: 100)
    X, y = make(2000, 30)
    model = LogisticRegression(C=np.inf).fit(X, y)
    assert (model.converged_, model.gap_) == (True, np.inf)
    assert SharpTruth(model, X, y).relative_gap() < 1e-6


@pytest.mark.parametrize("classes", [2, 4])
@given(st.integers(0, 100), st.sampled_from([1e-9, 1e-3, 0.1]))
def test_the_move_is_that_of_the_discounted_hessian_and_bounds_the_divergence(classes, seed, floor):
    loss, rng = log_loss_for(NUMPY, classes), np.random.default_rng(seed)
    margins, changes = rng.standard_normal((2, loss.n_scores, 1)) * [[[5]], [[0.1]]]
    weights = rng.exponential(size=1)
    moves, shares = loss.discounted_move(margins, changes, weights, floor)
    factors = loss.discounted_factors(margins, weights, floor)
    hessian = loss.assemble((factors @ factors.T)[:, None, :, None])[:, 0, :, 0]
    np.testing.assert_allclose(moves, hessian @ changes, rtol=1e-7, atol=1e-18)
    p = softmax(np.vstack([[0], margins]) if classes == 2 else margins, axis=0)
    q = p + (np.vstack([-moves, moves]) if classes == 2 else moves) / weights
    assert abs(q / p - 1).max() <= shares.max() * (1 + 1e-6) + 1e-15
    length = np.sqrt(np.vdot(changes, moves))
    assert weights[0] * rel_entr(q, p).sum() <= gap_by_move(length, shares.max()) + 1e-15


def value(model, X, y, coef=None, intercept=None):
    coef, intercept = (model.coef_, model.intercept_) if coef is None else (coef, intercept)
    return objective(X, y, coef, intercept, model.C, model.l1_ratio)


def assert_as_good_as_its_twin(H, raw, y, parameters, place=None):
    """The twin has orthogonal columns. Its optimum is a point that the raw fit must not exceed."""
    join = (lambda *parts: sparse.hstack(parts, format="csr")) if sparse.issparse(H) else None
    X, T = ((join or (lambda *parts: np.hstack(parts)))(H, v) for v in (raw, orthogonal(raw)))
    twin, model = LogisticRegression(**parameters).fit(T, y), LogisticRegression(**parameters)
    model.fit(X if place is None else place(X), y)
    assert model.gap_ <= 1e-6
    assert model.n_passes_ <= 2 * twin.n_passes_ + 20
    centre, count = raw.mean(axis=0), raw.shape[1]
    triangle = np.linalg.qr(raw - centre, mode="r") / len(y) ** 0.5
    slopes = np.linalg.solve(triangle, twin.coef_[:, -count:].T).T
    coef = np.hstack([twin.coef_[:, :-count], slopes])
    if "bounds" not in parameters:
        assert value(model, X, y) <= value(model, X, y, coef, twin.intercept_ - slopes @ centre) * (
            1 + 1e-6
        )
    return model, X


@pytest.mark.parametrize(
    ("n", "levels", "seconds", "classes", "dense", "parameters"),
    [
        (30_000, 3000, 2, 2, False, {}),
        (5000, 1000, 2, 2, True, {}),
        (30_000, 300, 2, 2, False, {}),
        (30_000, 3000, 60, 2, False, {}),
        (30_000, 3000, 300, 2, False, LASSO),
        (30_000, 3000, 2, 3, False, {}),
        (5000, 300, 2, 5, True, {}),
    ],
    ids=str,
)
def test_start_and_end_times(n, levels, seconds, classes, dense, parameters):
    H, start, lasted, y = events(n, levels, seconds, classes)
    raw = np.column_stack([start, start + lasted])
    assert_as_good_as_its_twin(H.toarray() if dense else H, raw, y, parameters)


@pytest.mark.parametrize("parameters", [{}, LASSO], ids=str)
def test_start_and_end_times_on_every_library(place, parameters):
    H, start, lasted, y = events(2000, 20, 2)
    raw = np.column_stack([start, start + lasted])
    model, X = assert_as_good_as_its_twin(H.toarray(), raw, y, parameters, place)
    assert_bounds_the_gap(model, X, y)


@pytest.mark.parametrize("parameters", [{}, LASSO, {"bounds": (-0.3, 0.3)}], ids=str)
@pytest.mark.parametrize(
    ("classes", "options"),
    [(2, {"powers": False}), (2, {}), (4, {}), (2, {"cumulative": 40})],
    ids=str,
)
def test_raw_powers_and_running_totals(classes, options, parameters):
    assert_as_good_as_its_twin(*survey(40_000, 5000, classes, **options), parameters)


@pytest.mark.parametrize("parameters", PENALTIES[:4], ids=str)
@pytest.mark.parametrize("classes", [2, 3])
def test_a_stiff_block_on_every_library(place, monkeypatch, classes, parameters):
    for module in ("hessian.options", "solvers.proof_plans", "solvers.stopping"):
        monkeypatch.setattr(f"logitfit.{module}.most_matrix_entries", lambda objective: 1000)
    H, start, lasted, y = events(2000, 60, 60, classes)
    X = np.column_stack([H.toarray(), start, start + lasted])
    model = LogisticRegression(**parameters).fit(place(X), y)
    assert model.converged_
    assert_bounds_the_gap(model, X, y)


@pytest.mark.parametrize("parameters", [{"C": np.inf}, {}, LASSO], ids=str)
@pytest.mark.parametrize("classes", [2, 3])
def test_columns_that_agree_to_ten_digits_are_told_apart(classes, parameters):
    X, y = make(4000, 3, classes, rho=0)
    close = 1e10 * np.column_stack([X[:, 1], X[:, 1] + 1e-10 * X[:, 0], X[:, 2]])
    model = LogisticRegression(**parameters).fit(close, y)
    free = LogisticRegression(C=np.inf).fit(X, y)
    np.testing.assert_allclose(model.predict_proba(close), free.predict_proba(X), atol=0.01)
    assert_bounds_the_gap(model, close, y)


@pytest.mark.parametrize("parameters", [{"C": np.inf}, {}, LASSO], ids=str)
@pytest.mark.parametrize("scale", [1, 1e10])
def test_columns_that_are_truly_collinear_keep_small_coefficients(scale, parameters):
    X, y = make(4000, 3)
    levels = np.eye(3)[np.arange(4000) % 3]
    both = np.column_stack([scale * X, scale * (X[:, 0] + X[:, 1]), scale * X[:, 2], levels])
    model = LogisticRegression(**parameters).fit(both, y)
    plain = LogisticRegression(C=np.inf).fit(np.column_stack([X, levels[:, 1:]]), y)
    assert model.gap_ <= 1e-6
    np.testing.assert_allclose(
        model.predict_proba(both),
        plain.predict_proba(np.column_stack([X, levels[:, 1:]])),
        atol=0.01,
    )
    assert abs(model.coef_ * both.std(axis=0)).max() < 10


@pytest.mark.parametrize("parameters", [{}, {"C": np.inf}, LASSO], ids=str)
@pytest.mark.parametrize("code", [99_999_999, 9_999_999_999, 1e12, 1e14, 1e18])
@pytest.mark.parametrize("count", [3, 20, 250])
def test_a_fill_code_that_two_classes_share_hides_nothing(count, code, parameters):
    rng = np.random.default_rng(0)
    X, slopes = rng.standard_normal((600, 3)), np.array([[0, 0, -2.0], [1, 0, 0], [0, 1, 0]])
    y = np.argmax(X @ slopes + rng.gumbel(size=(600, 3)), axis=1)
    X[np.flatnonzero(y < 2)[:count], 0] = code
    model = quietly(LogisticRegression(max_iter=100, **parameters), X, y)
    # The code only ties the two classes, so the slopes that made the data are a fair rival.
    rival = np.column_stack([slopes[0], model.coef_[:, 1:]])
    truth = SharpTruth(model, X, y)
    shift = (rival - model.coef_) @ np.median(X, axis=0).astype(np.longdouble)
    least = truth.value(np.column_stack([rival, truth.theta[:, -1] + shift]))
    assert 1 - least / truth.value() <= model.gap_
    assert model.converged_ or code >= 1e12 or count == 250


@pytest.mark.parametrize("seed", range(6))
def test_a_float32_bound_is_not_carried_over_to_float64(seed):
    X, y = make(8000, 40, 3, seed=seed, rho=0.9)
    X = X.astype(np.float32)
    assert_bounds_the_gap(LogisticRegression(tol=1e-12).fit(X, y), X, y)


@pytest.mark.parametrize("level", [50, 1e6])
def test_an_offset_beside_float32_keeps_its_digits(level):
    X, y = make(5000, 6)
    X, offset = X.astype(np.float32), level + np.random.default_rng(0).standard_normal(5000)
    model = LogisticRegression().fit(X, y, offset=offset)
    assert SharpTruth(model, X, y, offset=offset).relative_gap() <= model.gap_ <= 1e-6


def test_two_rows_a_googol_apart():
    model = LogisticRegression().fit([[0], [1e100]], [0, 1])
    twin = LogisticRegression().fit([[0], [1]], [0, 1])
    assert model.n_passes_ <= 2 * twin.n_passes_ + 20
    # With margins -m and m, F = 2 exp(-m) + (2 m / 1e100)^2 / 2 is least at exp(-m) = 2e-200 m.
    margin = -model.intercept_[0]
    assert model.coef_[0, 0] * 1e100 == pytest.approx(2 * margin, rel=1e-6)
    assert margin == pytest.approx(-np.log(2e-200 * margin), rel=1e-6)


def test_frequent_levels_get_a_block_once_steps_are_slow():
    X, y = make_sparse(30_000, 3000, 30)
    model = LogisticRegression(C=10).fit(X, y)
    assert model.gap_ <= 1e-6
    assert model.n_passes_ < 80


def test_one_outlier_on_the_wrong_side_costs_few_passes():
    X, y = make(60_000, 30)
    clean = LogisticRegression().fit(X, y)
    X[777, -1] = 1e4
    model = LogisticRegression().fit(X, y)
    assert_bounds_the_gap(model, X, y)
    assert model.converged_
    assert model.n_passes_ <= 2 * clean.n_passes_ + 20
