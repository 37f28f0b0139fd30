"""Times cross-validation beside scikit-learn, and lasso paths beside adelie, at equal accuracy."""

import json
import os
import subprocess
import sys
import warnings

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks import peers, workloads
from benchmarks.timing import duration, median_time, table, timed


def values_along(X, y, Cs, l1_ratio, coefs, intercepts):
    rows = zip(coefs, intercepts, Cs, strict=True)
    return np.array([workloads.objective(X, y, *row, l1_ratio) for row in rows])


def cross_validation():
    from sklearn import linear_model
    from sklearn.model_selection import StratifiedKFold

    from logitfit import LogisticRegressionCV, regularization_path

    X, y = workloads.load("adult")
    Cs, (train, _) = np.logspace(-4, 4, 10), next(StratifiedKFold(5).split(X, y))
    path = regularization_path(X[train], y[train], Cs=Cs, l1_ratio=0, tol=1e-10)
    best = values_along(X[train], y[train], Cs, 0, path.coefs, path.intercepts)

    def theirs(tol, n_jobs):
        # Its other solvers take tens of times as long on these raw columns.
        options = {"solver": "newton-cholesky", "scoring": "neg_log_loss", "l1_ratios": (0,)}
        model = linear_model.LogisticRegressionCV(
            Cs=Cs, tol=tol, n_jobs=n_jobs, use_legacy_attributes=False, **options
        )
        return model.fit(X, y).coefs_paths_[0, 0, :, 0]

    for tol in peers.PEERS["newton-cholesky"].tolerances:
        found = theirs(tol, None)
        if (
            values_along(X[train], y[train], Cs, 0, found[:, :-1], found[:, -1])
            <= best * (1 + workloads.GAP)
        ).all():
            break
    peer = min(median_time(lambda n_jobs=n_jobs: theirs(tol, n_jobs)) for n_jobs in (None, -1))
    return (
        "adult, 10 values of C by 5 folds",
        median_time(lambda: LogisticRegressionCV().fit(X, y)),
        "newton-cholesky",
        peer,
    )


def time_adelie(name, Cs, best):
    """Print the time at the loosest tolerance that reaches the gap at every point."""
    (X, y), Cs = workloads.load(name), np.array(Cs)
    for tol in peers.PEERS["adelie"].tolerances[::2]:
        with threadpool_limits(1):
            seconds, (coefs, intercepts) = timed(
                lambda tol=tol: peers.adelie_path(X, y, Cs, 1, tol, 1)
            )
        if (
            len(intercepts) == len(Cs)
            and (
                values_along(X, y, Cs, 1, coefs.toarray(), intercepts)
                <= np.array(best) * (1 + workloads.GAP)
            ).all()
        ):
            break
    print(min(seconds, timed(lambda: peers.adelie_path(X, y, Cs, 1, tol, os.cpu_count()))[0]))


def lasso_path(name):
    from logitfit import regularization_path

    X, y = workloads.load(name)
    tight, path = regularization_path(X, y, tol=1e-9), regularization_path(X, y)
    best, reached = (values_along(X, y, p.Cs, 1, p.coefs, p.intercepts) for p in (tight, path))
    assert (reached <= best * (1 + workloads.GAP)).all()
    request = json.dumps([name, path.Cs.tolist(), best.tolist()])
    command = [os.environ.get("ADELIE_PYTHON", sys.executable), "-m", "benchmarks.paths", request]
    peer = float(subprocess.check_output(command, text=True).split()[-1])
    return (
        f"{name}, 100-point path",
        median_time(lambda: regularization_path(X, y)),
        "adelie",
        peer,
    )


def main():
    print(table(["Job", "logitfit", "Peer", "Ratio"], []))
    for job in (
        cross_validation,
        lambda: lasso_path("wide-lasso"),
        lambda: lasso_path("text-lasso"),
    ):
        name, ours, peer, theirs = job()
        print(
            f"| {name} | {duration(ours)} | {peer}, {duration(theirs)} | {theirs / ours:.1f}x |",
            flush=True,
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    time_adelie(*json.loads(sys.argv[1])) if sys.argv[1:] else main()
