"""Finds the classes among labels of any kind, and numbers them."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from sklearn.exceptions import DataConversionWarning

from logitfit.backends import (
    NUMPY,
    Array,
    Backend,
    Namespace,
    backend_of,
    is_device_array,
    is_sparse,
    to_numpy,
)
from logitfit.estimators import frames
from logitfit.fitting.settings import HostArray

_GUESSED_FROM = 2048  # labels that are sorted to guess the classes; the rest are looked up
_FEW_CLASSES = 6  # up to here, labels are compared with each class in place of a binary search
_MOST_SINGLETON_CLASSES = 2000  # up to here, classes are accepted however few rows each has
_MISSING = "Input y contains NaN or another missing value, or mixes text with numbers."


def _from_collection(y: Any) -> HostArray:
    frame = frames.as_frame(y)
    array = np.asarray(y if frame is None else frame.to_numpy())
    listed_text = array.dtype.kind == "U" and array.ndim == 1 and isinstance(y, list | tuple)
    # NumPy would quietly turn a NaN among text into the label "nan".
    if listed_text and not all(issubclass(kind, str) for kind in set(map(type, y))):
        raise ValueError(_MISSING)
    return array


def check_labels(y: Any, owner: str, name: str = "y", *, warn: bool = True) -> Array:
    """Return labels as a vector, where they live."""
    if y is None:
        raise ValueError(f"{owner} requires y to be passed, but the target y is None.")
    if np.ma.is_masked(y):
        raise ValueError(_MISSING)
    if isinstance(y, np.ndarray):
        y = np.asarray(y)
    elif is_sparse(y):
        raise ValueError(f"{name} must be a dense vector of labels, not a sparse matrix.")
    elif is_device_array(y):
        y = backend_of(y).asarray(y)
    else:
        y = _from_collection(y)
    if y.ndim == 2 and y.shape[1] == 1:
        if warn:
            message = (
                "A column-vector y was passed when a 1d array was expected. It is read as a vector."
            )
            warnings.warn(message, DataConversionWarning, stacklevel=5)
        y = y[:, 0]
    if y.ndim != 1:
        raise ValueError(
            f"{name} should be a 1d array, got an array of shape {tuple(y.shape)} instead."
        )
    return y


def _among_few(xp: Namespace, y: Array, *classes: Array) -> tuple[Array, Array]:
    found, equal = y == classes[0], y == classes[-1]
    codes = (len(classes) - 1) * xp.astype(equal, xp.int8)
    found = found | equal
    for code in range(1, len(classes) - 1):
        equal = y == classes[code]
        found, codes = found | equal, codes + code * xp.astype(equal, xp.int8)
    return codes, found


def locate(y: Array, classes: Array) -> tuple[Array, Array]:
    """Return each label's place among sorted classes, and whether it is there at all."""
    backend, n_classes = backend_of(y), classes.shape[0]
    xp = backend.xp
    if n_classes > _FEW_CLASSES:
        codes = xp.minimum(xp.searchsorted(classes, y), n_classes - 1)
        return xp.astype(codes, xp.int32), xp.take(classes, codes) == y
    return backend.fuse(_among_few, xp)(y, *(classes[code] for code in range(n_classes)))


def _check_discrete(classes: HostArray) -> None:
    if classes.dtype.kind == "c":
        raise ValueError("Complex data not supported")
    numbers = classes
    if classes.dtype.kind == "O":
        if any(label is None for label in classes):
            raise ValueError(_MISSING)
        numbers = np.array([label for label in classes if isinstance(label, float | np.floating)])
    if numbers.dtype.kind in "fmM" and not np.isfinite(numbers).all():
        raise ValueError(_MISSING if np.isnan(numbers).any() else "Input y contains infinity.")
    if numbers.dtype.kind == "f" and (numbers % 1).any():
        raise ValueError(
            "Unknown label type: continuous. A classifier needs discrete classes, but y holds "
            f"values such as {numbers[numbers % 1 != 0][0]}."
        )


