"""Saves a model as one file with no pickle in it. `docs/saved-models.md` gives the format."""

import inspect
import json
import os
import uuid
import warnings
import zipfile
import zlib
from collections.abc import Mapping
from copy import copy
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from sklearn import model_selection

from logitfit.backends import is_device_array, to_numpy
from logitfit.estimators.base import LinearClassifier
from logitfit.estimators.cv import LogisticRegressionCV
from logitfit.estimators.firth import FirthLogisticRegression
from logitfit.estimators.logistic import LogisticRegression
from logitfit.fitting.first_order import Online
from logitfit.fitting.settings import HostArray, Model, Moments
from logitfit.losses import n_scores_for

FORMAT = "logitfit-model"
VERSION = 1

_ESTIMATORS = {
    c.__name__: c for c in (LogisticRegression, LogisticRegressionCV, FirthLogisticRegression)
}
_RECORDS = {c.__name__: c for c in (Online, Model, Moments)}
_SPLITTERS = {
    name: getattr(model_selection, name)
    for name in model_selection.__all__
    if name.endswith(("Fold", "Split", "Out")) and not name.startswith("Base")
}
_STATE = "_online"  # what partial_fit goes on from


class _Writer:
    """Turns values into JSON. Arrays are set aside, and what JSON lacks becomes {kind: content}."""

    def __init__(self) -> None:
        self.arrays: dict[str, HostArray] = {}

    def encode(self, value: Any) -> Any:
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, float) and not np.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list | tuple):
            items = [self.encode(item) for item in value]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, Mapping):
            return {"dict": [[self.encode(key), self.encode(item)] for key, item in value.items()]}
        return self._encode_object(value)

    def _encode_object(self, value: Any) -> Any:
        kind = type(value)
        if is_device_array(value) or hasattr(value, "__array__"):
            array = to_numpy(value) if is_device_array(value) else np.asarray(value)
            if array.dtype.kind in "OT":
                return {"objects": self.encode(array.tolist())}
            self.arrays[name := f"array{len(self.arrays)}"] = array
            return {"array": name}
        if kind is np.random.RandomState:
            return {"random_state": self.encode(value.get_state())}
        if kind in _RECORDS.values():
            return {
                "record": [
                    kind.__name__,
                    self.each({f.name: getattr(value, f.name) for f in fields(value)}),
                ]
            }
        if kind in _SPLITTERS.values():
            given = vars(value) | getattr(value, "cvargs", {})
            return {
                "splitter": [
                    kind.__name__,
                    self.each({n: given[n] for n in inspect.signature(kind).parameters}),
                ]
            }
        raise TypeError(f"A value of type {kind.__name__} cannot be saved without pickle.")

    def each(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.encode(value) for name, value in values.items()}


def _decode(value: Any, arrays: Mapping[str, HostArray]) -> Any:
    if isinstance(value, list):
        return [_decode(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind in {"record", "splitter"}:
        name, arguments = content
        return (_RECORDS if kind == "record" else _SPLITTERS)[name](
            **_decode_each(arguments, arrays)
        )
    builders: dict[str, Any] = {
        "float": float,
        "tuple": tuple,
        "dict": dict,
        "objects": lambda items: np.array(items, dtype=object),
        "array": arrays.__getitem__,
        "random_state": _random_state,
    }
    return builders[kind](_decode(content, arrays))


def _decode_each(values: Mapping[str, Any], arrays: Mapping[str, HostArray]) -> dict[str, Any]:
    return {name: _decode(value, arrays) for name, value in values.items()}


def _random_state(state: Any) -> np.random.RandomState:
    generator = np.random.RandomState()
    generator.set_state(state)
    return generator


def _is_attribute(name: str) -> bool:
    return name == _STATE or (name.endswith("_") and not name.startswith("_"))


def _parameters(model: LinearClassifier, writer: _Writer) -> dict[str, Any]:
    encoded = {}
    for name, value in model.get_params(deep=False).items():
        try:
            if name == "device" and not isinstance(value, int | str | None):
                value = getattr(value, "id", str(value))  # noqa: PLW2901
            encoded[name] = writer.encode(value)
        except TypeError as error:
            message = f"{error} After loading, the model's {name!r} will be the default."
            warnings.warn(message, stacklevel=3)
    return encoded


def save(model: LinearClassifier, path: str | os.PathLike[str]) -> None:
    """Write a fitted model to exactly this path. The file is replaced whole, or not at all."""
    if type(model) not in _ESTIMATORS.values():
        raise TypeError(f"save takes one of {', '.join(_ESTIMATORS)}. Got {type(model).__name__}.")
    model = copy(model).densify()
    writer = _Writer()
    header = {
        "format": FORMAT,
        "version": VERSION,
        "estimator": type(model).__name__,
        "parameters": _parameters(model, writer),
        "attributes": writer.each(
            {name: value for name, value in vars(model).items() if _is_attribute(name)}
        ),
    }
    target = Path(path).resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if target.is_file():
                draft.chmod(target.stat().st_mode)
            text = np.frombuffer(json.dumps(header, allow_nan=False).encode(), np.uint8)
            np.savez(file, header=text, **writer.arrays)  # type: ignore[arg-type]
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def _build(header: Mapping[str, Any], arrays: Mapping[str, HostArray]) -> LinearClassifier:
    model: LinearClassifier = _ESTIMATORS[header["estimator"]](
        **_decode_each(header["parameters"], arrays)
    )
    attributes = _decode_each(header["attributes"], arrays)
    n_scores = n_scores_for(len(attributes["classes_"]))
    shapes = attributes["coef_"].shape, attributes["intercept_"].shape
    if shapes != ((n_scores, attributes["n_features_in_"]), (n_scores,)) or not all(
        map(_is_attribute, attributes)
    ):
        raise ValueError("its attributes do not belong together")
    model.__dict__.update({"gap_": np.inf} | attributes)  # a file need not have a proven gap
    return model


def load(path: str | os.PathLike[str]) -> LinearClassifier:
    """Read a model that `save` wrote. Nothing in the file is run."""
    with Path(path).open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
                header = json.loads(arrays["header"].tobytes())
                if header["format"] != FORMAT:
                    raise ValueError(f"its format is {header['format']!r}")
                if header["version"] <= VERSION:
                    return _build(header, arrays)
        except (
            AttributeError,
            EOFError,
            LookupError,
            NotImplementedError,
            OSError,
            RuntimeError,
            TypeError,
            ValueError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            raise ValueError(
                f"{path} is not a logitfit model, or is truncated or damaged ({error})."
            ) from error
    raise ValueError(
        f"{path} was saved by a newer logitfit, in format version {header['version']}; this one "
        f"reads up to version {VERSION}. Upgrade logitfit."
    )
