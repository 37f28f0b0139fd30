"""Facts about columns: where they lie, how much they vary, and whether they are finite."""

from dataclasses import dataclass
from functools import partial
from math import inf, isfinite

from logitfit.backends import NUMPY, TINY, Array, Backend, Namespace, to_numpy
from logitfit.data.block import Block, Matrix
from logitfit.data.passes import Pass, Results
from logitfit.data.sampling import draw, importance_of
from logitfit.data.source import Source

# A column is shifted if its mean is this many times its spread, in float32 and in float64. Below
# that, its variance loses at most 8 of 24 bits, or 20 of 53, to cancellation.
_SHIFT_RATIO_FLOAT32, _SHIFT_RATIO_FLOAT64 = 16.0, 1000.0
# Beyond this size, as of timestamps, a gradient's rounding rivals a penalty: every digit counts.
_HUGE = 1e9
_RANGE_ROWS = 256
# A column is rescaled if its spread is beyond this or its inverse, where squares leave float32.
_EXTREME = 2.0**40
# Two halves of a sample whose spreads differ this much are taken to hold an outlier. By trial.
_OUTLIER_RATIO = 1e3
# Rows in each half of the sample that locates the columns: as many as hold about these entries.
_FEWEST_HALF_ROWS, _MOST_HALF_ROWS, _HALF_ENTRIES = 8, 64, 1 << 17
# The same for the sample that estimates the rank.
_FEWEST_RANK_ROWS, _MOST_RANK_ROWS, _RANK_ENTRIES = 8, 48, 1 << 16
_LEAST_SQUARED_COSINE = 1e-9  # keeps the rank finite when the rows are orthogonal


class NonFiniteError(ValueError):
    """X holds NaN or infinity."""

    def __init__(self, column: int, is_nan: bool) -> None:
        super().__init__(column, is_nan)
        self.column = column
        self.is_nan = is_nan


@dataclass(frozen=True)
class ColumnTransform:
    """Columns are computed on as (X - shift) / scale. `centre` is roughly their mean then.

    `spread` is roughly the standard deviation of the columns of X.
    """

    shift: Array | None
    scale: Array | None
    centre: Array
    spread: Array


