"""Checks X, weights and offsets, and brings them to a backend. Nothing given is modified."""

from math import inf
from typing import Any

import numpy as np
from sklearn.utils import check_array

from logitfit.backends import Array, Backend, backend_of, is_device_array, is_sparse
from logitfit.data import Dense, Matrix, Sparse
from logitfit.estimators import frames
from logitfit.losses import n_scores_for

# A sparse matrix with no more cells than this is computed on as one dense block.
_FEW_CELLS = 1 << 15


def _check_shape(shape: tuple[int, ...], least_rows: int) -> None:
    if len(shape) != 2:
        raise ValueError(
            f"Expected 2D array, got {len(shape)}D array instead. Reshape your data either using "
            "X.reshape(-1, 1) if it has a single feature or X.reshape(1, -1) if it is a single "
            "sample."
        )
    for count, least, what in zip(shape, (least_rows, 1), ("sample", "feature"), strict=True):
        if count < least:
            raise ValueError(
                f"Found array with 0 {what}(s) (shape={shape}) while a minimum of 1 is required."
            )


def check_features(X: Any, least_rows: int = 1) -> Any:
    """Return X as a matrix of real numbers: a NumPy array, another library's, or a sparse one."""
    if isinstance(X, np.ma.MaskedArray):
        X = np.ma.filled(X.astype(float), np.nan) if np.ma.is_masked(X) else X.data
    if not isinstance(X, np.ndarray) and (frame := frames.as_frame(X)) is not None:
        X = frames.values_of(frame)
    if isinstance(X, np.ndarray) and X.dtype.kind in "biuf":
        X = np.asarray(X)
    elif is_sparse(X) or is_device_array(X):
        if "complex" in str(X.dtype):
            raise ValueError("Complex data not supported")
        if getattr(X, "is_sparse", False) or getattr(X, "is_sparse_csr", False):
            raise TypeError("Sparse tensors are not supported. Pass a SciPy or CuPy sparse matrix.")
    else:
        if isinstance(X, np.ndarray) and X.dtype.kind in "mM":
            raise ValueError(
                f"X has type {X.dtype}. Turn it into numbers, such as days since a start date."
            )
        X = check_array(
            X,
            dtype="numeric",
            ensure_all_finite=False,
            ensure_min_samples=least_rows,
            input_name="X",
        )
        X = X.astype(float) if X.dtype.kind == "O" else X
    _check_shape(tuple(X.shape), least_rows)
    return X


def as_matrix(X: Any, backend: Backend) -> Matrix:
    """Bring the result of `check_features` to a backend."""
    if isinstance(X, np.ndarray) or not is_sparse(X):
        values = backend.asarray(X)
        return Dense(backend, values, backend.compute_dtype(values.dtype))
    csr = backend.as_csr(X)
    matrix = Sparse(backend, csr, backend.compute_dtype(csr.dtype)).load()
    if matrix.shape[0] * matrix.shape[1] <= _FEW_CELLS:
        return Dense(backend, matrix.to_dense(), matrix.dtype)
    return matrix


def check_device(name: str, values: Any, backend: Backend) -> None:
    """Refuse an array that lies on a device other than that of X. The host goes with any."""
    if not is_device_array(values):
        return
    other = backend_of(values)
    if not other.on_host and (other.device != backend.device or other.xp is not backend.xp):
        raise ValueError(
            f"{name} is on device {other.device} of {other.xp.__name__}, but the other input is on "
            f"device {backend.device} of {backend.xp.__name__}. Move them to the same device."
        )


def check_length(name: str, length: int, n_rows: int, other: str = "X") -> None:
    """Refuse a vector that has not one entry for each row."""
    if length != n_rows:
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: {other} has {n_rows}, "
            f"{name} has {length}."
        )


def _as_numbers(name: str, values: Any, backend: Backend) -> Array:
    if not is_device_array(values):
        try:
            if isinstance(values, np.ma.MaskedArray):
                values = np.ma.filled(values.astype(float), np.nan)
            values = np.asarray(values, dtype=np.float64)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must hold numbers, with none missing: {error}") from error
    return backend.asarray(values, backend.xp.float64)


def check_weights(weights: Any, n_rows: int, backend: Backend) -> tuple[Array, float]:
    """Return float64 sample weights, and the largest of them."""
    xp, weights = backend.xp, _as_numbers("sample_weight", weights, backend)
    if weights.ndim == 0:
        weights = xp.broadcast_to(weights, (n_rows,))
    if weights.ndim != 1:
        raise ValueError(
            f"Sample weights must be 1D array or scalar. Got shape {tuple(weights.shape)}."
        )
    check_length("sample_weight", weights.shape[0], n_rows)
    least, most = backend.read(xp.min(weights), xp.max(weights))
    if not -inf < least <= most < inf:
        raise ValueError("Input sample_weight contains NaN or infinity.")
    if least < 0:
        raise ValueError(
            f"Negative values in data passed to sample_weight: a weight of {least:g} is negative."
        )
    return weights, most


def check_offset(offset: Any, n_rows: int, backend: Backend) -> Array:
    """Return a float64 offset as (scores, rows)."""
    xp, offset = backend.xp, _as_numbers("offset", offset, backend)
    if offset.ndim == 0:
        offset = xp.broadcast_to(offset, (n_rows,))
    if offset.ndim > 2:
        raise ValueError(
            f"offset must have shape (rows,) or (rows, classes). Got {tuple(offset.shape)}."
        )
    check_length("offset", offset.shape[0], n_rows)
    if not backend.read(xp.max(xp.abs(offset)))[0] < inf:
        raise ValueError("Input offset contains NaN or infinity.")
    return xp.reshape(offset, (n_rows, -1)).T


def check_offset_scores(n_scores: int, n_classes: int) -> None:
    """Refuse an offset with the wrong number of columns."""
    if n_scores != n_scores_for(n_classes):
        shape = "(rows,)" if n_classes == 2 else f"(rows, {n_classes})"
        raise ValueError(
            f"With {n_classes} classes, offset must have shape {shape}. It has {n_scores} "
            "column(s)."
        )
