"""Takes in a stream of batches. The first pass finds the classes and draws a sample."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from logitfit.backends import NUMPY, Array, Backend
from logitfit.data import Block, Layout, MemorySource, Pass, Results, Source
from logitfit.data.columns import check_finite
from logitfit.data.source import Meter
from logitfit.data.stream import Reservoir, StreamSource, stream_allowance
from logitfit.data.training import TrainingSet, class_totals
from logitfit.estimators import inputs, intake, labels
from logitfit.estimators.intake import Labelled

_BYTE_SECONDS = 1e-9  # assumes that batches are read at 1 GB/s
# Two passes' sums may differ by this share, from the order of their float64 additions, and by this
# many times the typical rounding of the products with X. Both are generous, and chosen by trial.
_SUM_TOLERANCE, _PRODUCT_ROUNDINGS = 1e-12, 30
# Labels are judged as if at least this many rows had been seen, since early ones are often new.
_LEAST_ROWS_ASSUMED = 20_000
_N_FIELDS = 4  # X, y, weights and offset
_ONE_SHOT = (
    "batches must be readable more than once, since a fit takes a few passes. Pass a list, or a "
    "function that returns a fresh iterator, such as `lambda: read_batches(path)`. For data that "
    "can be seen only once, use partial_fit."
)


@dataclass(frozen=True, slots=True)
class _Signature(Pass):
    """A sum that depends on every value but not on the rows' order, and its terms' size."""

    probe: Array

    def on_block(self, block: Block) -> Results:
        backend, xp = block.X.backend, block.X.backend.xp
        terms = xp.astype(block.X.times(xp.astype(self.probe, block.X.dtype))[0, :], xp.float64)
        factors = block.weigh(xp.sqrt(xp.astype(block.labels, xp.float64) + 2.0))
        terms = terms * factors
        return backend.total(factors), backend.total(terms), backend.dot(terms, terms)


@dataclass
class _Tally:
    """What one pass saw."""

    n_rows: int = 0
    sums: Any = field(default_factory=lambda: np.zeros(3))

    def add(self, block: Block, probe: Array) -> None:
        self.n_rows += block.n_rows
        self.sums += MemorySource([block]).sum(_Signature(probe), NUMPY)

    def matches(self, other: "_Tally", eps: float) -> bool:
        # Rows in another order give the same sums, up to rounding.
        of_products = _PRODUCT_ROUNDINGS * eps * np.sqrt([0, self.sums[2]])
        slack = _SUM_TOLERANCE * abs(self.sums[:2]) + of_products
        return self.n_rows == other.n_rows and not (abs(self.sums - other.sums)[:2] > slack).any()


class Batches:
    """Reads the user's batches as blocks, and makes sure that they are the same on every pass."""

    def __init__(
        self, batches: Any, check_features: Callable[[Any], Any], *, with_offset: bool = False
    ) -> None:
        self.open = batches if callable(batches) else lambda: batches
        self.check_features = check_features
        self.sizes = (_N_FIELDS,) if with_offset else range(2, _N_FIELDS)
        self.codes: dict[Any, int] = {}  # each label's number, in the order first seen
        self.label_types: set[Any] = set()
        if isinstance(batches, Iterator) and not callable(batches):
            raise ValueError(_ONE_SHOT)
        self.first_pass = self.checked()
        self.pending = list(islice(self.first_pass, 1))

    def first_features(self) -> Any:
        """Return the first batch's X."""
        if not self.pending:
            raise ValueError("batches holds no rows.")
        return self.pending[0][0]

    def checked(self) -> Iterator[tuple[Any, ...]]:
        """Yield (X, y, weights, offset) for each batch that has rows."""
        for batch in self.open():
            if not isinstance(batch, tuple | list) or len(batch) not in self.sizes:
                raise ValueError(
                    f"Each batch must be (X, y) or (X, y, weight). Got {type(batch).__name__}."
                )
            X, y, weights, offset = (*batch, None, None)[:_N_FIELDS]
            y = labels.check_labels(y, "fit_batches")
            if y.shape[0] or np.shape(batch[0])[0]:
                yield self.check_features(X), y, weights, offset

    def _block(self, batch: tuple[Any, ...], backend: Backend, start: int) -> Block:
        X, y, weights, offset = batch
        inputs.check_length("y", y.shape[0], X.shape[0])
        classes, codes = labels.encode(y)
        self.label_types.add(classes.dtype)
        table = [self.codes.setdefault(label, len(self.codes)) for label in classes.tolist()]
        codes = labels.renumber(backend.asarray(codes), table, backend)
        return intake.as_block(X, codes, weights, offset, backend, start=start)

    def finish_first_pass(self, backend: Backend, given_classes: Any) -> Labelled:
        """Finish the first pass, of which one batch has been read."""
        probe = backend.normal((1, self.first_features().shape[1]), 0)
        tally, reservoir, totals = _Tally(), Reservoir(stream_allowance(backend)), np.zeros(0)
        layout, eps, batch = None, 0.0, self.pending.pop()
        while batch:
            block = self._block(batch, backend, tally.n_rows)
            tally.add(block, probe)
            if not np.isfinite(tally.sums[1]):
                check_finite(MemorySource([block]))
            labels.check_not_identifiers(len(self.codes), max(tally.n_rows, _LEAST_ROWS_ASSUMED))
            counts = class_totals(block, len(self.codes))
            totals = np.pad(totals, (0, len(counts) - len(totals))) + counts
            layout = Layout.of(block.X) if layout is None else layout + Layout.of(block.X)
            eps = max(eps, float(backend.xp.finfo(block.X.dtype).eps))
            reservoir.add(block)
            del block, batch
            batch = next(self.first_pass, ())
        assert layout is not None
        classes, order = self._sorted_classes(given_classes, tally.n_rows)
        sample = reservoir.rows()
        layout = replace(layout, dtype=sample.X.dtype)
        if sample.offset is not None:
            inputs.check_offset_scores(sample.offset.shape[0], len(classes))

        def in_order(block: Block) -> Block:
            block = block.with_matrix(block.X.astype(layout.dtype))
            return replace(block, labels=labels.renumber(block.labels, order, backend))

        read = partial(self._read_again, backend, probe, tally, eps)
        meter = Meter(layout.entries, layout.entries)
        source: Source = MemorySource([in_order(sample)], meter)
        if reservoir.fraction < 1:
            source = StreamSource(
                lambda: map(in_order, read()), backend, layout, meter, source, _BYTE_SECONDS
            )
        else:
            # The whole stream fits in memory. It is read once more so that a stream that changes
            # is refused now, and not only when it has grown.
            meter.per_pass = source.layout.entries
            meter.entries = 2 * meter.per_pass
            for _ in read():
                pass
        return Labelled(TrainingSet(source, np.bincount(order, totals, len(classes))), classes)

    def _sorted_classes(self, given: Any, n_rows: int) -> tuple[Any, list[int]]:
        """Return the classes in order, and the place there of each label in `codes`."""
        classes = labels.merge_classes(list(self.codes), self.label_types)
        if given is not None:
            labels.check_among(classes, labels.given_classes(given))
        labels.check_class_count(classes, n_rows)
        return classes, labels.check_among(np.array(list(self.codes), classes.dtype), classes)

    def _read_again(
        self, backend: Backend, probe: Array, first: _Tally, eps: float
    ) -> Iterator[Block]:
        tally, n_classes = _Tally(), len(self.codes)
        for batch in self.checked():
            block = self._block(batch, backend, tally.n_rows)
            tally.add(block, probe)
            if len(self.codes) > n_classes or tally.n_rows > first.n_rows:
                break
            yield block
            del block, batch
        if not tally.n_rows:
            raise ValueError(f"The second pass found no batches. {_ONE_SHOT}")
        if (
            len(self.codes) > n_classes
            or not first.matches(tally, eps)
            or not np.isfinite(tally.sums[1])
        ):
            what = "number of rows" if tally.n_rows != first.n_rows else "values"
            raise ValueError(
                f"The data changed between passes: the {what} differed from the first pass's. An "
                "exact fit needs the same rows each time, in any order. Seed any randomness, or "
                "use partial_fit."
            )
