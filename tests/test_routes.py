"""Each route of a default fit is forced, seen in the log, and checked for its answer."""

import dataclasses
import logging
import os
import re
import subprocess
import sys
from functools import cached_property
from pathlib import Path

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

import logitfit
from benchmarks.datasets import embeddings
from logitfit import LogisticRegression, regularization_path
from logitfit.backends import NUMPY
from logitfit.hessian import policy
from logitfit.hessian.base import Request
from logitfit.solvers import duality, newton, stopping, subset
from logitfit.solvers.separation_watch import SeparationWatch
from tests.hostile import SharpTruth, events, one_hot
from tests.reference import Truth, assert_keeps_promise, labels_for, make, make_sparse

LASSO, FREE = {"l1_ratio": 1}, {"C": np.inf}
SET, ROUNDED_SET = r"working set of \d+ columns$", "working set of .* in float32"
PROMOTION = "computing on the data in float64"


class Log:
    """What the fits of a test have logged, searched by regular expressions."""

    def __init__(self, caplog):
        self.caplog = caplog

    def shows(self, *patterns):
        """Assert that there are such messages, in this order."""
        messages = iter(self.caplog.messages)
        for pattern in patterns:
            assert any(re.search(pattern, message) for message in messages), f"no {pattern!r}"

    def lacks(self, pattern):
        assert not [message for message in self.caplog.messages if re.search(pattern, message)]

    def ends_with(self, *patterns):
        """Assert that these are the last messages, with none between them."""
        for pattern, message in zip(patterns, self.caplog.messages[-len(patterns) :], strict=True):
            assert re.search(pattern, message)


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.DEBUG, logger="logitfit")
    return Log(caplog)


@pytest.fixture
def limit_matrices(monkeypatch):
    """Call it with the most entries that a model of the Hessian, or a proof's block, may have."""

    def limit(entries):
        for module in ("hessian.options", "solvers.proof_plans", "solvers.stopping"):
            monkeypatch.setattr(f"logitfit.{module}.most_matrix_entries", lambda objective: entries)

    return limit


@pytest.fixture
def change_costs(monkeypatch):
    def change(**costs):
        monkeypatch.setattr(NUMPY, "costs", dataclasses.replace(NUMPY.costs, **costs))

    return change


@pytest.fixture
def free_calls(change_costs):
    """With array calls that cost next to nothing, no problem is small enough for plain Newton."""
    change_costs(call=1e-10)


@pytest.fixture
def dear_products(change_costs):
    """Make a Gram matrix of all rows cost many passes."""
    change_costs(multiply_add=1e-9, call=1e-7)


@pytest.fixture
def no_warm_up(monkeypatch):
    monkeypatch.setattr("logitfit.fitting.exact.warm_up", lambda objective, solve: (None, None))


@pytest.fixture
def spy(monkeypatch):
    """Call it on a module's function, for a list that fills with its (arguments, result)."""

    def on(module, name):
        function, calls = getattr(module, name), []

        def recorded(*arguments, **keywords):
            calls.append((arguments, function(*arguments, **keywords)))
            return calls[-1][1]

        monkeypatch.setattr(module, name, recorded)
        return calls

    return on


def checked_fit(X, y, **parameters):
    model = LogisticRegression(**parameters).fit(X, y)
    assert_keeps_promise(model, X, y)
    assert model.gap_ <= 1e-6
    return model


def sharply_checked_fit(X, y, **parameters):
    model = LogisticRegression(**parameters).fit(X, y)
    assert model.converged_
    assert SharpTruth(model, X, y).relative_gap() <= model.gap_ <= 1e-6
    return model


def check_path(X, y, Cs, l1_ratio):
    path = regularization_path(X, y, Cs=Cs, l1_ratio=l1_ratio)
    assert path.converged.all()
    model = LogisticRegression(l1_ratio=l1_ratio)
    model.classes_ = path.classes
    for C, coef, intercept, gap in zip(Cs, path.coefs, path.intercepts, path.gaps, strict=True):
        model.C, model.coef_, model.intercept_ = C, coef, intercept
        assert SharpTruth(model, X, y).relative_gap() <= gap <= 1e-6


