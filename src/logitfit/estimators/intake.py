"""Puts checked inputs together as a training set."""

from dataclasses import dataclass
from typing import Any

from logitfit.backends import Backend
from logitfit.data import Block, MemorySource
from logitfit.data.training import TrainingSet
from logitfit.estimators import inputs, labels
from logitfit.fitting.settings import HostArray


@dataclass(frozen=True, slots=True)
class Labelled:
    """A training set, and the labels that its class numbers stand for."""

    training: TrainingSet
    classes: HostArray

    def weighted(self, class_weight: Any) -> "Labelled":
        """Apply class weights, and leave out the classes that then have no weight."""
        totals = self.training.class_totals
        if not totals.any():
            raise ValueError("Sample weights must contain at least one non-zero number.")
        factors = labels.class_weights(class_weight, self.classes, totals)
        classes = self.classes[totals * factors > 0]
        if len(classes) < 2:
            raise ValueError(
                "This solver needs samples of at least 2 classes in the data, but the weights of all "
                f"but one class are zero. With weight: {classes.tolist()}."
            )
        return Labelled(self.training.weighted(factors).without_empty_classes(), classes)


def from_arrays(X: Any, y: Any, sample_weight: Any, offset: Any, backend: Backend) -> Labelled:
    """Bring checked features and labels, and unchecked weights and offsets, to a backend."""
    xp, n_rows = backend.xp, X.shape[0]
    inputs.check_length("y", y.shape[0], n_rows)
    classes, codes = labels.encode(y)
    labels.check_class_count(classes, n_rows)
    weights, unit = None, 1.0
    if sample_weight is not None:
        weights, most = inputs.check_weights(sample_weight, n_rows, backend)
        unit = most or 1.0
    if offset is not None:
        offset = inputs.check_offset(offset, n_rows, len(classes), backend)
    matrix = inputs.as_matrix(X, backend)
    block = Block(
        matrix,
        backend.asarray(codes),
        None if weights is None else xp.astype(weights / unit, matrix.dtype, copy=False),
        None if offset is None else xp.astype(offset, matrix.dtype, copy=False),
    )
    return Labelled(TrainingSet.count(MemorySource([block]), len(classes), unit), classes)
