"""Scores a model on some rows, by any scikit-learn scorer."""

import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from sklearn.metrics import get_scorer
from sklearn.utils.metadata_routing import get_routing_for_object

from logitfit import prediction
from logitfit.backends import to_numpy
from logitfit.data import Block
from logitfit.estimators.logistic import LogisticRegression
from logitfit.fitting import Model
from logitfit.fitting.settings import HostArray

Score: TypeAlias = Callable[[Model], float]


def _estimator(model: Model, classes: HostArray, names: Any = None) -> LogisticRegression:
    estimator = LogisticRegression()
    estimator.coef_, estimator.intercept_ = model.coef, model.intercept
    estimator.classes_, estimator.n_features_in_ = classes, model.coef.shape[1]
    if names is not None:
        estimator.feature_names_in_ = names
    return estimator


def apply(scorer: Any, model: Any, X: Any, y: Any, weights: Any) -> float:
    """Call a scorer, with weights unless it declines them or cannot take them."""
    declines = get_routing_for_object(scorer).score.requests.get("sample_weight") is False
    if weights is not None and not declines:
        try:
            return float(scorer(model, X, y, sample_weight=weights))
        except TypeError as error:  # a scorer's signature does not show what its metric takes
            if "sample_weight" not in str(error):
                raise
        warnings.warn("The scorer takes no sample_weight, so scores are unweighted.", stacklevel=3)
    return float(scorer(model, X, y))


def log_likelihood(rows: Block, weights: HostArray | None) -> Score:
    """Score as "neg_log_loss" does, which refuses rows that lack a class, and is slow."""
    own_class = np.arange(rows.n_rows), to_numpy(rows.labels)

    def score(model: Model) -> float:
        logs = to_numpy(prediction.predict(rows.X, model, "log_probabilities", rows.offset))
        own = np.maximum(logs[own_class], np.log(np.finfo(float).eps), dtype=float)
        return float(own.mean() if weights is None else own @ weights / weights.sum())

    return score


def on_features(
    scorer: Any, X: Any, y: HostArray, weights: HostArray | None, classes: HostArray, names: Any
) -> Score:
    """Score by a user's own function, which may want to look at X."""
    return lambda model: apply(scorer, _estimator(model, classes, names), X, y, weights)


def on_margins(scoring: Any, rows: Block, weights: HostArray | None, classes: HostArray) -> Score:
    """Give a scorer the margins as X, on the host, and a model that passes them through."""
    scorer, codes = get_scorer(scoring), to_numpy(rows.labels)
    if needs_numbers(scoring, classes):
        classes = np.arange(len(classes))
    absent = np.setdiff1d(np.arange(len(classes)), codes)

    def score(model: Model) -> float:
        margins = to_numpy(prediction.predict(rows.X, model, "margins", rows.offset))
        margins, n_scores = margins.reshape(len(codes), -1).astype(float), len(model.coef)
        identity = _estimator(Model(np.eye(n_scores), np.zeros(n_scores)), classes)
        try:
            return apply(scorer, identity, margins, classes[codes], weights)
        except ValueError:
            if not absent.size or wants_features(scoring):
                raise
        # Scorers of probabilities want to see every class, so each gets a row of no weight.
        padded = np.pad(np.ones(len(codes)) if weights is None else weights, (0, absent.size))
        margins, y = np.pad(margins, ((0, absent.size), (0, 0))), classes[np.append(codes, absent)]
        return float(scorer(identity, margins, y, sample_weight=padded))

    return score


def wants_features(scoring: Any) -> bool:
    """Say whether this is a user's own function, and not one of scikit-learn's scorers."""
    return callable(scoring) and not type(scoring).__module__.startswith("sklearn.")


def needs_numbers(scoring: Any, classes: HostArray) -> bool:
    """Say whether to number the labels: a scorer's name cannot tell which text is the positive."""
    return isinstance(scoring, str) and classes.dtype.kind not in "biuf"