def encode(y: Array) -> tuple[HostArray, Array]:
    """Return the sorted classes, and each label's number.

    The classes are guessed from a few labels and then confirmed, which is much faster than sorting.
    """
    backend = backend_of(y)
    if backend is NUMPY:
        return _encode(backend, y)
    with backend.session():  # y need not lie on the device of the fit, which is the current one
        return _encode(backend, y)


def _encode(backend: Backend, y: Array) -> tuple[HostArray, Array]:
    def among(seen: HostArray) -> tuple[HostArray, Array, Array]:
        classes = np.unique(seen)
        _check_discrete(classes)
        return classes, *locate(y, backend.asarray(classes, y.dtype))

    try:
        classes, codes, found = among(to_numpy(y[:: y.shape[0] // _GUESSED_FROM + 1]))
        if not backend.all(found):
            classes, codes, _ = among(np.concatenate([classes, to_numpy(y[~found])]))
    except TypeError as error:  # the labels cannot be ordered
        raise ValueError(_MISSING) from error
    return classes, codes


def check_class_count(classes: HostArray, n_rows: int) -> None:
    """Refuse one class, and labels that look like identifiers."""
    if len(classes) < 2:
        raise ValueError(
            "This solver needs samples of at least 2 classes in the data, but the data contains "
            f"only one class: {classes.tolist()[0]!r}."
        )
    check_not_identifiers(len(classes), n_rows)


def check_not_identifiers(n_classes: int, n_rows: int) -> None:
    """Refuse labels most of which occur once."""
    if n_classes > max(_MOST_SINGLETON_CLASSES, n_rows / 2):
        raise ValueError(
            f"y has {n_classes:,} distinct values, so it looks like an identifier or a regression "
            "target, not class labels."
        )


def renumber(codes: Array, table: list[int], backend: Backend) -> Array:
    """Replace each code by its entry in a table."""
    if table == list(range(len(table))):
        return codes
    xp = backend.xp
    return xp.take(backend.asarray(table, xp.int32), xp.astype(codes, xp.int64))


def merge_classes(found: Iterable[Any], dtypes: set[Any]) -> HostArray:
    """Sort the labels that were found in several parts of the data."""
    try:
        return np.array(sorted(found), dtype=np.result_type(*dtypes))
    except TypeError as error:
        raise ValueError(_MISSING) from error


def given_classes(classes: Any) -> HostArray:
    """Return a user's `classes`, sorted."""
    return encode(check_labels(classes, "classes", "classes"))[0]


def check_among(found: HostArray, classes: HostArray) -> list[int]:
    """Return the place among `classes` of each label that was found."""
    places = {label: place for place, label in enumerate(classes.tolist())}
    if unknown := [label for label in found.tolist() if label not in places]:
        raise ValueError(
            f"y has labels {unknown[:10]} that are not among the classes {classes.tolist()[:20]}."
        )
    return [places[label] for label in found.tolist()]


def class_weights(class_weight: Any, classes: HostArray, totals: HostArray) -> HostArray:
    """Return each class's weight, given the total sample weight of each."""
    if class_weight is None:
        return np.ones(len(classes))
    if not isinstance(class_weight, Mapping):
        present = totals > 0
        return np.divide(totals.sum() / present.sum(), totals, np.zeros_like(totals), where=present)
    labels = classes.tolist()
    unweighted = [label for label in labels if label not in class_weight]
    if unweighted and len(labels) - len(unweighted) != len(class_weight):
        raise ValueError(
            f"The classes, {unweighted}, are not in class_weight, which names others that y lacks."
        )
    weights = np.array([class_weight.get(label, 1.0) for label in labels], dtype=float)
    if not ((weights >= 0) & (weights < np.inf)).all():
        raise ValueError(f"class_weight must be finite and not negative. Got {class_weight}.")
    return weights
