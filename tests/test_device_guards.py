"""Counts what would be slow on a GPU, on array-api-strict's stand-in for one."""

import sys
from collections import Counter

import array_api_strict as strict
import numpy as np
import pytest

from logitfit import LogisticRegression
from logitfit.backends import Backend
from logitfit.data.passes import Sweep
from logitfit.objective import Objective
from logitfit.objective.packed import Packed
from logitfit.solvers import active_set, quasi_newton, stochastic
from tests.conftest import KEPT
from tests.reference import assert_keeps_promise, make

DEVICE = strict.Device("device1")
Array = type(strict.ones(1))
SOLVERS = {"auto": {}, "gd": {"max_iter": 5, "tol": 0}, "sgd": {"max_iter": 2, "random_state": 0}}
PENALTIES = [{"C": np.inf}, {}, {"C": 0.02, "l1_ratio": 1}, {"l1_ratio": 0.5, "bounds": (0, None)}]


class Spy:
    """Counts operations and host reads, by the innermost watched function that they happen in."""

    def __init__(self, monkeypatch):
        self.monkeypatch, self.where = monkeypatch, ["outside"]
        self.calls, self.reads, self.operations = Counter(), Counter(), Counter()
        self.mixed_products, self.largest = 0, 0
        for name in ("__float__", "__int__", "__bool__", "__index__"):
            self._before(Array, name, self._read)
        for name in ("nonzero", "unique_values"):
            self._before(strict, name, self._read)
        self._before(Array, "to_device", lambda array, device: device != DEVICE and self._read())
        self._before(
            Array,
            "__getitem__",
            lambda _, key: getattr(key, "dtype", 0) is strict.bool and self._read(),
        )
        self._before(Array, "__matmul__", self._product)
        self._before(Array, "_new", self._made)
        self.watch(Sweep, "on_block", "pass")
        self.watch(active_set._Model, "round", "inner step")
        self.watch(stochastic.Descent, "step", "inner step")
        self.watch(quasi_newton.Memory, "solve", "inner step")

    def _before(self, owner, name, note):
        original = getattr(owner, name)

        def noted(*arguments, **options):
            note(*arguments)
            return original(*arguments, **options)

        self.monkeypatch.setattr(owner, name, staticmethod(noted) if name == "_new" else noted)

    def watch(self, owner, name, label):
        original = getattr(owner, name)

        def watched(*arguments, **options):
            self.calls[label] += 1
            self.where.append(label)
            try:
                return original(*arguments, **options)
            finally:
                self.where.pop()

        self.monkeypatch.setattr(owner, name, watched)

    def _read(self, *arguments):
        # The library checks its own arguments by reading them, which a GPU's would not.
        if "array_api_strict" not in sys._getframe(2).f_code.co_filename:
            self.reads[self.where[-1]] += 1

    def _product(self, left, right):
        self.mixed_products += left.dtype != right.dtype and max(left.size, right.size) > 1000

    def _made(self, values, *rest):
        self.operations[self.where[-1]] += 1
        if getattr(values, "base", None) is None:
            self.largest = max(self.largest, np.asarray(values).nbytes)


@pytest.fixture
def spy(monkeypatch, place):
    if place.name != "strict":
        pytest.skip("counted on array-api-strict")
    return Spy(monkeypatch)


@pytest.fixture(params=["rows", "everything"])
def kept(request):
    """The costs under which the parameters lie on the host, and on the device."""
    return KEPT[request.param]


@pytest.fixture
def small_card(use_costs, kept):
    """A card's balance of costs, scaled so that a few megabytes are large."""
    sizes = {"view_bytes": 1 << 19, "block_bytes": 1 << 19, "gram_entries": 1 << 15}
    sizes |= {"block_scores": 1 << 14, "gram_scores": 1 << 17, "spare_bytes": 1 << 22}
    use_costs(**sizes, **kept, call=2e-9, sampling=6e-7)


