"""One `place` fixture runs a test on every array library, and on a device that is not the host."""

import dataclasses
import os

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from logitfit import backends
from logitfit.backends.costs import CPU

os.environ.setdefault("MPLBACKEND", "Agg")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None,
    suppress_health_check=list(HealthCheck),
)  # fmt: skip
settings.load_profile("seeded")

LIBRARIES = ("numpy", "strict", "torch", "cupy")


def pytest_addoption(parser):
    parser.addoption("--backend", choices=LIBRARIES, help="run only the tests on this library")


def pytest_collection_modifyitems(config, items):
    if chosen := config.getoption("--backend"):
        # Tests that take no `place` belong to NumPy.
        def library(item):
            return getattr(item, "callspec", None) and item.callspec.params.get("place")

        items[:] = [item for item in items if (library(item) or "numpy") == chosen]


class Place:
    """Call it to move a NumPy array to one library's device."""

    def __init__(self, name):
        self.name = name
        if name == "strict":
            xp = pytest.importorskip("array_api_strict")
            self.backend = backends.backend_of(xp.ones(1, device=xp.Device("device1")))
            return
        try:
            self.backend = backends.select_backend(name, None, None)
        except (ImportError, RuntimeError) as error:
            pytest.skip(str(error))

    def __call__(self, array):
        return None if array is None else self.backend.asarray(np.asarray(array))

    def sparse(self, matrix):
        if self.name not in {"numpy", "cupy"}:
            pytest.skip(f"{self.name} has no sparse matrices")
        return matrix if self.name == "numpy" else self.backend.sparse.csr_matrix(matrix)


@pytest.fixture(params=LIBRARIES, scope="session")
def place(request):
    return Place(request.param)


@pytest.fixture
def small_machine(monkeypatch):
    """Shrink NumPy's blocks and budgets, so that small data takes the paths of large data."""
    costs = dataclasses.replace(
        CPU, block_bytes=1 << 16, block_scores=1 << 12, spare_bytes=1 << 22, call=1e-7
    )
    monkeypatch.setattr(backends.NUMPY, "costs", costs)
