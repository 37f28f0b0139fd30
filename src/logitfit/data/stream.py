"""Rows that arrive one part at a time, on every pass."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import pairwise

from logitfit.backends import Array, Backend, to_numpy
from logitfit.backends.costs import BYTES_BESIDE_ROW
from logitfit.data.block import Block, Layout
from logitfit.data.dense import Dense, even_cuts
from logitfit.data.passes import Results, Sweep
from logitfit.data.sampling import boost_for, sample_block, stratified
from logitfit.data.source import MemorySource, Meter, Source
from logitfit.data.sparse import Sparse
from logitfit.data.training import class_totals

_LEAST_FRACTION = 1e-12  # ends the halving of a sample whose last row is still over the budget
_MOST_BLOCKS = 1000  # are kept apart before they are joined, since each has its overhead
_SAMPLES_IN_SPARE_BYTES = 4  # leaves room for the copies made while a sample is joined or halved
# A device's budget holds a sample and three parts on their way. The rest is for rows that stay.
_PART_SHARE = 1 / 16
_RESIDENT_SHARE = 1 - 4 * _PART_SHARE
_UPLOAD_BYTE_SECONDS = 1e-10  # assumes 10 GB/s from the host to the device


def concatenate(blocks: list[Block]) -> Block:
    """Copy blocks into one, which shares no memory with them. It is sparse if any of them is."""
    backend, xp = blocks[0].X.backend, blocks[0].X.backend.xp
    dtype = xp.float64 if any(block.X.dtype == xp.float64 for block in blocks) else xp.float32
    blocks = [block.with_matrix(block.X.astype(dtype)).load() for block in blocks]
    matrices = [block.X for block in blocks]
    X: Dense | Sparse
    if any(matrix.is_sparse for matrix in matrices):
        pieces = [
            m.csr if isinstance(m, Sparse) else backend.sparse.csr_matrix(m.values)
            for m in matrices
        ]
        X = Sparse(backend, backend.as_csr(backend.sparse.vstack(pieces, format="csr")), dtype)
    else:
        X = Dense(backend, xp.concat([matrix.to_dense() for matrix in matrices]), dtype)
    weights = offset = None
    if any(block.weights is not None for block in blocks):
        weights = xp.concat([block.weigh(backend.full(block.n_rows, 1, dtype)) for block in blocks])
    if blocks[0].offset is not None:
        offset = xp.concat([block.offset for block in blocks], axis=1)
    return Block(X, xp.concat([block.labels for block in blocks]), weights, offset)


def _nbytes(block: Block) -> int:
    return Layout.of(block.X).nbytes(block.X.backend) + BYTES_BESIDE_ROW * block.n_rows


class Reservoir:
    """Keeps a weighted sample of a stream of unknown length, within a budget of memory."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self.fraction = 1.0  # of each part that is kept
        self.blocks: list[Block] = []
        self.nbytes = 0

    def _draw(self, block: Block, fraction: float) -> Block:
        if fraction == 1:
            return block
        backend = block.X.backend
        n_classes = int(backend.xp.max(block.labels)) + 1
        totals = class_totals(block, n_classes)
        return sample_block(fraction, boost_for(backend, totals), block)

    def add(self, block: Block) -> None:
        """Copy a sample of a part, whose memory may then be reused."""
        while (
            self.nbytes + self.fraction * _nbytes(block) > self.most_bytes
            and self.fraction > _LEAST_FRACTION
        ):
            self.fraction /= 2
            self.blocks = [concatenate([self._draw(self.rows(), 0.5)])] if self.blocks else []
            self.nbytes = sum(map(_nbytes, self.blocks))
        self.blocks.append(concatenate([self._draw(block, self.fraction)]))
        self.nbytes += _nbytes(self.blocks[-1])
        if len(self.blocks) > _MOST_BLOCKS:
            self.rows()

    def rows(self) -> Block:
        """Return the sample. While `fraction` is 1, it is the whole stream."""
        self.blocks = [concatenate(self.blocks)] if len(self.blocks) > 1 else self.blocks
        return self.blocks[0]


