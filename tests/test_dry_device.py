"""The dry device itself: it gives right answers, refuses what it cannot do, and sees faults."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse

from logitfit import LogisticRegression
from logitfit.backends import Backend, CupyBackend
from tests import dry_device
from tests.dry_device import Fault, forbid_reads, record
from tests.reference import make

# More rows than the 512 threads of a block, and no multiple of them, so that kernels take their
# paths for several blocks and for a remainder.
X = np.random.default_rng(0).standard_normal((1300, 7))
SQUARE = X.T @ X


@pytest.fixture
def cupy(place):
    if place.name != "cupy" or not dry_device.is_active():
        pytest.skip("about the dry device alone")
    return place.backend.cupy


OPERATIONS = {
    "elementwise": lambda xp, x: xp.where(x > 0, xp.log1p(abs(x)), xp.exp(x) * x[0]),
    "float16": lambda xp, x: x.astype("f2").astype("f8"),
    "strided copy": lambda xp, x: xp.asfortranarray(x[::-3, 1:].copy()),
    "precompiled sums": lambda xp, x: x.sum(axis=1) + x.sum() + x.argmax(),
    "plain reductions": lambda xp, x: x.sum(axis=0) + x.argmin(axis=0),
    "CUB block reductions": lambda xp, x: x.astype("f4").sum(dtype="f8") + (x.T.copy() > 3).any(1),
    "scans": lambda xp, x: x.cumsum(axis=0).ravel() + x.cumsum(),
    "masks": lambda xp, x: x[x > 0] + xp.nonzero(x > 0)[0],
    "sorts": lambda xp, x: xp.sort(x, axis=0) + xp.argsort(x, axis=1) + xp.lexsort(x.T)[:, None],
    "searches": lambda xp, x: xp.searchsorted(xp.unique(xp.floor(x)), x),
    "counts": lambda xp, x: xp.bincount((x > 0).sum(1)) + xp.bincount((x > 0).sum(1), x[:, 0]),
    "gathers": lambda xp, x: xp.concatenate([x[xp.asarray([5, 2, 2])], x[:2]] * 5),
    "products": lambda xp, x: (x.T @ x) @ x[0] + x[:7, :3] @ x[:3, 0],
    "batched product": lambda xp, x: x.reshape(13, 7, 100) @ x.reshape(13, 100, 7),
    "broadcast product": lambda xp, x: x.reshape(13, 100, 7) @ x[:7],
    "inverses": lambda xp, x: xp.linalg.inv(x[:21].reshape(3, 7, 7)) + xp.linalg.inv(x[:7]),
    "batched cholesky": lambda xp, x: xp.linalg.cholesky(xp.stack([x.T @ x, xp.eye(7)])),
    "cholesky": lambda xp, x: xp.linalg.cholesky(x.T @ x),
    "qr": lambda xp, x: xp.linalg.qr(x, mode="r"),
    "solve": lambda xp, x: xp.linalg.solve(x[:7], x[7:14, :2]),
    "batched solve": lambda xp, x: xp.linalg.solve(x[:21].reshape(3, 7, 7), x[:6].reshape(3, 7, 2)),
    "eigenvectors": lambda xp, x: abs(xp.linalg.eigh(x.T @ x)[1]) * xp.linalg.eigvalsh(x.T @ x),
}


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_results_equal_numpys(cupy, operation):
    result = operation(cupy, cupy.asarray(X)).get()
    np.testing.assert_allclose(result, operation(np, X), rtol=1e-9, atol=1e-11, strict=True)


SPARSE_OPERATIONS = {
    "vector": lambda xp, a: a.T @ (a @ xp.arange(7.0)),
    "matrix": lambda xp, a: a.T @ (a @ xp.asarray(SQUARE)),
    "difference": lambda xp, a: (a[:9] - a[9:18]).toarray(),
    "conversions": lambda xp, a: a.tocsc().tocoo().tocsr().toarray(),
    "gathers": lambda xp, a: a[xp.asarray([9, 2, 4])][:, xp.asarray([6, 0, 3])].toarray(),
}


@pytest.mark.parametrize("operation", SPARSE_OPERATIONS.values(), ids=SPARSE_OPERATIONS)
def test_sparse_results_equal_scipys(cupy, place, operation):
    matrix = sparse.csr_array(X * (X > 0))
    result = operation(cupy, place.sparse(matrix)).get()
    np.testing.assert_allclose(result, operation(np, matrix), rtol=1e-12, strict=True)


def test_triangular_routines_use_one_triangle(cupy):
    from cupyx.scipy.linalg import solve_triangular

    np.testing.assert_allclose(cupy.cublas.syrk("T", cupy.asarray(X)).get(), np.triu(SQUARE))
    solution = solve_triangular(cupy.asarray(SQUARE), cupy.asarray(X.T), lower=True)
    np.testing.assert_allclose(np.tril(SQUARE) @ solution.get(), X.T)


def test_a_fused_function_is_one_launch(cupy):
    @cupy.fuse
    def fused(a, b):
        return cupy.exp(a) * b, a - b

    x = cupy.asarray(X)
    with record() as log:
        product, difference = fused(x, x[0])
    assert (log.launches, log.traffic, len(log.kernels)) == (1, X.size, 1)
    np.testing.assert_allclose(product.get(), np.exp(X) * X[0])
    np.testing.assert_allclose(difference.get(), X - X[0])


def test_float32_sums_are_not_added_in_one_run(cupy):
    # One run would be off by 1%.
    tenths = cupy.full((1 << 20, 2), 0.1, "f4")
    for total in (tenths.sum() / 2, tenths.sum(axis=0)[0], tenths[:, 0].sum()):
        assert float(total) == pytest.approx(0.1 * len(tenths), rel=1e-4)


def test_tf32_rounds_the_inputs_of_a_product(cupy):
    from cupy._core import _routines_linalg as linalg

    x, eye = cupy.full((4, 4), 1 + 2**-10 + 2**-12, "f4"), cupy.eye(4, dtype="f4")
    assert float((x @ eye)[0, 0]) == 1 + 2**-10 + 2**-12
    before = linalg.get_compute_type("f4")
    linalg.set_compute_type("f4", linalg.COMPUTE_TYPE_TF32)
    try:
        assert float((x @ eye)[0, 0]) == 1 + 2**-10
    finally:
        linalg.set_compute_type("f4", before)


def test_unwritten_memory_is_nan_even_when_reused(cupy):
    for _ in range(2):
        array = cupy.empty(100)
        assert np.isnan(array.get()).all()
        array[...] = 0
        del array


def test_the_log_counts_each_kind_of_request(cupy):
    held = cupy.ones(1 << 20)
    with record() as log:
        x = cupy.asarray(np.ones((128, 64)))
        total = (x * 2).sum(axis=0)
        float(total[0] + (x.T @ x)[0, 0])
    assert (log.uploads, log.uploaded_bytes, log.peak_pinned_bytes) == (1, x.nbytes, x.nbytes)
    assert (log.reads, log.waits, len(log.of("library")), log.cards) == (1, 1, 1, {0})
    assert (log.launches, log.traffic) == (4, 2 * x.size + 1)
    assert log.peak_bytes == 2 * x.nbytes + total.nbytes
    with record() as log:
        held.sum(dtype="f4")
    assert len(log.cub_kernels) == len(log.kernels) == 2  # one for each of its two stages


def test_each_thread_has_its_own_card(cupy):
    first = cupy.arange(5.0)
    with cupy.cuda.Device(1), ThreadPoolExecutor(1) as pool:
        assert pool.submit(cupy.cuda.runtime.getDevice).result() == 0
        with record() as log:
            second = cupy.asarray(first) + 1
        with pytest.raises(ValueError, match="different from the current device"):
            first + 1
    assert (second.device.id, log.cards) == (1, {1})
    assert second.get().tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda cupy: cupy.linalg.qr(cupy.eye(3)), "cusolverDnDorgqr"),
        (lambda cupy: cupy.cublas.nrm2(cupy.ones(3)), "cublasDnrm2"),
        (lambda cupy: cupy.random.rand(3), "curandCreateGenerator"),
        (lambda cupy: cupy.cuda.malloc_managed(8), "mallocManaged"),
        (lambda cupy: cupy.cuda.runtime.deviceGetLimit(0), "deviceGetLimit"),
        (lambda cupy: cupy.ElementwiseKernel("", "int32 y", "y = __brev(i)")(size=1), "__brev"),
    ],
)
def test_what_is_not_modelled_fails_by_name(cupy, call, name):
    with pytest.raises(Fault, match=name):
        call(cupy)


def test_nvrtc_judges_each_kernel(cupy):
    # The host's compiler would accept this.
    kernel = cupy.ElementwiseKernel("", "int32 y", "y = strlen(__FILE__)")
    with pytest.raises(cupy.cuda.compiler.CompileException):
        kernel(size=1)


def sgemv(cupy, matrix, vector, **changes):
    """Multiply a C-ordered matrix by a vector, with some of cuBLAS's arguments changed."""
    from cupy_backends.cuda.libs import cublas

    result, scalars = cupy.empty(len(matrix), "f4"), np.array([1, 0], "f4")
    rows, columns = matrix.shape
    arguments = {
        "handle": cupy.cuda.device.get_cublas_handle(), "trans": 1, "m": columns, "n": rows,
        "alpha": scalars.ctypes.data, "A": matrix.data.ptr, "lda": columns,
        "x": vector.data.ptr, "incx": 1, "beta": scalars[1:].ctypes.data,
        "y": result.data.ptr, "incy": 1,
    }  # fmt: skip
    cublas.sgemv(*(arguments | changes).values())
    return result


