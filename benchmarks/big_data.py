"""Times streams, mapped files and a local Dask cluster."""

import argparse
import pickle
import resource
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

from benchmarks import datasets, workloads
from benchmarks.timing import duration, median_time, timed
from logitfit import LogisticRegression

BATCH_ROWS = 25_000


def stream(gigabytes):
    """Fit generated batches of 100 correlated columns. Run it alone, for the sake of the memory."""
    pool, _ = datasets.synthetic(2 * BATCH_ROWS, 100, rho=0.9)
    coef = np.random.default_rng(0).standard_normal(100)
    coef *= 2 / (pool @ coef).std()

    def batches():
        # Sums of two stored rows are new rows with the same correlations, and are quick to make.
        for seed in range(round(gigabytes * 1e9 / (800 * BATCH_ROWS))):
            rng = np.random.default_rng(seed)
            first, second = (
                pool[start:][:BATCH_ROWS] for start in rng.integers(BATCH_ROWS, size=2)
            )
            X = first + second
            X *= 0.5**0.5
            yield X, X @ coef + rng.logistic(size=BATCH_ROWS) > 0

    seconds, model = timed(lambda: LogisticRegression().fit_batches(batches))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(
        f"stream of {gigabytes:g} GB: {duration(seconds)}, {model.n_passes_:.1f} passes, "
        f"process at most {peak / 1e6:.0f} MB, converged {model.converged_}"
    )


def streams():
    for gigabytes in (3, 30):
        subprocess.run(
            [sys.executable, "-m", "benchmarks.big_data", "stream", f"--gigabytes={gigabytes}"],
            check=True,
        )


def mapped():
    X, y = workloads.load("tall-correlated")
    with tempfile.TemporaryDirectory() as folder:
        np.save(file := Path(folder) / "X.npy", X)
        in_memory = median_time(lambda: LogisticRegression().fit(X, y))
        on_file = median_time(lambda: LogisticRegression().fit(np.load(file, mmap_mode="r"), y))
    print(
        f"mapped file, 1M x 100: {duration(on_file)}, {on_file / in_memory:.2f} times the "
        f"{duration(in_memory)} in memory"
    )


def rounds_and_bytes(fit):
    """Return the pickled bytes that each round sends to one worker and gets back."""
    from logitfit.data.cluster import ClusterSource

    sizes, run = [], ClusterSource.run

    def measuring(source, job):
        results = run(source, job)
        sizes.append(len(pickle.dumps((job, source.functions))) + len(pickle.dumps(results)))
        return results

    ClusterSource.run = measuring
    try:
        fit()
    finally:
        ClusterSource.run = run
    return sizes


def cluster():
    import dask.array as da
    from dask_ml.linear_model import LogisticRegression as DaskML
    from distributed import Client, wait

    X, y = datasets.synthetic(4_000_000, 100, rho=0.9)
    in_memory = median_time(lambda: LogisticRegression().fit(X, y))

    def value(model):
        return workloads.objective(X, y, model.coef_, model.intercept_, 1, 0)

    best = value(LogisticRegression(tol=1e-10).fit(X, y))
    with Client(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as client:
        workers, lazy = list(client.nthreads()), []
        for whole in (X, y):
            parts = [
                (part, client.scatter(part, workers=workers[i % 2]))
                for i, part in enumerate(np.split(whole, 32))
            ]
            joined = da.concatenate([da.from_delayed(f, p.shape, p.dtype) for p, f in parts])
            # The copies are aligned in memory, as arrays that workers read or compute are.
            lazy.append(joined.map_blocks(np.copy).persist())
        wait(lazy)
        del parts, joined

        def fit():
            return LogisticRegression().fit(*lazy)

        sizes, ours = rounds_and_bytes(fit), median_time(fit, 4)
        print(
            f"two workers, 4M x 100: {duration(ours)}, gap {value(fit()) / best - 1:.0e}, "
            f"{ours / in_memory:.2f} times the {duration(in_memory)} in memory; {len(sizes)} "
            f"rounds of {np.median(sizes):,.0f} bytes for each worker (at most {max(sizes):,})"
        )
        # Newton's method is the fastest of dask-ml's solvers on correlated columns.
        for tol in (1e-1, 1e-2, 1e-3):
            seconds, model = timed(lambda tol=tol: DaskML(solver="newton", tol=tol).fit(*lazy))
            if (gap := value(model) / best - 1) <= workloads.GAP:
                break
        print(f"dask-ml: {duration(seconds)}, gap {gap:.0e}, {seconds / ours:.1f} times ours")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=["streams", "mapped", "cluster"])
    parser.add_argument("--gigabytes", type=float, default=3)
    options = parser.parse_args()
    jobs = {
        "stream": lambda: stream(options.gigabytes),
        "streams": streams,
        "mapped": mapped,
        "cluster": cluster,
    }
    for job in options.jobs:
        jobs[job]()
