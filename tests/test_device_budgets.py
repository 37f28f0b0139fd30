"""What default fits ask of a card, counted on the dry device."""

from typing import NamedTuple

import numpy as np
import pytest
from scipy import sparse

from logitfit import LogisticRegression
from logitfit.backends import NUMPY, Backend, backend_of
from logitfit.backends.costs import GPU
from logitfit.fitting import Settings
from logitfit.fitting.problem import Problem
from tests import dry_device
from tests.dry_device import forbid_reads, record
from tests.reference import assert_keeps_promise, make, make_sparse

FIXED_BYTES = 256e6  # that a fit may add to a tenth of X


@pytest.fixture
def cupy(place, use_costs):
    if place.name != "cupy" or not dry_device.is_active():
        pytest.skip("counted on the dry device")
    use_costs()
    return place.backend.cupy


class Budget(NamedTuple):
    passes: float
    launches: int
    reads: int
    traffic: float  # elements that CuPy's own kernels go through, over those of X
    kernels: int = 25  # that a first fit compiles


def table(n, p, classes, rho, informative=None):
    """float32 columns with correlation rho^|i-j|, and class scores of standard deviation 2."""
    rng = np.random.default_rng(0)
    mixing = np.linalg.cholesky(rho ** abs(np.subtract.outer(np.arange(p), np.arange(p))))
    X = rng.standard_normal((n, p), dtype=np.float32) @ mixing.T.astype(np.float32)
    coef = rng.standard_normal((p, classes), dtype=np.float32)
    coef[rng.permutation(p)[informative or p :]] = 0
    scores = X @ coef
    return X, np.argmax(2 * scores / scores.std() + rng.gumbel(size=scores.shape), axis=1)


FITS = {
    "50,000 x 50": ((50_000, 50, 2, 0.5), {}, Budget(11, 170, 16, 4)),
    "1M x 100": ((1_000_000, 100, 2, 0.9), {}, Budget(8, 175, 14, 2, kernels=28)),
    "5M x 28": ((5_000_000, 28, 2, 0.5), {}, Budget(9, 190, 14, 3)),
    "10 classes": ((200_000, 256, 10, 0.9), {"C": 0.1}, Budget(20, 630, 28, 7, 60)),
    "100 classes": ((50_000, 256, 100, 0.9), {"C": 0.1}, Budget(16, 600, 25, 35, 60)),
    "lasso": ((200_000, 500, 2, 0.5, 50), {"C": 0.005, "l1_ratio": 1}, Budget(9.1, 300, 25, 4)),
    "wide lasso": ((2000, 5000, 2, 0.6, 50), {"C": 0.05, "l1_ratio": 1}, Budget(8, 300, 30, 5)),
}


@pytest.mark.parametrize(("shape", "parameters", "budget"), FITS.values(), ids=FITS)
def test_a_default_fit_is_lean(cupy, shape, parameters, budget):
    X, y = table(*shape)
    given = cupy.asarray(X), cupy.asarray(y)
    backend_of(given[0])  # a process tries CuPy once, which is no part of a fit
    with record() as log:
        model = LogisticRegression(**parameters).fit(*given)
    on_cpu = LogisticRegression(**parameters).fit(X, y)
    assert model.converged_
    assert model.loss_curve_[-1] == pytest.approx(on_cpu.loss_curve_[-1], rel=1e-6)
    used = Budget(model.n_passes_, log.launches, log.reads, log.traffic / X.size, len(log.kernels))
    assert all(np.less_equal(used, budget)), used
    assert log.peak_bytes <= 0.1 * X.nbytes + FIXED_BYTES
    assert not log.cub_kernels


@pytest.mark.parametrize(
    "prepare",
    [
        lambda X: X.astype(np.float16),
        lambda X: X + np.float32(1000),
        lambda X: X.repeat(2, axis=1)[:, ::2],
    ],
    ids=["float16", "shifted", "strided"],
)
def test_rows_that_need_converting_stay_within_the_memory_limit(cupy, prepare):
    X, y = map(cupy.asarray, table(1_500_000, 60, 2, 0.5))
    X, weights = prepare(X), cupy.linspace(1, 2, len(y))
    with record() as log:
        assert LogisticRegression(standardize=True).fit(X, y, weights).converged_
    assert log.peak_bytes <= 0.1 * X.nbytes + FIXED_BYTES


def descents(X, y):
    """Return the logs of two fits, the second of which makes one more pass."""
    logs = []
    for steps in (2, 3):
        model = LogisticRegression(solver="gd", tol=0, learning_rate=0.01, max_iter=steps)
        with record() as log:
            model.fit(X, y)
        logs.append(log)
    return logs