def check_separation(X, y, columns, **parameters):
    with pytest.warns(ConvergenceWarning, match=f"separation.* by {columns}, so"):
        model = LogisticRegression(**parameters).fit(X, y)
    assert (model.converged_, model.gap_) == (False, np.inf)
    assert np.isfinite(model.coef_).all()


def nearly_collinear(n, digits):
    """Two large columns that agree to some digits, and whose difference the labels need."""
    X, y = make(n, 3, rho=0)
    return 10.0**digits * np.column_stack([X[:, 1], X[:, 1] + 0.1**digits * X[:, 0], X[:, 2]]), y


def with_rare_column(n, p):
    """The last column is zero in all but four rows, at primes so that every stride skips them."""
    X, y = make(n, p, rho=0.9)
    X[:, -1] = 0
    rows = [2003, 5003, 10_007, 15_013]
    X[rows, -1], y[rows] = 1, [0, 1, 1, 1]
    return X, y


def with_outlier(n, p, size):
    X, y = make(n, p)
    X[7, 0] = size
    return X, y


def separated_by_a_difference():
    """Column 2 exceeds column 1 in some rows of one class, and equals it in all others."""
    X, y = make(200, 3)
    X[:, 2] = X[:, 1] + (y == 1) * (X[:, 0] > 0)
    return X, y


# Starts


def test_plain_newton(log):
    checked_fit(*make(100, 4))
    log.shows("problem: 100 x 4 dense in float64", "plain Newton: CONVERGED")
    log.lacks("hessian:")


def test_plain_newton_hands_over_what_it_cannot_prove(log):
    sharply_checked_fit(*nearly_collinear(100, 8))
    log.shows("plain Newton: STALLED", "hessian: built", "proven", "solver: CONVERGED")


@pytest.mark.usefixtures("small_machine")
def test_a_warm_up_leaves_its_hessian(log):
    checked_fit(*make(100_000, 12))
    log.shows("a warm-up on", "a warm-up on", "adopted FullHessian", "proven")
    log.lacks("prior")


@pytest.mark.usefixtures("small_machine")
def test_a_warm_up_with_a_prior_on_rare_columns(log):
    checked_fit(*with_rare_column(60_000, 12))
    log.shows("a warm-up on .* with a prior on rare columns")
    log.lacks("adopted")  # a sample's Hessian knows too little of such a column


def test_a_start_that_is_no_better_than_the_null_model(log):
    X, y = make(500, 5)
    model = LogisticRegression(warm_start=True).fit(X, y).fit(X, y)
    log.lacks("null model")
    assert_keeps_promise(model.fit(X, 1 - y), X, 1 - y)
    log.shows("no better than the null model")


# Models of the Hessian


@pytest.mark.usefixtures("free_calls")
def test_diagonal(log, limit_matrices):
    limit_matrices(100)
    checked_fit(*make(1000, 30))
    log.shows("built Diagonal")
    log.lacks("built (?!Diagonal)")


def test_low_rank(log, limit_matrices):
    limit_matrices(100)
    checked_fit(*embeddings(1000, 400, 2))
    log.shows("built LowRank")


def test_kronecker(log, limit_matrices):
    limit_matrices(2 * 41**2)
    checked_fit(*make(3000, 40, 6, rho=0.95))
    log.shows("built Kronecker")


def test_block_diagonal(log, limit_matrices):
    # Each class varies in directions of its own, so no one covariance serves them all.
    rng, classes = np.random.default_rng(0), 8
    parts = [rng.normal(size=(250, 3)) @ rng.normal(size=(3, 30)) for _ in range(classes)]
    y = np.repeat(np.arange(classes), 250)
    X = np.vstack(parts) + 0.3 * rng.normal(size=(classes, 30))[y] + rng.normal(0, 0.1, (2000, 30))
    limit_matrices((classes + 1) * 31**2)
    checked_fit(X, y, C=100, tol=1e-10)
    log.shows("built BlockDiagonal")


