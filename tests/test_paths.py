"""Regularisation paths and cross-validation."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn import linear_model
from sklearn.metrics import f1_score, get_scorer, make_scorer
from sklearn.model_selection import GroupKFold, ShuffleSplit, StratifiedKFold

from logitfit import LogisticRegression, LogisticRegressionCV, regularization_path
from logitfit.solvers import working_set
from tests.reference import Truth, labels_for, make, make_sparse


def assert_each_is_optimal(path, X, y, offset=None, **parameters):
    assert path.converged.all()
    for C, coef, intercept in zip(path.Cs, path.coefs, path.intercepts, strict=True):
        model = LogisticRegression(C=C, **parameters)
        model.coef_, model.intercept_, model.classes_ = coef, intercept, path.classes
        truth = Truth(model, X, y, offset=offset)
        assert truth.value() <= truth.least() * (1 + 1e-6)


@pytest.mark.parametrize(
    ("classes", "parameters"),
    [
        (2, {"l1_ratio": 1}),
        (3, {"l1_ratio": 0.5, "standardize": True}),
        (2, {"l1_ratio": 1, "bounds": (0, None), "penalty_factor": [0, 2] + [1] * 238}),
        (2, {"l1_ratio": 1, "fit_intercept": False}),
    ],
)
def test_the_grid_starts_where_the_first_coefficient_enters(place, classes, parameters):
    X, y = make(200, 240, classes)
    offset = np.random.default_rng(0).standard_normal((200, 3) if classes > 2 else 200)
    path = regularization_path(place(X + 1), y, Cs=6, span=10, offset=offset, **parameters)
    penalised = np.array(parameters.get("penalty_factor", [1] * 240)) > 0
    assert not path.coefs[0][:, penalised].any()
    just_after = LogisticRegression(C=path.Cs[0] * 1.02, **parameters).fit(X + 1, y, offset=offset)
    assert just_after.coef_[:, penalised].any()
    assert path.Cs[-1] == pytest.approx(10 * path.Cs[0])
    assert_each_is_optimal(path, X + 1, y, offset, **parameters)


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_a_given_grid_keeps_its_order(place, l1_ratio):
    X, y = make_sparse(1500, 400, 10)
    path = regularization_path(place.sparse(X), y, Cs=[1, 0.01, 3, 0.1, 0.1], l1_ratio=l1_ratio)
    assert path.Cs.tolist() == [1, 0.01, 3, 0.1, 0.1]
    assert_each_is_optimal(path, X, y, l1_ratio=l1_ratio)


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_warm_starts_save_passes(l1_ratio):
    X, y = make(3000, 300)
    Cs = np.geomspace(0.003, 0.03, 20)
    cold = sum(LogisticRegression(C=C, l1_ratio=l1_ratio).fit(X, y).n_passes_ for C in Cs)
    assert regularization_path(X, y, Cs=Cs, l1_ratio=l1_ratio).n_passes.sum() < 0.7 * cold


def first_coefficient(estimator, X, y, sample_weight=None):
    return estimator.coef_[0, 0] + float(np.asarray(X)[0, 0])


@pytest.mark.parametrize(
    ("classes", "scoring"),
    [
        (2, "neg_log_loss"),
        (3, "neg_log_loss"),
        (2, "roc_auc"),
        (3, make_scorer(f1_score, average="macro")),
        (2, first_coefficient),
    ],
)
def test_scores_are_those_of_separate_fits_on_the_training_rows(place, classes, scoring):
    if scoring is first_coefficient and place.name != "numpy":
        pytest.skip("this scorer reads X on the host")
    X, y = make(150, 4, classes)
    X[:20] *= 6  # so that scaling by all rows would show
    y, weights = np.array(list("abc"))[y], np.random.default_rng(0).random(150) * 3
    shared = {"standardize": True, "class_weight": "balanced"}
    splitter, groups = GroupKFold(3), np.arange(150) // 20
    model = LogisticRegressionCV(
        Cs=[1, 0.1], l1_ratios=(0, 1), cv=splitter, scoring=scoring, **shared
    )
    model.fit(place(X), y, weights, groups=groups)
    assert model.scores_.shape == (3, 2, 2)
    for fold, (train, test) in enumerate(splitter.split(X, y, groups)):
        for i, j in np.ndindex(2, 2):
            alone = LogisticRegression(C=model.Cs_[j], l1_ratio=i, **shared).fit(
                X[train], y[train], weights[train]
            )
            expected = get_scorer(scoring)(alone, X[test], y[test], sample_weight=weights[test])
            assert model.scores_[fold, i, j] == pytest.approx(expected, abs=1e-8)
    i, j = np.unravel_index(model.scores_.mean(axis=0).argmax(), (2, 2))
    assert (model.l1_ratio_, model.C_) == (i, model.Cs_[j])
    refit = LogisticRegression(C=model.C_, l1_ratio=i, **shared).fit(X, y, weights)
    np.testing.assert_allclose(model.coef_, refit.coef_, atol=1e-9)


def test_offsets_count_in_training_and_in_scores():
    X, y = make(200, 3)
    splits = list(ShuffleSplit(2, random_state=0).split(X))
    model = LogisticRegressionCV(Cs=[1.0], cv=splits).fit(pd.DataFrame(X[:, 1:]), y, offset=X[:, 0])
    train, test = splits[1]
    alone = LogisticRegression().fit(X[train, 1:], y[train], offset=X[train, 0])
    logs = alone.predict_log_proba(X[test, 1:], offset=X[test, 0])
    assert model.scores_[1, 0, 0] == pytest.approx(logs[range(len(test)), y[test]].mean())


def test_the_one_standard_error_rule():
    X, y = make(300, 20)
    best, simple = (
        LogisticRegressionCV(Cs=25, one_standard_error=flag).fit(X, y) for flag in (False, True)
    )
    scores = best.scores_[:, 0]
    means, top = scores.mean(axis=0), scores.mean(axis=0).argmax()
    within = means >= means[top] - scores[:, top].std(ddof=1) / np.sqrt(5)
    assert simple.C_ == best.Cs_[within].min() < best.C_ == best.Cs_[top]


def test_text_labels_split_as_scikit_learn_would_split_them():
    X, y = make(90, 2, 3)
    y = np.array(["z", "a", "m"])[y]
    given = LogisticRegressionCV(Cs=2, cv=list(StratifiedKFold(5).split(X, y))).fit(X, y)
    np.testing.assert_array_equal(LogisticRegressionCV(Cs=2).fit(X, y).scores_, given.scores_)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"Cs": []}, "Cs"),
        ({"Cs": [1, -1]}, "Cs"),
        ({"l1_ratios": [2]}, "l1_ratios"),
        ({"scoring": "best"}, "scoring"),
        ({"cv": GroupKFold(2)}, "groups"),
    ],
)
def test_bad_parameters(parameters, message):
    with pytest.raises(ValueError, match=message):
        LogisticRegressionCV(**parameters).fit(*make(30, 2))


@pytest.mark.parametrize("weights", ["sample", "class"])
def test_a_class_without_weight_is_in_no_fold(weights):
    X, y = make(150, 3, 3)
    splits = list(StratifiedKFold(3).split(X, y))
    model = LogisticRegressionCV(
        Cs=[1.0], cv=splits, scoring="roc_auc", class_weight={2: 0} if weights == "class" else None
    )
    model.fit(X, y, y != 2 if weights == "sample" else None)
    train, test = (rows[y[rows] != 2] for rows in splits[0])
    alone = LogisticRegression().fit(X[train], y[train])
    assert model.scores_[0, 0, 0] == pytest.approx(get_scorer("roc_auc")(alone, X[test], y[test]))


def test_a_plain_scorer_gets_rows_of_the_table_and_may_lack_weights():
    X, y = make(60, 2)
    model = LogisticRegressionCV(Cs=1, cv=2, scoring=lambda model, X, y: len(X["b"]))
    with pytest.warns(UserWarning, match="takes no sample_weight"):
        model.fit(pd.DataFrame(X, columns=["a", "b"]), y, np.arange(60.0))
    assert model.scores_.ravel().tolist() == [30, 30]


@pytest.mark.parametrize("classes", [2, 3])
def test_the_folds_coefficients_and_their_mean_are_scikit_learns(classes):
    X, y = make(200, 12, classes)
    options = {"Cs": [0.03, 0.3, 3], "refit": False, "use_legacy_attributes": False}
    ours = LogisticRegressionCV(**options).fit(X, y)
    theirs = linear_model.LogisticRegressionCV(
        **options, l1_ratios=(0,), scoring="neg_log_loss", solver="newton-cholesky", tol=1e-12
    ).fit(X, y)
    for name in ("coefs_paths_", "coef_", "intercept_", "C_"):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-8)


def test_a_fold_that_lacks_a_class_is_left_out_of_the_mean():
    X, y = make(60, 3)
    y[0] = 2
    rows = np.arange(60)
    cv = [(rows[:40], rows[40:]), (rows[20:], rows[:20])]
    model = LogisticRegressionCV(Cs=[1.0], cv=cv, refit=False).fit(X, y)
    expected = LogisticRegression().fit(X[:40], y[:40])
    np.testing.assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-9)
    with pytest.raises(ValueError, match="trains on every class"):
        model.set_params(cv=cv[1:]).fit(X, y)


def test_a_scorer_may_decline_weights():
    X, y = make(200, 3)
    weights, folds = np.linspace(1, 9, 200), list(StratifiedKFold(2).split(X, y))
    with sklearn.config_context(enable_metadata_routing=True):
        scorer = get_scorer("accuracy").set_score_request(sample_weight=False)
        model = LogisticRegressionCV(Cs=[1.0], cv=folds, scoring=scorer).fit(X, y, weights)
    train, test = folds[0]
    alone = LogisticRegression().fit(X[train], y[train], weights[train])
    assert model.scores_[0, 0, 0] == pytest.approx(alone.score(X[test], y[test]))


def test_a_named_scorer_takes_text_labels_after_the_fit_too():
    X, y = make(200, 3)
    text = np.array(["no", "yes"])[y]
    model = LogisticRegressionCV(Cs=2, scoring="f1").fit(X, text)
    assert model.score(X, text) == f1_score(text, model.predict(X), pos_label="yes")


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.uint8])
@pytest.mark.parametrize("order", ["C", "F"])
def test_a_one_hot_table_is_compressed_for_many_fits_to_the_same_optima(dtype, order):
    rng = np.random.default_rng(0)
    X = np.hstack([np.eye(40, dtype=dtype)[rng.integers(40, size=20_000)] for _ in range(3)])
    X, y = np.asarray(X, order=order), labels_for(X.astype(float))
    with LogisticRegression()._training(X, y, None, None) as data:
        assert data.compressed().training.source.layout.is_sparse
    path = regularization_path(X, y, Cs=[0.01, 1.0])
    model = LogisticRegression(C=1.0, l1_ratio=1).fit(X, y)
    value = Truth(model, X, y).value()
    model.coef_, model.intercept_ = path.coefs[1], path.intercepts[1]
    assert Truth(model, X, y).value() == pytest.approx(value, rel=1e-6)
    search = LogisticRegressionCV(Cs=[1.0], l1_ratios=[1], cv=2).fit(X, y)
    assert search.loss_curve_[-1] == pytest.approx(value / len(y), rel=1e-6)


def test_a_table_with_some_empty_rows_is_not_compressed():
    X, y = make(10_240, 100)
    X[::40] = 0
    with LogisticRegression()._training(X, y, None, None) as data:
        assert not data.compressed().training.source.layout.is_sparse


def test_the_paths_of_a_very_wide_search_are_not_kept():
    X, y = make_sparse(60, 200_000, 10)
    assert LogisticRegressionCV(refit=False).fit(X, y).coefs_paths_ is None


def test_score_takes_an_unseen_text_label_and_a_scorer_that_calls_score():
    X, y = make(200, 3)
    text = np.array(["no", "yes"])[y]
    model = LogisticRegressionCV(Cs=2, scoring="f1_micro").fit(X, text)
    text[0] = "eh"
    accuracy = np.mean(model.predict(X) == text)
    assert model.score(X, text) == pytest.approx(accuracy)
    assert model.set_params(scoring=lambda m, X, y: m.score(X, y)).score(X, text) == accuracy


def test_a_metric_that_takes_no_weights_scores_without_them():
    X, y = make(200, 3)
    weights, scorer = np.linspace(1, 9, 200), make_scorer(lambda a, b: np.mean(a == b))
    with pytest.warns(UserWarning, match="unweighted"):
        model = LogisticRegressionCV(Cs=[1.0], cv=2, scoring=scorer).fit(X, y, weights)
    train, test = next(StratifiedKFold(2).split(X, y))
    alone = LogisticRegression().fit(X[train], y[train], weights[train])
    assert model.scores_[0, 0, 0] == pytest.approx(alone.score(X[test], y[test]))


@pytest.mark.parametrize(("classes", "l1_ratio"), [(2, 1), (2, 0.5), (3, 1)])
def test_close_points_of_a_wide_path_share_passes_and_are_optimal(place, classes, l1_ratio):
    X, y = make(60, 400, classes)
    weights, offset = np.linspace(1, 2, 60), X[:, 1 : 2 if classes == 2 else 4] / 3
    options = {"Cs": 40, "span": 6, "l1_ratio": l1_ratio, "offset": place(offset)}
    path = regularization_path(place(X), y, weights, **options)
    assert np.mean(path.n_passes == 0) > 0.5
    model = LogisticRegression(l1_ratio=l1_ratio)
    model.classes_ = path.classes
    for model.C, model.coef_, model.intercept_ in zip(
        path.Cs[::3], path.coefs[::3], path.intercepts[::3], strict=True
    ):
        truth = Truth(model, X, y, weights, offset)
        assert truth.value() <= truth.least() * (1 + 1e-6)


def test_a_column_that_enters_unforeseen_ends_a_run(monkeypatch):
    monkeypatch.setattr(working_set, "for_run", lambda *arguments: arguments[-1].warm_start)
    X, y = make(100, 1000)
    path = regularization_path(X, y, Cs=60, span=20)
    model = LogisticRegression(l1_ratio=1)
    model.classes_ = path.classes
    for index, model.C in enumerate(path.Cs):
        model.coef_, model.intercept_ = path.coefs[index], path.intercepts[index]
        truth = Truth(model, X, y)
        assert abs(truth.subgradient()).max() < 0.02 / model.C
