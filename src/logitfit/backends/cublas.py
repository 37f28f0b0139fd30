"""Products through cuBLAS's own interface.

CuPy's `@` would not do. It never calls gemv, it copies some rows of a Fortran-ordered array, and it
rounds float32 to TF32 if the process has asked for that.
"""

from typing import Any

import numpy as np

from logitfit.backends.types import Array

_AS_STORED, _TRANSPOSED = 0, 1  # cublasOperation_t
_LARGEST_INT = 2**31 - 1  # of a leading dimension
# cuBLAS may add a product's terms one after another. This many float32 terms then lose about
# sqrt(4096) eps / 4, which is the 1e-6 that a float32 Gram matrix is taken to be good to.
_RUN = 4096


def layout_of(matrix: Array) -> tuple[int, int] | None:
    """Return the operation and leading dimension that give cuBLAS a matrix's transpose, if any do.

    cuBLAS reads by columns, so the transpose of a C-ordered matrix is that matrix as it is stored.
    """
    for operation, outer, inner in ((_AS_STORED, 0, 1), (_TRANSPOSED, 1, 0)):
        length = matrix.shape[inner]
        leading, rest = divmod(matrix.strides[outer], matrix.itemsize)
        if matrix.shape[outer] == 1:
            leading, rest = length, 0
        adjacent = length == 1 or matrix.strides[inner] == matrix.itemsize
        if adjacent and not rest and length <= leading <= _LARGEST_INT:
            return operation, leading
    return None


class Cublas:
    """Multiplies float32 or float64 matrices on the current card, where they lie."""

    def __init__(self, cupy: Any) -> None:
        self.cupy, self.library = cupy, cupy.cuda.cublas
        self.one_and_zero = {kind: np.array([1, 0], kind) for kind in "fd"}

    def _operand(self, matrix: Array) -> tuple[Array, int, int]:
        if layout := layout_of(matrix):
            return matrix, *layout
        return self._operand(matrix.copy())

    def _routine(self, name: str, left: Array, right: Array) -> tuple[Any, int, int, int]:
        """Return a routine, the card's handle, and the host addresses of 1 and 0."""
        kind = left.dtype.char
        if right.dtype != left.dtype:
            raise TypeError(f"cuBLAS cannot multiply {left.dtype} by {right.dtype}.")
        one = self.one_and_zero[kind].ctypes.data
        routine = getattr(self.library, ("s" if kind == "f" else "d") + name)
        return routine, self.cupy.cuda.device.get_cublas_handle(), one, one + left.itemsize

    def product(self, left: Array, right: Array, out: Array | None = None) -> Array:
        """Return left @ right. cuBLAS computes its transpose, right' left'."""
        (m, k), n = left.shape, right.shape[1]
        out = self.cupy.empty((m, n), left.dtype) if out is None else out
        if not m * n * k:
            out.fill(0)
            return out
        (left, left_op, left_ld), (right, right_op, right_ld) = map(self._operand, (left, right))
        a, b, c = (right.data.ptr, right_ld), left.data.ptr, out.data.ptr
        if m == 1:
            gemv, handle, one, zero = self._routine("gemv", left, right)
            stored, step = (k, n) if right_op else (n, k), left_ld if left_op else 1
            gemv(handle, right_op, *stored, one, *a, b, step, zero, c, 1)
        else:
            gemm, handle, one, zero = self._routine("gemm", left, right)
            gemm(handle, right_op, left_op, n, m, k, one, *a, b, left_ld, zero, c, n)
        return out

    def gram(self, matrix: Array) -> Array:
        """Return matrix' matrix in float64. Runs of float32 rows are multiplied apart."""
        (n_rows, width), cupy = matrix.shape, self.cupy
        if matrix.dtype == np.float64 or n_rows <= _RUN:
            return self.product(matrix.T, matrix).astype(np.float64, copy=False)
        matrix, operation, leading = self._operand(matrix)
        count, rest = divmod(n_rows, _RUN)
        runs = cupy.empty((count + bool(rest), width, width), matrix.dtype)
        gemms, handle, one, zero = self._routine("gemmStridedBatched", matrix, matrix)
        each = matrix.data.ptr, leading, _RUN * (1 if operation else leading)
        sizes, out = (width, width, _RUN), (runs.data.ptr, width, width * width)
        gemms(handle, operation, 1 - operation, *sizes, one, *each, *each, zero, *out, count)
        if rest:
            self.product(matrix[-rest:].T, matrix[-rest:], runs[-1])
        return runs.sum(0, np.float64)