def test_a_full_hessian_from_all_rows(log):
    checked_fit(*make(300, 8, rho=0.9), **FREE)
    log.shows("built FullHessian in FLOAT64 from all rows")


@pytest.mark.usefixtures("dear_products", "no_warm_up")
def test_a_full_hessian_from_rows_by_curvature(log):
    checked_fit(*make(20_000, 40, rho=0.9), **FREE)
    log.shows("built FullHessian in FLOAT32 from rows by curvature")


@pytest.mark.usefixtures("dear_products")
@pytest.mark.parametrize("kind", ["rare column", "outliers"])
def test_a_full_hessian_from_rows_by_leverage_has_the_few_that_matter(log, spy, kind):
    X, y = with_rare_column(20_000, 40)
    if kind == "outliers":
        X[:, -1] = 1e4 * X[:, -1] + np.random.default_rng(0).standard_normal(len(y))
    builds = spy(policy, "full_hessian")
    checked_fit(X, y, **FREE)
    log.shows("built FullHessian .* from rows by leverage")
    (request,), sampled = [b for b in builds if b[0][0].fraction < 1 and b[0][0].previous][-1]
    assert request.fraction < 0.1  # so a uniform sample would most likely miss all four rows
    exact = policy.full_hessian(dataclasses.replace(request, fraction=1.0))
    assert 0.2 < sampled.variances()[-1] / exact.variances()[-1] < 5


@pytest.mark.usefixtures("free_calls")
def test_a_stiff_block_at_once(log, limit_matrices):
    limit_matrices(1000)
    H, start, lasted, y = events(1000, 60, 60)
    sharply_checked_fit(np.column_stack([H.toarray(), start, start + lasted]), y)
    log.shows("built StiffBlock", "narrow block of 3, .*proven")
    log.lacks("built (?!StiffBlock)")


def test_a_stiff_block_after_slow_steps(log, limit_matrices):
    limit_matrices(10_000)
    checked_fit(*make_sparse(4000, 600, 30), C=10, tol=1e-10)
    log.shows("built Diagonal", "should be faster", "built StiffBlock")


@pytest.mark.usefixtures("free_calls", "no_warm_up")
def test_a_hessian_is_adopted_along_a_path(log):
    check_path(*make(1000, 10), [0.01, 0.02, 0.04], l1_ratio=0)
    log.shows("built FullHessian", "CONVERGED", "adopted FullHessian", "CONVERGED", "adopted")


# Rebuilding, and precision


def test_a_rebuild_as_the_point_has_moved(log):
    checked_fit(*make(300, 8, strength=3), **FREE)
    log.shows("rebuilding, as the point has moved", "built FullHessian")


@pytest.mark.usefixtures("free_calls")
def test_a_rebuild_as_that_should_be_faster(log, limit_matrices):
    limit_matrices(100)
    checked_fit(*make(1000, 30, rho=0.99), tol=1e-10)
    log.shows("rebuilding, as that should be faster", "built Diagonal")


def test_a_rebuild_as_the_model_has_failed(log):
    # One row has nearly all the curvature at first, and loses it step by step.
    checked_fit(*with_outlier(5000, 10, 1e12), **FREE)
    log.shows(r"proof: .*\(DISTANCE\)", "rebuilding, as it has failed", "proven")


def test_a_rebuild_as_the_model_is_off_centre(log, monkeypatch):
    # The first centre is put far away, as an outlier that has since lost its weight would leave it.
    centre = Request.centre
    monkeypatch.setattr(Request, "centre", lambda self: centre(self) + 1e9 * (not self.previous))
    checked_fit(*make(500, 3), **FREE)
    log.shows("rebuilding, as it is off centre")
    log.lacks("WHITENED")


