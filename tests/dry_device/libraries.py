"""What the models of cuBLAS, cuSOLVER and cuSPARSE share: handles, scalars and matrices."""

import inspect
from functools import wraps
from types import SimpleNamespace

import numpy as np

from tests.dry_device import memory
from tests.dry_device.bridge import models, require
from tests.dry_device.recording import note
from tests.dry_device.runtime import handles

# Some workspace is asked for, so that CuPy allocates it. None is used.
_WORKSPACE = 64
_VERSION = 13000  # later than any for which CuPy works around a bug
R_32F, R_64F, R_16F = range(3)  # cudaDataType
_DATA_TYPES = {R_32F: np.float32, R_64F: np.float64, R_16F: np.float16}

objects = {}  # what each handle or descriptor stands for


def create(place, value):
    """Write a new handle for this value to the caller's variable."""
    objects[handle := next(handles)] = value
    memory.host(place, np.int64)[...] = handle


def launches(*names):
    """Like `models`, for a call that does work. The model is given the state of its handle."""

    def register(function):
        position = list(inspect.signature(function).parameters).index("handle")

        @wraps(function)
        def launch(*arguments):
            state, card = objects.get(arguments[position]), memory.current.card
            require(state and state.card == card, f"the handle is not one of card {card}'s.")
            note("library", function.__name__, 0, card)
            function(*arguments[:position], state, *arguments[position + 1 :])

        models(*names)(launch)
        return function

    return register


def workspace(name, position, dtype=np.int64, count=1):
    """Model a query whose arguments from this position on receive the sizes of workspaces."""

    def query(*arguments):
        for place in arguments[-count:]:
            memory.host(place, dtype)[...] = _WORKSPACE

    length = ("?" in name) + position + count
    kind = inspect.Parameter.POSITIONAL_ONLY
    query.__signature__ = inspect.Signature(
        [inspect.Parameter(f"_{i}", kind) for i in range(length)]
    )
    models(name)(query)


def data_type(code):
    """Return the NumPy type for a cudaDataType."""
    require(code in _DATA_TYPES, f"data type {code} is not modelled.")
    return np.dtype(_DATA_TYPES[code])


def scalar(handle, pointer, dtype):
    """View a scalar argument, which must lie where the handle's pointer mode says."""
    if handle.scalars_on_device:
        return memory.device(pointer, dtype, ())
    require(pointer and not memory.find(pointer), "a scalar is not on the host.")
    return memory.host(pointer, dtype)


def matrix(pointer, dtype, shape, ld, transposed=0, *, batch=None, overwritten=False):  # noqa: PLR0913
    """View a column-major matrix so that it has this shape. A batch is (count, stride)."""
    require(transposed in {0, 1, 2}, f"{transposed} is not an operation.")
    rows = shape[bool(transposed)]
    require(ld >= max(1, rows), f"the leading dimension {ld} is less than the {rows} rows.")
    steps = (ld, 1) if transposed else (1, ld)
    if batch:
        shape, steps = (batch[0], *shape), (batch[1], *steps)
    return memory.device(pointer, dtype, shape, steps, overwritten=overwritten)


def update(target, alpha, values, beta):
    """Set target to alpha values + beta target. As in BLAS, it is not read if beta is zero."""
    values = values if alpha == 1 else alpha * values
    target[...] = values + beta * target if beta else values


@models("cublasCreate", "cusolverDnCreate", "cusparseCreate")
@models("cusolverDnCreateParams", "cusparseCreateMatDescr")
def create_handle(place):
    create(place, SimpleNamespace(card=memory.current.card, scalars_on_device=0, math_mode=0))


@models("cublasDestroy", "cusolverDnDestroy", "cusolverDnDestroyParams", "cusparseDestroy")
@models(*(f"cusparseDestroy{kind}" for kind in ("MatDescr", "SpMat", "SpVec", "DnMat", "DnVec")))
def destroy(handle):
    del objects[handle]


models("cublasSetStream", "cusolverDnSetStream", "cusparseSetStream")(lambda: None)


@models("cublasGetVersion", "cusparseGetVersion")
def get_version(_handle, place):
    memory.host(place, np.int32)[...] = _VERSION


@models("cusolverGetProperty")
def get_version_part(part: int, place):
    memory.host(place, np.int32)[...] = (_VERSION // 1000, 0, 0)[part]


@models("cublasSetPointerMode", "cusparseSetPointerMode")
def set_pointer_mode(handle, mode: int):
    objects[handle].scalars_on_device = mode


@models("cublasGetPointerMode")
def get_pointer_mode(handle, place):
    memory.host(place, np.int32)[...] = objects[handle].scalars_on_device


@models("cublasSetMathMode")
def set_math_mode(handle, mode: int):
    objects[handle].math_mode = mode


@models("cublasGetMathMode")
def get_math_mode(handle, place):
    memory.host(place, np.int32)[...] = objects[handle].math_mode
