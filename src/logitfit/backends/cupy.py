"""CuPy, with cuBLAS, cuSOLVER and cuSPARSE."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import array_api_compat
import numpy as np

from logitfit.backends.base import Array, Backend, DType

_INSTALL = "Install logitfit's extra for your CUDA version: 'cuda12' or 'cuda13'."
# cupy.asarray would pin a copy of a whole host array, so uploads go through two buffers this big.
_PINNED_BYTES = 1 << 26
_DLPACK_CUDA = 2


@cache
def _working_cupy() -> Any:
    """Import CuPy and try it: a missing driver or toolkit library shows only on first use."""
    try:
        import cupy
    except ImportError as error:
        raise ImportError(f"backend='cupy' needs CuPy. {_INSTALL}") from error
    try:
        probe = cupy.ones((2, 2), dtype=cupy.float32)
        float(cupy.exp(probe @ probe)[0, 0])
    except Exception as error:  # each missing part raises a class of its own
        raise RuntimeError(
            f"backend='cupy' cannot run here ({type(error).__name__}: {error}). It needs an "
            f"NVIDIA GPU, its driver, and the CUDA libraries. {_INSTALL}"
        ) from error
    return cupy


def is_on_cuda(array: Any) -> bool:
    """Say whether an array of any library lies on a CUDA card."""
    return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] == _DLPACK_CUDA


def sparse_values(data: Any) -> Any:
    """Return a CuPy sparse matrix's values, which know their card; anything else as it is."""
    return data.data if type(data).__module__.startswith("cupyx.scipy.sparse") else data


