"""Chooses where a computation runs."""

from collections.abc import Callable
from typing import Any

import array_api_compat
import numpy as np

from logitfit.backends.base import TINY, Backend, to_numpy
from logitfit.backends.cupy import CupyBackend, is_on_cuda, sparse_values
from logitfit.backends.numpy import NumpyBackend
from logitfit.backends.torch import TorchBackend
from logitfit.backends.types import Array, DType, Namespace, Triangle

__all__ = [
    "NAMES",
    "NUMPY",
    "TINY",
    "Array",
    "Backend",
    "DType",
    "Namespace",
    "Triangle",
    "available_backends",
    "backend_of",
    "is_device_array",
    "is_sparse",
    "select_backend",
    "to_numpy",
]

NUMPY = NumpyBackend()


def _numpy(device: Any) -> Backend:
    if device not in (None, "cpu"):
        raise ValueError(
            f"device={device!r} does not exist for NumPy. For a GPU, set backend='cupy' or 'torch'."
        )
    return NUMPY


_MAKERS: dict[str, Callable[[Any], Backend]] = {
    "numpy": _numpy,
    "cupy": CupyBackend,
    "torch": TorchBackend,
}
NAMES = ("auto", *_MAKERS)


def available_backends() -> list[str]:
    """Return the names of the backends that can run on this machine."""
    names = []
    for name, make in _MAKERS.items():
        try:
            make(None)
        except (ImportError, RuntimeError):
            continue
        names.append(name)
    return names


def is_sparse(data: Any) -> bool:
    """Say whether this is a sparse matrix of SciPy's or CuPy's."""
    return bool(NUMPY.sparse.issparse(data)) or sparse_values(data) is not data


def is_device_array(data: Any) -> bool:
    """Say whether this is an array of a library other than NumPy and Dask."""
    if isinstance(data, np.ndarray | np.generic) or array_api_compat.is_dask_array(data):
        return False
    return bool(array_api_compat.is_array_api_obj(data))


def backend_of(data: Any, device: Any = None) -> Backend:
    """Return the backend of the library that holds `data`, on its device unless one is given."""
    if isinstance(data, np.ndarray):
        return _numpy(device)
    data = sparse_values(data)
    if not is_device_array(data):
        return _numpy(device)
    device = array_api_compat.device(data) if device is None else device
    if array_api_compat.is_cupy_array(data):
        return CupyBackend(device)
    if array_api_compat.is_torch_array(data):
        return TorchBackend(device)
    xp = array_api_compat.array_namespace(data)
    if "float64" not in xp.__array_namespace_info__().dtypes(device=device):
        raise RuntimeError(
            f"Device {device} has no float64, which sums and coefficients need. "
            "Set backend='numpy' to compute on the host."
        )
    return Backend(xp, device)


def select_backend(name: str, device: Any, data: Any) -> Backend:
    """Resolve an estimator's `backend` and `device` for this data. There is never a fallback."""
    if name == "auto":
        return backend_of(data, device)
    if device is None and name == "torch" and array_api_compat.is_torch_array(data):
        device = data.device
    elif device is None and name != "numpy" and is_on_cuda(values := sparse_values(data)):
        device = values.__dlpack_device__()[1]
    return _MAKERS[name](device)
