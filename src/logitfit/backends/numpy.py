"""NumPy, with SciPy for LAPACK and sparse matrices."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import array_api_compat
import numpy as np
import scipy.sparse
from scipy.linalg import lapack

from logitfit.backends import threads
from logitfit.backends.base import Backend, to_numpy
from logitfit.backends.costs import CPU, FLOAT32_BYTES, Costs
from logitfit.backends.threads import Item, Total
from logitfit.backends.types import Array, DType

# `@` keeps the GIL unless its result has more entries than this. `np.dot` always lets it go, but
# copies an operand that is not contiguous, such as some rows of a Fortran-ordered array.
_GIL_THRESHOLD = 500
# OpenBLAS first repacks the operands of a product with more multiplications than this. With only a
# few vectors, that takes as long as the arithmetic.
_SMALL_PRODUCT, _FEWEST_ROWS = 900_000, 64
_SHORT_ROW = 12  # NumPy's loops along rows this short spend their time on starting
_CACHED_SHAPES, _MOST_CACHED_DRAWS = 64, 4096  # which hold the cache of normal draws to 2 MiB

# glibc hands freed memory back to the system once it exceeds twice the largest array freed so far.
# Without this, each block's temporaries would be paged in anew, which can double a fit's time.
_LARGEST_TEMPORARY_BYTES = 1 << 24
np.empty(_LARGEST_TEMPORARY_BYTES, np.uint8)


class LapackTriangle:
    """Solves with a Cholesky factor by substitution."""

    fault: Array | None = None

    def __init__(self, lower: Array) -> None:
        self.lower = lower

    def forward(self, rows: Array) -> Array:
        return lapack.dtrtrs(self.lower, rows.T, 1)[0].T

    def backward(self, rows: Array) -> Array:
        return lapack.dtrtrs(self.lower, rows.T, 1, 1)[0].T

    def log_determinant(self) -> Array:
        return np.log(self.lower.diagonal()).sum()


@lru_cache(maxsize=_CACHED_SHAPES)
def _small_normal(shape: tuple[int, ...], seed: int) -> Array:
    # Starting a generator takes as long as a small problem's whole Hessian.
    draws = np.random.default_rng(seed).standard_normal(shape)
    draws.flags.writeable = False
    return draws


def _small_products(matrix: Array, n_vectors: int) -> int:
    """Return into how many runs of rows a product with a few vectors is best cut."""
    count = matrix.size * n_vectors // _SMALL_PRODUCT + 1
    return count if len(matrix) >= _FEWEST_ROWS * count else 1


def _compressed(
    kind: Any, shape: tuple[int, int], data: Array, indices: Array, indptr: Array
) -> Any:
    # SciPy's constructor would copy views of larger arrays.
    matrix = kind(shape, dtype=data.dtype)
    matrix.data, matrix.indices, matrix.indptr = data, indices, indptr
    return matrix


class NumpyBackend(Backend):
    """Cache-sized blocks on several threads."""

    on_host = True

    def __init__(self, costs: Costs = CPU) -> None:
        super().__init__(np, "cpu", costs)

    def asarray(self, values: Any, dtype: DType = None) -> Array:
        if not isinstance(values, np.ndarray) and array_api_compat.is_array_api_obj(values):
            values = to_numpy(values)
        return np.asarray(values, dtype)

    def read(self, *scalars: Array) -> list[float]:
        return list(map(float, scalars))

    def fetch(self, results: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(results)

    def normal(self, shape: tuple[int, ...], seed: int) -> Array:
        return (
            _small_normal(shape, seed)
            if math.prod(shape) < _MOST_CACHED_DRAWS
            else super().normal(shape, seed)
        )

    def compute_dtype(self, dtype: DType) -> DType:
        return np.float32 if dtype.kind == "f" and dtype.itemsize <= FLOAT32_BYTES else np.float64

    def is_packed(self, matrix: Array) -> bool:
        strides = matrix.strides
        return bool(matrix.itemsize in strides and min(strides) > 0 and matrix.flags.aligned)

    def pack(self, matrix: Array, dtype: DType) -> Array:
        return matrix.astype(dtype, copy=not self.is_packed(matrix))

    def take(self, matrix: Array, indices: Array, axis: int) -> Array:
        # np.take first copies the whole of an array that is not aligned and in C order.
        if matrix.flags.c_contiguous and matrix.flags.aligned:
            return matrix.take(indices, axis)
        return matrix[:, indices] if axis else matrix[indices]

    def dot(self, left: Array, right: Array) -> Array:
        return np.vdot(left, right)

    def total(self, values: Array, axis: int | None = None) -> Array:
        return np.add.reduce(values, axis, np.float64)

    def class_sums(self, values: Array) -> Array:
        return values if len(values) == 1 else np.add.reduce(values, 0, keepdims=True)

    def times(self, matrix: Array, coef: Array) -> Array:
        if len(coef) == 1 or (count := _small_products(matrix, len(coef))) == 1:
            return np.dot(coef, matrix.T) if matrix.flags.forc else coef @ matrix.T
        whole, columns = len(matrix) // count * count, np.ascontiguousarray(coef.T)
        product = np.empty((len(matrix), len(coef)), matrix.dtype)
        pieces = matrix[:whole].reshape(count, -1, matrix.shape[1])
        np.matmul(pieces, columns, out=product[:whole].reshape(count, -1, len(coef)))
        product[whole:] = matrix[whole:] @ columns
        return np.ascontiguousarray(product.T)

    def transposed_times(self, matrix: Array, values: Array) -> Array:
        count = 1 if len(values) == 1 else _small_products(matrix, len(values))
        if not matrix.flags.forc:
            count = max(count, _GIL_THRESHOLD // (len(values) * matrix.shape[1]) + 1)
        if count == 1 or count > len(matrix):
            return np.dot(values, matrix) if matrix.flags.forc else values @ matrix
        whole = len(matrix) // count * count
        stacked = values[:, :whole].reshape(len(values), count, -1).swapaxes(0, 1)
        pieces = stacked @ matrix[:whole].reshape(count, -1, matrix.shape[1])
        return pieces.sum(axis=0) + values[:, whole:] @ matrix[whole:]

    def gram(self, matrix: Array) -> Array:
        return np.dot(matrix.T, matrix).astype(np.float64, copy=False)

    def scaled_rows(self, matrix: Array, centre: Array, factors: Array) -> Array:
        # Casting first is faster, and is safe because no column's mean dwarfs its spread.
        narrow = matrix.shape[1] <= _SHORT_ROW
        rows = matrix.astype(factors.dtype, order="F" if narrow else "K")
        rows -= centre.astype(factors.dtype)
        if len(factors) > 1 and narrow:
            return (factors[:, None, :] * rows.T).reshape(-1, len(rows)).T
        if len(factors) > 1:
            return np.einsum("ji,ip->ijp", factors, rows, order="C").reshape(len(rows), -1)
        rows *= factors.T
        return rows

    def column_norms(self, matrix: Array) -> Array:
        return np.einsum("ij,ij->j", matrix, matrix)

    def add_rows(self, total: Array, rows: Array, values: Array) -> Array:
        total[rows] += values
        return total

    def scatter(self, values: Array, indices: Array, size: int) -> Array:
        scattered = np.zeros((*values.shape[:-1], size))
        scattered[..., indices] = values
        return scattered

    def add_diagonal(self, matrix: Array, values: Array) -> Array:
        diagonal = np.einsum("ii->i", matrix)
        diagonal += values
        return matrix

    def add_block_diagonals(self, matrix: Array, values: Array) -> Array:
        blocks = matrix.reshape(values.shape[1:] * 2)
        diagonals = np.einsum("kjlj->klj", blocks)
        diagonals += values
        return blocks.reshape(matrix.shape)

    def cholesky(self, matrix: Array) -> LapackTriangle | None:
        lower, failure = lapack.dpotrf(matrix.T, 1, 1)
        # LAPACK lets NaN and infinity through, and they end up among the pivots.
        return LapackTriangle(lower) if not failure and lower.trace() < np.inf else None

    def qr_triangle(self, rows: Array) -> LapackTriangle:
        return LapackTriangle(np.asfortranarray(np.transpose(np.linalg.qr(rows, mode="r"))))

    def solve_on(self, mask: Array, matrix: Array, damping: Array, vector: Array) -> Array:
        (entries,), solution = mask.nonzero(), np.zeros(len(vector))
        if len(entries):
            block = self.add_diagonal(matrix.take(entries, 0).take(entries, 1), damping[entries])
            _, solution[entries], failure = lapack.dposv(block.T, vector[entries], 1, 1)
            if failure:
                return super().solve_on(mask, matrix, damping, vector)
        return solution

    def class_totals(self, labels: Array, weights: Array | None, n_classes: int) -> Array:
        return np.bincount(labels, weights, n_classes).astype(np.float64, copy=False)

    @property
    def sparse(self) -> Any:
        return scipy.sparse

    def as_csr(self, matrix: Any) -> Any:
        matrix = (matrix if scipy.sparse.issparse(matrix) else matrix.get()).tocsr()
        return self.csr_rows(matrix, 0, matrix.shape[0])

    def csr_rows(self, matrix: Any, start: int, stop: int) -> Any:
        indptr = matrix.indptr[start : stop + 1]
        entries = slice(indptr[0], indptr[-1])
        parts = matrix.data[entries], matrix.indices[entries], indptr - indptr[0]
        return _compressed(scipy.sparse.csr_array, (stop - start, matrix.shape[1]), *parts)

    def csr_transpose(self, matrix: Any) -> Any:
        parts = matrix.data, matrix.indices, matrix.indptr
        return _compressed(scipy.sparse.csc_array, matrix.shape[::-1], *parts)

    def for_csr_products(self, coef: Array) -> Array:
        return np.asfortranarray(coef)  # SciPy wants each column's coefficients together

    def csr_times(self, matrix: Any, coef: Array) -> Array:
        return np.ascontiguousarray((matrix @ coef.T).T)

    def csr_like(self, matrix: Any, data: Array) -> Any:
        return _compressed(
            scipy.sparse.csr_array, matrix.shape, data, matrix.indices, matrix.indptr
        )

    def fold(
        self,
        function: Callable[[Item], Total],
        items: Sequence[Item],
        combine: Callable[[Total, Total], Total],
    ) -> Total:
        return threads.fold(function, items, combine)