@pytest.mark.usefixtures("free_calls", "no_warm_up")
def test_a_rebuild_as_float32_hides_curvature(log):
    # A smooth problem sees this while it builds. A lasso can only once it has an active set.
    sharply_checked_fit(*nearly_collinear(40_000, 7), **LASSO)
    log.shows("built FullHessian in FLOAT32", "float32 hides", "built FullHessian in FLOAT64")


def test_a_whitened_hessian_as_float64_hides_curvature(log):
    sharply_checked_fit(*nearly_collinear(1000, 10), **FREE)
    log.shows("float64 hides", "built WhitenedHessian", "in WHITENED.*proven")


def test_float32_data_is_promoted_where_columns_cancel(log):
    X, y = nearly_collinear(20_000, 5)
    sharply_checked_fit(X.astype(np.float32), y, **FREE)
    log.shows("dense in float32", PROMOTION, "proven")


@pytest.mark.usefixtures("free_calls")
@pytest.mark.parametrize("tol", [None, 1e-13])
def test_float32_data_is_promoted_only_if_a_proof_needs_it(log, tol):
    X, y = make(5000, 12)
    sharply_checked_fit(X.astype(np.float32), y, tol=tol)
    (log.shows if tol else log.lacks)(PROMOTION)


# The row space


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("storage", ["dense", "sparse"])
def test_the_row_space_at_once(log, storage, classes):
    X, y = make(20, 300, classes) if storage == "dense" else make_sparse(60, 1500, 200, classes)
    model = LogisticRegression().fit(X, y)
    # A ridge of 1 makes F curve by at least that much, so a short gradient means a small gap.
    assert model.converged_
    assert np.linalg.norm(Truth(model, X, y).subgradient()) < 1e-4
    log.shows(f"problem: .* {storage}", "the row space, of")
    log.lacks("ordinary steps|back from")
    # Steps on the data itself would make up for a wrong kernel.
    log.ends_with("proven", "CONVERGED after 0 steps")


@pytest.mark.parametrize(("passes", "enough"), [(60, False), (5000, True)])
def test_the_row_space_after_ordinary_steps(log, monkeypatch, limit_matrices, passes, enough):
    def cost(objective):
        return passes if objective.source.layout.n_columns == 400 else np.inf

    monkeypatch.setattr("logitfit.fitting.row_space.cost_in_passes", cost)
    limit_matrices(200**2)
    X, y = make(150, 400, rho=0.99)
    checked_fit(X, y, C=1e3, tol=1e-10)
    log.shows("ordinary steps before the row space")
    if enough:
        log.lacks("the row space, of")
    else:
        log.shows("solver: MAX_ITER", "the row space, of 150 rows", "proven")


@pytest.mark.usefixtures("free_calls")
def test_back_from_the_row_space_if_the_rows_products_overflow(log):
    X, y = make(20, 300)
    X[:, 0] = 100 * (np.arange(20) % 2)
    checked_fit(X, y, penalty_factor=[1e-306] + [1] * 299)
    log.shows("the row space, of", "back from the row space", "proven")


# Lassos


def test_a_lasso_on_all_columns(log):
    checked_fit(*make(500, 20), C=0.1, **LASSO)
    log.shows("a lasso on all 20 columns")
    log.lacks("working set")


@pytest.mark.usefixtures("free_calls")
def test_a_working_set_in_float32(log):
    checked_fit(*make(500, 1000), C=0.05, **LASSO)
    log.shows(ROUNDED_SET, "proven")
    log.lacks(f"{SET}|on all")


@pytest.mark.usefixtures("free_calls")
def test_a_working_set_in_float64(log):
    checked_fit(*make(500, 1000), C=0.05, tol=1e-10, **LASSO)
    log.shows(SET, "proven")
    log.lacks(f"{ROUNDED_SET}|on all")


