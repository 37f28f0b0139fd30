"""scikit-learn's protocol, parameters, predictions, and what a failed fit leaves behind."""

import pickle

import numpy as np
import pytest
import sklearn
from scipy import sparse
from scipy.special import expit, softmax
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import NotFittedError
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_validate
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from logitfit import (
    FirthLogisticRegression,
    LogisticRegression,
    LogisticRegressionCV,
    regularization_path,
)
from logitfit.backends import to_numpy
from tests.reference import make


def _expected_failures(estimator):
    if not isinstance(estimator, FirthLogisticRegression):
        return {}
    reason = "it has more columns than rows, so Firth's coefficients are not determined"
    return {
        f"check_sample_weight_equivalence_on_{kind}_data": reason for kind in ("dense", "sparse")
    }


@parametrize_with_checks(
    [
        LogisticRegression(),
        LogisticRegression(l1_ratio=0.5, standardize=True),
        LogisticRegressionCV(Cs=[0.1, 1.0], cv=2),
        FirthLogisticRegression(),
    ],
    expected_failed_checks=_expected_failures,
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_in_a_pipeline_and_a_grid_search(place):
    X, y = make(300, 5)
    grid = {"logisticregression__C": [1e-5, 1]}
    backend = place.name if place.name != "strict" else "auto"
    pipeline = make_pipeline(StandardScaler(), LogisticRegression(l1_ratio=1, backend=backend))
    assert GridSearchCV(pipeline, grid, scoring="roc_auc").fit(X, y).best_params_ == {
        "logisticregression__C": 1
    }


def test_in_meta_estimators():
    X, y = make(900, 6, 3, rho=0)
    informative = [True, False] * 3
    assert (
        RFE(LogisticRegression(), n_features_to_select=3).fit(X, y).support_.tolist() == informative
    )
    assert (
        SelectFromModel(LogisticRegression(penalty="l1", C=0.02))
        .fit(X, y)
        .get_support()[1::2]
        .sum()
        == 0
    )
    accuracy = LogisticRegression().fit(X, y).score(X, y)
    for wrapper in (OneVsRestClassifier, CalibratedClassifierCV):
        assert wrapper(LogisticRegression()).fit(X, y).score(X, y) == pytest.approx(
            accuracy, abs=0.02
        )


def test_metadata_routing():
    X, y = make(200, 3)
    extras = {"sample_weight": np.arange(200.0), "offset": X[:, 0]}
    with sklearn.config_context(enable_metadata_routing=True):
        model = LogisticRegression().set_fit_request(sample_weight=True, offset=True)
        model.set_score_request(sample_weight=False, offset=True)
        result = cross_validate(
            model, X, y, params=extras, cv=2, return_estimator=True, return_indices=True
        )
        search = LogisticRegressionCV(Cs=2, cv=GroupKFold(2)).set_fit_request(groups=True)
        assert make_pipeline(search).fit(X, y, groups=np.arange(200) % 4)[0].scores_.shape == (
            2,
            1,
            2,
        )
    rows = result["indices"]["train"][0]
    direct = LogisticRegression().fit(X[rows], y[rows], **{k: v[rows] for k, v in extras.items()})
    np.testing.assert_array_equal(result["estimator"][0].coef_, direct.coef_)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"penalty": "l1"}, {"l1_ratio": 1}),
        ({"penalty": "l2", "l1_ratio": None}, {}),
        ({"penalty": "elasticnet", "l1_ratio": 0.3}, {"l1_ratio": 0.3}),
        ({"penalty": None}, {"C": np.inf}),
        ({"solver": "liblinear"}, {}),
        ({"C": np.float32(2), "max_iter": np.int64(99)}, {"C": 2}),
    ],
)
def test_other_spellings(given, meant):
    X, y = make(100, 4)
    np.testing.assert_array_equal(
        LogisticRegression(**given).fit(X, y).coef_, LogisticRegression(**meant).fit(X, y).coef_
    )


