"""Compares predicted labels with true ones, on the device that holds them."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from logitfit.backends import NUMPY, Array, Backend, backend_of, is_device_array, to_numpy
from logitfit.estimators import inputs, labels, partitions
from logitfit.fitting.settings import HostArray

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True)
class Encoded:
    """A vector of labels, as sorted classes and each label's number."""

    classes: HostArray
    codes: Array

    @classmethod
    def of(cls, y: Any, name: str, backend: Backend) -> "Encoded":
        """Check and encode labels, and bring their numbers to a backend."""
        y = labels.check_labels(partitions.computed(y), "A metric", name, warn=False)
        if not y.shape[0]:
            raise ValueError(f"Found empty input array: {name} needs at least 1 sample.")
        classes, codes = labels.encode(y)
        return cls(classes, backend.asarray(codes))

    def numbered_by(self, classes: list[Any], backend: Backend) -> Array:
        """Return each label's place in another list, or the list's length if it is not there."""
        places = {label: place for place, label in enumerate(classes)}
        table = [places.get(label, len(classes)) for label in self.classes.tolist()]
        return labels.renumber(self.codes, table, backend)


def common_backend(**arrays: Any) -> Backend:
    """Return the backend of whichever arrays are not NumPy's. They must share a device."""
    backends = [backend_of(array) for array in arrays.values() if is_device_array(array)]
    backend = min(backends, key=lambda backend: backend.on_host, default=NUMPY)
    for name, array in arrays.items():
        inputs.check_device(name, array, backend)
    return backend


def where_the_arrays_live(function: Callable[P, R]) -> Callable[P, R]:
    """Make a metric run with the device of its arrays as the current one."""

    @wraps(function)
    def on_device(*arguments: P.args, **options: P.kwargs) -> R:
        array = next(filter(is_device_array, (*arguments, *options.values())), None)
        with nullcontext() if array is None else backend_of(array).session():
            return function(*arguments, **options)

    return on_device


def weights_for(sample_weight: Any, n_rows: int, backend: Backend) -> Array | None:
    """Return checked weights, or None."""
    if sample_weight is None:
        return None
    weights, most = inputs.check_weights(partitions.computed(sample_weight), n_rows, backend)
    if not most:
        raise ValueError("Sample weights must contain at least one non-zero number.")
    return weights


class Agreement:
    """True and predicted labels, numbered alike. Labels outside `classes` share one last number."""

    def __init__(self, y_true: Any, y_pred: Any, sample_weight: Any, classes: Any = None) -> None:
        self.backend = backend = common_backend(
            y_true=y_true, y_pred=y_pred, sample_weight=sample_weight
        )
        true = Encoded.of(y_true, "y_true", backend)
        predicted = Encoded.of(y_pred, "y_pred", backend)
        n_rows = true.codes.shape[0]
        inputs.check_length("y_pred", predicted.codes.shape[0], n_rows, "y_true")
        try:
            self.seen = sorted({*true.classes.tolist(), *predicted.classes.tolist()})
        except TypeError as error:
            raise ValueError("Mix of label input types (string and number).") from error
        self.classes = self.seen if classes is None else as_list(classes)
        self.true = true.numbered_by(self.classes, backend)
        self.predicted = predicted.numbered_by(self.classes, backend)
        self.weights = weights_for(sample_weight, n_rows, backend)


def as_list(classes: Any) -> list[Any]:
    """Return a user's list of labels as Python values."""
    listed: list[Any] = to_numpy(classes).tolist() if is_device_array(classes) else list(classes)
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"labels must hold at least one label, and each only once. Got {listed}.")
    return listed


@where_the_arrays_live
def accuracy(y_true: Any, y_pred: Any, sample_weight: Any, *, normalize: bool = True) -> float:
    """Return the share, or else the total weight, of the rows that agree."""
    pairs = Agreement(y_true, y_pred, sample_weight)
    backend, xp, agree = pairs.backend, pairs.backend.xp, pairs.true == pairs.predicted
    if pairs.weights is None:
        right, total = float(xp.count_nonzero(agree)), float(agree.shape[0])
    else:
        right, total = backend.read(
            backend.total(xp.where(agree, pairs.weights, 0.0)), backend.total(pairs.weights)
        )
    return right / total if normalize else right