def test_library_operands_are_checked(cupy):
    matrix, vector = cupy.asarray(X, "f4"), cupy.ones(7, "f4")
    np.testing.assert_allclose(sgemv(cupy, matrix, vector, m=5).get(), X[:, :5].sum(1), atol=1e-5)
    with cupy.cuda.Device(1):
        elsewhere, other_handle = cupy.ones(7, "f4"), cupy.cuda.device.get_cublas_handle()
    for changes, message in [
        ({"lda": 6}, "leading dimension"),
        ({"lda": 8}, "beyond its allocation"),
        ({"A": X.ctypes.data}, "not in a live device allocation"),
        ({"alpha": vector.data.ptr}, "not on the host"),
        ({"x": elsewhere.data.ptr}, "card 1's memory"),
        ({"handle": other_handle}, "not one of card 0's"),
    ]:
        with pytest.raises(Fault, match=f"cublasSgemv: .*{message}"):
            sgemv(cupy, matrix, vector, **changes)


@pytest.fixture
def fit(cupy):
    """Return a function that records a float32 fit, and the size of its X."""
    X, y = make(100_000, 100)  # too large to be packed into float64
    X, y = cupy.asarray(X, "f4"), cupy.asarray(y)

    def fit():
        with record() as log:
            LogisticRegression().fit(X, y)
        return log, X.size

    return fit


