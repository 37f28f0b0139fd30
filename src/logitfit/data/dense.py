"""Rows of a dense matrix."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise, starmap
from operator import add

from logitfit.backends import NUMPY, Array, Backend, DType, to_numpy
from logitfit.backends.costs import FLOAT64_BYTES

WORKING_BYTES = 2 * FLOAT64_BYTES  # for each cell of a dense piece, and of its centred copy


def even_cuts(size: int, most: int) -> list[int]:
    """Return the edges of equal pieces of at most `most`, in a number that threads can share."""
    count = -(-size // max(most, 1))
    count = min(size, count + count % 2) if count > 1 else 1
    return [size * piece // count for piece in range(count + 1)]


def add_each(left: tuple[Array, ...], right: tuple[Array, ...]) -> tuple[Array, ...]:
    """Add two tuples of results."""
    return tuple(map(add, left, right))


@dataclass(slots=True)
class Dense:
    """Stands for (values[rows][:, columns] - shift) / scale, in `dtype`.

    Nothing is gathered or converted until a piece is loaded, so the user's array is never copied
    whole, whatever its type or layout.
    """

    backend: Backend
    values: Array
    dtype: DType
    rows: Array | None = None
    columns: Array | None = None
    shift: Array | None = None
    scale: Array | None = None
    loaded: bool = False

    is_sparse = False

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns."""
        n_rows, n_columns = self.values.shape
        return (
            n_rows if self.rows is None else self.rows.shape[0],
            n_columns if self.columns is None else self.columns.shape[0],
        )

    @property
    def entries(self) -> int:
        """How many numbers a product reads."""
        n_rows, n_columns = self.shape
        return n_rows * n_columns

    def cuts(self, most_rows: int, *, in_place: bool = True) -> list[int]:
        """Return the edges of blocks. `in_place` says that no copy of one will be made."""
        (n_rows, n_columns), costs = self.shape, self.backend.costs
        most_bytes = costs.view_bytes if in_place and self._is_ready() else costs.block_bytes
        row_bytes = n_columns * self.backend.itemsize(self.dtype)
        return even_cuts(n_rows, min(most_rows, most_bytes // row_bytes))

    def _is_ready(self) -> bool:
        """Say whether loading would copy nothing."""
        plain = self.rows is self.columns is self.shift is self.scale is None
        return plain and self.values.dtype == self.dtype and self.backend.is_packed(self.values)

    def slice_rows(self, start: int, stop: int) -> "Dense":
        """Return a range of rows."""
        if self.rows is not None:
            return replace(self, rows=self.rows[start:stop])
        values = self.values[start:stop, :]
        return Dense(self.backend, values, self.dtype, None, self.columns, self.shift, self.scale)

    def every(self, first: int, stride: int) -> "Dense":
        """Return evenly spaced rows, which products can use where they lie."""
        if self.rows is not None:
            return replace(self, rows=self.rows[first::stride])
        return replace(self, values=self.values[first::stride, :], loaded=False)

    def take_rows(self, indices: Array) -> "Dense":
        """Return the given rows."""
        rows = indices if self.rows is None else self.backend.xp.take(self.rows, indices)
        return Dense(
            self.backend, self.values, self.dtype, rows, self.columns, self.shift, self.scale
        )

    def take_columns(self, indices: Array) -> "Dense":
        """Return the given columns."""
        take = self.backend.xp.take
        columns = indices if self.columns is None else take(self.columns, indices)
        shift, scale = (v if v is None else take(v, indices) for v in (self.shift, self.scale))
        return Dense(self.backend, self.values, self.dtype, self.rows, columns, shift, scale)

    def reframed(self, shift: Array | None, scale: Array | None) -> "Dense":
        """Return (self - shift) / scale."""
        if self.shift is not None or self.scale is not None:
            return self.load().reframed(shift, scale)
        return Dense(self.backend, self.values, self.dtype, self.rows, self.columns, shift, scale)

    def astype(self, dtype: DType) -> "Dense":
        """Return the matrix in another precision."""
        return self if dtype == self.dtype else replace(self, dtype=dtype, loaded=False)

    def load(self) -> "Dense":
        """Carry out the gathers and conversions, of which there are usually none."""
        if self.loaded:
            return self
        backend, values = self.backend, self.values
        if self.rows is not None:
            values = backend.take(values, self.rows, 0)
        if self.columns is not None:
            values = backend.take(values, self.columns, 1)
        if self.shift is not None or self.scale is not None:
            # Values that are to be rounded to float32 are so only after the shift.
            xp = backend.xp
            exact = xp.float64 if values.dtype == xp.float64 else self.dtype
            values = backend.pack(values, exact)
            values = (
                values if self.shift is None else values - xp.astype(self.shift, exact, copy=False)
            )
            values = (
                values if self.scale is None else values / xp.astype(self.scale, exact, copy=False)
            )
        return Dense(backend, backend.pack(values, self.dtype), self.dtype, loaded=True)

    def _rows_at_once(self) -> int:
        costs = self.backend.costs
        most_bytes = costs.view_bytes if self._is_ready() else costs.block_bytes
        return most_bytes // (self.values.shape[1] * FLOAT64_BYTES) + 1

    def _pieces(self, most_rows: int) -> Iterator[tuple[slice, Array]]:
        n_rows = self.shape[0]
        if n_rows <= most_rows:
            yield slice(None), self.load().values
            return
        for start, stop in pairwise(even_cuts(n_rows, most_rows)):
            yield slice(start, stop), self.slice_rows(start, stop).load().values

    def to_dense(self) -> Array:
        """Return the entries as an array."""
        return self.load().values

    def on_host(self) -> "Dense":
        """Return the entries in a NumPy array."""
        values = to_numpy(self.to_dense())
        return Dense(NUMPY, values, values.dtype, loaded=True)

    def canonical(self) -> "Dense":
        """Return the matrix with each entry stored once, as it is already."""
        return self

    def apply(self, function: Callable[[Array], Array]) -> "Dense":
        """Apply an elementwise function that keeps zero."""
        return Dense(self.backend, function(self.to_dense()), self.dtype, loaded=True)

    def times(self, coef: Array) -> Array:
        """(k, columns) -> (k, rows)."""
        backend = self.backend
        if self.loaded:
            return backend.times(self.values, coef)
        products = [backend.times(values, coef) for _, values in self._pieces(self._rows_at_once())]
        return backend.xp.concat(products, axis=1) if len(products) > 1 else products[0]

    def transposed_times(self, values: Array) -> Array:
        """(k, rows) -> (k, columns), in float64."""
        backend, xp = self.backend, self.backend.xp

        def of_piece(rows: slice, piece: Array) -> Array:
            product = backend.transposed_times(piece, values[:, rows])
            return xp.astype(product, xp.float64, copy=False)

        if self.loaded:
            return of_piece(slice(None), self.values)
        return reduce(add, starmap(of_piece, self._pieces(self._rows_at_once())))

    def gram(self, factors: Array, centre: Array) -> tuple[Array, ...]:
        """Return Z'Z and Z'F in float64, for rows Z_i = F_i (x) (x_i - centre) and F = factors'.

        The products run in the precision of `factors`, which has shape (j, rows). Centring comes
        first, since doing it afterwards by algebra would cancel the digits of a float32 product.
        """
        backend, xp = self.backend, self.backend.xp
        width = factors.shape[0] * self.shape[1]

        def of_piece(rows: slice, values: Array) -> tuple[Array, ...]:
            scaled = backend.scaled_rows(values, centre, factors[:, rows])
            sides = backend.transposed_times(scaled, factors[:, rows])
            return backend.gram(scaled), xp.astype(sides, xp.float64, copy=False).T

        most_rows = backend.costs.gram_rows(width, backend.costs.gram_entries)
        return reduce(add_each, (of_piece(*piece) for piece in self._pieces(most_rows)))

    def squared_norms(self, weights: Array | None) -> Array:
        """Return, in float64, a bound on each column's weighted sum of squares."""
        xp, values = self.backend.xp, self.to_dense()
        if weights is None:
            return xp.astype(self.backend.column_norms(values), xp.float64, copy=False)
        return self.apply(xp.square).transposed_times(weights[None, :])[0, :]

    def kernel(self, centre: Array, scale: Array) -> Array:
        """Return Z Z' in float64, for Z = (self - centre) * scale."""
        backend, xp = self.backend, self.backend.xp
        n_rows, n_columns = self.shape
        everything = backend.arange(n_columns)

        def of_columns(edges: tuple[int, int]) -> Array:
            span = slice(*edges)
            values = self.take_columns(everything[span]).astype(xp.float64).to_dense()
            values = values - centre[span]
            values *= scale[span]
            return backend.gram(values.T)

        most = max(backend.costs.block_bytes // (WORKING_BYTES * n_rows), n_rows)
        return backend.fold(of_columns, list(pairwise(even_cuts(n_columns, most))), add)