@pytest.mark.parametrize(("classes", "launches", "touches"), [(2, 10, 0), (20, 20, 4)])
def test_a_pass_is_fused_and_is_read_in_one_copy(cupy, classes, launches, touches):
    X, y = map(cupy.asarray, make(20_000, 30, classes))
    before, after = descents(X.astype(np.float32), y)
    assert after.reads - before.reads == 1
    assert after.launches - before.launches <= launches
    assert after.traffic - before.traffic < (touches * classes + 6) * len(y)


@pytest.mark.parametrize("classes", [2, 4])
def test_fortran_ordered_rows_are_used_in_place(cupy, use_costs, classes):
    X, y = make(60_000, 100, classes)
    use_costs(view_bytes=X.nbytes // 4)
    given = cupy.asfortranarray(cupy.asarray(X))
    assert descents(given, y)[1].traffic < descents(cupy.asarray(X), y)[1].traffic + X.size / 10
    assert_keeps_promise(LogisticRegression().fit(given, y), X, y)


@pytest.mark.parametrize("layout", ["dense", "sparse"])
@pytest.mark.parametrize("classes", [2, 4])
def test_no_gradient_pass_reads_the_device(cupy, place, monkeypatch, layout, classes):
    X, y = make_sparse(20_000, 300, 8, classes)
    fold, count = Backend.fold, []

    def without_reads(*arguments):
        count.append(1)
        with forbid_reads():
            return fold(*arguments)

    monkeypatch.setattr("logitfit.data.sparse._MOST_ROWS", 3000)
    given = place.sparse(X) if layout == "sparse" else place(X.toarray())
    with LogisticRegression()._training(given, y, None, None) as data:
        objective = Problem(data.training, Settings()).objective
        monkeypatch.setattr(Backend, "fold", without_reads)
        assert objective.evaluate(objective.null()).value > 0
    assert count


def test_sparse_softmax_coefficients_are_not_copied_for_each_block(cupy, place, monkeypatch):
    X, y = make_sparse(20_000, 3000, 8, 10)
    monkeypatch.setattr("logitfit.data.sparse._MOST_ROWS", 2000)
    _, log = descents(place.sparse(X), y)
    in_products = [e for e in log.of("kernel") if any("sparse.py" in w for w in e.where[:2])]
    assert in_products
    assert not [e for e in in_products if "copy" in e.name and e.size == 10 * 3000]


def test_a_sparse_host_matrix_is_pinned_in_pieces(cupy, monkeypatch):
    monkeypatch.setattr("logitfit.backends.cupy._PINNED_BYTES", 1 << 18)
    X, y = make_sparse(30_000, 500, 60)
    with record() as log:
        model = LogisticRegression(backend="cupy").fit(sparse.coo_array(X), y)
    assert_keeps_promise(model, X, y)
    assert log.peak_pinned_bytes < X.data.nbytes / 4


@pytest.mark.parametrize("classes", [2, 9])
def test_a_fit_on_another_card_leaves_the_labels_on_theirs(cupy, classes):
    X, y = make(20_000, 8, classes)
    given = cupy.asarray(y), cupy.ones(len(y))
    with record() as log:
        model = LogisticRegression(backend="cupy", device=1).fit(X, *given)
    assert_keeps_promise(model, X, y)
    assert {e.card for e in log.of("kernel") if "labels.py" in "".join(e.where)} == {0}
    assert {event.card for event in log.of("library")} == {1}


@pytest.mark.parametrize(
    ("shape", "parameters", "on_host"),
    [
        ((3000, 40), {}, True),
        ((1100, 1100), {}, False),
        ((1100, 1100), {"l1_ratio": 1, "C": 0.05}, True),
        ((30, GPU.host_parameters + 1), {"l1_ratio": 1}, False),
        ((3000, 40), {"solver": "sgd"}, False),
    ],
)
def test_only_a_small_state_lies_on_the_host(cupy, shape, parameters, on_host):
    X, y = make(*shape)
    with LogisticRegression()._training(cupy.asarray(X), y, None, None) as data:
        assert (Problem(data.training, Settings(**parameters)).backend is NUMPY) == on_host
    assert LogisticRegression(**parameters).fit(cupy.asarray(X), y).score(X, y) > 0.7


def test_a_tiny_fit_makes_no_pass_on_the_card(cupy):
    X, y = make(500, 10)
    with record() as log:
        model = LogisticRegression().fit(cupy.asarray(X), y)
    assert_keeps_promise(model, X, y)
    assert log.launches < 15
