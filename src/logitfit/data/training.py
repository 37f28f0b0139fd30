"""A source together with the weight of each of its classes."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from logitfit.backends import Array, to_numpy
from logitfit.data.block import Block
from logitfit.data.source import Source


def class_totals(block: Block, n_classes: int) -> np.ndarray[Any, Any]:
    """Return the weight of each class, on the host."""
    return to_numpy(block.X.backend.class_totals(block.labels, block.weights, n_classes))


def _by_class(values: Array, block: Block) -> Array:
    xp = block.X.backend.xp
    return xp.take(values, xp.astype(block.labels, xp.int64, copy=False))


def _reweighted(factors: Array, block: Block) -> Block:
    return block.reweighted(_by_class(factors, block))


def _relabelled(codes: Array, kept: Array, block: Block) -> Block:
    xp, offset = block.X.backend.xp, block.offset
    if offset is not None:
        offset = xp.take(offset, kept, axis=0)
        offset = offset[1:, :] - offset[:1, :] if kept.shape[0] == 2 else offset
    return replace(
        block, labels=xp.astype(_by_class(codes, block), block.labels.dtype), offset=offset
    )


@dataclass(frozen=True, slots=True)
class TrainingSet:
    """Labelled rows. The source's weights are the user's divided by `weight_unit`."""

    source: Source
    class_totals: np.ndarray[Any, Any]  # of the source's weights
    weight_unit: float = 1.0

    def weighted(self, class_weights: np.ndarray[Any, Any]) -> "TrainingSet":
        """Multiply in a weight for each class, and bring the mean weight to 1."""
        mean = float(self.class_totals @ class_weights) / self.source.layout.n_rows
        factors = class_weights / mean
        if (factors == 1).all():
            return replace(self, weight_unit=self.weight_unit * mean)
        source = self.source.map(partial(_reweighted, self.source.backend.asarray(factors)))
        return TrainingSet(source, self.class_totals * factors, self.weight_unit * mean)

    def without_empty_classes(self) -> "TrainingSet":
        """Renumber the classes that have weight. The other classes' rows count for nothing."""
        present, asarray = self.class_totals > 0, self.source.backend.asarray
        if present.all():
            return self
        codes, kept = np.maximum(np.cumsum(present) - 1, 0), np.flatnonzero(present)
        source = self.source.map(partial(_relabelled, asarray(codes), asarray(kept)))
        return TrainingSet(source, self.class_totals[present], self.weight_unit)
