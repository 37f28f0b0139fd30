"""Stores a table that is mostly zeros, such as a one-hot one, as a sparse matrix."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from logitfit.backends import NUMPY, Array
from logitfit.data.block import Layout
from logitfit.data.source import MemorySource
from logitfit.data.sparse import Sparse
from logitfit.data.training import TrainingSet

_PROBED_ROWS = 256


def _csr(values: Array) -> Array:
    # SciPy's own conversion takes five times as long.
    n_rows, n_columns = values.shape
    places = np.flatnonzero(values != 0)
    indptr = places.searchsorted(np.arange(n_rows + 1) * n_columns).astype(np.int32)
    parts = values.take(places), (places % n_columns).astype(np.int32), indptr
    return NUMPY.sparse.csr_array(parts, shape=values.shape)


def compressed(training: TrainingSet) -> TrainingSet:
    """Return a training set for many fits: a sparse copy, if its passes are much faster."""
    source, rows, costs = training.source, training.source.whole(), NUMPY.costs
    if rows is None or rows.X.is_sparse or source.backend is not NUMPY:
        return training
    X, n_classes = rows.X, len(training.class_totals)
    n_scores = n_classes if n_classes > 2 else 1
    seconds = source.layout.product_seconds(NUMPY, n_scores)
    if seconds < 100 * costs.call:
        return training
    probed = X.take_rows(np.arange(_PROBED_ROWS) * rows.n_rows // _PROBED_ROWS).to_dense()
    entries = int(X.entries * np.count_nonzero(probed) / probed.size)
    layout = Layout(*X.shape, entries, X.dtype, is_sparse=True)
    if layout.product_seconds(NUMPY, n_scores) > 0.6 * seconds or layout.nbytes(NUMPY) > min(
        costs.spare_bytes, 0.25 * source.layout.nbytes(NUMPY)
    ):
        return training
    spans = list(pairwise(X.cuts(rows.n_rows)))
    pieces = NUMPY.map(lambda span: _csr(X.slice_rows(*span).to_dense()), spans)
    sparse = Sparse(NUMPY, NUMPY.sparse.vstack(pieces, format="csr"), X.dtype)
    return replace(training, source=MemorySource([rows.with_matrix(sparse)]))
