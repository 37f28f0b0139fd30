"""Classification metrics that agree with scikit-learn's, computed where the arrays live.

Labels may be NumPy, CuPy or PyTorch arrays, lists or columns of a table. Single figures are
returned as floats, and arrays on the device of the input.
"""

import warnings
from typing import Any

import numpy as np
from sklearn.exceptions import UndefinedMetricWarning

from logitfit.backends import Array, is_device_array
from logitfit.estimators import inputs
from logitfit.estimators.agreement import (
    Agreement,
    Encoded,
    accuracy,
    as_list,
    common_backend,
    weights_for,
    where_the_arrays_live,
)

__all__ = [
    "accuracy_score",
    "confusion_matrix",
    "f1_score",
    "log_loss",
    "precision_score",
    "recall_score",
]

_AVERAGES = ("binary", "micro", "macro", "weighted", None)
_NORMALISED_AXIS = {"true": 1, "pred": 0, "all": None}


def accuracy_score(
    y_true: Any, y_pred: Any, *, normalize: bool = True, sample_weight: Any = None
) -> float:
    """Return the share of rows predicted rightly, or with `normalize=False` their total weight."""
    return accuracy(y_true, y_pred, sample_weight, normalize=normalize)


@where_the_arrays_live
def confusion_matrix(
    y_true: Any,
    y_pred: Any,
    *,
    labels: Any = None,
    sample_weight: Any = None,
    normalize: str | None = None,
) -> Array:
    """Return the count of rows for each true class (down) and predicted class (across).

    `normalize` may be "true", "pred" or "all", to make rows, columns or the whole sum to 1.
    """
    if normalize is not None and normalize not in _NORMALISED_AXIS:
        raise ValueError(f"normalize must be 'true', 'pred', 'all' or None. Got {normalize!r}.")
    pairs = Agreement(y_true, y_pred, sample_weight, labels)
    if not set(pairs.classes) & set(pairs.seen):
        raise ValueError("At least one label specified must be in y_true.")
    backend, xp, side = pairs.backend, pairs.backend.xp, len(pairs.classes) + 1
    cells = xp.astype(pairs.true, xp.int64) * side + pairs.predicted
    counts = xp.reshape(backend.class_totals(cells, pairs.weights, side**2), (side, side))[:-1, :-1]
    if normalize is None:
        return xp.astype(counts, xp.int64 if sample_weight is None else xp.float64)
    sums = xp.sum(counts, axis=_NORMALISED_AXIS[normalize], keepdims=True)
    return counts / xp.where(sums > 0, sums, 1.0)


def _class_counts(y_true: Any, y_pred: Any, options: dict[str, Any]) -> tuple[Agreement, Array]:
    """Return each class's hits, predictions and true rows, as (3, classes)."""
    binary = options["average"] == "binary"
    classes = [options["pos_label"]] if binary else options["labels"]
    pairs = Agreement(y_true, y_pred, options["sample_weight"], classes)
    if binary and len(pairs.seen) > 2:
        raise ValueError(
            f"Target is multiclass but average='binary'. Choose one of {_AVERAGES[1:]}."
        )
    if binary and len(pairs.seen) == 2 and options["pos_label"] not in pairs.seen:
        raise ValueError(
            f"pos_label={options['pos_label']!r} is not a valid label. It should be one of "
            f"{pairs.seen}."
        )
    backend, xp, other = pairs.backend, pairs.backend.xp, len(pairs.classes)
    true = xp.astype(pairs.true, xp.int64)
    # Each true class is counted as two: its rows that were missed, and those that were hit.
    split = backend.class_totals(
        2 * true + xp.astype(pairs.true == pairs.predicted, xp.int64), pairs.weights, 2 * other + 2
    )
    predicted = backend.class_totals(pairs.predicted, pairs.weights, other + 1)
    return pairs, xp.stack([split[1::2], predicted, split[0::2] + split[1::2]])[:, :-1]