@pytest.mark.parametrize(
    ("dtype", "changes", "error", "message"),
    [
        ("f8", {}, Fault, "float64 values were passed as float32"),
        ("f4", {"alpha": np.ones(1, "f4").ctypes}, TypeError, "integer"),
    ],
    ids=["an operand", "a pointer"],
)
def test_a_wrong_argument_to_cublas_stops_a_fit(  # noqa: PLR0913, PLR0917
    cupy, fit, monkeypatch, dtype, changes, error, message
):
    def times(self, matrix, coef):
        return cupy.stack([sgemv(cupy, matrix, row.astype(dtype), **changes) for row in coef])

    monkeypatch.setattr(CupyBackend, "times", times)
    with pytest.raises(error, match=message):
        fit()


def test_a_hidden_copy_of_x_shows_in_the_log(cupy, place, fit, monkeypatch):
    def times(self, matrix, coef):
        return (coef.astype("f8") @ matrix.T).astype(matrix.dtype)

    honest, size = fit()
    monkeypatch.setattr(CupyBackend, "times", times)
    faulty, _ = fit()
    assert faulty.traffic > honest.traffic + 2 * size
    copies = [event for event in faulty.of("kernel") if "float32_float64" in event.name]
    assert max(copies, key=lambda event: event.size).where[0].startswith("data/")

    # A fit's peak may lie elsewhere, so that is taken around one product.
    matrix, coef = cupy.asarray(X, "f4"), cupy.ones((1, 7), "f4")
    with record() as faulty:
        place.backend.times(matrix, coef)
    monkeypatch.undo()
    with record() as honest:
        place.backend.times(matrix, coef)
    assert faulty.peak_bytes > 2 * matrix.nbytes > 8 * honest.peak_bytes


def test_a_read_inside_a_pass_is_caught(fit, monkeypatch):
    fold, transposed_times = Backend.fold, CupyBackend.transposed_times

    def guarded(self, *arguments):
        with forbid_reads():
            return fold(self, *arguments)

    def peeking(self, matrix, values, *others):
        float(values[0, 0])
        return transposed_times(self, matrix, values, *others)

    monkeypatch.setattr(Backend, "fold", guarded)
    fit()
    monkeypatch.setattr(CupyBackend, "transposed_times", peeking)
    with pytest.raises(Fault, match="reads are forbidden"):
        fit()


def test_other_processes_can_use_the_device(cupy, tmp_path):
    script, root = tmp_path / "script.py", Path(__file__).parents[1]
    script.write_text("import sys, cupy; print(cupy.arange(float(sys.argv[1])).sum())")
    startup = {"PYTHONPATH": str(root / "tests/dry_device/startup")}
    for launcher, variables in [(["-m", "tests.dry_device"], {}), ([], startup)]:
        command = [sys.executable, *launcher, script, "5"]
        done = subprocess.run(
            command, cwd=root, env=os.environ | variables, capture_output=True, check=False
        )
        assert (done.returncode, done.stdout, done.stderr) == (0, b"10.0\n", b"")
