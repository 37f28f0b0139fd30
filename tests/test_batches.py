"""Exact fits on streams of batches."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from benchmarks.timing import peak_bytes
from logitfit import LogisticRegression
from tests.reference import assert_keeps_promise, make

pytestmark = pytest.mark.usefixtures("small_machine")  # so that these streams do not fit in memory


def cut(*arrays, edges=(0, 1, 1, 5000, 5003, 21_000, 30_000)):
    return [tuple(array[a:b] for array in arrays) for a, b in itertools.pairwise(edges)]


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    "penalty", [{"C": np.inf}, {"standardize": True}, {"C": 0.01, "l1_ratio": 1}], ids=str
)
def test_uneven_empty_and_sorted_batches(place, classes, penalty):
    X, y = make(30_000, 8, classes)
    order = np.argsort(-y)
    X = X[order] + [100000.0, *[0] * 7]
    y = np.array(["a", "bb", "ccc"])[y[order]]
    weights = np.linspace(1, 5, 30000)
    batches = [(place(X), y.tolist(), weights) for X, y, weights in cut(X, y, weights)]
    assert_keeps_promise(LogisticRegression(**penalty).fit_batches(batches), X, y, weights)


def test_batches_may_differ_in_form_and_reuse_a_buffer():
    X, y = make(30_000, 8)
    X, buffer = np.round(X * 4), np.empty((1000, 8))

    def batches():
        forms = itertools.cycle([np.asarray, sparse.csr_array, np.float32, np.int32, pd.DataFrame])
        for rows in np.split(np.arange(30_000), 30):
            buffer[:] = X[rows]
            yield next(forms)(buffer), y[rows]

    model = LogisticRegression(class_weight="balanced").fit_batches(batches)
    assert_keeps_promise(model, X, y, (15_000 / np.bincount(y))[y])


def test_sparse_batches_of_a_wide_lasso():
    X, y = make(30_000, 250)
    X[abs(X) < 2] = 0
    model = LogisticRegression(C=0.02, l1_ratio=1).fit_batches(cut(sparse.csr_array(X), y))
    assert_keeps_promise(model, X, y)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rows_may_come_in_another_order_on_each_pass(dtype):
    (X, y), rng = make(30_000, 20), np.random.default_rng(0)
    X = X.astype(dtype)
    model = LogisticRegression().fit_batches(
        lambda: ((X[r], y[r]) for r in np.split(rng.permutation(30_000), 6))
    )
    assert_keeps_promise(model, X, y)


def test_passes_are_few_and_memory_stays_flat():
    def fit(n_batches):
        opened = []

        def batches():
            opened.append(1)
            for seed in range(n_batches):
                rng = np.random.default_rng(seed)
                X = rng.standard_normal((5000, 10)).cumsum(axis=1)
                yield X, X[:, 3] - X[:, 6] + rng.logistic(size=5000) > 0

        model = LogisticRegression()
        peak = peak_bytes(lambda: model.fit_batches(batches))
        assert model.converged_
        assert len(opened) <= model.n_passes_ <= 8
        return peak

    assert fit(100) < 1.5 * fit(10)


@pytest.mark.parametrize("n_rows", [50, 30_000])
def test_what_is_wrong_with_a_stream_is_named(n_rows):
    X, y = make(n_rows, 8)
    frame, once = pd.DataFrame(X, columns=list("abcdefgh")), iter([(X, y)])

    def changing(change):
        passes = itertools.count()
        return lambda: [change(X.copy(), y.copy()) if next(passes) else (X, y)]

    def nudge(X, y):
        X[17, 5] += 0.01
        return X, y

    model = LogisticRegression().fit(X, y)
    before = model.coef_.copy()
    for batches, message in [
        (iter([(X, y)]), "more than once"),
        (lambda: once, "more than once"),
        ([], "no rows"),
        ([X], "Each batch must be"),
        ([(X, y), (X[:, 1:], y)], "7 features"),
        ([(frame, y), (frame[frame.columns[::-1]], y)], "same order"),
        ([(frame, y), (frame.assign(c=np.nan), y)], "NaN.*'c'"),
        ([(X, y[1:])], "inconsistent"),
        ([(X, 0 * y)], "one class"),
        ([(X, y), (X, y.astype(str))], "mixes text with numbers"),
        (changing(lambda X, y: (X[1:], y[1:])), "changed between passes.*number of rows"),
        (changing(nudge), "changed between passes.*values"),
        (changing(lambda X, y: (X, y[::-1])), "changed between passes"),
        (changing(lambda X, y: (X, y + 1)), "changed between passes"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit_batches(batches)
    with pytest.raises(ValueError, match=r"labels \[1\] that are not among"):
        model.fit_batches([(X, y)], classes=[0, 2])
    np.testing.assert_array_equal(model.coef_, before)


@pytest.mark.parametrize("solver", ["gd", "sgd"])
def test_first_order_solvers_run_on_streams(solver):
    X, y = make(30_000, 8)
    model = LogisticRegression(solver=solver, tol=1e-3, random_state=0).fit_batches(cut(X, y))
    assert model.loss_curve_[-1] <= LogisticRegression().fit(X, y).loss_curve_[-1] * 1.001
