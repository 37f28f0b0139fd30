"""The accuracy promise, for every kind of model and on data that misleads a sample."""

import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn import linear_model
from sklearn.datasets import load_wine
from sklearn.exceptions import ConvergenceWarning

from logitfit import LogisticRegression
from tests.reference import Truth, assert_keeps_promise, labels_for, make, make_sparse

PENALTIES = {
    "none": {"C": np.inf},
    "ridge": {"C": 0.5},
    "lasso": {"C": 0.05, "l1_ratio": 1},
    "elastic": {"C": 0.05, "l1_ratio": 0.5},
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("storage", ["dense", "sparse"])
@pytest.mark.parametrize("classes", [2, 4])
def test_every_combination(place, classes, storage, penalty, weighted, dtype):
    rng = np.random.default_rng(0)
    X, _ = make(3000, 14)
    X = (X * (rng.random(X.shape) < 0.3) * np.logspace(-1, 2, 14)).astype(dtype)
    y = labels_for(X / X.std(axis=0), classes)
    weights = rng.exponential(size=3000) if weighted else None
    given = place(X) if storage == "dense" else place.sparse(sparse.csr_array(X))
    model = LogisticRegression(**PENALTIES[penalty]).fit(given, place(y), place(weights))
    assert_keeps_promise(model, X, y, weights)


def _sorted(X, y, rng):
    order = np.lexsort((X[:, 0], y))
    return X[order], y[order], None


def _patterned(X, y, rng):
    X[::8, 0] += 6
    y[::8] = y[::8] * (rng.random(len(y[::8])) < 0.1)
    return X, y, None


def _rare_columns(X, y, rng):
    for column, count in enumerate([4, 12, 60]):
        rows = rng.choice(len(X), count, replace=False)
        X[:, column] = np.isin(np.arange(len(X)), rows) * 10.0 ** (column - 1)
        y[rows] = np.arange(count) % 4 > 0
    return X, y, None


def _rare_class(X, y, rng):
    return X, (X[:, 0] + rng.logistic(size=len(y)) > 8).astype(int), None


def _outliers(X, y, rng):
    X[[11, 5000, 20_011], [0, 2, 4]] = 1e9, -1e5, 1e3
    return X, y, None


def _uneven_weights(X, y, rng):
    return X, y, np.exp(3 * rng.standard_normal(len(y))) * (rng.random(len(y)) < 0.7)


def _duplicate_and_constant(X, y, rng):
    X[:, 1], X[:, 3], X[:, 5] = X[:, 0], 0.1, 0
    return X, y, None


def _dwarfed(X, y, rng):
    return X + np.array([1e5, 0, -3e4, 2000, 0, 50]), y, None


def _nearly_collinear(X, y, rng):
    X[:, 2] = X[:, 0] + 1e-4 * X[:, 2]  # the difference is what predicts
    return X, y, None


MISLEADING = [
    _sorted, _patterned, _rare_columns, _rare_class, _outliers, _uneven_weights,
    _duplicate_and_constant, _dwarfed, _nearly_collinear,
]  # fmt: skip


@pytest.mark.usefixtures("small_machine")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("penalty", [{"C": np.inf}, {"C": 100}, {"C": 10, "l1_ratio": 1}], ids=str)
@pytest.mark.parametrize("spoil", MISLEADING)
def test_what_a_sample_misses_costs_no_accuracy(spoil, penalty, dtype):
    X, y, weights = spoil(*make(60_000, 6), np.random.default_rng(0))
    X = X.astype(dtype)
    assert_keeps_promise(LogisticRegression(**penalty).fit(X, y, weights), X, y, weights)


def test_a_rare_category_is_right_among_a_million_rows():
    X, y = make(1_000_000, 2)
    X[:, 1] = 0
    X[:40, 1], X[:40, 0], y[:40] = 1, 0, np.arange(40) < 36
    model = LogisticRegression(C=1e6).fit(X, y)
    # A gap of 0.01 allows 0.075 here; a relative gap of 1e-6 alone would allow 0.5.
    assert model.intercept_[0] + model.coef_[0, 1] == pytest.approx(np.log(9), abs=0.075)


@pytest.mark.parametrize(
    ("n", "p", "classes", "parameters"),
    [
        (40, 900, 2, {}),
        (40, 300, 3, {"C": 100, "fit_intercept": False}),
        (60, 700, 2, {"standardize": True}),
        (150, 800, 2, {"C": 0.5, "l1_ratio": 1}),
        (150, 300, 3, {"C": 0.3, "l1_ratio": 0.7}),
        (1500, 600, 2, {"C": 0.05, "l1_ratio": 1}),
        (1500, 600, 2, {"bounds": (0, 0.1)}),
        (2500, 12, 40, {}),
        (1200, 90, 8, {"C": 10}),
    ],
)
def test_wide_data_and_many_classes(place, n, p, classes, parameters):
    X, y = make(n, p, classes)
    X = X * np.random.default_rng(0).choice([1, 1, 1, 20], p) + 3
    assert_keeps_promise(LogisticRegression(**parameters).fit(place(X), y), X, y)


@pytest.mark.parametrize("size", [1e7, -1e7, 1e11, -1e11])
@pytest.mark.parametrize(
    ("classes", "parameters"), [(2, {}), (2, {"C": 0.1, "l1_ratio": 1}), (4, {"C": 0.05})], ids=str
)
def test_an_outlier_does_not_fool_a_partial_hessian(monkeypatch, classes, parameters, size):
    # With no room for a whole Hessian, as with very many columns.
    monkeypatch.setattr("logitfit.hessian.options.most_matrix_entries", lambda objective: 0)
    X, y = make(2000, 30, classes)
    X[7, 0] = size
    assert_keeps_promise(LogisticRegression(**parameters).fit(X, y), X, y)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("l1_ratio", [0, 1])
@pytest.mark.parametrize("size", [1e12, 1e20, 9.97e36])
@pytest.mark.parametrize(
    ("shape", "spoilt"),
    [((300, 5), (7, 0)), ((3000, 30), 0), ((20_000, 10), (0, 0)), ((1000, 6, 3), (7, 0))],
    ids=str,
)
def test_a_huge_value_never_gives_a_false_optimum(shape, spoilt, size, l1_ratio, dtype):
    X, y = make(*shape)
    X, row = X.astype(dtype), np.ravel(spoilt)[0]
    rest = np.delete(X, row, 0), np.delete(y, row)
    without = LogisticRegression(l1_ratio=l1_ratio).fit(*rest)
    # With the label that the other rows predict, this row costs nothing at their optimum.
    X[spoilt] = size
    y[row] = without.predict(X[row : row + 1].astype(float))[0]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = LogisticRegression(l1_ratio=l1_ratio).fit(X, y)
    if model.converged_:
        assert Truth(model, X, y).value() <= Truth(without, *rest).least() * (1 + 1e-6)
    else:
        assert size > 1e15
        assert "did not converge" in str(caught[0].message)


def test_an_outlier_does_not_hide_behind_a_class_at_its_bound():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((30_000, 1))
    y = np.argmax(X * [0.2, -0.3, 0.9] + [-2.3, 0, 0] + rng.gumbel(size=(30_000, 3)), axis=1)
    X[5], y[5] = 1e7, 1
    model = LogisticRegression(bounds=(0.05, 1)).fit(X, y)
    # The outlier only keeps class 1 ahead, so the optimum is about that of classes 1 and 2 tied.
    truth = Truth(model, X, y)
    both = np.array([[0, 0], [1, 0], [1, 0]])
    least = min(truth.value(truth.theta + rise * both) for rise in np.linspace(0, 0.2, 41))
    assert truth.value() <= least * (1 + 1e-6)
    assert_keeps_promise(model, X, y)


def test_a_lasso_on_shifted_columns_without_an_intercept_takes_few_steps():
    X, y = make(3000, 40)
    X[:, ::3] += np.geomspace(10, 5e4, 14)
    model = LogisticRegression(l1_ratio=1, fit_intercept=False).fit(X, y)
    assert_keeps_promise(model, X, y)
    assert model.n_iter_[0] < 40


def test_a_weak_lasso_on_nearly_separable_classes_takes_few_passes():
    X, y = make(400, 200, rho=0.95, strength=3)
    model = LogisticRegression(C=1e4, l1_ratio=1).fit(X, y)
    assert_keeps_promise(model, X, y)
    assert model.n_passes_ < 100


@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
@pytest.mark.parametrize("classes", [2, 3])
def test_a_lasso_within_a_narrow_box_on_raw_columns(classes, l1_ratio):
    X, y = load_wine(return_X_y=True)
    y = np.minimum(y, classes - 1)
    assert_keeps_promise(LogisticRegression(l1_ratio=l1_ratio, bounds=(-0.1, 0.1)).fit(X, y), X, y)


def test_a_thousand_classes_need_no_oversized_matrix():
    X, y = make(8000, 10, 1000)
    model = LogisticRegression().fit(X, y)
    truth = Truth(model, X, y)
    # Strong convexity bounds the gap by the gradient.
    assert np.sum(truth.subgradient() ** 2) / 2 < 0.05
    np.testing.assert_allclose(model.intercept_.sum(), 0, atol=1e-9)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    "parameters", [{"C": 10}, {"l1_ratio": 1}, {"standardize": True, "C": 0.01}], ids=str
)
def test_raw_counts(place, classes, parameters):
    X, y = make_sparse(1500, 1200 // classes, 12, classes)
    assert_keeps_promise(LogisticRegression(**parameters).fit(place.sparse(X), y), X, y)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
@pytest.mark.parametrize(
    "bounds", [None, (0, None), ([-1, 0.2, -np.inf, 0, -0.1], [0, 1, -0.3, 0, 0.1])], ids=str
)
def test_small_problems_meet_the_optimality_conditions_to_rounding(
    place, classes, l1_ratio, bounds
):
    X, y = make(200, 5, classes)
    offset = np.random.default_rng(0).standard_normal((200, 3) if classes > 2 else 200)
    model = LogisticRegression(
        C=0.1, l1_ratio=l1_ratio, bounds=bounds, penalty_factor=[0, 1, 2, 1, 5]
    )
    model.fit(place(X), y, offset=place(offset))
    truth = Truth(model, X, y, offset=offset)
    assert abs(truth.subgradient()).max() < 1e-8
    assert ((truth.theta >= truth.lower) & (truth.theta <= truth.upper)).all()
    assert (model.coef_ == 0).any() or not l1_ratio
    np.testing.assert_allclose(model.intercept_.sum() * (classes > 2), 0, atol=1e-12)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("class_weight", [None, "balanced", {0: 3.0}])
@pytest.mark.parametrize("intercept", [True, False])
def test_agrees_with_scikit_learn(classes, class_weight, intercept):
    X, y = make(300, 6, classes)
    weights = np.random.default_rng(0).random(300)
    shared = {"C": 0.7, "class_weight": class_weight, "fit_intercept": intercept}
    ours = LogisticRegression(**shared).fit(X, y, weights)
    theirs = linear_model.LogisticRegression(solver="newton-cg", tol=1e-11, **shared).fit(
        X, y, weights
    )
    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=1e-8)
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-8)


