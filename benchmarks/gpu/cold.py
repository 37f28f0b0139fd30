"""What a user's very first fit costs."""

import os
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

from benchmarks.gpu.limits import in_child
from benchmarks.gpu.machine import Machine
from benchmarks.gpu.problems import WORKLOADS, Problem
from benchmarks.gpu.tables import Job, Table
from benchmarks.timing import duration, timed

WORKLOAD = "medium"
WEIGHT = 25  # a hundred kernels, at up to a quarter of a second each
COLUMNS = ["Workload", "Starting the backend", "First fit", "Kernels compiled", "Second fit"]


def with_empty_caches(job, limit):
    # CUDA keeps a cache of its own, under CuPy's. A forked child would not see these variables.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        mock.patch.dict(os.environ, CUPY_CACHE_DIR=folder, CUDA_CACHE_PATH=f"{folder}/cuda"),
    ):
        return in_child(job, limit, "spawn")


def measure(options, _seconds):
    problem = Problem("numpy", WORKLOADS[WORKLOAD].scaled(options.scale))  # compiles nothing
    seconds, machine = timed(partial(Machine, options.backend))
    yield {"Starting the backend": duration(seconds)}
    fit = partial(problem.fit, backend=options.backend)
    yield {"First fit": duration(machine.timed(fit)[0])}
    yield {"Kernels compiled": len(list(Path(os.environ["CUPY_CACHE_DIR"]).glob("*.cubin")))}
    yield {"Second fit": duration(machine.timed(fit)[0])}


def tables(_options):
    legend = "A binary fit of host arrays, in a fresh process with an empty kernel cache."
    return [
        Table("Cold start", legend, COLUMNS, [Job(WORKLOAD, measure, WEIGHT, with_empty_caches)])
    ]
