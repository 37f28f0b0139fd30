"""CuPy, with cuBLAS, cuSOLVER and cuSPARSE."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import array_api_compat
import numpy as np

from logitfit.backends.base import Backend, centre_and_scale, out_of_memory
from logitfit.backends.cublas import Cublas, layout_of
from logitfit.backends.types import Array, DType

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
        probe = cupy.asarray(np.ones((2, 2), np.float32))
        Cublas(cupy).gram(probe).get()  # a product, and a cast that every fit compiles anyway
    except Exception as error:  # each missing part raises a class of its own
        raise RuntimeError(
            f"backend='cupy' cannot run here ({type(error).__name__}: {error}). It needs an "
            f"NVIDIA GPU, its driver, and the CUDA libraries. {_INSTALL}"
        ) from error
    return cupy


@cache
def _fused(formula: Callable[..., Any], *constants: Hashable) -> Any:
    """Return the kernel that CuPy makes by tracing a formula, once for each set of types."""
    fuse = _working_cupy().fuse(kernel_name=formula.__name__.strip("_"))
    return fuse(lambda *arrays: formula(*constants, *arrays))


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
        import cupy
        import cupyx.cusparse
        import cupyx.scipy.linalg
        import cupyx.scipy.sparse

        self.cupyx, self.cublas = cupyx, Cublas(cupy)
        self._ones: dict[DType, Array] = {}
        if not isinstance(device, cupy.cuda.Device):
            device = cupy.cuda.Device(_card_number(device, cupy.cuda.runtime.getDeviceCount()))
        super().__init__(xp, device)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CupyBackend) and other.device.id == self.device.id

    def __hash__(self) -> int:
        return hash(self.device.id)  # so that one fit finds the kernels that another has fused

    def asarray(self, values: Any, dtype: DType = None) -> Array:
        cupy = self.cupy
        with self.device:
            if is_on_cuda(values) and not isinstance(values, cupy.ndarray):
                if array_api_compat.is_torch_array(values):
                    values = values.detach()
                    # CuPy has no bfloat16.
                    values = values.float() if str(values.dtype) == "torch.bfloat16" else values
                values = cupy.from_dlpack(values)
            on_host = isinstance(values, np.ndarray)
            if isinstance(values, cupy.ndarray) or (on_host and values.nbytes <= _PINNED_BYTES):
                return cupy.asarray(values, dtype)
            if on_host:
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

    def fuse(self, formula: Callable[..., Any], *constants: Hashable) -> Callable[..., Any]:
        return _fused(formula, *constants)

    def is_packed(self, matrix: Array) -> bool:
        return layout_of(matrix) is not None

    def pack(self, matrix: Array, dtype: DType) -> Array:
        return matrix.astype(dtype, order="K", copy=not self.is_packed(matrix))

    def take(self, matrix: Array, indices: Array, axis: int) -> Array:
        return matrix[:, indices] if axis else matrix[indices]

    def total(self, values: Array, axis: int | None = None) -> Array:
        # A sum that also casts would compile a kernel of CUB's, which takes over a second.
        values = values.astype(np.float64, copy=False)
        if axis != 1 or values.ndim != 2:
            return values.sum(axis)
        return self.row_totals(values)

    def _row_of_ones(self, size: int, dtype: DType) -> Array:
        if dtype not in self._ones or self._ones[dtype].size < size:
            self._ones[dtype] = self.cupy.ones((1, size), dtype)
        return self._ones[dtype][:, :size]

    # CuPy spreads a sum over the card only if it has one result. A product with ones always is.

    def row_totals(self, values: Array) -> Array:
        if len(values) == 1:
            return values.sum()[None].astype(np.float64, copy=False)
        ones = self._row_of_ones(values.shape[1], values.dtype)
        return self.product(ones, values.T)[0].astype(np.float64, copy=False)

    def class_sums(self, values: Array) -> Array:
        if len(values) == 1:
            return values
        return self.product(self._row_of_ones(len(values), values.dtype), values)

    def running_totals(self, values: Array) -> Array:
        return values.cumsum()  # without an axis, this is CUB's scan, which is compiled already

    def all(self, mask: Array) -> bool:
        return bool(mask.view(np.uint8).min())  # CUB's minimum is compiled already; `all` is not

    def product(self, left: Array, right: Array) -> Array:
        return self.cublas.product(left, right)

    def gram(self, matrix: Array) -> Array:
        return self.cublas.gram(matrix)

    def scaled_rows(self, matrix: Array, centre: Array, factors: Array) -> Array:
        if matrix.strides[0] >= matrix.strides[1]:
            return super().scaled_rows(matrix, centre, factors)
        # A kernel writes in C order, and should read in the order in which it writes.
        scale = self.fuse(centre_and_scale, self.xp)
        return scale(matrix.T, centre[:, None], factors[:, None, :]).reshape(-1, len(matrix)).T

    def _upper_of_qr(self, rows: Array) -> Array:
        return self.cupy.linalg.qr(rows, mode="r")

    def _invert_triangle(self, lower: Array) -> Array:
        return self.cupyx.scipy.linalg.solve_triangular(lower, self.eye(len(lower)), lower=True)

    @property
    def sparse(self) -> Any:
        return self.cupyx.scipy.sparse

    def as_csr(self, matrix: Any) -> Any:
        # Products and conversions call sum_duplicates() on their operand, in place.
        with self.device:
            if not self.sparse.issparse(matrix):
                matrix = self._brought(matrix.tocsr())
            else:
                with sparse_values(matrix).device:
                    if matrix.format != "csr" or not matrix.has_canonical_format:
                        matrix = matrix.copy().tocsr()
                if matrix.data.device != self.device:
                    matrix = self._brought(matrix)
            matrix = self.sparse.csr_matrix(matrix)
            matrix.sum_duplicates()
            return matrix

    def _brought(self, csr: Any) -> Any:
        """Copy a CSR matrix from the host or another card. CuPy would pin a host matrix whole."""
        index = np.int32 if max(*csr.shape, len(csr.data)) <= np.iinfo(np.int32).max else np.int64
        data = self.asarray(csr.data, self.compute_dtype(csr.dtype))
        parts = data, self.asarray(csr.indices, index), self.asarray(csr.indptr, index)
        return self.sparse.csr_matrix(parts, shape=csr.shape)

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
        with self.device, super().session(n_jobs):
            try:
                yield
            except self.cupy.cuda.memory.OutOfMemoryError as error:
                raise out_of_memory(error) from error


def _card_number(device: Any, count: int) -> int | None:
    name = str(device).removeprefix("cuda").removeprefix(":")
    if device is None or not name:
        return None
    if not name.isdigit() or int(name) >= count:
        raise ValueError(f"device={device!r} is not one of this machine's {count} CUDA device(s).")
    return int(name)
