"""Sources of blocks. A pass is: run a function on each block, and combine the results."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from typing import Any

from logitfit.backends import NUMPY, Array, Backend, DType
from logitfit.data.block import Block, Layout
from logitfit.data.dense import even_cuts
from logitfit.data.passes import Pass, Results, SquaredNorms, Sweep

# A subset is copied only if it is at most this share of the data, or a few blocks.
COPY_SHARE = 0.04
_FEWEST_ROWS = 512  # in a block, for products with many scores to run at full speed
_SMALL_COPY_BYTES = 1 << 24  # caps those few blocks, on a device whose blocks are large
_COLUMN_COPIES = 16  # some columns are copied in any case if the spare bytes hold this many copies
_EPSILON_FLOAT32, _EPSILON_FLOAT64 = 2.0**-23, 2.0**-52


@dataclass
class Meter:
    """Counts the entries that a fit has read, on the data and on every part of it."""

    entries: float = 0
    per_pass: int = 0  # in all the data


class Source(ABC):
    """A data set in parts. Functions given to it must be picklable."""

    backend: Backend
    layout: Layout
    meter: Meter
    _lengths: Array | None = None

    @abstractmethod
    def run(self, sweep: Sweep) -> Results:
        """Make one pass."""

    @abstractmethod
    def map(self, function: Callable[[Block], Block], layout: Layout | None = None) -> "Source":
        """Transform each part. `layout` describes the result, if it differs."""

    @abstractmethod
    def parts(self) -> Iterator[Block]:
        """Yield the parts one after another, for a solver that cannot work by passes."""

    def pass_overhead(self) -> float:
        """Estimate the seconds that a pass spends on getting at the rows."""
        return 0.0

    def compact(self, most_bytes: float) -> "Source":
        """Copy a subset into memory of its own, if it is small and that makes passes faster."""
        return self

    @property
    def preview(self) -> "Source":
        """Rows that are cheap to reach and stand for all, from which samples are drawn."""
        return self

    def most_sampled_rows(self) -> int:
        """Return the size of the largest sample that is cheap to pass over."""
        return self.preview.layout.n_rows

    def whole(self) -> Block | None:
        """Return all rows as one block, if they lie together in memory."""
        return None

    def sum(self, job: Pass, to: Backend, n_scores: int = 1) -> Results:
        """Make a pass with `n_scores` numbers a row, over blocks that are ready for products.

        The results go `to` the host, or stay on this source's backend.
        """
        self.meter.entries += self.layout.entries
        most_rows = max(self.backend.costs.block_scores // n_scores, _FEWEST_ROWS)
        return self._delivered(self.run(Sweep(job, most_rows, True)), to)

    def sum_large(self, job: Pass, to: Backend, most_rows: int, *, reads: float = 1) -> Results:
        """Like `sum`, on blocks that are not loaded. The pass reads X `reads` times."""
        self.meter.entries += reads * self.layout.entries
        return self._delivered(self.run(Sweep(job, most_rows, False)), to)

    def _delivered(self, results: Results, to: Backend) -> Results:
        return self.backend.fetch(results) if to is NUMPY else results

    @property
    def is_float64(self) -> bool:
        """Whether the rows are computed on in float64, and not in float32."""
        return bool(self.layout.dtype == self.backend.xp.float64)

    @property
    def epsilon(self) -> float:
        """The spacing of the numbers that the rows are computed on, at 1."""
        return _EPSILON_FLOAT64 if self.is_float64 else _EPSILON_FLOAT32

    def column_lengths(self, to: Backend) -> Array:
        """Return a bound on the root of each column's weighted sum of squares. It is kept."""
        if self._lengths is None:
            self._lengths = to.xp.sqrt(self.sum(SquaredNorms(), to)[0])
        return self._lengths

    def in_float64(self) -> "Source":
        """Return the data in float64, converted block by block."""
        return self if self.is_float64 else self.astype(self.backend.xp.float64)

    def on_host(self) -> "Source":
        """Return a small data set in NumPy arrays, if it is in memory."""
        return self

    def astype(self, dtype: DType) -> "Source":
        """Return the data in another precision, converted block by block."""
        return self.map(partial(_astype, dtype), replace(self.layout, dtype=dtype))

    def reframed(self, shift: Array | None, scale: Array | None) -> "Source":
        """Return (X - shift) / scale."""
        if shift is None and scale is None:
            return self
        shift, scale = (v if v is None else self.backend.asarray(v) for v in (shift, scale))
        moved = self.map(partial(_reframed, shift, scale))
        return (
            moved
            if self.whole() is None
            else moved.compact(min(self.copy_allowance(), self.backend.costs.block_bytes))
        )

    def take_columns(self, indices: Array) -> "Source":
        """Return some of the columns."""
        layout, count = self.layout, indices.shape[0]
        narrow = replace(
            layout, n_columns=count, entries=layout.entries * count // layout.n_columns
        )
        allowance = max(self.copy_allowance(), self.backend.costs.spare_bytes // _COLUMN_COPIES)
        return self.map(partial(_take_columns, self.backend.asarray(indices)), narrow).compact(
            allowance
        )

    def copy_allowance(self) -> float:
        """Return the bytes that a copy of a subset may take."""
        share = COPY_SHARE * self.layout.nbytes(self.backend)
        costs = self.backend.costs
        return min(max(share, min(2 * costs.block_bytes, _SMALL_COPY_BYTES)), costs.spare_bytes / 2)


def _astype(dtype: DType, block: Block) -> Block:
    return block.with_matrix(block.X.astype(dtype))


def _reframed(shift: Array | None, scale: Array | None, block: Block) -> Block:
    return block.with_matrix(block.X.reframed(shift, scale))


def _take_columns(indices: Array, block: Block) -> Block:
    return block.with_matrix(block.X.take_columns(indices))


class MemorySource(Source):
    """Rows that the device can address: an array, or a mapped file."""

    def __init__(self, parts: Sequence[Block], meter: Meter | None = None) -> None:
        self.blocks = parts
        self.backend = parts[0].X.backend
        self.layout = reduce(add, [Layout.of(part.X) for part in parts])
        self.meter = meter or Meter(per_pass=self.layout.entries)
        self._splits: dict[Any, list[Block]] = {}

    def run(self, sweep: Sweep) -> Results:
        return sweep.on_parts(self.blocks, self._splits)

    def map(self, function: Callable[[Block], Block], layout: Layout | None = None) -> Source:
        return MemorySource(self.backend.map(function, self.blocks), self.meter)

    def parts(self) -> Iterator[Block]:
        return iter(self.blocks)

    def whole(self) -> Block | None:
        return self.blocks[0] if len(self.blocks) == 1 else None

    def on_host(self) -> Source:
        return MemorySource([block.on_host() for block in self.blocks], self.meter)

    def compact(self, most_bytes: float) -> Source:
        size = self.layout.nbytes(self.backend)
        if size > most_bytes:
            return self
        return MemorySource(self.backend.map(Block.load, self._halves()), self.meter)

    def take_columns(self, indices: Array) -> Source:
        return Source.take_columns(MemorySource(self._halves(), self.meter), indices)

    def _halves(self) -> Sequence[Block]:
        """Return the parts, with a single large one cut in two so that threads can share a copy."""
        backend, n_rows = self.backend, self.layout.n_rows
        large = self.layout.nbytes(backend) > backend.costs.block_bytes
        if len(self.blocks) > 1 or not (large and backend.on_host):
            return self.blocks
        return self.blocks[0].split(even_cuts(n_rows, -(-n_rows // 2)))