@dataclass(frozen=True, slots=True)
class _FewRows(Pass):
    """Copies rows from all over the heaviest block. Its results are that weight, and the rows."""

    count: int
    by_weight: bool

    def on_block(self, block: Block) -> Results:
        backend, xp, n_rows = block.X.backend, block.X.backend.xp, block.n_rows
        if block.weights is None or not self.by_weight:
            rows = backend.asarray(NUMPY.arange(self.count) * n_rows // self.count)
            weight = backend.asarray(NUMPY.full(1, n_rows))[0]
        else:
            rows, _ = draw(backend, importance_of(xp, block.weights), self.count, 0)
            weight = backend.total(block.weights)
        return weight, block.X.take_rows(rows).astype(xp.float64).load()

    def combine(self, backend: Backend, left: Results, right: Results) -> Results:
        return left if left[0] >= right[0] else right


def _few_rows(source: Source, to: Backend, count: int, *, by_weight: bool) -> Matrix:
    preview, job = source.preview, _FewRows(count, by_weight)
    _, rows = preview.sum_large(job, source.backend, preview.layout.n_rows, reads=0)
    return rows if to is source.backend else rows.on_host()


def _sampled_deviations(source: Source, backend: Backend) -> tuple[Array, Array, Array]:
    """Return a usual value of each column, and how a few rows depart from it.

    That is their mean difference and their mean distance, for each of two halves of those rows.
    """
    xp, n_rows, entries = backend.xp, source.preview.layout.n_rows, source.preview.layout.entries
    affordable = min(_MOST_HALF_ROWS, _HALF_ENTRIES * n_rows // max(entries, 1))
    half = min(max(2, (n_rows + 1) // 2), max(_FEWEST_HALF_ROWS, affordable))
    few = _few_rows(source, backend, 2 * half, by_weight=True)
    three = few.slice_rows(1, 4).to_dense()
    a, b, c = three[0, :], three[1, :], three[2, :]
    usual = xp.maximum(xp.minimum(a, b), xp.minimum(xp.maximum(a, b), c))  # their median
    away, means = few.reframed(usual, None).load(), backend.full((2, 2 * half), 0)
    means[0, :half] = means[1, half:] = 1 / half
    return usual, away.transposed_times(means), away.apply(xp.abs).transposed_times(means)


def _pooled(xp: Namespace, away: Array, spread: Array) -> tuple[Array, Array]:
    """Average the two halves, unless an outlier has inflated one of them."""
    left, right = spread[0, :], spread[1, :]
    least, mean = xp.minimum(left, right), 0.5 * (left + right)
    inflated = (mean > _OUTLIER_RATIO * least) & (least > 0)
    share = xp.where(inflated, xp.astype(left < right, xp.float64), 0.5)
    return share * away[0, :] + (1 - share) * away[1, :], xp.where(inflated, least, mean)


def choose_transform(
    source: Source,
    backend: Backend,
    *,
    rescale: bool = True,
    negligible: float = 0.0,
    absorbed: bool = True,
) -> ColumnTransform:
    """Find, from a few rows, shifts and scales that keep origins and units from costing digits.

    A column whose mean dwarfs its spread does so in nearly every row, so a few rows show it. The
    shift is one of the column's own values, which makes a constant column exactly zero.
    A column whose values are below `negligible` is left as it is. Without an intercept no shift is
    `absorbed`, and one gains less. The result lies on `backend`.
    """
    xp, (first, *halves) = backend.xp, _sampled_deviations(source, backend)
    away, spread = _pooled(xp, *halves)
    level = xp.abs(first)
    matters = level + spread > negligible
    huge = _HUGE if absorbed else inf
    usual_ratio = _SHIFT_RATIO_FLOAT64 if source.is_float64 else _SHIFT_RATIO_FLOAT32
    ratio = xp.where(level > huge, _SHIFT_RATIO_FLOAT32, xp.full_like(level, usual_ratio))
    dwarfed = (level > ratio * spread) & matters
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
    return ColumnTransform(shift, scale, centre, spread)


def usual_ranges(source: Source, backend: Backend, columns: Array | None) -> Array:
    """Estimate the range of each column's usual values, whatever its outliers and fill codes are.

    That is the median gap between the distinct values of a few rows, times the number of gaps. It
    is 0 for a column in which those rows are all alike.
    """
    xp, few = backend.xp, _few_rows(source, backend, _RANGE_ROWS, by_weight=True)
    values = xp.sort((few if columns is None else few.take_columns(columns)).to_dense(), axis=0)
    gaps = xp.sort(values[1:, :] - values[:-1, :], axis=0)
    count = xp.sum(xp.astype(gaps > 0, xp.int64), axis=0, keepdims=True)
    middle = gaps.shape[0] - 1 - count // 2
    return (xp.take_along_axis(gaps, middle, axis=0) * xp.astype(count, xp.float64))[0, :]


def effective_rank(source: Source, backend: Backend, centre: Array) -> float:
    """Estimate in how many directions dense columns vary, once they are standardised.

    That is one over the mean squared cosine between two rows.
    """
    xp = backend.xp
    size = max(_FEWEST_RANK_ROWS, min(_MOST_RANK_ROWS, _RANK_ENTRIES // source.layout.n_columns))
    rows = _few_rows(source, backend, size, by_weight=False).to_dense() - centre
    products = backend.gram((rows / xp.sqrt(backend.column_norms(rows) + TINY)).T)
    lengths = xp.sqrt(xp.linalg.diagonal(products) + TINY)
    cosines = products / lengths / lengths[:, None]
    squared_cosine = (backend.read(backend.dot(cosines, cosines))[0] - size) / (size**2 - size)
    return 1 / max(squared_cosine, _LEAST_SQUARED_COSINE)


def weights_row(block: Block) -> Array:
    """Return the weights as (1, rows)."""
    if block.weights is None:
        return block.X.backend.full((1, block.n_rows), 1, block.X.dtype)
    return block.weights[None, :]


class _PowerSums(Pass):
    """The total weight, and the weighted sums of x and x^2, in float64."""

    def on_block(self, block: Block) -> Results:
        xp, X = block.X.backend.xp, block.X.canonical()
        weights = weights_row(block)
        squares = X.apply(xp.square).transposed_times(weights)
        return xp.sum(weights), X.transposed_times(weights)[0, :], squares[0, :]


def mean_and_variance(source: Source) -> tuple[Array, Array]:
    """Return the weighted moments, on the host. No column's mean may dwarf its spread."""
    weight, sums, squares = source.in_float64().sum(_PowerSums(), NUMPY)
    mean = sums / weight
    return mean, NUMPY.xp.maximum(squares / weight - mean * mean, 0.0)


class _AbsoluteSums(Pass):
    """The total weight, and the weighted sums of x, |x| and x^2."""

    def on_block(self, block: Block) -> Results:
        X, weights = block.X, weights_row(block)
        xp = X.backend.xp
        sums = [X.apply(f).transposed_times(weights)[0, :] for f in (xp.abs, xp.square)]
        return X.backend.total(weights), X.transposed_times(weights)[0, :], *sums


def magnitudes_and_support(source: Source, backend: Backend) -> tuple[Array, Array]:
    """Estimate by how much each column departs from its usual value, and in what share of rows.

    For an indicator of a rare category, these are 1 and the category's frequency.
    """
    xp = backend.xp
    weight, sums, absolutes, squares = source.sum(_AbsoluteSums(), backend)
    variance = xp.maximum(squares / weight - (sums / weight) ** 2, 0.0)
    departure = xp.minimum(absolutes / weight, xp.sqrt(variance)) + TINY
    return variance / departure, departure**2 / (variance + TINY)


def count_non_finite(X: Matrix) -> Results:
    """Return how many NaNs and how many infinities each column has."""
    xp = X.backend.xp
    ones = X.backend.full((1, X.shape[0]), 1, X.dtype)

    def flag(test: str, values: Array) -> Array:
        return xp.astype(getattr(xp, test)(values), X.dtype)

    return tuple(X.apply(partial(flag, test)).transposed_times(ones) for test in ("isnan", "isinf"))


class _NonFiniteCounts(Pass):
    def on_block(self, block: Block) -> Results:
        return count_non_finite(block.X)


def raise_if_counted(counts: Results) -> None:
    """Raise NonFiniteError for the first column that `count_non_finite` found."""
    for count, is_nan in zip(map(to_numpy, counts), (True, False), strict=True):
        if count.any():
            raise NonFiniteError(int(count[0].nonzero()[0][0]), is_nan)


def check_finite(source: Source) -> None:
    """Scan the data for NaN and infinity. This is for after a pass's sums have shown one."""
    raise_if_counted(source.sum(_NonFiniteCounts(), NUMPY))
