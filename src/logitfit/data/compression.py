"""Stores a table that is mostly zeros, such as a one-hot one, as a sparse matrix."""

import logging
from dataclasses import replace
from itertools import pairwise

import numpy as np

from logitfit.backends import NUMPY, Array
from logitfit.data.block import Block, Layout
from logitfit.data.passes import Pass, Results
from logitfit.data.source import MemorySource
from logitfit.data.sparse import Sparse
from logitfit.data.training import TrainingSet

_log = logging.getLogger(__name__)

# A sparse copy is made only if it takes less than these shares of the table's memory and time.
_MOST_MEMORY_SHARE, _MOST_TIME_SHARE = 0.25, 0.6


def _csr(values: Array) -> Array:
    # SciPy's own conversion takes five times as long.
    n_rows, n_columns = values.shape
    places = np.flatnonzero(values != 0)
    indptr = places.searchsorted(np.arange(n_rows + 1) * n_columns).astype(np.int32)
    parts = values.take(places), (places % n_columns).astype(np.int32), indptr
    return NUMPY.sparse.csr_array(parts, shape=values.shape)


def _pays(dense: Layout, entries: int, n_scores: int) -> bool:
    sparse = replace(dense, entries=entries, is_sparse=True)
    before, after = (layout.product_seconds(NUMPY, n_scores) for layout in (dense, sparse))
    room = min(NUMPY.costs.spare_bytes, _MOST_MEMORY_SHARE * dense.nbytes(NUMPY))
    return after < _MOST_TIME_SHARE * before and sparse.nbytes(NUMPY) < room


class _NonZeros(Pass):
    def on_block(self, block: Block) -> Results:
        return (np.count_nonzero(block.X.to_dense() != 0),)


def compressed(training: TrainingSet, n_scores: int) -> TrainingSet:
    """Return a training set for many fits: a sparse copy, if its passes are much faster."""
    source, rows, layout = training.source, training.source.whole(), training.source.layout
    if rows is None or layout.is_sparse or source.backend is not NUMPY:
        return training
    if NUMPY.costs.is_mostly_calls(layout.product_seconds(NUMPY, n_scores)):
        return training
    if not _pays(layout, source.sum(_NonZeros(), NUMPY)[0], n_scores):
        return training
    _log.debug("route: a sparse copy of a table that is mostly zeros")
    X, spans = rows.X, list(pairwise(rows.X.cuts(rows.n_rows)))
    pieces = NUMPY.map(lambda span: _csr(X.slice_rows(*span).to_dense()), spans)
    sparse = Sparse(NUMPY, NUMPY.sparse.vstack(pieces, format="csr"), X.dtype)
    return replace(training, source=MemorySource([rows.with_matrix(sparse)]))