def stream_allowance(backend: Backend) -> int:
    """Return the bytes that a sample of a stream, or a few of its columns, may take."""
    return backend.costs.spare_bytes // _SAMPLES_IN_SPARE_BYTES


@dataclass
class StreamSource(Source):
    """Parts that are read again on each pass, with a sample of them kept in memory."""

    read: Callable[[], Iterator[Block]]
    backend: Backend
    layout: Layout
    meter: Meter
    sample: Source
    byte_seconds: float  # an estimate of the time that one byte takes to arrive

    @property
    def preview(self) -> Source:
        return self.sample

    def pass_overhead(self) -> float:
        return self.byte_seconds * self.layout.nbytes(self.backend)

    def copy_allowance(self) -> float:
        return stream_allowance(self.backend)

    def parts(self) -> Iterator[Block]:
        return self.read()

    def run(self, sweep: Sweep) -> Results:
        # The user's iterator stays on the calling thread, and no part outlives its turn.
        results = map(lambda part: sweep.on_parts([part], {}), self.read())  # noqa: C417
        return reduce(partial(sweep.job.combine, self.backend), results)

    def map(self, function: Callable[[Block], Block], layout: Layout | None = None) -> Source:
        layout = layout or self.layout
        return replace(
            self,
            read=lambda: map(function, self.read()),
            layout=layout,
            sample=self.sample.map(function),
            byte_seconds=self.pass_overhead() / max(layout.nbytes(self.backend), 1),
        )

    def compact(self, most_bytes: float) -> Source:
        if self.layout.nbytes(self.backend) + BYTES_BESIDE_ROW * self.layout.n_rows > most_bytes:
            return self
        self.meter.entries += self.meter.per_pass
        return MemorySource(
            [concatenate([concatenate([part]) for part in self.read()])], self.meter
        )


def overflowing(values: Array, rest: Block, budget: float) -> StreamSource:
    """Return a source for a host matrix that is larger than a device's budget.

    `rest` has the rows' labels, weights and offsets on the device, with a stand-in for X. What fits
    stays there, and the other rows are copied over on every pass.
    """
    backend, dtype, (n_rows, n_columns) = rest.X.backend, rest.X.dtype, values.shape
    row_bytes = n_columns * backend.itemsize(dtype)
    part_rows = max(1, int(min(backend.costs.view_bytes, budget * _PART_SHARE) // row_bytes))
    n_resident = int(_RESIDENT_SHARE * budget // row_bytes)
    edges = [n_resident + edge for edge in even_cuts(n_rows - n_resident, part_rows)]

    def part(start: int, stop: int, uploaded: Array) -> Block:
        return rest.slice(start, stop, Dense(backend, uploaded, dtype))

    resident = (
        [part(0, n_resident, backend.asarray(values[:n_resident], dtype))] if n_resident else []
    )

    def read() -> Iterator[Block]:
        yield from resident
        uploads = backend.upload_ahead(
            [values[start:stop] for start, stop in pairwise(edges)], dtype
        )
        for (start, stop), uploaded in zip(pairwise(edges), uploads, strict=True):
            yield part(start, stop, uploaded)

    size, meter = min(part_rows, n_rows), Meter(per_pass=n_rows * n_columns)
    rows = stratified(backend, n_rows, size, 0)
    drawn = rest.take(rows, Dense(backend, backend.asarray(values[to_numpy(rows)], dtype), dtype))
    sample = MemorySource([drawn.reweighted(backend.full(size, n_rows / size))], meter)
    layout = Layout(n_rows, n_columns, n_rows * n_columns, dtype, is_sparse=False)
    byte_seconds = _UPLOAD_BYTE_SECONDS * (1 - n_resident / n_rows)
    return StreamSource(read, backend, layout, meter, sample, byte_seconds)
