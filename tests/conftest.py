"""One `place` fixture runs a test on every array library, and on a device that is not the host."""

import dataclasses
import os

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from logitfit import backends
from logitfit.backends.costs import CPU, GPU

os.environ.setdefault("MPLBACKEND", "Agg")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None,
    suppress_health_check=list(HealthCheck),
)  # fmt: skip
settings.load_profile("seeded")

LIBRARIES = ("numpy", "strict", "torch", "cupy")
# What stays on a device however small it is. Most tests have so little data that a default fit
# would hardly use the device at all.
KEPT = {
    "default": {},
    "rows": {"host_bytes": 0},
    "everything": {"host_bytes": 0, "host_parameters": 0},
}
KEPT_BY_LIBRARY = {"strict": "everything", "cupy": "rows"}


def pytest_addoption(parser):
    parser.addoption("--backend", choices=LIBRARIES, help="run only the tests on this library")
    parser.addoption("--keep", choices=KEPT, help="what to keep on a device, however small")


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
def use_costs(monkeypatch):
    """Call it to run devices on a GPU's costs, with some changes."""

    def use(**changes):
        costs = dataclasses.replace(GPU, **changes)
        monkeypatch.setattr(backends.Backend.__init__, "__defaults__", (costs,))
        monkeypatch.setattr("logitfit.backends.torch.GPU", costs)
        return costs

    return use


@pytest.fixture(autouse=True)
def _keep_on_device(request, use_costs, monkeypatch):
    if (
        "place" in request.fixturenames
        and (place := request.getfixturevalue("place")).name != "numpy"
    ):
        kept = KEPT[
            request.config.getoption("--keep") or KEPT_BY_LIBRARY.get(place.name, "default")
        ]
        use_costs(**kept)
        monkeypatch.setattr("logitfit.backends.torch.CPU", dataclasses.replace(CPU, **kept))
        monkeypatch.setattr(
            place.backend, "costs", dataclasses.replace(place.backend.costs, **kept)
        )


@pytest.fixture
def small_machine(monkeypatch):
    """Shrink NumPy's blocks and budgets, so that small data takes the paths of large data."""
    sizes = {"view_bytes": 1 << 16, "block_bytes": 1 << 16, "gram_entries": 1 << 12}
    sizes |= {"block_scores": 1 << 12, "gram_scores": 1 << 15, "spare_bytes": 1 << 22}
    costs = dataclasses.replace(CPU, **sizes, call=1e-7, sampling=3e-5)
    monkeypatch.setattr(backends.NUMPY, "costs", costs)
