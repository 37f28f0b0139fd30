"""Small inputs with known answers, of kinds on which other libraries have gone wrong."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import load_breast_cancer
from sklearn.exceptions import ConvergenceWarning

from logitfit import FirthLogisticRegression, LogisticRegression, LogisticRegressionCV, summarize
from logitfit.backends import to_numpy
from tests.reference import X4, X8, Y4, Y8, Truth, make

LN9 = np.log(9)


def slope(X, y, weights=None, offset=None, **parameters):
    return LogisticRegression(**parameters).fit(X, y, weights, offset=offset).coef_[0, 0]


@pytest.mark.parametrize(
    ("shift", "dtype"), [(0, float), (1e4, float), (1e4, np.float32), (1e12, float)]
)
def test_shifted_column(place, shift, dtype):
    assert slope(place((X8 + shift).astype(dtype)), Y8) == pytest.approx(0.668720, abs=1e-6)


@pytest.mark.parametrize("unit", [1e-4, 1e-30, 1e-200, 1e8, 1e200])
def test_tiny_or_huge_column(place, unit):
    assert slope(place(X8 * unit), Y8, C=np.inf) * unit == pytest.approx(LN9, rel=1e-10)


def test_rare_events(place):
    assert slope(place(X4), Y4, [1e6, 10, 1e6, 100], C=np.inf) == pytest.approx(
        np.log(10), rel=1e-9
    )


def test_heavy_weights(place):
    assert slope(place(X4), Y4, place([300.0, 100, 100, 300])) == pytest.approx(2.140544, abs=1e-6)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_raw_columns(place, dtype):
    X, y = load_breast_cancer(return_X_y=True)
    model = LogisticRegression().fit(place(X.astype(dtype)), y)
    assert Truth(model, X, y).value() == pytest.approx(53.794611, rel=1e-6)


def test_crushing_penalty(place):
    model = LogisticRegression(C=1e-3, l1_ratio=1).fit(
        place(np.arange(10.0)[:, None]), [0] + [1] * 9
    )
    assert model.coef_[0, 0] == 0
    assert model.intercept_[0] == pytest.approx(LN9, rel=1e-12)


def test_extreme_scores(place):
    model = LogisticRegression().fit(X8, Y8)
    X = (np.array([[3000.0], [-3000.0]]) - model.intercept_) / model.coef_
    np.testing.assert_allclose(
        to_numpy(model.predict_log_proba(place(X))), [[-3000, 0], [0, -3000]]
    )
    np.testing.assert_array_equal(to_numpy(model.predict_proba(place(X))), [[0, 1], [1, 0]])


@pytest.mark.parametrize("names", [[1, 2], [-1, 1], [False, True], ["no", "yes"], [0.0, 7.0]])
def test_labels(place, names):
    y = np.array(names)[Y8]
    model = LogisticRegression().fit(place(X8), y if y.dtype.kind == "U" else place(y))
    assert model.coef_[0, 0] == pytest.approx(0.668720, abs=1e-6)
    assert to_numpy(model.predict(place(X8[[0, -1]]))).tolist() == names
    assert model.classes_.dtype == y.dtype


@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
def test_index_width(l1_ratio):
    X = sparse.csr_array(X8)
    X.indices, X.indptr = X.indices.astype(np.int64), X.indptr.astype(np.int64)
    assert slope(X, Y8, C=5, l1_ratio=l1_ratio) == pytest.approx(
        slope(X8, Y8, C=5, l1_ratio=l1_ratio), rel=1e-12
    )


def test_warm_start_with_fewer_classes():
    X, y = make(90, 3, 3)
    model = LogisticRegression(warm_start=True).fit(X, y).fit(X[y < 2], y[y < 2])
    np.testing.assert_array_equal(model.coef_, LogisticRegression().fit(X[y < 2], y[y < 2]).coef_)


def test_separation(place):
    y = [0, 0, 1, 1, 1, 1, 1, 1]
    with pytest.warns(ConvergenceWarning, match="separation.*column 0"):
        assert not LogisticRegression(C=np.inf).fit(place(X8), y).converged_
    assert FirthLogisticRegression().fit(place(X8), y).coef_[0, 0] == pytest.approx(LN9, rel=1e-6)


def test_one_class(place):
    with pytest.raises(ValueError, match="only one class"):
        slope(place(X8), place(np.ones(8, int)))


def test_negative_weight(place):
    with pytest.raises(ValueError, match="-1 is negative"):
        slope(place(X4), Y4, [1, 1, -1, 1])


@pytest.mark.parametrize("classes", [3, 4])
def test_empty_class(place, classes):
    X, y = make(120, 3, classes)
    model = LogisticRegression(class_weight="balanced").fit(place(X), y, y != 1)
    without = LogisticRegression(class_weight="balanced").fit(X[y != 1], y[y != 1])
    np.testing.assert_array_equal(model.classes_, without.classes_)
    np.testing.assert_allclose(model.coef_, without.coef_, atol=1e-10)


@pytest.mark.parametrize("scoring", ["neg_log_loss", "accuracy", "neg_brier_score"])
def test_fold_without_a_class(place, scoring):
    X, y = make(10, 2)[0], [1] * 5 + [2] * 4 + [3]
    with pytest.warns(UserWarning, match="least populated class"):
        model = LogisticRegressionCV(Cs=3, scoring=scoring).fit(place(X), y)
    assert np.isfinite(model.scores_).all()
    assert model.coef_.shape == (3, 2)


def test_standard_errors(place):
    model = LogisticRegression(C=np.inf).fit(place(X8), Y8)
    np.testing.assert_allclose(
        summarize(model, place(X8), Y8).std_err, [1.154701, 1.632993], atol=1e-6
    )


def test_offset(place):
    assert slope(place(X8), Y8, offset=place(X8[:, 0] * LN9), C=np.inf) == pytest.approx(
        0, abs=1e-10
    )


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_penalty_factor(place, l1_ratio):
    assert slope(place(X8), Y8, penalty_factor=[0], l1_ratio=l1_ratio) == pytest.approx(
        LN9, rel=1e-10
    )
