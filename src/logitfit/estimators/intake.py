"""Puts checked arrays together as a training set."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from logitfit.backends import Array, Backend
from logitfit.backends.costs import BYTES_BESIDE_ROW, FLOAT64_BYTES
from logitfit.data import Block, Matrix, MemorySource, Source
from logitfit.data.compression import compressed
from logitfit.data.stream import overflowing
from logitfit.data.training import TrainingSet, class_totals
from logitfit.estimators import inputs, labels
from logitfit.fitting.settings import HostArray
from logitfit.losses import n_scores_for

# X may take this share of a device's free memory, less the solver's spare bytes.
_DEVICE_SHARE = 0.96
_MOST_SPARE_SHARE = 0.2  # of the free memory, so that a small device still has room for rows
_FEWEST_ROWS = 64  # that the budget must hold, for each streamed part to have a few
# The error for too little memory asks for enough to spare: these rows, within this share of it.
_ADVISED_ROWS, _ADVISED_SHARE = 256, 0.7
_LARGE_OFFSET = 100.0  # float32 would round a larger one by over 4e-6, so the fit is in float64


@dataclass(frozen=True, slots=True)
class Labelled:
    """A training set, and the labels that its class numbers stand for."""

    training: TrainingSet
    classes: HostArray

    def compressed(self) -> "Labelled":
        """Return the data in the form that suits many fits."""
        return Labelled(compressed(self.training, n_scores_for(len(self.classes))), self.classes)

    def weighted(self, class_weight: Any) -> "Labelled":
        """Apply class weights, and leave out the classes that then have no weight."""
        totals = self.training.class_totals
        if not totals.any():
            raise ValueError("Sample weights must contain at least one non-zero number.")
        factors = labels.class_weights(class_weight, self.classes, totals)
        classes = self.classes[totals * factors > 0]
        if len(classes) < 2:
            raise ValueError(
                "This solver needs samples of at least 2 classes in the data, but the weights of "
                f"all but one class are zero. With weight: {classes.tolist()}."
            )
        return Labelled(self.training.weighted(factors).without_empty_classes(), classes)


def _block_of(
    matrix: Matrix, codes: Array, weights: Array | None, offset: Any, start: int = 0
) -> Block:
    backend, xp = matrix.backend, matrix.backend.xp
    if offset is not None:
        offset = inputs.check_offset(offset, codes.shape[0], backend)
        if matrix.dtype != xp.float64 and backend.read(xp.max(xp.abs(offset)))[0] > _LARGE_OFFSET:
            matrix = matrix.astype(xp.float64)
    weights, offset = (
        v if v is None else xp.astype(v, matrix.dtype, copy=False) for v in (weights, offset)
    )
    return Block(matrix, codes, weights, offset, start)


def as_block(
    X: Any, codes: Array, weights: Any, offset: Any, backend: Backend, *, start: int
) -> Block:
    """Bring one part of a larger data set to a backend. X has been checked."""
    inputs.check_length("y", codes.shape[0], X.shape[0])
    if weights is not None:
        weights, _ = inputs.check_weights(weights, X.shape[0], backend)
    return _block_of(inputs.as_matrix(X, backend), codes, weights, offset, start)


def _device_budget(X: Any, backend: Backend) -> float | None:
    """Return the bytes that a device has for a host array, if they are too few."""
    if backend.on_host or not isinstance(X, np.ndarray):
        return None
    free = backend.free_bytes()
    beside_rows = BYTES_BESIDE_ROW * X.shape[0]
    spare = min(backend.costs.spare_bytes, _MOST_SPARE_SHARE * free)
    budget = _DEVICE_SHARE * free - spare - beside_rows
    if X.nbytes <= budget:
        return None
    if budget < _FEWEST_ROWS * FLOAT64_BYTES * X.shape[1]:
        needed = (beside_rows + _ADVISED_ROWS * FLOAT64_BYTES * X.shape[1]) / _ADVISED_SHARE
        raise MemoryError(
            f"Streaming X needs {needed:,.0f} bytes on the device, which has {free:,.0f} free."
        )
    return float(budget)


def from_arrays(
    X: Any,
    y: Any,
    sample_weight: Any,
    offset: Any,
    backend: Backend,
    classes: HostArray | None = None,
) -> Labelled:
    """Bring checked features and labels, and unchecked weights and offsets, to a backend."""
    n_rows = X.shape[0]
    inputs.check_length("y", y.shape[0], n_rows)
    found, codes = labels.encode(y)
    codes = backend.asarray(codes)
    if classes is None:
        classes = found
        labels.check_class_count(classes, n_rows)
    else:
        codes = labels.renumber(codes, labels.check_among(found, classes), backend)
    weights, unit = None, 1.0
    if sample_weight is not None:
        weights, most = inputs.check_weights(sample_weight, n_rows, backend)
        unit = most or 1.0  # so that float32 can hold them
        weights = weights / unit
    budget = _device_budget(X, backend)
    block = _block_of(
        inputs.as_matrix(X if budget is None else X[:1].copy(), backend), codes, weights, offset
    )
    if block.offset is not None:
        inputs.check_offset_scores(block.offset.shape[0], len(classes))
    totals = class_totals(block, len(classes))
    source: Source = MemorySource([block]) if budget is None else overflowing(X, block, budget)
    return Labelled(TrainingSet(source, totals, unit), classes)
