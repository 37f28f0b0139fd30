"""Threads, processes and memory."""

import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from benchmarks.timing import peak_bytes
from logitfit import LogisticRegression, LogisticRegressionCV
from logitfit.backends import NUMPY, threads
from logitfit.data.passes import Sweep
from tests.reference import make, make_sparse

X, Y = make(60_000, 40)


def coefficients(**parameters):
    return LogisticRegression(**parameters).fit(X, Y).coef_


def blas_threads():
    return [library["num_threads"] for library in threadpool_info()]


@pytest.fixture
def four_cores(monkeypatch):
    monkeypatch.setattr(threads, "_cores", lambda: 4)


@pytest.mark.usefixtures("four_cores", "small_machine")
@pytest.mark.parametrize("parameters", [{}, {"l1_ratio": 1, "C": 0.01}], ids=str)
@pytest.mark.parametrize(
    "data", [(X, Y), make(5000, 30, 4), make_sparse(20_000, 2000, 10), make(60, 3000)]
)
def test_the_same_bits_whatever_n_jobs_is(data, parameters):
    first, *others = (
        LogisticRegression(n_jobs=n, **parameters).fit(*data) for n in (1, 2, 4, -1, None)
    )
    for other in others:
        np.testing.assert_array_equal(other.coef_, first.coef_)
        np.testing.assert_array_equal(other.loss_curve_, first.loss_curve_)


@pytest.fixture
def workers(monkeypatch):
    """The threads that have computed a block, and the BLAS settings that they saw."""
    seen, on_block = {}, Sweep.on_block

    def noting(job, block):
        seen[threading.get_ident()] = [blas.get_num_threads() for blas in threads._blas_libraries()]
        return on_block(job, block)

    monkeypatch.setattr(Sweep, "on_block", noting)
    return seen


def test_fits_from_several_threads_agree_and_restore_blas(workers):
    expected, before = coefficients(), blas_threads()
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: coefficients(), range(12)):
            np.testing.assert_array_equal(result, expected)
    with pytest.raises(ValueError, match="NaN"):
        LogisticRegression().fit(X * np.nan, Y)
    assert blas_threads() == before
    assert {count for counts in workers.values() for count in counts} == {1}


@pytest.mark.usefixtures("four_cores")
def test_concurrent_fits_share_the_cores(monkeypatch):
    monkeypatch.setattr(threads._shared, "callers", dict.fromkeys(range(3), 1))
    assert threads._shared.helpers(4) == 1


@pytest.mark.usefixtures("four_cores")
def test_a_limit_on_blas_is_a_limit_on_us(workers):
    with threadpool_limits(1):
        coefficients()
    assert list(workers) == [threading.get_ident()]


def test_inside_joblib_workers():
    for result in joblib.Parallel(2)(joblib.delayed(coefficients)() for _ in range(2)):
        np.testing.assert_array_equal(result, coefficients())


def _fit_in_child():
    return coefficients(), blas_threads()


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork")
def test_after_a_fork_in_the_middle_of_another_threads_fit():
    expected, before = coefficients(), blas_threads()
    entered, finished = threading.Event(), threading.Event()

    def hold_a_session():
        with NUMPY.session():
            entered.set()
            finished.wait(60)

    with ThreadPoolExecutor(1) as other:
        other.submit(hold_a_session)
        entered.wait()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            finished.set()
            result, settings = pool.apply_async(_fit_in_child).get(60)
    np.testing.assert_array_equal(result, expected)
    assert settings == before


@pytest.mark.usefixtures("small_machine")
def test_ctrl_c_stops_within_a_few_blocks(monkeypatch):
    blocks, on_block, before = [], Sweep.on_block, blas_threads()

    def interrupting(job, block):
        if None in blocks:
            time.sleep(0.01)  # as a real block would, let the interrupted thread run
        blocks.append(block.n_rows)
        if len(blocks) > 100 and threading.current_thread() is threading.main_thread():
            blocks.append(None)
            raise KeyboardInterrupt
        return on_block(job, block)

    monkeypatch.setattr(Sweep, "on_block", interrupting)
    with pytest.raises(KeyboardInterrupt):
        coefficients(solver="gd", n_jobs=2)
    assert len(blocks) - blocks.index(None) < 20
    assert blas_threads() == before


@pytest.fixture(scope="module")
def large():
    return make(400_000, 100)


@pytest.mark.parametrize(
    "form",
    [
        np.asarray,
        np.asfortranarray,
        np.float32,
        lambda X: (X + 1e4).astype(np.float32),
        lambda X: (X * 9).astype(np.int32),
    ],
)
@pytest.mark.parametrize(
    "parameters", [{}, {"standardize": True, "l1_ratio": 1, "class_weight": "balanced"}], ids=str
)
def test_a_fit_allocates_a_small_share_of_x(large, form, parameters):
    X, y = form(large[0]), large[1]
    blocks, vectors = 2 * 4 * NUMPY.costs.block_bytes, 4 * 8 * len(y)
    assert (
        peak_bytes(lambda: LogisticRegression(n_jobs=2, **parameters).fit(X, y))
        < 0.05 * X.nbytes + blocks + vectors
    )


def test_folds_do_not_copy_x(large):
    assert (
        peak_bytes(lambda: LogisticRegressionCV(Cs=2, cv=3, n_jobs=2).fit(*large))
        < 0.2 * large[0].nbytes
    )


@pytest.mark.parametrize(
    "parameters", [{}, {"standardize": True, "C": 1e-3}, {"l1_ratio": 1}], ids=str
)
def test_a_million_sparse_columns_are_never_densified(parameters):
    X, y = make_sparse(20_000, 1_000_000, 20)
    model, state = LogisticRegression(**parameters), 50 * 8 * X.shape[1]
    assert peak_bytes(lambda: model.fit(X, y)) < 2 * (X.data.nbytes + X.indices.nbytes) + state
    assert model.converged_
    assert not model.coef_[0, X.sum(axis=0) == 0].any()


@pytest.mark.parametrize("dtype", [np.float32, np.int8, ">i2"])
def test_a_mapped_file_is_never_loaded(large, dtype, tmp_path):
    np.save(tmp_path / "X.npy", (large[0] * 9).astype(dtype))
    X, y, model = np.load(tmp_path / "X.npy", mmap_mode="r"), large[1], LogisticRegression(n_jobs=2)
    assert peak_bytes(lambda: model.fit(X, y).predict_proba(X)) < X.size
    np.testing.assert_array_equal(model.coef_, LogisticRegression().fit(np.array(X), y).coef_)
