"""Trains and scores the folds of a cross-validation, on one copy of the data."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.metrics import get_scorer

from logitfit import path, prediction
from logitfit.backends import to_numpy
from logitfit.data import Block, MemorySource, Sparse
from logitfit.data.training import TrainingSet, class_totals
from logitfit.estimators import frames, labels
from logitfit.estimators.intake import Labelled
from logitfit.estimators.logistic import LogisticRegression
from logitfit.fitting import Fit, Model, Settings
from logitfit.fitting.problem import Problem
from logitfit.fitting.settings import HostArray

_IMPOSSIBLE = -1e4  # the margin of a class that a fold never saw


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
        return rows.load() if rows.X.entries * 8 < source.copy_allowance() else rows

    def models(
        self, settings: Settings, class_weight: Any, l1_ratios: HostArray, Cs: HostArray
    ) -> Iterator[tuple[tuple[int, int], Model, Fit | None]]:
        """Yield each model with its place in the grid. Only the training rows count."""
        training, classes = self.data.training, self.data.classes
        n_features, backend = training.source.layout.n_columns, training.source.backend
        counts = backend.asarray(np.bincount(self.train, minlength=self.rows.n_rows).astype(float))
        rows = self.rows.reweighted(counts)
        own = TrainingSet(
            MemorySource([rows]), class_totals(rows, len(classes)), training.weight_unit
        )
        present = (
            own.class_totals * labels.class_weights(class_weight, classes, own.class_totals) > 0
        )
        if present.sum() < 2:
            for place in np.ndindex(len(l1_ratios), len(Cs)):
                yield (place[0], place[1]), _over_all_classes(None, present, n_features), None
            return
        problem = Problem(Labelled(own, classes).weighted(class_weight).training, settings)
        for row, l1_ratio in enumerate(l1_ratios.tolist()):
            for column, fit in path.trace(problem, Cs, l1_ratio):
                yield (row, column), _over_all_classes(fit.model, present, n_features), fit

    def scorer(self, scoring: Any, X: Any, names: Any) -> Callable[[Model], float]:
        """Return the function that scores a model on the held-out rows."""
        rows, classes = self.held_out, self.data.classes
        codes = to_numpy(rows.labels)
        weights = None if rows.weights is None else to_numpy(rows.weights).astype(float)
        if weights is not None and not weights.any():
            return lambda model: np.nan
        if scoring == "neg_log_loss":
            # scikit-learn's scorer refuses a fold that lacks a class, and takes longer than a fit.
            def log_likelihood(model: Model) -> float:
                logs = to_numpy(prediction.predict(rows.X, model, "log_probabilities", rows.offset))
                own = np.maximum(
                    logs[np.arange(len(codes)), codes], np.log(np.finfo(float).eps), dtype=float
                )
                return float(own.mean() if weights is None else own @ weights / weights.sum())

            return log_likelihood
        scorer = get_scorer("accuracy" if scoring is None else scoring)
        extra = (
            {} if weights is None else {"sample_weight": weights * self.data.training.weight_unit}
        )
        if rows.offset is None and not type(scorer).__module__.startswith("sklearn."):
            X_test = _held_out_features(X, self.test, rows)
            extra = _if_accepted(scorer, extra)
            return lambda model: float(
                scorer(_estimator(model, classes, names), X_test, classes[codes], **extra)
            )

        # Named scorers have no way to be told which text label is the positive one.
        known = (
            np.arange(len(classes))
            if isinstance(scoring, str) and classes.dtype.kind not in "biuf"
            else classes
        )
        absent = np.setdiff1d(np.arange(len(classes)), codes)

        def on_margins(model: Model) -> float:
            # The scorer gets the margins as X, on the host, and a model that passes them through.
            margins = to_numpy(prediction.predict(rows.X, model, "margins", rows.offset))
            identity = _estimator(
                Model(np.eye(len(model.coef)), np.zeros(len(model.coef))), known, None
            )
            features = margins.reshape(len(codes), -1).astype(float)
            try:
                return float(scorer(identity, features, known[codes], **extra))
            except ValueError:
                if not absent.size:
                    raise
            # Scorers of probabilities want to see every class, so each gets a row of no weight.
            padded = np.pad(extra.get("sample_weight", np.ones(len(codes))), (0, absent.size))
            features = np.pad(features, ((0, absent.size), (0, 0)))
            return float(
                scorer(identity, features, known[np.append(codes, absent)], sample_weight=padded)
            )

        return on_margins


def _if_accepted(scorer: Callable[..., float], extra: dict[str, Any]) -> dict[str, Any]:
    try:
        inspect.signature(scorer).bind_partial(**extra)
    except TypeError:
        warnings.warn("The scorer takes no sample_weight, so scores are unweighted.", stacklevel=6)
        return {}
    return extra


def _held_out_features(X: Any, test: HostArray, rows: Block) -> Any:
    if (frame := frames.as_frame(X)) is not None:
        return frames.native(getattr(frame, "iloc", frame)[test])
    return rows.X.csr if isinstance(rows.X, Sparse) else rows.X.to_dense()


def _estimator(model: Model, classes: HostArray, names: Any) -> LogisticRegression:
    estimator = LogisticRegression()
    estimator.coef_, estimator.intercept_ = model.coef, model.intercept
    estimator.classes_, estimator.n_features_in_ = classes, model.coef.shape[1]
    if names is not None:
        estimator.feature_names_in_ = names
    return estimator