@given(
    st.integers(0, 1000),
    st.lists(st.floats(-6, 6), min_size=4, max_size=4),
    st.lists(st.floats(-1e4, 1e4), min_size=4, max_size=4),
    st.sampled_from([0, 0.5, 1]),
)
def test_a_standardized_fit_ignores_units_origins_and_order(seed, powers, shifts, l1_ratio):
    X, y = make(80, 4, 2 + seed % 2, seed=seed)
    moved = (X + shifts) * 10.0 ** np.array(powers)
    order = np.random.default_rng(seed).permutation(80)
    model = LogisticRegression(standardize=True, l1_ratio=l1_ratio)
    expected = model.fit(X, y).predict_proba(X)
    np.testing.assert_allclose(
        model.fit(moved[order], y[order]).predict_proba(moved), expected, atol=1e-7
    )


@given(st.integers(0, 1000), st.sampled_from([0, 0.5]), st.booleans())
def test_integer_weights_are_repeated_rows(seed, l1_ratio, standardize):
    X, y = make(40, 6, 3, seed=seed)
    counts = np.random.default_rng(seed).integers(0, 4, 40) + (np.arange(40) < 3)
    model = LogisticRegression(l1_ratio=l1_ratio, standardize=standardize, class_weight="balanced")
    expected = model.fit(X.repeat(counts, axis=0), y.repeat(counts)).coef_
    np.testing.assert_allclose(model.fit(X, y, counts).coef_, expected, atol=1e-9)