def test_penalty_wins_a_conflict_with_a_warning():
    X, y = make(100, 4)
    with pytest.warns(UserWarning, match="penalty='l2' conflicts with l1_ratio=0.5") as caught:
        model = LogisticRegression(penalty="l2", l1_ratio=0.5).fit(X, y)
    assert caught[0].filename == __file__
    np.testing.assert_array_equal(model.coef_, LogisticRegression().fit(X, y).coef_)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("C", 0),
        ("C", np.nan),
        ("C", "1"),
        ("l1_ratio", 1.5),
        ("penalty", "l3"),
        ("solver", "adam"),
        ("tol", -1),
        ("max_iter", 0),
        ("max_iter", 2.5),
        ("learning_rate", 0),
        ("learning_rate", "fast"),
        ("backend", "jax"),
        ("device", "cuda"),
        ("n_jobs", 0),
        ("fit_intercept", "yes"),
        ("class_weight", "even"),
        ("class_weight", {0: -1}),
        ("class_weight", {"a": 1}),
        ("batch_size", 0),
        ("penalty_factor", [1]),
        ("penalty_factor", [1, -1]),
        ("bounds", (1, 0)),
        ("bounds", 3),
    ],
)
def test_a_bad_parameter_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        LogisticRegression(**{name: value}).fit(*make(20, 2))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("classes", [2, 3])
def test_predictions_keep_the_type_precision_and_device_of_x(place, classes, dtype):
    X, y = make(9000, 3, classes)
    given = place(X.astype(dtype))
    model = pickle.loads(pickle.dumps(LogisticRegression().fit(given, place(y))))
    assert all(
        type(a) is np.ndarray
        for a in (model.coef_, model.intercept_, model.classes_, model.loss_curve_)
    )
    assert model.coef_.dtype == np.float64
    offset = np.random.default_rng(0).standard_normal((9000, len(model.coef_)))
    margins = X @ model.coef_.T + model.intercept_ + offset
    probabilities = softmax(margins if classes > 2 else margins * [0, 1], axis=1)
    expected = {
        "decision_function": margins.squeeze(),
        "predict_proba": probabilities,
        "predict_log_proba": np.log(probabilities),
        "predict": probabilities.argmax(axis=1),
    }
    for method, values in expected.items():
        result = getattr(model, method)(given, offset=place(offset))
        assert (type(result), result.device) == (type(given), given.device)
        assert method == "predict" or result.dtype == given.dtype
        np.testing.assert_allclose(
            to_numpy(result), values, atol=1e-5 if dtype == np.float32 else 1e-12
        )
    assert model.score(given, place(y)) == np.mean(model.predict(X.astype(dtype)) == y)


def test_a_dwarfed_column_costs_float32_predictions_no_digits(place):
    X, y = make(30_000, 2)
    X = (np.add(X, [1e5, 0])).astype(np.float32)
    model = LogisticRegression().fit(place(X), y)
    exact = expit(X.astype(float) @ model.coef_[0] + model.intercept_)
    np.testing.assert_allclose(to_numpy(model.predict_proba(place(X)))[:, 1], exact, atol=2e-7)


def test_sparsify_keeps_the_predictions():
    X, y = make(100, 5)
    model = LogisticRegression(l1_ratio=1, C=0.1).fit(X, y)
    expected = model.predict_proba(X)
    assert model.sparsify().coef_.nnz < 5
    np.testing.assert_array_equal(model.predict_proba(X), expected)
    assert type(model.densify().coef_) is np.ndarray


def test_predicting_needs_a_fit():
    with pytest.raises(NotFittedError):
        LogisticRegression().predict([[1.0]])


def test_a_failed_or_interrupted_fit_leaves_the_model_as_it_was(monkeypatch):
    X, y = make(100, 3)
    model = LogisticRegression(warm_start=True).fit(X, y)
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match="NaN"):
        model.fit(np.full((100, 5), np.nan), y + 1)

    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("logitfit.losses.Binary.loss_and_residual", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X[:, :2], y + 1)
    assert pickle.dumps(model) == before


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
def test_to_sklearn_predicts_alike(storage):
    X, y = make(100, 3, 3)
    model = LogisticRegression(l1_ratio=1).fit(X, np.array(list("abc"))[y])
    np.testing.assert_allclose(
        model.to_sklearn().predict_proba(storage(X)), model.predict_proba(storage(X))
    )
    np.testing.assert_array_equal(model.to_sklearn().predict(X), model.predict(X))


@pytest.mark.parametrize(
    "call",
    [
        lambda X, y, **k: LogisticRegression(**k).fit(X, y),
        lambda X, y, **k: LogisticRegression(solver="gd", **k).fit(X, y),
        lambda X, y, **k: LogisticRegression(**k).fit_batches([(X, y)]),
        lambda X, y, **k: LogisticRegressionCV(Cs=2, **k).fit(X, y),
        lambda X, y, **k: FirthLogisticRegression(**k).fit(X, y),
        lambda X, y, **k: regularization_path(X, y, Cs=3, **k),
    ],
)
def test_progress_is_shown_only_when_asked(call, capsys):
    call(*make(200, 3))
    assert capsys.readouterr() == ("", "")
    call(*make(200, 3), verbose=True)
    shown = capsys.readouterr().err
    assert "loss=0." in shown
    assert "gap=" in shown
