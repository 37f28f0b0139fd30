"""Measures the timing fields of `Costs`, through the primitives that a fit uses."""

import numpy as np

from benchmarks.gpu.draws import Draws
from benchmarks.gpu.limits import FAILURE, explain
from benchmarks.gpu.machine import Machine
from benchmarks.gpu.problems import WORKLOADS, sparse_features
from benchmarks.gpu.tables import Job, Table
from logitfit.losses import log_loss_for

ENTRIES = 1 << 28  # a gigabyte of float32: far beyond the caches, and long beside a launch
CALLS = 200  # in a row, so that the one wait at the end hardly counts
WEIGHT = 15
COLUMNS = ["What", "Measured", "Now", "Measured / now"]

# Each probe returns a call, and the units of work in it.


def calls(machine, _entries):
    vector = machine.xp.ones(100)
    return lambda: [vector + vector for _ in range(CALLS)], CALLS


def vector_products(machine, entries):
    backend, X = machine.backend, machine.xp.ones((max(1, entries // 256), 256), np.float32)
    coef = X[:1].copy()
    return lambda: backend.transposed_times(X, backend.times(X, coef)), 2 * X.nbytes


def matrix_product(machine, entries):
    X = Draws(machine.xp).normal(max(1, entries // 4096), 1024)  # constants would draw less power
    coef = X[:1024].copy()
    return lambda: machine.backend.times(X, coef), X.size * len(coef)


def factorisation(machine, entries):
    size = int(entries**0.5) // 4
    matrix = machine.xp.eye(size) + 1 / size
    return lambda: machine.backend.cholesky(matrix), size**3


def scores(machine, entries, classes=2):
    loss = log_loss_for(machine.backend, classes)
    rows = max(1, min(entries, machine.backend.costs.block_scores) // loss.n_scores)
    margins = Draws(machine.xp).normal(loss.n_scores, rows)
    labels = (machine.xp.arange(rows) % classes).astype(np.int8)
    return lambda: loss.loss_and_residual(margins, labels), margins.size


def sparse_products(machine, entries):
    w = WORKLOADS["sparse"].scaled(entries / ENTRIES)
    X = machine.backend.as_csr(sparse_features(machine, w, Draws(machine.xp)))
    transposed, coef = machine.backend.csr_transpose(X), machine.xp.ones(w.columns, np.float32)
    return lambda: transposed @ (X @ coef), 2 * X.data.size


def upload(machine, entries):
    host = np.ones((max(1, entries // 256), 256), np.float32)
    return lambda: machine.backend.asarray(host), host.nbytes


PROBES = [
    ("a sum of two short vectors", "call", calls),
    ("products with a vector, both ways", "byte", vector_products),
    ("a large float32 product", "multiply_add", matrix_product),
    ("a float64 Cholesky factor, ready to solve with", "factorisation", factorisation),
    ("loss and residual, two classes", "score", scores),
    ("loss and residual, 100 classes", "score", lambda *given: scores(*given, classes=100)),
    ("sparse products with a vector, both ways", "sparse_entry", sparse_products),
    ("an upload from pageable memory", None, upload),
]


def cells(machine, field, probe, entries):
    if not field and not machine.is_card:
        return {"Measured": "needs a card"}
    call, units = probe(machine, entries)
    each = machine.median(call)[0] / units
    if not field:
        return {"Measured": f"{1e-9 / each:.1f} GB/s"}
    now = getattr(machine.backend.costs, field)
    found = f"`{field}={each:.1e},`", f"{now:.1e}", f"{each / now:.2f}"
    return dict(zip(COLUMNS[1:], found, strict=True))


def measure(options, _seconds):
    machine = Machine(options.backend)
    for what, field, probe in PROBES:
        yield {"What": what}
        try:
            with machine.backend.session():
                yield cells(machine, field, probe, int(ENTRIES * options.scale))
        except Exception as error:  # the other probes may still work
            yield {FAILURE: explain(error)}


def tables(_options):
    legend = "Seconds for each unit of work, beside the constants in `logitfit.backends.costs`."
    return [Table("Costs", legend, COLUMNS, [Job("costs", measure, WEIGHT)])]