def test_a_constant_column_is_harmless_when_standardizing():
    X, y = make(100, 3)
    model = LogisticRegression(standardize=True).fit(np.column_stack([X, np.full(100, 0.1)]), y)
    np.testing.assert_allclose(
        model.coef_[0], [*LogisticRegression(standardize=True).fit(X, y).coef_[0], 0], atol=1e-12
    )


def test_tol_only_tightens_the_promise():
    X, y = make(20_000, 20)
    default, loose, tight = (LogisticRegression(tol=tol).fit(X, y) for tol in (None, 1e-1, 1e-14))
    np.testing.assert_array_equal(loose.coef_, default.coef_)
    truth = Truth(tight, X, y)
    assert truth.value() - truth.least() <= 1e-14 * truth.value()
    assert LogisticRegression(tol=0).fit(X.astype(np.float32), y).converged_


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_running_out_of_steps_is_reported(l1_ratio):
    with pytest.warns(ConvergenceWarning, match="max_iter=1"):
        model = LogisticRegression(max_iter=1, l1_ratio=l1_ratio).fit(*make(500, 5))
    assert not model.converged_
    assert model.n_iter_.tolist() == [1]


def test_a_warm_start_saves_passes_and_survives_unrelated_data():
    X, y = make(5000, 10)
    model = LogisticRegression(warm_start=True).fit(X, y)
    cold = model.n_passes_
    assert model.fit(X, y).n_passes_ < cold / 2
    assert model.n_iter_[0] == 1
    assert_keeps_promise(model.fit(X * 1e4, 1 - y), X * 1e4, 1 - y)


@pytest.mark.parametrize("rho", [0, 0.95])
def test_a_tall_fit_takes_few_passes_whatever_the_correlation(rho):
    X, y = make(400_000, 20, rho=rho)
    assert LogisticRegression().fit(X, y).n_passes_ < 5


@pytest.mark.parametrize("kind", ["dwarfed", "cancelling", "beyond float32"])
def test_a_wide_lasso_is_not_misled_by_its_float32_copy(kind):
    X, y = make(150, 600)
    if kind == "dwarfed":
        X += 1e7
    elif kind == "cancelling":
        X[1, ::2] *= 1e9
    else:
        X[1, 2] = 1e40
    assert_keeps_promise(LogisticRegression(l1_ratio=1).fit(X, y), X, y)


def test_a_row_beyond_all_precision_is_reported():
    X, y = make(150, 600)
    X[1, ::2] *= 1e40
    with pytest.warns(ConvergenceWarning, match="vastly larger"):
        assert not LogisticRegression(l1_ratio=1).fit(X, y).converged_
