"""Trains and scores the folds of a cross-validation, on one copy of the data."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from logitfit import path
from logitfit.backends import to_numpy
from logitfit.backends.costs import FLOAT64_BYTES
from logitfit.data import Block, MemorySource, Sparse
from logitfit.data.training import TrainingSet, class_totals
from logitfit.estimators import frames, labels, scoring
from logitfit.estimators.intake import Labelled
from logitfit.fitting import Fit, Model, Settings
from logitfit.fitting.problem import Problem
from logitfit.fitting.settings import HostArray

_IMPOSSIBLE = -1e4  # the margin of a class that a fold never saw; its exp is exactly 0


def _over_all_classes(model: Model | None, present: HostArray, n_features: int) -> Model:
    """Give the classes that a fold lacks a probability of zero."""
    if model is not None and present.all():
        return model
    coef, intercept = np.zeros((len(present), n_features)), np.where(present, 0.0, _IMPOSSIBLE)
    if model is not None:
        scored = np.flatnonzero(present)[-len(model.coef) :]
        coef[scored], intercept[scored] = model.coef, model.intercept
    return (
        Model(coef[1:], intercept[1:] - intercept[0])
        if len(present) == 2
        else Model(coef, intercept)
    )


@dataclass
class Fold:
    """One split. Held-out rows get a weight of zero, so that X is not copied."""

    data: Labelled
    train: HostArray
    test: HostArray
    class_weight: Any

    @cached_property
    def rows(self) -> Block:
        """All rows."""
        rows = self.data.training.source.whole()
        assert rows is not None
        return rows

    @cached_property
    def held_out(self) -> Block:
        """The rows to score on."""
        source = self.data.training.source
        rows = self.rows.take(source.backend.asarray(self.test))
        return rows.load() if rows.X.entries * FLOAT64_BYTES < source.copy_allowance() else rows

    @cached_property
    def own(self) -> Labelled:
        """The training rows."""
        training, classes = self.data.training, self.data.classes
        counts = np.bincount(self.train, minlength=self.rows.n_rows).astype(float)
        rows = self.rows.reweighted(training.source.backend.asarray(counts))
        totals = class_totals(rows, len(classes))
        return Labelled(TrainingSet(MemorySource([rows]), totals, training.weight_unit), classes)

    @cached_property
    def present(self) -> HostArray:
        """Which classes have weight in the training rows."""
        totals = self.own.training.class_totals
        return totals * labels.class_weights(self.class_weight, self.data.classes, totals) > 0

    def models(
        self, settings: Settings, l1_ratios: HostArray, Cs: HostArray
    ) -> Iterator[tuple[tuple[int, int], Model, Fit | None]]:
        """Yield each model with its place in the grid. Only the training rows count."""
        present, n_features = self.present, self.rows.X.shape[1]
        if present.sum() < 2:
            for place in np.ndindex(len(l1_ratios), len(Cs)):
                yield (place[0], place[1]), _over_all_classes(None, present, n_features), None
            return
        training = self.own.weighted(self.class_weight).training
        problem = Problem(training, settings, largest_C=float(Cs.max()))
        for row, l1_ratio in enumerate(l1_ratios.tolist()):
            for column, fit in path.trace(problem, Cs, l1_ratio):
                yield (row, column), _over_all_classes(fit.model, present, n_features), fit

    def scorer(self, chosen: Any, X: Any, names: Any) -> scoring.Score:
        """Return the function that scores a model on the held-out rows."""
        rows, classes, weights = self.held_out, self.data.classes, None
        if rows.weights is not None:
            weights = to_numpy(rows.weights).astype(float) * self.data.training.weight_unit
            if not weights.any():
                return lambda model: np.nan
        if chosen == "neg_log_loss":
            return scoring.log_likelihood(rows, weights)
        if rows.offset is not None or not scoring.wants_features(chosen):
            return scoring.on_margins(chosen or "accuracy", rows, weights, classes)
        if (frame := frames.as_frame(X)) is not None:
            X = frames.native(getattr(frame, "iloc", frame)[self.test])
        else:
            X = rows.X.csr if isinstance(rows.X, Sparse) else rows.X.to_dense()
        y = classes[to_numpy(rows.labels)]
        return scoring.on_features(chosen, X, y, weights, classes, names)