@pytest.mark.usefixtures("small_card")
@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("penalty", PENALTIES, ids=str)
@pytest.mark.parametrize("solver", SOLVERS)
def test_nothing_slow_happens_in_a_pass_or_an_inner_loop(place, spy, solver, penalty, classes):
    X, y = make(30_000, 48, classes)
    X = X.astype(np.float32)
    given, weights = place(X), place(np.linspace(1, 2, len(y)))
    spy.largest = 0
    model = LogisticRegression(solver=solver, batch_size=1000, **SOLVERS[solver], **penalty)
    model.fit(given, place(y), weights)
    assert spy.calls["pass"] > 0
    assert spy.reads["pass"] == spy.reads["inner step"] == 0
    assert spy.mixed_products == 0
    assert spy.largest < X.nbytes / 3


@pytest.mark.parametrize(("p", "classes"), [(30, 2), (1500, 2), (20, 5), (100, 40)])
@pytest.mark.parametrize("solver", ["auto", "gd"])
def test_a_smooth_iteration_reads_at_most_three_times(place, spy, solver, p, classes):
    X, y = make(3000, p, classes, rho=0.8, strength=4)
    spy.watch(Objective, "evaluate", "evaluate")
    spy.watch(Packed, "evaluate", "evaluate")

    def counts(steps):
        spy.reads.clear(), spy.calls.clear()
        with pytest.warns(match="did not converge"):
            model = LogisticRegression(solver=solver, max_iter=steps, C=100).fit(place(X), y)
        return np.array([spy.reads.total(), spy.calls["evaluate"], model.n_iter_[0]])

    reads, trials, steps = counts(3) - counts(1)
    # Each further trial of a line search is one more pass, and one more read.
    assert 0 < reads - (trials - steps) <= 3 * steps


@pytest.mark.parametrize("classes", [2, 5])
def test_operations_per_pass_do_not_grow_with_the_rows(place, spy, classes):
    def per_pass(n_rows):
        X, y = make(n_rows, 6, classes)
        spy.operations.clear(), spy.calls.clear()
        LogisticRegression(solver="gd", max_iter=3, tol=0).fit(place(X), y)
        return spy.operations["pass"], spy.calls["pass"]

    assert per_pass(3000) == per_pass(300_000)
    assert per_pass(3000)[0] / per_pass(3000)[1] < 60


@pytest.mark.parametrize("free", [3e6, 8e6])
@pytest.mark.parametrize(
    ("classes", "penalty"),
    [(2, {}), (3, {"C": 0.01, "l1_ratio": 1}), (2, {"solver": "sgd"})],
    ids=str,
)
def test_host_data_beyond_the_device_streams_to_the_same_model(
    place, monkeypatch, free, classes, penalty
):
    if place.name == "numpy":
        pytest.skip("the host needs no streaming")
    backend, uploaded = place.backend, []
    upload = type(backend).upload_ahead
    monkeypatch.setattr(type(backend), "free_bytes", lambda self: free)
    monkeypatch.setattr(
        type(backend),
        "upload_ahead",
        lambda self, parts, dtype: uploaded.append(parts) or upload(self, parts, dtype),
    )
    monkeypatch.setattr(backend, "on_host", False)
    monkeypatch.setattr("logitfit.estimators.base.select_backend", lambda *arguments: backend)
    X, y = make(40_000, 25, classes)
    weights = np.linspace(1, 3, len(y))
    model = LogisticRegression(max_iter=2 if "solver" in penalty else None, **penalty).fit(
        X, y, weights
    )
    if "solver" in penalty:
        assert (
            model.loss_curve_[-1] < 1.01 * LogisticRegression().fit(X, y, weights).loss_curve_[-1]
        )
    else:
        assert_keeps_promise(model, X, y, weights)
    streamed = sum(part.nbytes for part in uploaded[0])
    largest = max(part.nbytes for part in uploaded[0])
    resident = X.nbytes - streamed
    assert 0.3 * free < resident
    assert resident + 4 * largest + 16 * len(y) < free


def test_a_device_that_cannot_even_stream_says_how_much_it_needs(monkeypatch):
    backend = Backend(strict, DEVICE)
    monkeypatch.setattr(Backend, "free_bytes", lambda self: 1e5)
    monkeypatch.setattr("logitfit.estimators.base.select_backend", lambda *arguments: backend)
    with pytest.raises(
        MemoryError, match=r"needs [\d,]+ bytes on the device, which has 100,000 free"
    ):
        LogisticRegression().fit(*make(20_000, 5))
