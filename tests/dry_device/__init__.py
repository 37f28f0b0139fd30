"""Real CuPy with no GPU: a stand-in for two cards, their driver and the CUDA libraries.

    pytest -p tests.dry_device --backend cupy
    python -m tests.dry_device script.py
    PYTHONPATH=tests/dry_device/startup python script.py   # its child processes too

No array method or function is replaced, so CuPy's dispatch, type promotion, copies, memory pool and
kernel compilation are its own. Only what lies below it is modelled:

    memory      device memory is host memory, which starts out as NaN
    runtime     cards, copies, streams and events
    kernels     each kernel is compiled by NVRTC to check it, and by g++ to run it
    algorithms  the precompiled routines of CUB and Thrust, in NumPy
    dense       cuBLAS and cuSOLVER, in NumPy and LAPACK
    sparse      cuSPARSE, in SciPy
    libraries   the handles, scalars and matrices that those two share
    bridge      leads CuPy's C calls to these models, and raises `Fault` where there is none
    recording   counts what a card would have been asked to do

Everything runs in order on the host. So it shows nothing of speed, of races between streams or
threads, of flushed denormals, or of the order in which the libraries add. It needs Linux, g++, and
the `dry-gpu` dependency group. Builds are kept in $LOGITFIT_DRY_CACHE, or ~/.cache/logitfit-dry.
"""

import os
import sys

from tests.dry_device.bridge import CACHE, Fault
from tests.dry_device.recording import forbid_reads, record

__all__ = ["Fault", "forbid_reads", "install", "is_active", "record"]

_installed = []


def is_active():
    """Say whether CuPy runs on the dry device in this process."""
    return bool(_installed)


def install():
    """Put the dry device under CuPy, which must not have been imported yet."""
    if is_active():
        return
    if "cupy" in sys.modules:
        raise RuntimeError("The dry device must be installed before CuPy is imported.")
    os.environ.setdefault("CUPY_CACHE_DIR", str(CACHE / "nvrtc"))
    # Importing a model registers it with the bridge.
    from tests.dry_device import (  # noqa: F401
        algorithms,
        bridge,
        dense,
        kernels,
        memory,
        runtime,
        sparse,
    )  # fmt: skip

    bridge.connect()
    import cupy

    for part in (memory, kernels, algorithms):
        part.attach(cupy)
    _installed.append(cupy)


def pytest_load_initial_conftests():
    """Install the device, and stop if CuPy cannot run, where the tests would only be skipped."""
    install()
    from logitfit.backends import select_backend

    select_backend("cupy", None, None)
