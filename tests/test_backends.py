"""Choosing a backend, and each backend's primitives."""

import subprocess
import sys

import array_api_strict as strict
import numpy as np
import pytest
from scipy import sparse

from logitfit import LogisticRegression, available_backends, metrics
from logitfit.backends import NUMPY, to_numpy
from logitfit.losses import log_loss_for
from tests.reference import assert_keeps_promise, make

X, Y = make(500, 4)


def test_a_named_backend_moves_the_data_or_says_what_to_install(place):
    expected = LogisticRegression().fit(X, Y).coef_
    assert "numpy" in available_backends()
    for name in ("numpy", "cupy", "torch"):
        model = LogisticRegression(backend=name)
        if name in available_backends():
            np.testing.assert_allclose(model.fit(place(X), place(Y)).coef_, expected, atol=1e-10)
        else:
            with pytest.raises((ImportError, RuntimeError), match=r"[Ii]nstall"):
                model.fit(place(X), Y)


def test_a_model_from_a_gpu_predicts_without_one():
    model = LogisticRegression().fit(X, Y)
    expected = model.predict_proba(X)
    np.testing.assert_array_equal(
        model.set_params(backend="cupy", device=3).predict_proba(X), expected
    )


def test_devices():
    first, second = (strict.Device(name) for name in ("device1", "device2"))
    here, there = strict.asarray(X, device=first), strict.asarray(Y, device=second)
    for features in (here, X):
        with pytest.raises(ValueError, match=r"y is on device.*device2"):
            LogisticRegression().fit(features, there)
    with pytest.raises(ValueError, match="same device"):
        metrics.accuracy_score(strict.asarray(Y, device=first), there)
    assert_keeps_promise(LogisticRegression(device=second).fit(here, there), X, Y)
    with pytest.raises(RuntimeError, match="no float64"):
        LogisticRegression().fit(
            strict.asarray(X.astype(np.float32), device=strict.Device("no_float64")), Y
        )


def test_tensors_as_they_leave_a_network(place, torch):
    big, y = make(6000, 4)
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        tensor = place(big).to(dtype).requires_grad_() * 1
        with torch.autocast(tensor.device.type):
            model = LogisticRegression().fit(tensor, place(y))
        assert_keeps_promise(model, to_numpy(tensor.float()), y)
        probabilities = model.predict_proba(tensor)
        assert (probabilities.dtype, probabilities.requires_grad) == (torch.float32, False)
        assert_keeps_promise(
            LogisticRegression(backend="numpy").fit(tensor, y), to_numpy(tensor.float()), y
        )
    with pytest.raises(TypeError, match="cannot hold sparse"):
        LogisticRegression(backend="torch").fit(sparse.csr_array(X), Y)


@pytest.fixture
def torch(place):
    if place.name != "torch":
        pytest.skip("about PyTorch alone")
    return place.backend.torch


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("precision", ["high", "medium"])
def test_reduced_precision_in_pytorch_reaches_no_product(place, torch, precision, classes):
    narrow = []

    class Products(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            if "matmul" in function.__name__:
                narrow.append(arguments[0].dtype == torch.float32)
            return function(*arguments, **options or {})

    X, y = make(30_000, 40, classes)
    X = X.astype(np.float32)
    torch.set_float32_matmul_precision(precision)
    try:
        with Products():
            model = LogisticRegression(n_jobs=1).fit(place(X), y)
            probabilities = to_numpy(model.predict_proba(place(X)))
        assert torch.get_float32_matmul_precision() == precision
    finally:
        torch.set_float32_matmul_precision("highest")
    assert narrow
    assert not any(narrow)
    assert_keeps_promise(model, X, y)
    np.testing.assert_allclose(probabilities, model.predict_proba(X), atol=1e-5)


def test_a_pytorch_pass_makes_no_tensor_from_a_number(place, torch, monkeypatch):
    loss, margins, labels = log_loss_for(place.backend, 2), place([[50.0, -3]]), place([0, 1])
    for name in ("asarray", "as_tensor", "tensor"):
        monkeypatch.setattr(torch, name, None)
    losses, _ = loss.loss_and_residual(margins, labels)
    np.testing.assert_allclose(to_numpy(losses), np.logaddexp(0, [[50, 3]]))


def test_pytorch_out_of_memory_is_a_memory_error(place, torch, monkeypatch):
    def exhausted(*arguments, **options):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    monkeypatch.setattr(place.backend.xp.linalg, "cholesky", exhausted)
    monkeypatch.setattr("logitfit.fitting.problem.backend_for_parameters", lambda s, *_: s.backend)
    with pytest.raises(MemoryError, match=r"ran out of memory.*2\.00 GiB"):
        LogisticRegression(C=np.inf).fit(place(X), Y)


def test_a_bad_matrix_has_no_cholesky_factor(place):
    for bad in ([[1.0, 2], [2, 1]], [[1, np.nan], [np.nan, 1]], [[np.inf, 0], [0, 1]]):
        with place.backend.session():
            factor = place.backend.cholesky(place(bad))
            assert factor is None or not factor.fault < 1


def test_a_bad_cholesky_factor_that_does_not_raise_is_caught(monkeypatch, use_costs):
    use_costs(host_parameters=0)
    true_cholesky, calls = strict.linalg.cholesky, []

    def silently_wrong(matrix):
        calls.append(matrix)
        return true_cholesky(matrix) * (1e6 if len(calls) % 2 else 1)

    monkeypatch.setattr(strict.linalg, "cholesky", silently_wrong)
    assert_keeps_promise(LogisticRegression(C=np.inf).fit(strict.asarray(X), Y), X, Y)
    assert calls


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("count", [1, 3])
def test_products_on_a_range_of_rows(place, order, count):
    backend, rows = place.backend, place(np.asarray(X, order=order))[7:400, :]
    rows = backend.pack(rows, rows.dtype)
    np.testing.assert_allclose(
        to_numpy(backend.times(rows, place(X[:count]))), X[:count] @ X[7:400].T
    )
    np.testing.assert_allclose(
        to_numpy(backend.transposed_times(rows, place(X[:393, :count].T))),
        X[:393, :count].T @ X[7:400],
    )


def test_uploads_arrive_whole_and_in_order(place, monkeypatch):
    monkeypatch.setattr("logitfit.backends.cupy._PINNED_BYTES", 1024)
    parts = [X[:100], np.asfortranarray(X)[100:333], X[333:]]
    with place.backend.session():
        uploaded = [
            to_numpy(part) for part in place.backend.upload_ahead(parts, place.backend.xp.float32)
        ]
    np.testing.assert_array_equal(np.concatenate(uploaded), X.astype(np.float32))


def test_importing_and_fitting_load_no_optional_library():
    code = (
        "import sys, logitfit; logitfit.LogisticRegression().fit([[0], [1]], [0, 1]);"
        "print(*{'cupy', 'torch', 'dask', 'distributed', 'matplotlib'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("rows", [slice(None), slice(3, 2990)])
def test_products_that_are_cut_into_runs_of_rows(order, rows):
    rng = np.random.default_rng(0)
    X = np.asarray(rng.standard_normal((3001, 150)), order=order)[rows]
    coef, values = rng.standard_normal((7, 150)), rng.standard_normal((7, len(X)))
    np.testing.assert_allclose(NUMPY.times(X, coef), coef @ X.T, atol=1e-11)
    np.testing.assert_allclose(NUMPY.transposed_times(X, values), values @ X, atol=1e-11)
