"""Weighted samples of rows. A sum over a sample estimates the sum over all rows without bias."""

from dataclasses import replace
from functools import partial

from logitfit.backends import TINY, Array, Backend, Namespace
from logitfit.data.block import Block
from logitfit.data.source import Source

_RARE_CLASS = 0.1  # a class is rare below this share of the mean weight of a class. By trial.


def _row_at(xp: Namespace, starts: Array, draws: Array, run: float, last: int) -> Array:
    return xp.minimum(xp.astype((starts + draws) * run, xp.int64), last)


def stratified(backend: Backend, n_rows: int, size: int, seed: int) -> Array:
    """Draw one row from each of `size` equal runs: sorted or patterned rows do no harm."""
    rows = backend.fuse(_row_at, backend.xp)(*backend.strata(size, seed), n_rows / size, n_rows - 1)
    return backend.xp.reshape(rows, (-1,))[:size]


def _in_runs(starts: Array, draws: Array, total: Array, size: int) -> Array:
    return (starts + draws) * (total / size)


def _stands_for(importance: Array, total: Array, size: int) -> Array:
    return total / size / importance


def draw(backend: Backend, importance: Array, size: int, seed: int) -> tuple[Array, Array]:
    """Draw rows by a positive float64 importance. Return them, and the weight each stands for.

    There is one draw from each of `size` runs of equal importance, so an important row is never
    missed. The size is fixed, so a device need not report how many rows were taken.
    """
    xp = backend.xp
    running = backend.running_totals(importance)
    places = backend.fuse(_in_runs)(*backend.strata(size, seed), running[-1], size)
    rows = xp.searchsorted(running[:-1], xp.reshape(places, (-1,))[:size])
    return rows, backend.fuse(_stands_for)(xp.take(importance, rows), running[-1], size)


def importance_of(xp: Namespace, values: Array, plus: Array | float = 0.0) -> Array:
    """Return a sum of values that are not negative, in the form that `draw` needs."""
    return xp.astype(values, xp.float64) + (plus + TINY)


def boost_for(backend: Backend, class_totals: Array) -> Array | None:
    """Return each class's importance in a sample, if one is rare. The totals are on the host."""
    present = class_totals[class_totals > 0]
    if not len(present) or present.min() >= _RARE_CLASS * present.mean():
        return None
    return backend.asarray(1 / class_totals.clip(present.min()))


def sample_block(fraction: float, class_boost: Array | None, block: Block) -> Block:
    """Draw a fraction of the rows: half of them evenly, and half by weight times `class_boost`."""
    backend, xp, n_rows = block.X.backend, block.X.backend.xp, block.n_rows
    size = max(1, round(fraction * n_rows))
    if class_boost is None and block.weights is None:
        rows = stratified(backend, n_rows, size, block.start)
        return block.take(rows).reweighted(backend.full(size, n_rows / size, block.X.dtype))
    importance = block.weights
    if class_boost is not None:
        importance = block.weigh(xp.take(class_boost, xp.astype(block.labels, xp.int64)))
    importance = importance_of(xp, importance, backend.total(importance) / n_rows)
    rows, stands_for = draw(backend, importance, size, block.start)
    return block.take(rows).reweighted(stands_for)


def _every(stride: int, block: Block) -> Block:
    first = min(-block.start % stride, block.n_rows - 1)
    return block.slice(first, block.n_rows, block.X.every(first, stride), stride)


def thinned(source: Source, stride: int) -> Source:
    """Return every `stride`-th row, with its own weight. A sum over them is part of the whole."""
    if stride == 1:
        return source
    layout = source.layout
    smaller = replace(layout, n_rows=-(-layout.n_rows // stride), entries=layout.entries // stride)
    return source.map(partial(_every, stride), smaller).compact(source.copy_allowance())


def sample(source: Source, size: int, class_boost: Array | None) -> Source:
    """Return about `size` rows, or as many as are cheap to reach."""
    preview = source.preview
    layout = preview.layout
    if size >= layout.n_rows:
        return preview
    fraction = size / layout.n_rows
    smaller = replace(layout, n_rows=size, entries=int(fraction * layout.entries))
    drawn = preview.map(partial(sample_block, fraction, class_boost), smaller)
    return drawn.compact(source.copy_allowance())
