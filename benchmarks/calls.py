"""Times every public call, on each kind of input, small and large, beside scikit-learn's."""

import pickle
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
from scipy import sparse
from sklearn import linear_model
from sklearn import metrics as their_metrics

import logitfit
from benchmarks import datasets
from benchmarks.timing import duration, median_time, table

FORMS = {
    "C order": np.asarray,
    "Fortran order": np.asfortranarray,
    "strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    "float32": np.float32,
    "integers": lambda X: (10 * X).astype(np.int32),
    "pandas": lambda X: pd.DataFrame(X).astype({0: np.float32}),
    "polars": pl.DataFrame,
    "sparse": lambda X: sparse.csr_matrix(X * (abs(X) > 1.3)),
}


def theirs():
    return linear_model.LogisticRegression(solver="newton-cholesky")


def on_each_form(X, y):
    for name, form in FORMS.items():
        given = form(X)
        ours, peer = logitfit.LogisticRegression().fit(given, y), theirs().fit(given, y)
        yield f"fit, {name}", partial(ours.fit, given, y), partial(peer.fit, given, y)
        yield (
            f"predict_proba, {name}",
            partial(ours.predict_proba, given),
            partial(peer.predict_proba, given),
        )


def other_calls(X, y, folder):
    ours, peer = logitfit.LogisticRegression().fit(X, y), theirs().fit(X, y)
    for method in ("predict", "predict_log_proba", "decision_function"):
        yield method, partial(getattr(ours, method), X), partial(getattr(peer, method), X)
    for method in ("predict", "predict_proba"):
        yield (
            f"{method}, one row",
            partial(getattr(ours, method), X[:1]),
            partial(getattr(peer, method), X[:1]),
        )
    yield "score", partial(ours.score, X, y), partial(peer.score, X, y)
    text = np.array(["no", "yes"], object)[y]
    yield (
        "fit, text labels",
        partial(logitfit.LogisticRegression().fit, X, text),
        partial(theirs().fit, X, text),
    )
    for name in logitfit.metrics.__all__:
        other = ours.predict_proba(X) if name == "log_loss" else ours.predict(X)
        yield (
            name,
            *(
                partial(getattr(module, name), y, other)
                for module in (logitfit.metrics, their_metrics)
            ),
        )
    epoch = partial(linear_model.SGDClassifier, "log_loss", max_iter=1, tol=None)
    yield (
        "one epoch of sgd",
        partial(logitfit.LogisticRegression(solver="sgd", max_iter=1).fit, X, y),
        partial(epoch().fit, X, y),
    )
    yield (
        "partial_fit",
        *(
            partial(model.partial_fit, X, y, [0, 1])
            for model in (logitfit.LogisticRegression(), epoch())
        ),
    )
    search = linear_model.LogisticRegressionCV(
        solver="newton-cholesky", scoring="neg_log_loss", cv=3, Cs=4
    )
    yield (
        "cross-validation",
        partial(logitfit.LogisticRegressionCV(cv=3, Cs=4).fit, X, y),
        partial(search.fit, X, y),
    )
    file, other_file = folder / "model", folder / "pickle"
    yield (
        "save",
        partial(logitfit.save, ours, file),
        lambda: other_file.write_bytes(pickle.dumps(peer)),
    )
    yield "load", partial(logitfit.load, file), lambda: pickle.loads(other_file.read_bytes())


def main(shapes=((300, 12), (1_000_000, 24))):
    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        for shape in shapes:
            X, y = datasets.synthetic(*shape, rho=0.4)
            for calls in (on_each_form(X, y), other_calls(X, y, Path(folder))):
                for name, ours, peer in calls:
                    seconds, peer_seconds = median_time(ours, 0.1), median_time(peer, 0.1)
                    rows.setdefault(name, [name]).append(
                        f"{duration(seconds)}, {peer_seconds / seconds:.1f}x"
                    )
    print(table(["Call", *(f"{n:,} x {p}" for n, p in shapes)], rows.values()))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(*([[tuple(map(int, shape.split("x"))) for shape in sys.argv[1:]]] if sys.argv[1:] else []))