@pytest.mark.usefixtures("free_calls")
@pytest.mark.parametrize("spoilt", ["blurred", "overflowing"])
def test_a_working_set_in_float32_is_rejected(log, spoilt):
    X, y = make(500, 1000)
    if spoilt == "blurred":  # the labels follow the difference of two long columns
        X[:, 0] = 1e5 * X[:, 1] + 3 * (y - 0.5) + X[:, 0]
        X[:, 1] *= 1e5
    else:
        X[0, 0] = 1e40
    checked_fit(X, y, C=0.05, **LASSO)
    log.shows(ROUNDED_SET, "float32 copy is rejected", SET, "proven")


@pytest.mark.usefixtures("free_calls")
def test_a_working_set_is_interrupted(log, limit_matrices):
    # Only a narrow proof fits, and that takes many steps. Column 1 has no pull until column 0,
    # whose noise it cancels, has entered.
    limit_matrices(2)
    for seed in range(3):  # since how many steps are expected varies
        X = np.random.default_rng(seed).standard_normal((1000, 600))
        y = labels_for(X[:, :1], strength=3)
        noise = X[:, 1] - np.polyval(np.polyfit(y, X[:, 1], 1), y)
        X[:, 0], X[:, 1] = X[:, 0] + noise, noise
        X[:, 2:12] = X[:, :1] + 0.1 * X[:, 2:12]
        checked_fit(X, y, C=0.03, **LASSO)
    log.shows("working set", "solver: INTERRUPTED", "working set", "proven")


@pytest.mark.parametrize("lone", [True, False])
def test_separation_inside_a_working_set_names_the_tables_columns(log, lone):
    X, y = make(300, 1000)
    X[:, 617] = ((y == 1) & (X[:, 0] > 0)) + (0 if lone else X[:, 803])
    factors = np.ones(1000)
    factors[[5, 617, 803]] = 0
    named = "column 617" if lone else "columns 617, 803"
    check_separation(X, y, named, C=0.05, penalty_factor=factors, **LASSO)
    log.shows("working set", "separation: looking", "solver: SEPARATED")
    log.lacks("on all")


def test_stages_towards_a_weak_lasso(log):
    X, _ = make(300, 20)
    checked_fit(X, X[:, 0] > X[:, 1], C=1e4, **LASSO)
    log.shows("a stage with the lasso", "a stage with the lasso")


def test_no_stages_where_the_classes_overlap(log):
    checked_fit(*make(300, 20), C=1e4, **LASSO)
    log.lacks("a stage")


def test_runs_along_a_path(log):
    check_path(*make(200, 700), np.geomspace(0.04, 0.06, 20), l1_ratio=1)
    log.shows(r"a run of .* on one working set, [1-9]\d* accepted")


@pytest.mark.usefixtures("small_machine")
def test_a_sparse_copy_only_for_many_fits(log):
    X = one_hot(np.random.default_rng(0), 2000, 150, per_row=1).toarray()
    y = labels_for(X)
    checked_fit(X, y)
    log.lacks("sparse")
    check_path(X, y, [0.1, 1], l1_ratio=0)
    log.shows("a sparse copy", "problem: .* sparse")


# Proofs

ON_A_SAMPLE, ON_ALL_ROWS = r"every (?!1 )\d+ rows", "every 1 rows"


@pytest.mark.usefixtures("free_calls")
@pytest.mark.parametrize(("n", "rows"), [(5000, ON_A_SAMPLE), (40, ON_ALL_ROWS)])
def test_a_narrow_proof(log, limit_matrices, n, rows):
    limit_matrices(50)
    sharply_checked_fit(*make(n, 12))
    log.shows(f"narrow block of 1, {rows}.*proven")


@pytest.mark.usefixtures("free_calls")
def test_a_narrow_proof_holds_the_unpenalised_columns(log, limit_matrices):
    limit_matrices(50)
    sharply_checked_fit(*make(2000, 12), penalty_factor=[0, 0] + [1] * 10)
    log.shows("narrow block of 3, .*proven")


