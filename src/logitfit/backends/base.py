"""The primitives that the Array API standard lacks, each with a portable default."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial, reduce
from itertools import accumulate
from math import prod
from operator import add
from typing import Any

import array_api_compat
import numpy as np

from logitfit.backends import threads
from logitfit.backends.costs import FLOAT32_BYTES, FLOAT64_BYTES, GPU, Costs
from logitfit.backends.threads import Item, Total
from logitfit.backends.types import Array, DType, InvertedTriangle, Namespace, Triangle

TINY = 1e-300  # keeps a float64 divisor from being zero, and changes no other
# Uniform draws repeat after at most this many, so that a device need not wait for millions.
_MOST_DRAWS = 65_521
_FLOAT32_BITS = 32
# A Cholesky factor is faulty if it misses the diagonal by a billionth. Rounding explains at most
# about size * 1e-16, which is far less for any matrix that fits in memory.
_FAULT_PER_ERROR = 1e9


class Backend:
    """An array namespace, one of its devices, and what else a fit needs from them."""

    on_host = False  # whether host arrays can be computed on where they lie
    linalg_error: type[Exception] = (
        np.linalg.LinAlgError
    )  # what a matrix that is not definite raises

    def __init__(self, xp: Namespace, device: Any, costs: Costs = GPU) -> None:
        self.xp = xp
        self.device = device
        self.costs = costs

    def __reduce__(self) -> tuple[Any, ...]:
        # A module cannot be pickled, and each of a cluster's workers has a device of its own.
        return type(self), ()

    # Moving data

    def asarray(self, values: Any, dtype: DType = None) -> Array:
        """Bring host values, or another library's array, to this device."""
        xp = self.xp
        if array_api_compat.is_array_api_obj(values) and not isinstance(values, np.generic):
            if array_api_compat.array_namespace(values) is xp:
                values = array_api_compat.to_device(values, self.device)
                return values if dtype is None else xp.astype(values, dtype, copy=False)
            values = to_numpy(values)
        return xp.asarray(values, dtype=dtype, device=self.device)

    def read(self, *scalars: Array) -> list[float]:
        """Fetch several float64 scalars, waiting for the device once."""
        values: list[float] = to_numpy(self.xp.stack(scalars)).tolist()
        return values

    def fetch(self, results: Sequence[Any]) -> tuple[Any, ...]:
        """Bring a pass's results to the host. Its float64 sums share one copy, and one wait."""
        xp, fetched = self.xp, list(results)
        sums = {i: r for i, r in enumerate(results) if getattr(r, "ndim", -1) >= 0}
        for i in [i for i, r in sums.items() if r.dtype != xp.float64 or len(sums) == 1]:
            fetched[i] = to_numpy(sums.pop(i))
        if sums:
            joined = to_numpy(xp.concat([xp.reshape(r, (-1,)) for r in sums.values()]))
            edges = list(accumulate(prod(r.shape) for r in sums.values()))
            for (i, r), part in zip(sums.items(), np.split(joined, edges[:-1]), strict=True):
                fetched[i] = part.reshape(r.shape)
        return tuple(fetched)

    def free_bytes(self) -> float:
        """Return how much more the device can hold."""
        return float("inf")

    def upload_ahead(self, arrays: Sequence[Array], dtype: DType) -> Iterator[Array]:
        """Yield each host array on the device, copying the next meanwhile if possible."""
        return (self.asarray(array, dtype) for array in arrays)

    def full(self, shape: int | tuple[int, ...], value: float, dtype: DType = None) -> Array:
        """Return a constant array, in float64 unless `dtype` is given."""
        dtype = self.xp.float64 if dtype is None else dtype
        return self.xp.full(shape, value, dtype=dtype, device=self.device)

    def arange(self, stop: int, dtype: DType = None) -> Array:
        """Return 0, 1, ..., stop - 1."""
        return self.xp.arange(stop, dtype=dtype, device=self.device)

    def eye(self, size: int) -> Array:
        """Return the float64 identity."""
        return self.xp.eye(size, dtype=self.xp.float64, device=self.device)

    def strata(self, size: int, seed: int) -> tuple[Array, Array]:
        """Return a column and a row whose sums are draws from [0, 1), [1, 2), ..., row by row.

        There are at least `size` of them, in float64, and the same on every backend.
        """
        runs = -(-size // _MOST_DRAWS)
        count = -(-size // runs)
        draws = np.arange(count) + np.random.default_rng(seed).random(count)
        return self.asarray(np.arange(0.0, runs * count, count)[:, None]), self.asarray(draws)

    def permutation(self, size: int, seed: int) -> Array:
        """Return 0, 1, ..., size - 1 in random order, the same on every backend."""
        return self.asarray(np.random.default_rng(seed).permutation(size))

    def normal(self, shape: tuple[int, ...], seed: int) -> Array:
        """Return standard normal float64 draws, the same on every backend."""
        return self.asarray(np.random.default_rng(seed).standard_normal(shape))

    # Dense algebra

    def fuse(self, formula: Callable[..., Any], *constants: Hashable) -> Callable[..., Any]:
        """Return an elementwise formula with its first arguments given, as one kernel if possible.

        The other arguments are arrays, numbers or None. Every result has the shape to which they
        all broadcast. The formula may not index, reduce or capture an array.
        """
        return partial(formula, *constants)

    def compute_dtype(self, dtype: DType) -> DType:
        """Return the precision in which data of this type is computed on."""
        xp = self.xp
        narrow = xp.isdtype(dtype, "real floating") and xp.finfo(dtype).bits <= _FLOAT32_BITS
        return xp.float32 if narrow else xp.float64

    def itemsize(self, dtype: DType) -> int:
        """Return the bytes in one float32 or float64."""
        return FLOAT32_BYTES if dtype == self.xp.float32 else FLOAT64_BYTES

    def is_packed(self, matrix: Array) -> bool:
        """Say whether products can use this matrix without copying it."""
        return True

    def pack(self, matrix: Array, dtype: DType) -> Array:
        """Return the matrix in a type and a layout that products can use."""
        return self.xp.astype(matrix, dtype, copy=False)

    def take(self, matrix: Array, indices: Array, axis: int) -> Array:
        """Gather rows or columns, without copying the rest."""
        return self.xp.take(matrix, indices, axis=axis)

    def dot(self, left: Array, right: Array) -> Array:
        """Return the sum of the products of two arrays' entries."""
        return self.xp.sum(left * right)

    def total(self, values: Array, axis: int | None = None) -> Array:
        """Sum in float64. A mask is counted."""
        if values.dtype == self.xp.bool:
            values = self.xp.astype(values, self.xp.float32)
        return self.xp.sum(values, axis=axis, dtype=self.xp.float64)

    def row_totals(self, values: Array) -> Array:
        """(k, rows) -> (k,) in float64, at least as exactly as a product with ones would."""
        return self.total(values, 1)

    def class_sums(self, values: Array) -> Array:
        """(k, rows) -> (1, rows)."""
        return values if values.shape[0] == 1 else self.xp.sum(values, axis=0, keepdims=True)

    def running_totals(self, values: Array) -> Array:
        """Return the cumulative sums of a vector."""
        return self.xp.cumulative_sum(values)

    def all(self, mask: Array) -> bool:
        """Say whether every entry of a mask is true. This waits for the device."""
        return bool(self.xp.all(mask))

    def product(self, left: Array, right: Array) -> Array:
        """Multiply two matrices of one type, in the full precision of that type."""
        return left @ right

    def times(self, matrix: Array, coef: Array) -> Array:
        """(rows, columns), (k, columns) -> (k, rows)."""
        return self.product(coef, matrix.T)

    def transposed_times(self, matrix: Array, values: Array) -> Array:
        """(rows, columns), (k, rows) -> (k, columns)."""
        return self.product(values, matrix)

    def gram(self, matrix: Array) -> Array:
        """(rows, columns) -> (columns, columns), in float64."""
        return self.xp.astype(self.product(matrix.T, matrix), self.xp.float64, copy=False)

    def scaled_rows(self, matrix: Array, centre: Array, factors: Array) -> Array:
        """Return (matrix - centre) * factors[j] for each j, side by side, in the factors' type."""
        scale = self.fuse(centre_and_scale, self.xp)
        scaled = scale(matrix[:, None, :], centre, factors.T[:, :, None])
        return self.xp.reshape(scaled, (matrix.shape[0], -1))

    def column_norms(self, matrix: Array) -> Array:
        """Return the sum of the squares in each column."""
        return self.xp.sum(matrix * matrix, axis=0)

    def add_rows(self, total: Array, rows: Array, values: Array) -> Array:
        """Add values to some distinct, sorted rows of `total`, which may be overwritten."""
        xp, everything = self.xp, self.arange(total.shape[0], rows.dtype)
        places = xp.minimum(xp.searchsorted(rows, everything), rows.shape[0] - 1)
        return total + xp.where(
            (xp.take(rows, places) == everything)[:, None], xp.take(values, places, axis=0), 0.0
        )

    def scatter(self, values: Array, indices: Array, size: int) -> Array:
        """Put (..., indices) at those sorted places along a last axis of zeros."""
        xp, everything = self.xp, self.arange(size, indices.dtype)
        if not indices.shape[0]:
            return self.full((*values.shape[:-1], size), 0)
        places = xp.searchsorted(indices[:-1], everything)
        present = xp.take(indices, places) == everything
        return xp.where(present, xp.take(values, places, axis=values.ndim - 1), 0.0)

    def add_diagonal(self, matrix: Array, values: Array) -> Array:
        """Return matrix + diag(values). The matrix may be overwritten."""
        return matrix + self.eye(matrix.shape[0]) * values

    def add_block_diagonals(self, matrix: Array, values: Array) -> Array:
        """Add values[k, l] to the diagonal of each block (k, l). The matrix may be overwritten."""
        terms = self.xp.permute_dims(values[..., None] * self.eye(values.shape[2]), (0, 2, 1, 3))
        return matrix + self.xp.reshape(terms, matrix.shape)

    def cholesky(self, matrix: Array) -> Triangle | None:
        """Factor a symmetric matrix. If it is not definite, return None or a faulty factor."""
        xp = self.xp
        try:
            lower = xp.linalg.cholesky(matrix)
            inverse = self._invert_triangle(lower)
        except self.linalg_error:
            return None
        # Some libraries return a wrong factor in place of raising, so multiply it back.
        diagonal = xp.linalg.diagonal(matrix)
        error = xp.max(xp.abs(xp.sum(lower * lower, axis=1) - diagonal) / xp.abs(diagonal))
        # The logarithm of a pivot that failed is not finite.
        return InvertedTriangle(
            xp,
            lower,
            inverse,
            _FAULT_PER_ERROR * error
            + 0 * (xp.sum(inverse) + xp.sum(xp.log(xp.linalg.diagonal(lower)))),
        )

    def qr_triangle(self, rows: Array) -> Triangle:
        """Factor rows' rows by QR, which resolves twice the digits of forming that matrix."""
        lower = self._upper_of_qr(rows).T
        return InvertedTriangle(self.xp, lower, self._invert_triangle(lower), None)

    def _upper_of_qr(self, rows: Array) -> Array:
        return self.xp.linalg.qr(rows)[1]

    def solve_on(self, mask: Array, matrix: Array, damping: Array, vector: Array) -> Array:
        """Solve with the masked block of matrix + diag(damping), without waiting for the device.

        The result is zero outside the mask. It is meaningless if the block is singular.
        """
        xp, inside = self.xp, self.xp.astype(mask, self.xp.float64)
        # At a unit diagonal, pivoting is not misled by the columns' units.
        scale = inside / xp.sqrt(xp.abs(xp.linalg.diagonal(matrix)) + damping)
        block = self.add_diagonal(
            matrix * scale * scale[:, None], damping * scale**2 + (1.0 - inside)
        )
        return xp.linalg.solve(block, (vector * scale)[:, None])[:, 0] * scale

    def _invert_triangle(self, lower: Array) -> Array:
        return self.xp.linalg.inv(lower)

    def class_totals(self, labels: Array, weights: Array | None, n_classes: int) -> Array:
        """Return the float64 weight of each class."""
        xp = self.xp
        classes, totals = self.asarray(np.arange(n_classes)[:, None]), []
        step = self.costs.block_scores // n_classes + 1
        for start in range(0, labels.shape[0], step):
            rows = slice(start, min(start + step, labels.shape[0]))
            own = None if weights is None else weights[rows]
            member = self.fuse(_membership, xp)(labels[rows], classes, own)
            totals.append(self.total(member, 1))
        return reduce(add, totals)

    # Sparse algebra

    @property
    def sparse(self) -> Any:
        """The module that plays the part of `scipy.sparse`."""
        raise TypeError(
            f"{self.xp.__name__} cannot hold sparse data. Use backend='numpy' or backend='cupy'."
        )

    def as_csr(self, matrix: Any) -> Any:
        """Return a sparse matrix as CSR on this device. The given one is never modified."""
        return self.sparse.csr_matrix(matrix)

    def csr_rows(self, matrix: Any, start: int, stop: int) -> Any:
        """Return a range of a CSR matrix's rows."""
        return matrix[start:stop]

    def csr_transpose(self, matrix: Any) -> Any:
        """Return the transpose, sharing the entries."""
        return matrix.T

    def for_csr_products(self, coef: Array) -> Array:
        """Lay (k, columns) out as `csr_times` wants it, so that no block has to do so again."""
        return coef

    def csr_times(self, matrix: Any, coef: Array) -> Array:
        """(rows, columns), (k, columns) -> (k, rows)."""
        return (matrix @ coef.T).T

    def csr_to_dense(self, matrix: Any) -> Array:
        """Return a CSR matrix's entries as an array."""
        return matrix.toarray()

    def csr_like(self, matrix: Any, data: Array) -> Any:
        """Return a CSR matrix with the same pattern and other values."""
        return self.sparse.csr_matrix((data, matrix.indices, matrix.indptr), shape=matrix.shape)

    # Running

    def session(self, n_jobs: int | None = None) -> AbstractContextManager[None]:
        """Enter the state that computing on this backend needs, and leave it afterwards."""
        return threads.Session(n_jobs)  # the host has its part in a fit on any device

    def fold(
        self,
        function: Callable[[Item], Total],
        items: Sequence[Item],
        combine: Callable[[Total, Total], Total],
    ) -> Total:
        """Apply a function to each item, and combine the results in the items' order."""
        return reduce(combine, map(function, items))

    def map(self, function: Callable[[Item], Total], items: Sequence[Item]) -> list[Total]:
        """Apply a function to each item."""
        return self.fold(lambda item: [function(item)], items, list.__iadd__)


def centre_and_scale(xp: Namespace, values: Array, centre: Array, factors: Array) -> Array:
    """Return (values - centre) * factors. The difference is taken in the wider precision."""
    wider = xp.float64 if xp.float64 in (values.dtype, factors.dtype) else xp.float32
    centred = xp.astype(values, wider, copy=False) - xp.astype(centre, wider, copy=False)
    return xp.astype(centred, factors.dtype, copy=False) * factors


def _membership(xp: Namespace, labels: Array, classes: Array, weights: Array | None) -> Array:
    member = xp.astype(labels == classes, xp.float64)
    return member if weights is None else member * weights


def out_of_memory(error: Exception) -> MemoryError:
    """Word a library's complaint, which holds the size that was needed, as a MemoryError."""
    return MemoryError(
        f"The GPU ran out of memory: {error} Free some, or pass X as a host array, of which only "
        "what fits is kept on the card."
    )


def to_numpy(array: Array) -> np.ndarray[Any, Any]:
    """Copy any library's array to the host, unless it is there already."""
    if isinstance(array, np.ndarray):
        return array
    if array_api_compat.is_cupy_array(array):
        return np.asarray(array.get())
    if array_api_compat.is_torch_array(array):
        # NumPy has no bfloat16.
        array = array.float() if str(array.dtype) == "torch.bfloat16" else array
        return np.asarray(array.numpy(force=True))
    if array_api_compat.is_array_api_strict_namespace(array_api_compat.array_namespace(array)):
        array = array.to_device(array.__array_namespace__().Device("CPU_DEVICE"))
    return np.asarray(array)
