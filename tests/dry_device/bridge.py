"""Leads the C calls that CuPy makes to models in Python, and their exceptions back.

The CUDA libraries are replaced by generated ones with the same symbols. The runtime and the driver
are replaced one level up, in the table of pointers through which Cython modules call each other.
"""

import ctypes
import hashlib
import inspect
import os
import re
import subprocess
import tempfile
import threading
from functools import partial
from pathlib import Path

import numpy as np

NATIVE = Path(__file__).parent / "native"
_USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
CACHE = Path(os.environ.get("LOGITFIT_DRY_CACHE") or _USER_CACHE / "logitfit-dry").resolve()
# The most arguments of any call: cublasGemmStridedBatchedEx has 23.
_WORDS = 24
# The libraries of CUDA 13 that CuPy links to, and those that it expects them to need.
_LIBRARIES = {
    "cublasLt": 13, "nvJitLink": 13, "cublas": 13, "cusparse": 12, "cusolver": 12, "curand": 10,
}  # fmt: skip
# CuPy looks some functions up as it runs, so they are not among the linked ones. These are the
# first that it calls in each family that has no model.
_LOOKED_UP = (
    "cusparseDenseToSparse_bufferSize", "cusparseSpGEAM_createDescr", "cusparseSpSM_createDescr",
    "cusolverDnXgeev_bufferSize",
)  # fmt: skip
# These need no card.
_KEPT = {"check_status", "get_build_version", "_is_cuda_python"}

_models = {}
_returns_object = set()
_pending = threading.local()


class Fault(Exception):
    """A call that a card would refuse or get wrong, or that has no model.

    It is no RuntimeError, so that code which handles CuPy's errors does not hide it.
    """


def models(*names):
    """Register the decorated function as the model of these calls.

    Its parameters are the leading ones of the C function. Each is taken for a pointer or a 64-bit
    integer, unless it is annotated as a 32-bit `int` or a Python `object`. A "?" in a name stands
    for S and D, and the model is then first given float32 or float64.
    """

    def register(function):
        for name in names:
            for letter, dtype in (("S", np.float32), ("D", np.float64)):
                model = partial(function, np.dtype(dtype)) if "?" in name else function
                kinds = [each.annotation for each in inspect.signature(model).parameters.values()]
                _models[name.replace("?", letter)] = model, kinds
        return function

    return register


def require(condition, message):
    """Raise `Fault` unless the condition holds."""
    if not condition:
        raise Fault(message)


def build(name, source, command):
    """Compile a source, unless the cache has the result, and return the path of the result."""
    target = CACHE / "host" / hashlib.sha256(repr((source, command)).encode()).hexdigest() / name
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        # Another process may be building the same file, so it must appear all at once.
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            output = Path(folder) / name
            arguments = [*command, "-o", output]
            done = subprocess.run(
                arguments, input=source, text=True, capture_output=True, check=False
            )
            require(not done.returncode, f"{name} does not compile for the host:\n{done.stderr}")
            output.replace(target)
    return target


def connect():
    """Replace the runtime, the driver and the libraries, before the rest of CuPy binds to them."""
    import cupy_backends
    from cupy_backends.cuda.api import driver, runtime

    _replace_functions(runtime)
    _replace_functions(driver)
    root = Path(cupy_backends.__file__).parents[1]
    modules = [*root.glob("cupy_backends/cuda/libs/*.so"), *root.glob("cupyx/*.so")]
    linked = subprocess.check_output(["nm", "-D", "--undefined-only", *modules], text=True)
    for library, version in _LIBRARIES.items():
        soname = f"lib{library}.so.{version}"
        names = {name for name in (*_models, *_LOOKED_UP) if name.startswith(library)}
        names.update(re.findall(rf"(\w+)@{soname}", linked))
        _load_entries(soname, dict.fromkeys(sorted(names), 1), _dispatch_library)
    from cupy_backends.cuda import libs

    for error in (
        libs.cublas.CUBLASError, libs.cusolver.CUSOLVERError,
        libs.cusparse.CuSparseError, libs.curand.CURANDError,
    ):  # fmt: skip
        error.__init__ = _raise_pending


def _load_entries(soname, failures, dispatch):
    source = (NATIVE / "entry.h").read_text()
    source += "".join(f"ENTRY({name}, {failure})\n" for name, failure in failures.items())
    linking = f"-Wl,-soname,{soname},--default-symver,-Bsymbolic"
    command = ["gcc", "-shared", "-fPIC", f"-DWORDS={_WORDS}", linking, "-xc", "-"]
    library = ctypes.CDLL(build(soname, source, command))
    ctypes.c_void_p.in_dll(library, "dispatch").value = id(dispatch)
    return library


def _replace_functions(module):
    prefix = module.__name__.rpartition(".")[2] + "_"
    capsules, failures = {}, {}
    for name, capsule in module.__pyx_capi__.items():
        if name not in _KEPT and (
            callable(getattr(module, name, None)) or prefix + name in _models
        ):
            # A capsule is named by its C signature, whose result decides what signals an error.
            result = repr(capsule).split('"')[1].partition("(")[0].strip()
            capsules[prefix + name] = capsule
            failures[prefix + name] = -1 if result in {"int", "size_t"} else 0
            if result.endswith("*"):
                _returns_object.add(prefix + name)
            setattr(module, name, partial(_call_from_python, prefix + name))
    library = _load_entries(f"lib{prefix}entries.so", failures, _dispatch)
    for name, capsule in capsules.items():
        ctypes.pythonapi.PyCapsule_SetPointer(ctypes.py_object(capsule), library[name])


def _model(name):
    if (name := name.removesuffix("_v2")) not in _models:
        raise Fault(f"{name} is not modelled by the dry device.")
    return _models[name]


def _call_from_python(name, *arguments):
    model, kinds = _model(name)
    return model(*arguments[: len(kinds)])


def _dispatch(name, address):
    model, kinds = _model(name)
    words = (ctypes.c_long * _WORDS).from_address(address)[: len(kinds)]
    try:
        result = model(*map(_decode, kinds, words))
    except Fault as fault:
        raise Fault(f"{name.removesuffix('_v2')}: {fault}") from None
    if name not in _returns_object:
        return result or 0
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(result))
    return id(result)


def _decode(kind, word):
    if kind is object:
        return ctypes.cast(word, ctypes.py_object).value
    return ctypes.c_int(word).value if kind is int else word


def _dispatch_library(name, address):
    # A library can only return a status. CuPy makes an error of that, which raises the cause.
    try:
        with np.errstate(all="ignore"):
            _dispatch(name, address)
    except BaseException as error:
        _pending.error = error
        return 1
    return 0


def _raise_pending(_error, _status):
    raise vars(_pending).pop("error", Fault("CuPy looked up a library call that is not modelled."))
