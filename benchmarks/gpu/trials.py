"""Experiments that might become defaults, if a card shows that they pay."""

import math
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

from benchmarks.gpu.problems import Problem
from benchmarks.gpu.tables import Job, Table
from benchmarks.timing import duration

TF32_WEIGHTS = {"100-classes": 8, "1000-classes": 30}
TF32_SHARES = (0.75, 0.5, 1)  # of the plain fit's iterations; the most promising first
CACHE_WEIGHTS = {"tall": 5, "easy": 15}
CACHE_MEBIBYTES = (32, 16, 8, 48)  # about an H100's L2 cache, which is 50 MB in two halves
COLUMNS = ["Fit", "Time", "Passes", "Gap", "Speed-up"]


@contextmanager
def tf32_products(backend):
    from cupy._core import _routines_linalg as linalg

    before = linalg.get_compute_type("float32")
    with mock.patch.object(type(backend), "product", lambda _, left, right: left @ right):
        linalg.set_compute_type("float32", linalg.COMPUTE_TYPE_TF32)
        try:
            yield
        finally:
            linalg.set_compute_type("float32", before)


def tf32_variants(problem, plain):
    def fit(iterations):
        # `tol` can only tighten the promise, so it is `max_iter` that makes this fit loose.
        with tf32_products(problem.machine.backend):
            model = problem.fit(max_iter=iterations)
        passes = model.n_passes_
        model.set_params(warm_start=True, max_iter=None).fit(problem.X, problem.y)
        model.n_passes_ += passes
        return model

    total = int(plain.n_iter_[0])
    counts = (max(1, math.ceil(share * total)) for share in TF32_SHARES)
    return {f"{count} of {total} iterations in TF32": partial(fit, count) for count in counts}


def cache_variants(problem, _plain):
    def fit(size):
        def select(*_):  # a Mock would take as long as a small fit, and keep its arguments alive
            return backend

        backend = type(problem.machine.backend)()
        backend.costs = replace(backend.costs, view_bytes=size << 20)
        with mock.patch("logitfit.estimators.base.select_backend", select):
            return problem.fit()

    return {f"blocks of {size} MiB": partial(fit, size) for size in CACHE_MEBIBYTES}


def measure(variants, name, options, _seconds):
    problem = Problem.named(name, options)
    problem.find_best()  # which also warms up
    plain_seconds, plain = problem.machine.median(problem.fit)

    def cells(took, model):
        gap, speed_up = problem.gap(problem.value(model)), plain_seconds / took
        found = duration(took), f"{model.n_passes_:.1f}", f"{gap:.0e}", f"{speed_up:.2f}x"
        return dict(zip(COLUMNS[1:], found, strict=True))

    yield {"Fit": f"**{name}, {problem.shape}**"} | cells(plain_seconds, plain)
    for label, fit in variants(problem, plain).items():
        yield {"Fit": label}
        yield cells(*problem.machine.median(fit))


def tables(options):
    def table(title, legend, variants, weights):
        names = [name for name in weights if name in options.workloads]
        jobs = [Job(name, partial(measure, variants, name), weights[name]) for name in names]
        return Table(title, f"{legend} The plain fit is in bold.", COLUMNS, jobs)

    title, legend = "Trial: TF32 products", "A loose fit in TF32, and a warm start in float32."
    tf32 = table(title, legend, tf32_variants, TF32_WEIGHTS)
    legend = "Blocks that stay in the cache between the two products of a pass."
    return [
        tf32 if options.backend == "cupy" else Table(title, "This needs a card."),
        table("Trial: one read of X a pass", legend, cache_variants, CACHE_WEIGHTS),
    ]
