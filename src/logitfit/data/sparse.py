"""Rows of a sparse matrix."""

from collections.abc import Callable
from functools import cached_property, reduce
from itertools import pairwise, starmap
from typing import Any

from logitfit.backends import NUMPY, Array, Backend, DType, to_numpy
from logitfit.data.dense import WORKING_BYTES, Dense, add_each, even_cuts

# A device may add a column's entries one by one, so float32 can take only so many rows at once.
_MOST_ROWS = 1 << 18
# Each block yields a number for every column, which must not outweigh its entries.
_LEAST_ENTRIES_PER_COLUMN = 4
_BLOCK_BYTES_PER_ENTRY = 6  # turns `Costs.block_bytes` into stored entries; it only tunes speed


class Sparse:
    """A CSR matrix, with the operations of `Dense`. Entries may be unsorted or repeated."""

    is_sparse = True

    def __init__(self, backend: Backend, csr: Any, dtype: DType) -> None:
        self.backend = backend
        self.csr = csr
        self.dtype = dtype
        self.shape: tuple[int, int] = csr.shape
        self.entries: int = csr.data.shape[0]

    def _with(self, csr: Any) -> "Sparse":
        return Sparse(self.backend, csr, self.dtype)

    @cached_property
    def _transpose(self) -> Any:
        return self.backend.csr_transpose(self.load().csr)

    def cuts(self, most_rows: int, *, in_place: bool = True) -> list[int]:
        """Return the edges of blocks with equally many entries."""
        n_rows, n_columns = self.shape
        least_entries = _LEAST_ENTRIES_PER_COLUMN * n_columns
        by_rows = self.entries * min(most_rows, _MOST_ROWS) // max(n_rows, 1)
        most = max(
            least_entries, min(self.backend.costs.block_bytes // _BLOCK_BYTES_PER_ENTRY, by_rows)
        )
        edges = even_cuts(self.entries, most)
        if len(edges) == 2:
            return [0, n_rows]
        inner = to_numpy(self.csr.indptr).searchsorted(edges[1:-1]).tolist()
        return sorted({0, *inner, n_rows})

    def slice_rows(self, start: int, stop: int) -> "Sparse":
        """Return a range of rows, sharing their entries."""
        return self._with(self.backend.csr_rows(self.csr, start, stop))

    def every(self, first: int, stride: int) -> "Sparse":
        """Return evenly spaced rows."""
        backend = self.backend
        return self.take_rows(
            backend.xp.arange(first, self.shape[0], stride, device=backend.device)
        )

    def take_rows(self, indices: Array) -> "Sparse":
        """Return the given rows."""
        return self._with(self.csr[indices])

    def take_columns(self, indices: Array) -> "Sparse":
        """Return the given columns."""
        return self._with(self.csr[:, indices])

    def reframed(self, shift: Array | None, scale: Array | None) -> "Sparse":
        """Return (self - shift) / scale. Only columns that are nearly full should be shifted."""
        backend, xp, csr = self.backend, self.backend.xp, self.load().csr
        if shift is not None:
            (columns,) = xp.nonzero(shift)
            n_rows, count = self.shape[0], columns.shape[0]
            if count:
                entries = xp.tile(xp.astype(shift[columns], self.dtype), (n_rows,))
                parts = entries, xp.tile(columns, (n_rows,)), backend.arange(n_rows + 1) * count
                csr = csr - backend.sparse.csr_matrix(parts, shape=self.shape)
        if scale is not None:
            csr = backend.csr_like(csr, csr.data / xp.astype(scale, self.dtype)[csr.indices])
        return self._with(csr)

    def astype(self, dtype: DType) -> "Sparse":
        """Return the matrix in another precision."""
        return self if dtype == self.dtype else Sparse(self.backend, self.csr, dtype)

    def load(self) -> "Sparse":
        """Convert the entries to the precision of the computation."""
        if self.csr.dtype == self.dtype:
            return self
        return self._with(self.backend.csr_like(self.csr, self.csr.data.astype(self.dtype)))

    def to_dense(self) -> Array:
        """Return the entries as an array. This is for a few rows only."""
        return self.backend.csr_to_dense(self.load().csr)

    def on_host(self) -> "Sparse":
        """Return the entries in a SciPy matrix."""
        csr = NUMPY.as_csr(self.load().csr)
        return Sparse(NUMPY, csr, csr.dtype)

    def canonical(self) -> "Sparse":
        """Return the matrix with each entry stored once."""
        if self.csr.has_canonical_format:
            return self
        csr = self.csr.copy()
        csr.sum_duplicates()
        return self._with(csr)

    def apply(self, function: Callable[[Array], Array]) -> "Sparse":
        """Apply an elementwise function that keeps zero, to each stored entry."""
        return self._with(self.backend.csr_like(self.csr, function(self.load().csr.data)))

    def times(self, coef: Array) -> Array:
        """(k, columns) -> (k, rows)."""
        csr = self.load().csr
        if coef.shape[0] == 1:
            return (csr @ coef[0])[None, :]
        return self.backend.csr_times(csr, coef)

    def transposed_times(self, values: Array) -> Array:
        """(k, rows) -> (k, columns), in float64."""
        xp = self.backend.xp
        if values.shape[0] == 1:
            return xp.astype(self._transpose @ values[0], xp.float64, copy=False)[None, :]
        return xp.astype(self._transpose @ values.T, xp.float64, copy=False).T

    def gram(self, factors: Array, centre: Array) -> tuple[Array, ...]:
        """Like `Dense.gram`. Centring would fill the zeros, so it is done by float64 algebra."""
        backend, xp = self.backend, self.backend.xp
        few = self.entries < backend.costs.sparse_products_below * self.shape[0] * self.shape[1]
        if not few:
            return self._gram_of_dense_pieces(factors, centre)
        factors, csr = xp.astype(factors, xp.float64), self.astype(xp.float64).load().csr
        copies = [backend.sparse.diags(factor) @ csr for factor in factors]
        scaled = (backend.sparse.hstack(copies) if len(copies) > 1 else copies[0]).tocsr()
        square, sides = (scaled.T.tocsr() @ scaled).toarray(), scaled.T @ factors.T
        centres = xp.reshape(backend.eye(len(factors))[:, None, :] * centre[:, None], sides.shape)
        moved = centres @ (factors @ factors.T)
        cross = (sides - 0.5 * moved) @ centres.T
        return square - cross - cross.T, sides - moved

    def _gram_of_dense_pieces(self, factors: Array, centre: Array) -> tuple[Array, ...]:
        def of_piece(start: int, stop: int) -> tuple[Array, ...]:
            rows = self.backend.csr_to_dense(self.backend.csr_rows(self.csr, start, stop))
            return Dense(self.backend, rows, self.dtype).gram(factors[:, start:stop], centre)

        most_rows = max(
            self.backend.costs.block_bytes // (WORKING_BYTES * self.shape[1]), self.shape[1]
        )
        return reduce(add_each, starmap(of_piece, pairwise(even_cuts(self.shape[0], most_rows))))

    def squared_norms(self, weights: Array | None) -> Array:
        """Like `Dense.squared_norms`."""
        backend, xp = self.backend, self.backend.xp
        weights = backend.full(self.shape[0], 1, self.dtype) if weights is None else weights
        if self.csr.has_canonical_format:
            return self.apply(xp.square).transposed_times(weights[None, :])[0, :]
        # Entries may be repeated, and merging them would take longer than a fit.
        return self.apply(xp.abs).transposed_times(xp.sqrt(weights)[None, :])[0, :] ** 2

    def kernel(self, centre: Array, scale: Array) -> Array:
        """Return Z Z' in float64, for Z = (self - centre) * scale."""
        scaled = self.astype(self.backend.xp.float64).reframed(None, 1.0 / scale).csr
        centre = centre * scale
        cross = scaled @ centre - 0.5 * (centre @ centre)
        return (scaled @ scaled.T).toarray() - cross - cross[:, None]
