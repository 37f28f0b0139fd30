"""Summaries against statsmodels, and Firth's fit against its definition."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import optimize, sparse, stats
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning

from logitfit import FirthLogisticRegression, LogisticRegression, summarize
from tests.reference import make, make_sparse

GROUPS = np.random.default_rng(0).integers(0, 30, 600)


def raw(classes=2):
    X, y = make(600, 3, classes, strength=1)
    return X * [1, 100, 0.01] + [0, 500, 0], y


def summary_of(X, y, weights=None, offset=None, **options):
    model = LogisticRegression(penalty=None).fit(X, y, weights, offset=offset)
    return summarize(model, X, y, weights, offset=offset, **options)


def test_two_classes_with_an_offset(place):
    X, y = raw()
    offset = np.sin(np.arange(600)) + 1
    ours = summary_of(place(X), y, offset=offset, level=0.9)
    theirs = sm.GLM(y, sm.add_constant(X), sm.families.Binomial(), offset=offset).fit(tol=1e-14)
    for mine, other in [
        (ours.coef, theirs.params),
        (ours.std_err, theirs.bse),
        (ours.z, theirs.tvalues),
        (ours.p_value, theirs.pvalues),
        (ours.conf_int, theirs.conf_int(0.1)),
        (ours.cov, theirs.cov_params()),
        (ours.odds_ratio, np.exp(theirs.params)),
        (ours.log_likelihood, theirs.llf),
        (ours.null_log_likelihood, theirs.llnull),
        (ours.aic, theirs.aic),
        (ours.bic, theirs.bic_llf),
    ]:
        np.testing.assert_allclose(mine, other, rtol=1e-7)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("cov", ["nonrobust", "HC0", "HC1", "cluster"])
def test_covariances(place, classes, cov):
    X, y = raw(classes)
    ours = summary_of(place(X), y, cov=cov, groups=GROUPS if cov == "cluster" else None)
    model = (sm.Logit if classes == 2 else sm.MNLogit)(y, sm.add_constant(X))
    fit = model.fit(disp=0, tol=1e-13)
    parameters = fit.params.T.ravel()
    expected, scores = np.linalg.inv(-model.hessian(parameters)), model.score_obs(parameters)
    if cov == "cluster":
        scores = pd.DataFrame(scores).groupby(GROUPS).sum().to_numpy()
    factor = {"HC0": 1, "HC1": 600 / (600 - len(parameters)), "cluster": 30 / 29}.get(cov)
    expected = factor * expected @ scores.T @ scores @ expected if factor else expected
    np.testing.assert_allclose(ours.coef, fit.params.T, rtol=1e-8)
    np.testing.assert_allclose(ours.cov, expected, rtol=1e-6)
    np.testing.assert_allclose([ours.aic, ours.bic], [fit.aic, fit.bic])
    np.testing.assert_allclose(
        ours.null_log_likelihood, np.bincount(y) @ np.log(np.bincount(y) / 600)
    )


@pytest.mark.parametrize("cov", ["nonrobust", "HC1", "cluster"])
def test_a_weight_counts_as_copies_of_its_row(cov):
    (X, y), counts = raw(), np.arange(600) % 4 * (GROUPS > 0)
    groups = GROUPS if cov == "cluster" else None
    weighted = summary_of(X, y, counts, cov=cov, groups=groups)
    copied = summary_of(
        X.repeat(counts, axis=0),
        y.repeat(counts),
        cov=cov,
        groups=groups if groups is None else groups.repeat(counts),
    )
    np.testing.assert_allclose(weighted.cov, copied.cov, rtol=1e-8)
    np.testing.assert_allclose(
        [weighted.bic, weighted.null_log_likelihood], [copied.bic, copied.null_log_likelihood]
    )


@pytest.mark.usefixtures("small_machine")
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, np.float32, "batches"])
def test_large_data_in_any_form_reaches_the_printed_digits(form):
    X, y = make(120_000, 5)
    X, groups = np.add(np.round(X * 8), [1e6, 0, 0, 0, 0]), np.arange(120_000) % 997
    batches = [(X[rows], y[rows]) for rows in np.array_split(np.arange(120_000), 7)]
    model = LogisticRegression(penalty=None)
    data = (batches,) if form == "batches" else (form(X), y)
    model.fit_batches(batches) if form == "batches" else model.fit(*data)
    ours = summarize(model, *data, cov="cluster", groups=groups)
    options = {"cov_type": "cluster", "cov_kwds": {"groups": groups, "use_correction": False}}
    theirs = sm.Logit(y, sm.add_constant(X - X.mean(axis=0))).fit(disp=0, tol=1e-13, **options)
    assert abs((ours.coef - theirs.params) / theirs.bse)[1:].max() < (
        2e-4 if form is np.float32 else 3e-6
    )
    np.testing.assert_allclose(ours.std_err[1:], theirs.bse[1:] * np.sqrt(997 / 996), rtol=1e-6)


def test_without_an_intercept():
    X, y = raw()
    X[:, 2] += 40
    ours = summarize(LogisticRegression(penalty=None, fit_intercept=False).fit(X, y), X, y)
    np.testing.assert_allclose(ours.std_err, sm.Logit(y, X).fit(disp=0).bse, rtol=1e-7)
    assert ours.terms == ["x0", "x1", "x2"]


def test_text_table_html_and_frame():
    X, y = raw(3)
    summary = summary_of(pd.DataFrame(X, columns=["<b>", "size", "rate"]), np.array(list("abc"))[y])
    header, *rows = str(summary).splitlines()[2:-2]
    assert header.split() == [
        "class",
        "term",
        "coef",
        "std_err",
        "z",
        "p_value",
        "conf_low",
        "conf_high",
        "odds_ratio",
    ]
    assert len(rows) == 8
    assert {len(row) for row in rows} == {len(header)}
    assert "<th>&lt;b&gt;</th>" in summary._repr_html_()
    assert summary.to_frame().loc[("c", "size"), "std_err"] == summary.std_err[1, 2]


def test_misleading_numbers_are_refused():
    X, y = raw()
    plain = LogisticRegression(penalty=None).fit(X, y)
    for model, data, message in [
        (LogisticRegression().fit(X, y), (X, y), "penalised.*penalty=None"),
        (
            LogisticRegression(penalty=None, class_weight="balanced").fit(X, y),
            (X, y),
            "class_weight",
        ),
        (LogisticRegression(penalty=None, bounds=(0, 0)).fit(X, y), (X, y), "bound holds"),
        (plain, (X[:400], y[:400]), "not at the optimum"),
        (plain, (X, y, np.arange(600)), "not at the optimum"),
        (plain, (X, y + 1), "classes"),
        (plain, (X,), "needs y"),
    ]:
        with pytest.raises(ValueError, match=message):
            summarize(model, *data)
    for options, message in [
        ({"cov": "HC3"}, "cov must be"),
        ({"cov": "cluster"}, "groups"),
        ({"level": 95}, "level"),
        ({"cov": "cluster", "groups": np.zeros(600)}, "more than 1 group"),
        ({"cov": "cluster", "groups": np.where(GROUPS, GROUPS, np.nan)}, "missing"),
    ]:
        with pytest.raises(ValueError, match=message):
            summarize(plain, X, y, **options)


def test_unconverged_separated_and_collinear_fits_are_refused():
    X, y = raw()
    frame = pd.DataFrame(X, columns=list("abc"))
    for columns, parameters, message in [
        (frame, {"max_iter": 1}, "did not converge"),
        (frame.assign(d=y * (X[:, 0] > 1)), {}, "separation.*'d'"),
    ]:
        with pytest.warns(ConvergenceWarning):
            model = LogisticRegression(penalty=None, **parameters).fit(columns, y)
        with pytest.raises(ValueError, match=message):
            summarize(model, columns, y)
    for columns, message in [
        (frame.assign(d=frame.a - frame.c), "columns 'a', 'c', 'd':"),
        (frame.assign(d=5), "column 'd':"),
    ]:
        with pytest.raises(ValueError, match=f"collinear in {message}"):
            summary_of(columns, y)
        with pytest.raises(ValueError, match=f"collinear in {message}"):
            FirthLogisticRegression().fit(columns, y)


def test_a_million_columns_are_refused():
    X, y = make_sparse(100, 1_000_000, 3)
    model = LogisticRegression().fit(X, y).set_params(penalty=None)
    with pytest.raises(ValueError, match="too many parameters: 1,000,001"):
        summarize(model, X, y)


def penalised_log_likelihood(coef, design, y, weights, offset):
    p = expit(design @ coef + offset)
    information = (design.T * (weights * p * (1 - p))) @ design
    return weights @ np.log(np.where(y, p, 1 - p)) + np.linalg.slogdet(information)[1] / 2


def test_firth_maximises_its_definition_and_profiles_it(place):
    X, y = make(60, 2)
    X = np.column_stack([np.add(X, [3, 0]), (y == 1) & (X[:, 0] > 0.5)])  # separated
    weights, offset = 1.0 + np.arange(60) % 3, np.cos(np.arange(60))
    model = FirthLogisticRegression().fit(place(X), y, weights, offset=offset)
    summary = summarize(model, place(X), y, weights, offset=offset)

    def least(term=None, value=None):
        def cost(free):
            coef = free if term is None else np.insert(free, term, value)
            return -penalised_log_likelihood(coef, sm.add_constant(X), y, weights, offset)

        return optimize.minimize(cost, np.zeros(4 - (term is not None)), jac="3-point", tol=1e-9)

    best = least()
    np.testing.assert_allclose(summary.coef, best.x, atol=1e-6)
    assert model.loss_curve_[-1] == pytest.approx(best.fun / weights.sum())
    for term in range(4):
        for limit in summary.conf_int[term]:
            assert 2 * (least(term, limit).fun - best.fun) == pytest.approx(
                stats.chi2.isf(0.05, 1), abs=1e-6
            )
        assert summary.p_value[term] == pytest.approx(
            stats.chi2.sf(2 * (least(term, 0).fun - best.fun), 1), rel=1e-5
        )


@pytest.mark.parametrize("separated", [False, True])
def test_firth_on_many_rows_solves_its_score_equations(separated):
    X, y = make(30_000, 5)
    X[:, 1] = (np.arange(30_000) < 9) * y if separated else X[:, 1]
    model, design = FirthLogisticRegression().fit(X, y), sm.add_constant(X)
    p = model.predict_proba(X)[:, 1]
    inverse = np.linalg.inv((design.T * (p * (1 - p))) @ design)
    leverages = p * (1 - p) * np.einsum("ij,jk,ik->i", design, inverse, design)
    score = (y - p + leverages * (0.5 - p)) @ design
    assert score @ inverse @ score < 1e-12


def test_a_cluster_whose_scores_cancel_still_counts():
    X, y = np.repeat([[0.0], [1.0]], 4, axis=0), [0, 1, 0, 1, 0, 1, 1, 1]
    assert "in 4 groups" in summary_of(X, y, cov="cluster", groups=np.arange(8) // 2).method
