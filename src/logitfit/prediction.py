"""Applies a model to rows, block by block, where the rows live."""

from collections.abc import Callable
from itertools import pairwise
from math import isfinite

import numpy as np

from logitfit.backends import Array, Backend, DType
from logitfit.data import Matrix
from logitfit.data.columns import count_non_finite, raise_if_counted
from logitfit.data.dense import add_each
from logitfit.fitting import Model
from logitfit.losses import Loss, log_loss_for

# float32 is given up where the terms of a margin add up to this, since they must then cancel.
# Below it, their rounding moves a margin by about 1e-5 at most.
_CANCELLING = 100.0
_MANY_TERMS = 100  # in a row, beyond which that limit grows with the root of their number
_PROBED_ROWS = 16  # a column that lies far from zero does so in nearly every row
_FEW_ENTRIES = 1 << 14  # up to here, float64 is used without probing, as it costs little
_FEWEST_ROWS = 256  # in a block, for products with many scores to keep their speed

OUTPUTS: dict[str, Callable[[Loss, Array], Array]] = {
    "margins": lambda _, margins: margins[0, :] if margins.shape[0] == 1 else margins.T,
    "probabilities": lambda loss, margins: loss.probabilities(margins).T,
    "log_probabilities": lambda loss, margins: loss.log_probabilities(margins).T,
    "codes": lambda loss, margins: loss.decide(margins),
}


def _precision(X: Matrix, model: Model) -> DType:
    """Return float64 where a column whose mean dwarfs its spread would cost float32 its digits."""
    backend, xp = X.backend, X.backend.xp
    if X.dtype == xp.float64 or X.entries <= _FEW_ENTRIES:
        return xp.float64
    probed = X.take_rows(backend.arange(_PROBED_ROWS) * X.shape[0] // _PROBED_ROWS).astype(
        xp.float64
    )
    terms = probed.apply(xp.abs).times(
        backend.asarray(np.abs(model.coef).max(axis=0, keepdims=True), xp.float64)
    )
    # Independent rounding errors in many small terms largely cancel.
    allowed = _CANCELLING * max(1.0, X.entries / X.shape[0] / _MANY_TERMS) ** 0.5
    return xp.float32 if backend.read(xp.max(terms))[0] < allowed else xp.float64


def predict(X: Matrix, model: Model, output: str, offset: Array | None = None) -> Array:
    """Return one of OUTPUTS for each row, in the precision of X. The offset is (scores, rows)."""
    backend, xp, given = X.backend, X.backend.xp, X.dtype
    n_scores = len(model.coef)
    loss, finish = log_loss_for(backend, max(n_scores, 2)), OUTPUTS[output]
    X = X.astype(_precision(X, model))
    coef = backend.asarray(
        backend.for_csr_products(model.coef) if X.is_sparse else model.coef, X.dtype
    )
    intercept = backend.asarray(model.intercept[:, None], X.dtype)
    edges = list(pairwise(X.cuts(max(backend.costs.block_scores // n_scores, _FEWEST_ROWS))))
    result = _empty_result(backend, output, X.shape[0], loss, given)

    def rows_of(span: tuple[int, int]) -> Matrix:
        return (X if len(edges) == 1 else X.slice_rows(*span)).load()

    def fill(span: tuple[int, int]) -> tuple[Array]:
        margins = rows_of(span).times(coef) + intercept
        if offset is not None:
            margins = margins + xp.astype(offset[:, span[0] : span[1]], X.dtype, copy=False)
        result[span[0] : span[1], ...] = xp.astype(finish(loss, margins), result.dtype, copy=False)
        return (backend.total(margins[0, :]),)

    # A NaN or an infinity in X reaches its row's margin, so X needs no scan of its own.
    if not isfinite(backend.read(*backend.fold(fill, edges, add_each))[0]):
        raise_if_counted(
            backend.fold(lambda span: count_non_finite(rows_of(span)), edges, add_each)
        )
    return result


def _empty_result(backend: Backend, output: str, n_rows: int, loss: Loss, dtype: DType) -> Array:
    flat = output == "codes" or (output == "margins" and loss.n_scores == 1)
    shape = (n_rows,) if flat else (n_rows, loss.n_classes)
    return backend.xp.empty(
        shape, dtype=backend.xp.int64 if output == "codes" else dtype, device=backend.device
    )