@pytest.mark.parametrize(("n", "rows"), [(30_000, ON_A_SAMPLE), (300, ON_ALL_ROWS)])
def test_a_full_proof(log, n, rows):
    sharply_checked_fit(*make(n, 6), **FREE)
    log.shows(f"full block of 7, {rows}.*proven")


def test_a_proof_is_retried_with_more_rows(log):
    checked_fit(*with_rare_column(20_000, 6), **FREE)
    log.shows(rf"{ON_A_SAMPLE}.*\((HESSIAN|DISTANCE)\)", "proven")


@pytest.mark.usefixtures("free_calls")
def test_a_proof_is_retried_with_more_precision(log, monkeypatch):
    monkeypatch.setattr(newton, "_FIRST_CHECK", -1)  # or the model would be whitened before
    # The lasso shares a coefficient between equal columns, so the active set is singular.
    X, y = make(900, 60)
    sharply_checked_fit(np.hstack([X, X[:, :5]]), y, C=0.1, **LASSO)
    log.shows(r"in FLOAT32.*\(HESSIAN\)", r"in FLOAT64.*\(HESSIAN\)", "in WHITENED.*proven")


@pytest.mark.usefixtures("free_calls")
def test_a_proof_is_retried_with_held_entries(log, spy, monkeypatch):
    monkeypatch.setattr("logitfit.solvers.proof_plans._narrow_plan", lambda *_: None)
    # The last column's gradient is zero, but its rounding could be far more than the lasso holds.
    X, y = make(400, 4)
    X[1], y[1], X[:, 3] = X[0], y[0], 0
    X[:2, 3] = 2.0**52, -(2.0**52)
    tries = spy(duality, "bound_gap")
    model = checked_fit(X, y, C=1, **LASSO)
    assert model.coef_[0, 3] == 0
    log.ends_with("full block of 4, ", "full block of 5, .*proven", "CONVERGED")
    first, second = (arguments[2] for arguments, _ in tries[-2:])
    assert first.held is None
    assert np.flatnonzero(second.held).tolist() == [3]


def test_an_estimate_where_no_proof_fits(log, limit_matrices):
    limit_matrices(100)
    X, y = make(2000, 30)
    model = LogisticRegression(**FREE).fit(X, y)
    assert_keeps_promise(model, X, y)
    assert model.gap_ == np.inf
    log.shows("proof: none")
    log.lacks("proven")


# Separation, and stalls


def test_separation_seen_in_the_parameters(log):
    X, _ = make(300, 2)
    check_separation(X, X[:, 0] > X[:, 1], "columns 0, 1", **FREE)
    log.ends_with("looking at the parameters", "SEPARATED")


def test_separation_seen_in_a_newton_step(log):
    check_separation(*separated_by_a_difference(), "columns 1, 2", **FREE)
    log.ends_with("looking at a Newton step", "SEPARATED")


def test_separation_seen_in_the_directions_that_have_lost_their_curvature(log, monkeypatch):
    # Newton steps nearly always show it first.
    monkeypatch.setattr(SeparationWatch, "at_creeping_step", lambda *_: None)
    check_separation(*separated_by_a_difference(), "columns 1, 2", **FREE)
    log.ends_with("lost their curvature", "SEPARATED")


def test_looks_for_separation_that_find_none(log):
    checked_fit(*with_outlier(500, 2, 1e12), **FREE)
    log.shows("looking at a Newton step", "lost their curvature", "CONVERGED")


def test_a_stall_is_reported(log):
    X, y = make(500, 5)
    X[7] = 1e30  # a code for a missing row
    with pytest.warns(ConvergenceWarning, match="rounding error stopped its progress"):
        model = LogisticRegression(**FREE).fit(X, y)
    assert not model.converged_
    assert model.gap_ > 1e-6
    log.shows("no progress", "solver: STALLED")


