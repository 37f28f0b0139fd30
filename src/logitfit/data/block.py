"""Some rows of a training set, and the size and cost of a whole one."""

from dataclasses import dataclass
from itertools import pairwise
from typing import TypeAlias

from logitfit.backends import Array, Backend, DType
from logitfit.backends.costs import INDEX_BYTES
from logitfit.data.dense import Dense
from logitfit.data.sparse import Sparse

# The work on each entry of X, for the estimates of time. These are rough, and only tune speed.
# For sparse rows, in units of `Costs.sparse_entry`:
_SPARSE_READ, _SPARSE_MULTIPLY = 0.6, 0.4  # once in a product, and for each of its vectors
_SPARSE_GRAM_SETUP, _SPARSE_GRAM_PAIR = 25, 3  # once, and for each entry in the same row
_SPARSE_KERNEL_SETUP = 60  # to convert, scale and transpose it
# For dense rows:
_PACKING_VECTORS = 6  # BLAS repacks X for several vectors, which costs as much as this many more
_GRAM_BYTES, _KERNEL_BYTES = 18, 60  # streamed while it is converted, centred and scaled
_SYMMETRIC_SHARE = 0.6  # of a general product's time, that a matrix times its transpose takes

Matrix: TypeAlias = Dense | Sparse


@dataclass(slots=True)
class Block:
    """Rows of X, with what belongs to each. Weights and offsets are in the precision of X."""

    X: Matrix
    labels: Array  # (rows,)
    weights: Array | None = None  # (rows,)
    offset: Array | None = None  # (scores, rows)
    start: int = 0  # the first row's place in the data; it seeds this block's samples

    @property
    def n_rows(self) -> int:
        """How many rows there are."""
        return int(self.labels.shape[0])

    def with_matrix(self, X: Matrix) -> "Block":
        """Return the same rows with other columns, or in another precision."""
        weights, offset = self.weights, self.offset
        if X.dtype != self.X.dtype:
            astype = X.backend.xp.astype
            weights, offset = (v if v is None else astype(v, X.dtype) for v in (weights, offset))
        return Block(X, self.labels, weights, offset, self.start)

    def load(self) -> "Block":
        """Make the rows ready for several products."""
        X = self.X.load()
        return self if X is self.X else Block(X, self.labels, self.weights, self.offset, self.start)

    def on_host(self) -> "Block":
        """Return a copy of the rows in NumPy arrays."""
        labels, weights, offset = self.X.backend.fetch((self.labels, self.weights, self.offset))
        return Block(self.X.on_host(), labels, weights, offset, self.start)

    def weigh(self, values: Array) -> Array:
        """Multiply (..., rows) by the weights."""
        return values if self.weights is None else values * self.weights

    def with_offset(self, scores: Array) -> Array:
        """Add the offset to (scores, rows)."""
        return scores if self.offset is None else scores + self.offset

    def reweighted(self, factors: Array) -> "Block":
        """Return the rows with their weights multiplied by `factors`."""
        weights = self.X.backend.xp.astype(self.weigh(factors), self.X.dtype, copy=False)
        return Block(self.X, self.labels, weights, self.offset, self.start)

    def take(self, indices: Array, X: Matrix | None = None) -> "Block":
        """Return the given rows. `X` is their matrix, if it is at hand."""
        take = self.X.backend.xp.take
        return Block(
            X or self.X.take_rows(indices),
            take(self.labels, indices),
            None if self.weights is None else take(self.weights, indices),
            None if self.offset is None else take(self.offset, indices, axis=1),
            self.start,
        )

    def split(self, edges: list[int]) -> list["Block"]:
        """Cut at some rows, from 0 to the last, into blocks that share this one's memory."""
        if len(edges) == 2:
            return [self]
        return [
            self.slice(start, stop, self.X.slice_rows(start, stop))
            for start, stop in pairwise(edges)
        ]

    def slice(self, start: int, stop: int, X: Matrix, stride: int = 1) -> "Block":
        """Return a range of rows, whose matrix is X."""
        rows = slice(start, stop, stride)
        weights = None if self.weights is None else self.weights[rows]
        offset = None if self.offset is None else self.offset[:, rows]
        return Block(X, self.labels[rows], weights, offset, self.start + start)


@dataclass(frozen=True, slots=True)
class Layout:
    """How big a data set is and how it is stored, which is all that its costs depend on."""

    n_rows: int
    n_columns: int
    entries: int
    dtype: DType
    is_sparse: bool

    @classmethod
    def of(cls, X: Matrix) -> "Layout":
        """Describe one matrix."""
        return cls(*X.shape, X.entries, X.dtype, X.is_sparse)

    def __add__(self, other: "Layout") -> "Layout":
        rows, entries = self.n_rows + other.n_rows, self.entries + other.entries
        return Layout(rows, self.n_columns, entries, self.dtype, self.is_sparse or other.is_sparse)

    def nbytes(self, backend: Backend) -> int:
        """Return the memory that a copy would take."""
        return self.entries * (backend.itemsize(self.dtype) + INDEX_BYTES * self.is_sparse)

    def product_seconds(self, backend: Backend, n_vectors: int) -> float:
        """Estimate the time to multiply by some vectors."""
        costs = backend.costs
        if self.is_sparse:
            work = _SPARSE_READ + _SPARSE_MULTIPLY * n_vectors
            return self.entries * costs.sparse_entry * work
        arithmetic = (
            0 if n_vectors == 1 else (n_vectors + _PACKING_VECTORS) * costs.multiply_add / 2
        )
        return self.entries * backend.itemsize(self.dtype) * (costs.byte + arithmetic / 2)

    def gram_seconds(self, backend: Backend, n_factors: int) -> float:
        """Estimate the time of a float32 Gram matrix of all rows."""
        costs, cells = backend.costs, self.n_rows * self.n_columns
        if self.entries < costs.sparse_products_below * cells:
            entries = n_factors * self.entries
            work = _SPARSE_GRAM_SETUP + _SPARSE_GRAM_PAIR * entries / self.n_rows
            return costs.sparse_entry * entries * work
        arithmetic = n_factors * self.n_columns * costs.multiply_add * _SYMMETRIC_SHARE
        each = _GRAM_BYTES * costs.byte + arithmetic
        return cells * (n_factors * each + self.is_sparse * costs.sparse_entry)

    def kernel_seconds(self, backend: Backend) -> float:
        """Estimate the time to multiply every row by every other, in float64."""
        if self.is_sparse and not backend.costs.sparse_products_below:
            return float("inf")
        if self.is_sparse:
            return (
                self.entries * backend.costs.sparse_entry * (_SPARSE_KERNEL_SETUP + self.n_rows / 2)
            )
        return self.entries * (
            _KERNEL_BYTES * backend.costs.byte + self.n_rows * backend.costs.multiply_add
        )
