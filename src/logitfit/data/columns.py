"""Facts about columns: where they lie, how much they vary, and whether they are finite."""

from dataclasses import dataclass
from functools import partial
from math import isfinite

from logitfit.backends import Array, Namespace, to_numpy
from logitfit.data.block import Block, Matrix
from logitfit.data.sampling import draw
from logitfit.data.source import Results, Source

# A column is shifted if its mean is this many times its spread, in float32 and in float64.
_DWARFS = {4: 16.0, 8: 1000.0}
# A column is rescaled if its spread is beyond this or its inverse, where squares leave float32.
_EXTREME = 2.0**40
_SWOLLEN = 1e3


class NonFiniteError(ValueError):
    """X holds NaN or infinity."""

    def __init__(self, column: int, is_nan: bool) -> None:
        super().__init__(column, is_nan)
        self.column = column
        self.is_nan = is_nan


@dataclass(frozen=True)
class Frame:
    """Columns are computed on as (X - shift) / scale. `centre` is roughly their mean then.

    `spread` is roughly the standard deviation of the columns of X.
    """

    shift: Array | None
    scale: Array | None
    centre: Array
    spread: Array


def _glimpse(block: Block) -> Results:
    """Return a block's weight, a usual value of each column, and how a few rows depart from it.

    That is their mean difference and their mean distance, for each of two halves of those rows.
    """
    backend, xp, n_rows = block.X.backend, block.X.backend.xp, block.n_rows
    half = min(
        max(2, (n_rows + 1) // 2), max(8, min(64, (1 << 17) * n_rows // max(block.X.entries, 1)))
    )
    if block.weights is None:
        rows, weight = backend.arange(2 * half) * n_rows // (2 * half), backend.full((), n_rows)
    else:
        rows, weight = draw(backend, block.weights, 2 * half, 0)[0], backend.total(block.weights)
    few = block.X.take_rows(rows).astype(xp.float64).load()
    three = few.slice_rows(1, 4).to_dense()
    a, b, c = three[0, :], three[1, :], three[2, :]
    usual = xp.maximum(xp.minimum(a, b), xp.minimum(xp.maximum(a, b), c))  # their median
    away, means = few.reframed(usual, None).load(), backend.full((2, 2 * half), 0)
    means[0, :half] = means[1, half:] = 1 / half
    return weight, usual, away.transposed_times(means), away.apply(xp.abs).transposed_times(means)


def _pooled(xp: Namespace, away: Array, spread: Array) -> tuple[Array, Array]:
    """Average the two halves, unless an outlier has swollen one of them."""
    left, right = spread[0, :], spread[1, :]
    least, mean = xp.minimum(left, right), 0.5 * (left + right)
    swollen = (mean > _SWOLLEN * least) & (least > 0)
    share = xp.where(swollen, xp.astype(left < right, xp.float64), 0.5)
    return share * away[0, :] + (1 - share) * away[1, :], xp.where(swollen, least, mean)


def _heavier(left: Results, right: Results) -> Results:
    return left if left[0] >= right[0] else right


def survey(source: Source, *, rescale: bool = True, negligible: float = 0.0) -> Frame:
    """Find, from a few rows, a frame in which no column's origin or unit costs digits.

    A column whose mean dwarfs its spread does so in nearly every row, so a few rows show it. The
    shift is one of the column's own values, which makes a constant column exactly zero.
    A column whose values are below `negligible` is left as it is.
    """
    backend, xp, preview = source.backend, source.backend.xp, source.preview
    _, first, *halves = preview.sum_large(_glimpse, preview.layout.n_rows, _heavier, reads=0)
    away, spread = _pooled(xp, *halves)
    level = xp.abs(first)
    matters = level + spread > negligible
    dwarfed = (level > _DWARFS[backend.itemsize(source.layout.dtype)] * spread) & matters
    extreme = ((spread > _EXTREME) | ((spread < 1 / _EXTREME) & (spread > 0))) & matters
    n_dwarfed, n_extreme, size = backend.read(*map(backend.total, (dwarfed, extreme, spread)))
    if not isfinite(size):
        check_finite(source)
    shift, scale, centre = None, None, first + away
    if n_dwarfed:
        shift, centre = xp.where(dwarfed, first, 0.0), xp.where(dwarfed, away, centre)
    if n_extreme and rescale:
        # A power of two divides exactly.
        scale = xp.where(extreme & xp.isfinite(spread), 2.0 ** xp.floor(xp.log2(spread)), 1.0)
        centre = centre / scale
    return Frame(shift, scale, centre, spread)


def _likeness(centre: Array, block: Block) -> Results:
    """Return a block's size, and the mean squared cosine between a few standardised rows."""
    backend, xp = block.X.backend, block.X.backend.xp
    size = max(8, min(48, (1 << 16) // block.X.shape[1]))
    few = block.X.take_rows(backend.arange(size) * block.n_rows // size).astype(xp.float64)
    rows = few.to_dense() - centre
    products = backend.gram((rows / xp.sqrt(backend.column_norms(rows) + 1e-300)).T)
    lengths = xp.sqrt(xp.linalg.diagonal(products) + 1e-300)
    cosines = products / lengths / lengths[:, None]
    return block.n_rows, (backend.dot(cosines, cosines) - size) / (size**2 - size)


def effective_rank(source: Source, centre: Array) -> float:
    """Estimate in how many directions dense columns vary, once they are standardised."""
    preview, on_block = source.preview, partial(_likeness, centre)
    _, likeness = preview.sum_large(on_block, preview.layout.n_rows, _heavier, reads=0)
    return 1 / max(source.backend.read(likeness)[0], 1e-9)


def weights_row(block: Block) -> Array:
    """Return the weights as (1, rows)."""
    return block.weigh(block.X.backend.full((1, block.n_rows), 1, block.X.dtype))


def _power_sums(block: Block) -> Results:
    xp = block.X.backend.xp
    block = block.with_matrix(block.X.astype(xp.float64).load().canonical())
    weights = weights_row(block)
    squares = block.X.apply(xp.square).transposed_times(weights)
    return xp.sum(weights), block.X.transposed_times(weights)[0, :], squares[0, :]


def mean_and_variance(source: Source) -> tuple[Array, Array]:
    """Return the weighted moments of columns whose means do not dwarf their spreads."""
    weight, sums, squares = source.sum(_power_sums)
    mean = sums / weight
    return mean, source.backend.xp.maximum(squares / weight - mean * mean, 0.0)


def _absolute_sums(block: Block) -> Results:
    X, weights = block.X, weights_row(block)
    xp = X.backend.xp
    powers = X, X.apply(xp.abs), X.apply(xp.square)
    return X.backend.total(weights), *(power.transposed_times(weights)[0, :] for power in powers)


def magnitudes_and_support(source: Source) -> tuple[Array, Array]:
    """Estimate by how much each column departs from its usual value, and in what share of rows.

    For an indicator of a rare category, these are 1 and the category's frequency.
    """
    xp = source.backend.xp
    weight, sums, absolutes, squares = source.sum(_absolute_sums)
    variance = xp.maximum(squares / weight - (sums / weight) ** 2, 0.0)
    departure = xp.minimum(absolutes / weight, xp.sqrt(variance)) + 1e-300
    return variance / departure, departure**2 / (variance + 1e-300)


def count_non_finite(X: Matrix) -> Results:
    """Return how many NaNs and how many infinities each column has."""
    xp = X.backend.xp
    ones = X.backend.full((1, X.shape[0]), 1, X.dtype)

    def flag(test: str, values: Array) -> Array:
        return xp.astype(getattr(xp, test)(values), X.dtype)

    return tuple(X.apply(partial(flag, test)).transposed_times(ones) for test in ("isnan", "isinf"))


def _count_in_block(block: Block) -> Results:
    return count_non_finite(block.X)


def raise_if_counted(counts: Results) -> None:
    """Raise NonFiniteError for the first column that `count_non_finite` found."""
    for count, is_nan in zip(map(to_numpy, counts), (True, False), strict=True):
        if count.any():
            raise NonFiniteError(int(count[0].nonzero()[0][0]), is_nan)


def check_finite(source: Source) -> None:
    """Scan the data for NaN and infinity. This is for after a pass's sums have shown one."""
    raise_if_counted(source.sum(_count_in_block))
