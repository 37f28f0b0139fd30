"""Shows how each call's time and memory grow with ten times the rows, columns or classes."""

import sys
import warnings

import numpy as np
from scipy import sparse

import logitfit
from benchmarks import datasets
from benchmarks.timing import duration, median_time, peak_bytes, table
from logitfit import LogisticRegression, metrics


def calls(X, y):
    model, free = LogisticRegression().fit(X, y), LogisticRegression(C=np.inf)
    thin, C = sparse.csr_array(X * (abs(X) > 1.6)), 2 / len(y) ** 0.5
    probabilities, predicted = model.predict_proba(X), model.predict(X)
    return {
        "fit": lambda: model.fit(X, y),
        "fit, lasso": lambda: LogisticRegression(C=C, l1_ratio=1).fit(X, y),
        "fit, sparse": lambda: LogisticRegression().fit(thin, y),
        "ten steps of gd": lambda: LogisticRegression(solver="gd", max_iter=10, tol=0).fit(X, y),
        "partial_fit": lambda: LogisticRegression().partial_fit(X, y, model.classes_),
        "predict_proba": lambda: model.predict_proba(X),
        "log_loss": lambda: metrics.log_loss(y, probabilities),
        "f1_score": lambda: metrics.f1_score(y, predicted, average="macro"),
        "10-point path": lambda: logitfit.regularization_path(X, y, Cs=10),
        "cross-validation": lambda: logitfit.LogisticRegressionCV(Cs=4, cv=3).fit(X, y),
        "fit and summary": lambda: logitfit.summarize(free.fit(X, y), X, y),
    }


def measure(n_rows, n_columns, n_classes):
    X, y = datasets.synthetic(n_rows, n_columns, rho=0.5, classes=n_classes)
    return {name: (median_time(call, 0.2), peak_bytes(call)) for name, call in calls(X, y).items()}


def main(n_rows=50_000, n_columns=30, n_classes=4):
    usual = measure(n_rows, n_columns, n_classes)
    larger = [
        measure(10 * n_rows, n_columns, n_classes),
        measure(n_rows, 10 * n_columns, n_classes),
        measure(n_rows, n_columns, 10 * n_classes),
    ]
    rows = [
        [
            name,
            f"{duration(seconds)}, {size / 1e6:.1f} MB",
            *(f"{other[name][0] / seconds:.1f}x, {other[name][1] / size:.1f}x" for other in larger),
        ]
        for name, (seconds, size) in usual.items()
    ]
    shape = f"{n_rows:,} x {n_columns}, {n_classes} classes"
    print(table(["Call", shape, "Rows", "Columns", "Classes"], rows))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(*map(int, sys.argv[1:]))