def test_a_failed_search_is_followed_by_a_better_model(log, monkeypatch):
    search, failures = newton.search, [None]

    def failing_once(*arguments, **options):
        return failures.pop() if failures else search(*arguments, **options)

    monkeypatch.setattr(newton, "search", failing_once)
    checked_fit(*make(2000, 40), **FREE)
    log.shows("no progress", "rebuilding, as it has failed", "proven", "CONVERGED")


# The log itself, and the stopping test


def test_nothing_is_printed_or_logged_above_debug(log):
    X, y = make(300, 400)
    for parameters in ({}, LASSO | {"C": 0.1}, {"penalty_factor": [0] + [1] * 399}):
        LogisticRegression(**parameters).fit(X, y)
    check_separation(*separated_by_a_difference(), "columns 1, 2", **FREE)
    assert {record.levelno for record in log.caplog.records} == {logging.DEBUG}
    # pytest has handlers of its own, so only a fresh process shows what a user would see.
    script = (
        "from logitfit import LogisticRegression\n"
        "for C in 1, float('inf'):\n"
        "    LogisticRegression(C=C).fit([[0], [0], [1], [1], [1]], [0, 1, 0, 1, 1])"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(logitfit.__file__).parents[1])}
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, check=True, env=environment
    )
    assert (done.stdout, done.stderr) == (b"", b"")


def state_of(value, path="", seen=()):
    """Return every number and array that can be reached from a value, less caches and counters."""
    if isinstance(value, np.ndarray):
        return {path: value.tobytes()}
    if isinstance(value, int | float | str | type | np.generic | None):
        return {path: repr(value)}
    if id(value) in seen:
        return {}
    if isinstance(value, list | tuple):
        parts = dict(enumerate(value))
    elif dataclasses.is_dataclass(value):
        parts = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        parts = getattr(value, "__dict__", {})
    state = {path: id(value)}
    for name, part in parts.items():
        cached = isinstance(getattr(type(value), str(name), None), cached_property)
        if not cached and name not in {"source", "backend", "factor"}:
            state |= state_of(part, f"{path}.{name}", (*seen, id(value)))
    return state


@pytest.mark.usefixtures("free_calls")
def test_the_stopping_test_changes_neither_the_policy_nor_the_point(monkeypatch, limit_matrices):
    judge, verdicts = stopping.judge, set()

    def watched(*arguments):
        before = state_of(arguments)
        assert {".0.hessian.means", ".0.precision", ".1.theta", ".1.gradient"} <= before.keys()
        verdict, evidence = judge(*arguments)
        assert state_of(arguments) == before
        verdicts.add(verdict)
        return verdict, evidence

    monkeypatch.setattr(stopping, "judge", watched)
    X, y = make(900, 60)
    LogisticRegression(**FREE).fit(*with_outlier(5000, 10, 1e12))
    LogisticRegression(C=0.1, **LASSO).fit(np.hstack([X, X[:, :5]]), y)
    LogisticRegression(tol=1e-12).fit(X.astype(np.float32), y)
    limit_matrices(1000)
    H, start, lasted, y = events(1000, 60, 60, 3)
    for parameters in ({}, LASSO):
        X = np.column_stack([H.toarray(), start, start + lasted])
        LogisticRegression(**parameters).fit(X, y)
    assert verdicts == set(stopping.Verdict)


@pytest.mark.usefixtures("free_calls")
def test_long_columns_that_never_enter_spoil_no_run_along_a_path(log):
    X, y = make(1000, 600)
    residuals = y - y.mean()
    X[:, -3:] -= np.outer(residuals, residuals @ X[:, -3:]) / (residuals @ residuals)
    X[:, -3:] *= 30
    path = regularization_path(X, y, Cs=60, span=5)
    assert path.converged.all()
    log.shows("a run of")
    log.lacks(" 0 accepted")


def test_a_path_goes_on_to_float32_sets_after_small_ones(spy):
    sets = spy(subset, "choose")
    assert regularization_path(*make(2000, 1500), Cs=20, span=10).converged.all()
    assert not sets[0][1].rounded
    assert sets[-1][1].rounded