@where_the_arrays_live
def _score(
    name: str, share_of_true: float, y_true: Any, y_pred: Any, options: dict[str, Any]
) -> Any:
    """Return hits / (a mixture of the predicted and the true count): precision, recall or F1."""
    average, zero_division = options["average"], options["zero_division"]
    if average not in _AVERAGES:
        raise ValueError(f"average must be one of {_AVERAGES}. Got {average!r}.")
    fill = 0.0 if zero_division == "warn" else zero_division
    if isinstance(fill, str) or not (fill in {0, 1} or np.isnan(fill)):
        raise ValueError(f"zero_division must be 'warn', 0, 1 or NaN. Got {zero_division!r}.")
    pairs, counts = _class_counts(y_true, y_pred, options)
    backend, xp = pairs.backend, pairs.backend.xp
    if average == "micro":
        counts = xp.sum(counts, axis=1, keepdims=True)
    hits, predicted, true = counts[0, :], counts[1, :], counts[2, :]
    out_of = (1 - share_of_true) * predicted + share_of_true * true
    scores = xp.where(out_of > 0, hits / xp.where(out_of > 0, out_of, 1.0), float(fill))
    if zero_division == "warn" and xp.any(out_of == 0):
        message = f"{name} is ill-defined without samples, and is set to 0. See zero_division."
        warnings.warn(message, UndefinedMetricWarning, stacklevel=4)
    if average is None:
        return scores
    weights = xp.astype(~xp.isnan(scores), xp.float64)
    if average == "weighted" and xp.any(weights * true > 0):
        weights = weights * true
    total, weight = backend.read(
        backend.dot(xp.where(weights > 0, scores, 0.0), weights), backend.total(weights)
    )
    return total / weight if weight else float("nan")


def _scorer(name: str, share_of_true: float, formula: str) -> Any:
    def score(  # noqa: PLR0913  (scikit-learn's signature)
        y_true: Any,
        y_pred: Any,
        *,
        labels: Any = None,
        pos_label: Any = 1,
        average: str | None = "binary",
        sample_weight: Any = None,
        zero_division: str | float = "warn",
    ) -> Any:
        options = {
            "labels": labels,
            "pos_label": pos_label,
            "average": average,
            "sample_weight": sample_weight,
            "zero_division": zero_division,
        }
        return _score(name, share_of_true, y_true, y_pred, options)

    score.__name__ = score.__qualname__ = f"{name.lower()}_score"
    score.__doc__ = f"""Return {formula}.

    `average` is "binary" (the class `pos_label`), "micro", "macro", "weighted", or None for an
    array with one score for each class. `zero_division` is the score where the denominator is zero.
    """
    return score


precision_score = _scorer("Precision", 0.0, "tp / (tp + fp)")
recall_score = _scorer("Recall", 1.0, "tp / (tp + fn)")
f1_score = _scorer("F1", 0.5, "2 tp / (2 tp + fp + fn)")


@where_the_arrays_live
def log_loss(
    y_true: Any,
    y_proba: Any,
    *,
    normalize: bool = True,
    sample_weight: Any = None,
    labels: Any = None,
) -> float:
    """Return the mean of -log(the probability of the true class), or the sum if not `normalize`.

    `y_proba` has a column for each class in sorted order, or is the probability of the second of
    two. Probabilities are clipped at the epsilon of their type, as scikit-learn does.
    """
    backend = common_backend(y_true=y_true, y_proba=y_proba, sample_weight=sample_weight)
    xp, true = backend.xp, Encoded.of(y_true, "y_true", backend)
    classes = true.classes.tolist() if labels is None else sorted(as_list(labels))
    if len(classes) < 2 or not set(true.classes.tolist()) <= set(classes):
        raise ValueError(
            "There must be at least two labels, including all of y_true's, "
            f"{true.classes.tolist()}. Give them as labels=."
        )
    proba = backend.asarray(y_proba if is_device_array(y_proba) else np.asarray(y_proba))
    proba = xp.astype(proba, backend.compute_dtype(proba.dtype), copy=False)
    proba = proba[:, None] if proba.ndim == 1 else proba
    inputs.check_length("y_proba", proba.shape[0], true.codes.shape[0], "y_true")
    if proba.ndim != 2 or max(proba.shape[1], 2) != len(classes):
        raise ValueError(
            f"y_proba has shape {tuple(proba.shape)}, but there are {len(classes)} classes: "
            f"{classes}."
        )
    if not (xp.min(proba) >= 0 and xp.max(proba) <= 1):
        raise ValueError("y_proba contains NaN, or values outside [0, 1].")
    codes = xp.astype(true.numbered_by(classes, backend), xp.int64)
    if proba.shape[1] == 1:
        own = xp.abs(xp.astype(1 - codes, proba.dtype) - proba[:, 0])
    else:
        own = xp.take(
            xp.reshape(proba, (-1,)), backend.arange(proba.shape[0]) * proba.shape[1] + codes
        )
    eps = float(xp.finfo(proba.dtype).eps)
    logs = xp.log(xp.minimum(xp.maximum(own, eps), 1 - eps))
    weights = weights_for(sample_weight, proba.shape[0], backend)
    if weights is None:
        total, weight = backend.read(backend.total(logs))[0], float(proba.shape[0])
    else:
        total, weight = backend.read(backend.total(logs * weights), backend.total(weights))
    return -total / weight if normalize else -total
