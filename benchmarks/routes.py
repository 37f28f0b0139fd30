"""Times each route that exists only for speed, by fitting with it and without it.

Routes can be chosen by words of their names: `python -m benchmarks.routes Kronecker warm-up`.
"""

import logging
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from logging.handlers import BufferingHandler
from math import inf
from unittest.mock import patch

import numpy as np

from benchmarks import datasets, workloads
from benchmarks.timing import duration, processor, table, timed
from logitfit import LogisticRegression, regularization_path
from logitfit.hessian.options import hessian_options

SECONDS = 2.0  # of repeats for one row of the table
FEWEST_TURNS, MOST_TURNS = 3, 200
# Of the usual workloads that take a Kronecker model, one is tiny and the other takes too long.
WORKLOADS = workloads.WORKLOADS | {
    "20-classes": workloads.Workload(partial(datasets.synthetic, 10_000, 300, rho=0.9, classes=20))
}


@dataclass(frozen=True)
class Job:
    """A workload with some parameters changed: one fit, or a path if they include `Cs`."""

    workload: str
    changes: dict

    def __str__(self):
        return ", ".join([self.workload, *(f"{k}={v:g}" for k, v in self.changes.items())])

    def prepare(self):
        """Load the data, and return a call that fits it and says whether it converged."""
        workload = WORKLOADS[self.workload]
        X, y = datasets.cached(self.workload, workload.make)
        options = {"l1_ratio": workload.l1_ratio} | self.changes
        if "Cs" in options:
            return lambda: np.all(regularization_path(X, y, **options).converged)
        return lambda: LogisticRegression(**({"C": workload.C} | options)).fit(X, y).converged_


def job(workload, **changes):
    return Job(workload, changes)


@dataclass(frozen=True)
class Route:
    name: str
    sign: str  # a pattern that the log has if the route is taken
    switch: dict[str, Callable]  # what to replace within logitfit to turn it off
    jobs: list[Job]

    @contextmanager
    def turned_off(self):
        with ExitStack() as patches:
            for target, replacement in self.switch.items():
                patches.enter_context(patch(f"logitfit.{target}", replacement))
            yield


def returning(target, value):
    return {target: lambda *_: value}


def without_options(unwanted):
    def options(objective):
        return [option for option in hessian_options(objective) if not unwanted(option)]

    return {f"hessian.{module}.hessian_options": options for module in ("options", "policy")}


def is_kind(name, option):
    return option.kind.__name__ == name


def in_one_stage(objective, null, criteria, descend):
    return descend(objective, null, criteria)


ROUTES = [
    Route(
        "plain Newton",
        "plain Newton",
        returning("objective.packed.is_small", False),
        [job("cancer"), job("small-elastic-net")],
    ),
    Route(
        "warm-up",
        "a warm-up",
        returning("fitting.exact.warm_up", (None, None)),
        [job("narrow"), job("tall-lasso")],
    ),
    Route(
        "prior on rare columns",
        "with a prior",
        returning("fitting.warm_up._prior_for_rare_columns", None),
        [job("adult"), job("flights")],
    ),
    Route(
        "LowRank",
        "built LowRank",
        returning("fitting.problem.is_concentrated", False),
        [job("embeddings"), job("embeddings-10")],
    ),
    Route(
        "Kronecker",
        "built Kronecker",
        without_options(partial(is_kind, "Kronecker")),
        [job("digits"), job("20-classes")],
    ),
    Route(
        "BlockDiagonal",
        "built BlockDiagonal",
        without_options(partial(is_kind, "BlockDiagonal")),
        [job("digits"), job("fashion")],
    ),
    Route(
        "sampled full Hessians",
        "built FullHessian .* from rows by",
        without_options(lambda option: option.is_full and option.fraction < 1),
        [job("flights"), job("tall-lasso", l1_ratio=0, C=1)],
    ),
    Route(
        "row space",
        "the row space, of",
        returning("fitting.row_space.cost_in_passes", inf),
        [job("few-rows")],
    ),
    Route(
        "working sets",
        "a working set of",
        returning("solvers.working_set._cheap_on_all_columns", True),
        [job("wide-lasso"), job("text-lasso")],
    ),
    Route(
        "float32 copy of a working set",
        "a working set of .* in float32",
        returning("solvers.subset.may_round", False),
        [job("wide-lasso"), job("wide-lasso", Cs=100)],
    ),
    Route(
        "interruption of a working set",
        "INTERRUPTED",
        returning("solvers.working_set._Lookout", None),
        [job("text-lasso"), job("text-lasso", C=5)],
    ),
    Route(
        "stages for weak lassos",
        "a stage with",
        {"fitting.continuation.from_null": in_one_stage},
        [job("cancer", l1_ratio=1, C=1e4), job("few-rows", l1_ratio=1, C=1e4)],
    ),
    Route(
        "runs along a path",
        "a run of",
        returning("path._Tracer.solve_run", []),
        [job("few-rows", l1_ratio=1, Cs=100), job("wide-lasso", Cs=50, span=10)],
    ),
    Route(
        "sparse copy",
        "a sparse copy",
        {"estimators.intake.compressed": lambda training, n_scores: training},
        [job("adult", Cs=10), job("flights", Cs=10)],
    ),
]


def is_taken(route, call):
    """Fit once, and say whether the log shows the route."""
    logger, handler = logging.getLogger("logitfit"), BufferingHandler(sys.maxsize)
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        if not call():
            raise RuntimeError(f"A fit did not converge, while timing the {route.name}.")
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
    return any(re.search(route.sign, record.getMessage()) for record in handler.buffer)


def compare(route, call):
    """Return the best times with the route and without it, and their ratio."""
    if not is_taken(route, call):
        return "not taken", "", ""
    with route.turned_off():
        if is_taken(route, call):
            raise RuntimeError(f"The switch does not turn off the {route.name}.")
    on, off = [], []
    while len(on) < FEWEST_TURNS or (sum(on + off) < SECONDS and len(on) < MOST_TURNS):
        for times, state in ((on, nullcontext), (off, route.turned_off)):
            with state():
                times.append(timed(call)[0])
    return duration(min(on)), duration(min(off)), f"{min(off) / min(on):.2f}x"


def main(words):
    rows = [
        (route.name, each, *compare(route, each.prepare()))
        for route in ROUTES
        if not words or any(word in route.name for word in words)
        for each in route.jobs
    ]
    print(processor(), end="\n\n")
    print(table(["route", "workload", "with", "without", "gain"], rows))


if __name__ == "__main__":
    main(sys.argv[1:])