class CupyBackend(Backend):
    """One CUDA card."""

    def __init__(self, device: Any = None) -> None:
        self.cupy = _working_cupy()
        import array_api_compat.cupy as xp
        import cupy.cublas
        import cupyx.cusparse
        import cupyx.scipy.linalg
        import cupyx.scipy.sparse

        self.cupyx = cupyx
        if not isinstance(device, cupy.cuda.Device):
            device = cupy.cuda.Device(_card_number(device, cupy.cuda.runtime.getDeviceCount()))
        super().__init__(xp, device)

    def asarray(self, values: Any, dtype: DType = None) -> Array:
        cupy = self.cupy
        with self.device:
            if is_on_cuda(values) and not isinstance(values, cupy.ndarray):
                if array_api_compat.is_torch_array(values):
                    values = values.detach()
                    # CuPy has no bfloat16.
                    values = values.float() if str(values.dtype) == "torch.bfloat16" else values
                values = cupy.from_dlpack(values)
            if isinstance(values, cupy.ndarray):
                return cupy.asarray(values, dtype)
            if isinstance(values, np.ndarray) and values.nbytes > _PINNED_BYTES:
                (uploaded,) = self.upload_ahead(
                    [values], values.dtype.newbyteorder("=") if dtype is None else dtype
                )
                return uploaded
            return super().asarray(values, dtype)

    def free_bytes(self) -> float:
        with self.device:
            pool = self.cupy.get_default_memory_pool()
            free = self.device.mem_info[0] + pool.free_bytes()
            return float(
                min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free
            )

    def upload_ahead(self, arrays: Sequence[Array], dtype: DType) -> Iterator[Array]:
        # Kernels run asynchronously, so when the caller asks for the next array the card is still
        # working on the last, and the copies on a second stream overlap that work.
        cuda = self.cupy.cuda
        compute, copy = cuda.get_current_stream(), cuda.Stream(non_blocking=True)
        size = max(_PINNED_BYTES // np.dtype(dtype).itemsize, arrays[0][:1].size)
        buffers = [(self.cupyx.empty_pinned(size, dtype), cuda.Event()) for _ in range(2)]
        following = self.cupy.empty(arrays[0].shape, dtype), compute.record()
        for index, array in enumerate(arrays):
            # The pool may hand out memory that earlier kernels still read. So a target is taken
            # one turn early, and is written once the work queued before that is done.
            target, allocated = following
            copy.wait_event(allocated)
            try:
                self._upload(array, target, buffers, copy)
            except BaseException:
                copy.synchronize()  # the target must not go back to the pool while it is written
                raise
            compute.wait_event(copy.record())
            if index + 1 < len(arrays):
                following = self.cupy.empty(arrays[index + 1].shape, dtype), compute.record()
            else:
                copy.synchronize()  # before the pinned buffers are let go
            yield target

    def _upload(self, array: Array, target: Array, buffers: list[Any], stream: Any) -> None:
        step = max(1, buffers[0][0].size * len(array) // array.size)
        for start in range(0, len(array), step):
            piece = array[start : start + step]
            buffers.reverse()
            buffer, emptied = buffers[0]
            emptied.synchronize()
            staged = buffer[: piece.size].reshape(piece.shape)
            staged[...] = piece
            target[start : start + step].set(staged, stream=stream)
            emptied.record(stream)

    def is_packed(self, matrix: Array) -> bool:
        return bool(matrix.flags.forc)

    def pack(self, matrix: Array, dtype: DType) -> Array:
        return matrix.astype(dtype, order="K", copy=not matrix.flags.forc)

    def take(self, matrix: Array, indices: Array, axis: int) -> Array:
        return matrix[:, indices] if axis else matrix[indices]

    def total(self, values: Array, axis: int | None = None) -> Array:
        # CuPy spreads a sum over the card only if it has one result, or very many.
        cupy = self.cupy
        if axis != 1 or values.ndim != 2 or len(values) > 128 or values.shape[1] < 1 << 16:
            return cupy.sum(values, axis, cupy.float64)
        if len(values) == 1:
            return cupy.sum(values, None, cupy.float64)[None]
        whole = values.shape[1] // 4096 * 4096
        pieces = cupy.sum(values[:, :whole].reshape(len(values), -1, 4096), 2, cupy.float64)
        return pieces.sum(1) + cupy.sum(values[:, whole:], 1, cupy.float64)

    def _gemv(self, transpose: str, matrix: Array, vector: Array) -> Array:
        # `@` would call gemm, which is not made for a single vector.
        result = self.cupy.zeros(matrix.shape[transpose == "T"], matrix.dtype)
        self.cupy.cublas.gemv(transpose, 1, matrix, self.cupy.ascontiguousarray(vector), 0, result)
        return result[None, :]

    def times(self, matrix: Array, coef: Array) -> Array:
        return self._gemv("N", matrix, coef[0]) if len(coef) == 1 else coef @ matrix.T

    def transposed_times(self, matrix: Array, values: Array) -> Array:
        return self._gemv("T", matrix, values[0]) if len(values) == 1 else values @ matrix

    def _invert_triangle(self, lower: Array) -> Array:
        return self.cupyx.scipy.linalg.solve_triangular(lower, self.eye(len(lower)), lower=True)

    def class_totals(self, labels: Array, weights: Array | None, n_classes: int) -> Array:
        if n_classes <= 16:  # atomic additions to so few totals would queue up
            return super().class_totals(labels, weights, n_classes)
        weights = None if weights is None else weights.astype(np.float64)
        return self.cupy.bincount(labels, weights, n_classes).astype(np.float64)

    @property
    def sparse(self) -> Any:
        return self.cupyx.scipy.sparse

    def as_csr(self, matrix: Any) -> Any:
        # Products and conversions call sum_duplicates() on their operand, in place.
        with self.device:
            if not self.sparse.issparse(matrix):
                matrix = matrix.tocsr()
                matrix = matrix.astype(self.compute_dtype(matrix.dtype), copy=False)
            else:
                with sparse_values(matrix).device:
                    if matrix.format != "csr" or not matrix.has_canonical_format:
                        matrix = matrix.copy().tocsr()
                if matrix.data.device != self.device:
                    parts = tuple(map(self.asarray, (matrix.data, matrix.indices, matrix.indptr)))
                    matrix = self.sparse.csr_matrix(parts, shape=matrix.shape)
            matrix = self.sparse.csr_matrix(matrix)
            matrix.sum_duplicates()
            return matrix

    def csr_rows(self, matrix: Any, start: int, stop: int) -> Any:
        first, last = (int(matrix.indptr[row]) for row in (start, stop))
        indptr = matrix.indptr[start : stop + 1] - first
        parts = matrix.data[first:last], matrix.indices[first:last], indptr
        rows = self.sparse.csr_matrix(parts, shape=(stop - start, matrix.shape[1]))
        rows.has_canonical_format = True
        return rows

    def csr_to_dense(self, matrix: Any) -> Array:
        # toarray() would copy and sort entries that are already in order.
        if not matrix.data.size:
            return self.cupy.zeros(matrix.shape, matrix.dtype)
        matrix.sum_duplicates()
        return self.cupyx.cusparse.sparseToDense(matrix)

    def csr_like(self, matrix: Any, data: Array) -> Any:
        other = self.sparse.csr_matrix(matrix)  # shares the arrays, and does not wait for the card
        other.data = data
        other.has_canonical_format = True
        return other

    @contextmanager
    def session(self, n_jobs: int | None = None) -> Iterator[None]:
        with self.device:
            try:
                yield
            except self.cupy.cuda.memory.OutOfMemoryError as error:
                raise MemoryError(
                    f"The GPU ran out of memory: {error} Free some, or pass X as a host array, "
                    "of which only what fits is kept on the card."
                ) from error


def _card_number(device: Any, count: int) -> int | None:
    name = str(device).removeprefix("cuda").removeprefix(":")
    if device is None or not name:
        return None
    if not name.isdigit() or int(name) >= count:
        raise ValueError(f"device={device!r} is not one of this machine's {count} CUDA device(s).")
    return int(name)
