"""Lines up the partitions of Dask arrays and data frames, and predicts on them lazily."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from logitfit.backends import is_device_array, to_numpy
from logitfit.estimators import inputs


def is_dask(data: Any) -> bool:
    """Say whether this is a Dask collection, without importing Dask."""
    return hasattr(type(data), "__dask_graph__")


def computed(data: Any) -> Any:
    """Return a Dask collection's values, and anything else as it is."""
    return data.compute() if is_dask(data) else data


def current_client() -> Any:
    """Return the user's Client, or None."""
    try:
        return sys.modules["distributed"].get_client() if "distributed" in sys.modules else None
    except ValueError:
        return None


def example_of(X: Any) -> Any:
    """Return something with the columns of X and no rows."""
    if X.ndim != 2:
        inputs.check_features(np.empty((1,) * X.ndim))
    if hasattr(X, "columns"):
        return X._meta
    if np.isnan(X.shape[1]):
        raise ValueError(
            "The number of columns of X is unknown. Call X.compute_chunk_sizes() first."
        )
    return np.empty((0, X.shape[1]), X.dtype)


def _pieces(data: Any) -> list[Any]:
    """Return a delayed object for each run of rows."""
    if not hasattr(data, "chunks"):
        return list(data.to_delayed())
    return list((data.rechunk({1: -1}) if data.ndim > 1 else data).to_delayed().ravel())


def _length(piece: Any) -> int:
    return int(piece.shape[0])


def _lengths(data: Any, pieces: Sequence[Any]) -> list[int]:
    import dask

    if hasattr(data, "chunks") and not np.isnan(data.shape[0]):
        return list(data.chunks[0])
    return list(dask.compute(*map(dask.delayed(_length), pieces)))


def _join(spans: Sequence[tuple[int, int]], *pieces: Any) -> Any:
    cuts = [
        (p.to_numpy() if hasattr(p, "to_numpy") else p)[a:b]
        for p, (a, b) in zip(pieces, spans, strict=True)
    ]
    return np.concatenate(cuts) if cuts else np.empty(0)


def _cut_like(name: str, values: Any, lengths: list[int]) -> list[Any]:
    """Cut a vector that goes with X into pieces of the given lengths."""
    import dask
    import dask.array as da

    if values is None or np.isscalar(values):
        return [values] * len(lengths)
    if not is_dask(values):
        values = to_numpy(values) if is_device_array(values) else np.asarray(values)
        inputs.check_length(name, len(values), sum(lengths))
        values = da.from_array(values, chunks=(tuple(lengths), *values.shape[1:]), name=False)
    pieces = _pieces(values)
    own = _lengths(values, pieces)
    inputs.check_length(name, sum(own), sum(lengths))
    if own == lengths:
        return pieces
    edges, own_edges = np.cumsum([0, *lengths]).tolist(), np.cumsum([0, *own]).tolist()
    joined = []
    for start, stop in pairwise(edges):
        within = [i for i in range(len(own)) if own_edges[i] < stop and own_edges[i + 1] > start]
        spans = [(max(start - own_edges[i], 0), stop - own_edges[i]) for i in within]
        joined.append(dask.delayed(partial(_join, spans))(*(pieces[i] for i in within)))
    return joined


def aligned(X: Any, **others: Any) -> list[tuple[int, tuple[Any, ...]]]:
    """Return each partition that has rows: its first row's place, and its pieces of every input."""
    pieces = _pieces(X)
    lengths = _lengths(X, pieces)
    if not sum(lengths):
        inputs.check_features(np.empty((0, 1)))
    columns = [pieces, *(_cut_like(name, values, lengths) for name, values in others.items())]
    starts = np.cumsum([0, *lengths]).tolist()
    return [(starts[i], row) for i, row in enumerate(zip(*columns, strict=True)) if lengths[i]]


def as_batches(X: Any, y: Any, sample_weight: Any, offset: Any) -> Callable[[], Iterator[Any]]:
    """Return a stream of the partitions, computed one at a time by Dask's local scheduler."""
    import dask

    partitions = aligned(X, y=y, sample_weight=sample_weight, offset=offset)
    return lambda: (dask.compute(*pieces) for _, pieces in partitions)


def _predict_piece(predict: Callable[[Any, Any], Any], empty: Any, X: Any, offset: Any) -> Any:
    return predict(X, offset) if X.shape[0] else empty


def predict_lazily(predict: Callable[[Any, Any], Any], empty: Any, X: Any, offset: Any) -> Any:
    """Return a Dask array of predictions. `empty` is those of no rows."""
    import dask
    import dask.array as da

    pieces = _pieces(X)
    lengths = list(X.chunks[0]) if hasattr(X, "chunks") else [np.nan] * len(pieces)
    offsets = (
        [None] * len(pieces) if offset is None else _cut_like("offset", offset, _lengths(X, pieces))
    )
    apply = dask.delayed(partial(_predict_piece, predict, empty), pure=False)
    return da.concatenate(
        [
            da.from_delayed(apply(piece, own_offset), (length, *empty.shape[1:]), meta=empty)
            for piece, own_offset, length in zip(pieces, offsets, lengths, strict=True)
        ],
        allow_unknown_chunksizes=True,
    )
