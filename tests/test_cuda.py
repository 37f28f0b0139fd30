"""What only a CUDA card can show: arrays of other libraries, and the limits of its memory."""

import numpy as np
import pytest
from scipy import sparse

from logitfit import LogisticRegression
from tests.reference import assert_keeps_promise, make, make_sparse


@pytest.fixture
def cupy(place):
    if place.name != "cupy":
        pytest.skip("about CuPy alone")
    return place.backend.cupy


@pytest.fixture
def limit_memory(cupy):
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    yield lambda extra: pool.set_limit(size=pool.total_bytes() + extra)
    pool.set_limit(size=0)


def test_tensors_and_cupy_arrays_cross_without_a_copy(cupy, place):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no CUDA device")
    X, y = make(6000, 4)
    tensor = torch.asarray(X, device="cuda").requires_grad_()
    assert place.backend.asarray(tensor).data.ptr == tensor.data_ptr()
    for dtype in (torch.float64, torch.float16, torch.bfloat16):
        model = LogisticRegression(backend="cupy").fit(tensor.to(dtype), torch.asarray(y).cuda())
        seen = tensor.detach().to(dtype).to(torch.promote_types(dtype, torch.float32))
        assert_keeps_promise(model, seen.cpu().numpy(), y)
    assert_keeps_promise(LogisticRegression(backend="torch").fit(cupy.asarray(X), y), X, y)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_sparse_blocks_that_are_empty_or_start_anywhere(
    cupy, place, monkeypatch, classes, l1_ratio
):
    monkeypatch.setattr("logitfit.data.sparse._MOST_ROWS", 333)
    X, y = make_sparse(3001, 101, 7, classes)
    X = sparse.diags_array(1.0 * (np.arange(3001) // 700 != 1)) @ X
    model = LogisticRegression(l1_ratio=l1_ratio).fit(place.sparse(X), cupy.asarray(y))
    assert_keeps_promise(model, X, y)
    nothing = place.sparse(sparse.csr_array(X.shape))
    np.testing.assert_allclose(
        model.decision_function(nothing).get().reshape(3001, -1)[-1], model.intercept_
    )


def test_tf32_does_not_reach_a_fit(cupy):
    X, y = make(5000, 40, 4)
    given = cupy.asarray(X, np.float32)
    expected = LogisticRegression().fit(given, y)
    linalg = cupy._core._routines_linalg
    exact = (given.T @ given).get()
    cupy._core.set_compute_type(np.float32, linalg.COMPUTE_TYPE_TF32)  # as CUPY_TF32=1 does
    try:
        assert not np.array_equal((given.T @ given).get(), exact)
        np.testing.assert_array_equal(LogisticRegression().fit(given, y).coef_, expected.coef_)
    finally:
        cupy._core.set_compute_type(np.float32, linalg.COMPUTE_TYPE_DEFAULT)


def test_host_data_beyond_the_card_gives_the_same_model(limit_memory):
    X, y = make(2_000_000, 32)
    X = X.astype(np.float32)
    expected = LogisticRegression().fit(X, y)
    limit_memory(X.nbytes * 3 // 4)
    model = LogisticRegression(backend="cupy").fit(X, y)
    assert model.converged_
    assert model.loss_curve_[-1] == pytest.approx(expected.loss_curve_[-1], rel=1e-6)


def test_running_out_of_memory_says_how_much_was_needed(place, limit_memory):
    X, y = map(place, make(1_000_000, 4))
    limit_memory(1 << 20)
    with pytest.raises(MemoryError, match=r"ran out of memory.* [\d,]+ bytes"):
        LogisticRegression().fit(X, y)
