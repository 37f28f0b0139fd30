"""The problems that are timed, and the objective that judges every answer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import logsumexp

from benchmarks import datasets as d

GAP = 1e-6


@dataclass(frozen=True)
class Workload:
    make: Callable
    C: float = 1.0
    l1_ratio: float = 0.0


def _synthetic(*args, **options):
    return partial(d.synthetic, *args, **options)


MAIN = {
    "cancer": Workload(partial(d.bundled, "breast_cancer", scale=True)),
    "adult": Workload(d.adult),
    "flights": Workload(d.flights),
    "tall-easy": Workload(_synthetic(1_000_000, 100)),
    "tall-correlated": Workload(_synthetic(1_000_000, 100, rho=0.9)),
    "broad-float32": Workload(_synthetic(200_000, 1000, rho=0.9, dtype="float32")),
    "fashion": Workload(d.fashion, C=0.1),
    "text": Workload(d.imdb, C=10),
    "text-lasso": Workload(d.imdb, C=2, l1_ratio=1),
    "wide-lasso": Workload(_synthetic(2000, 5000, rho=0.6, informative=50), C=0.05, l1_ratio=1),
    "tall-lasso": Workload(_synthetic(200_000, 200, rho=0.9, informative=20), C=0.005, l1_ratio=1),
}
OTHER = {
    "tiny": Workload(_synthetic(100, 4)),
    "small": Workload(_synthetic(2000, 20, rho=0.5)),
    "cancer-raw": Workload(partial(d.bundled, "breast_cancer")),
    "medium": Workload(_synthetic(20_000, 50, rho=0.3)),
    "narrow": Workload(_synthetic(1_000_000, 4)),
    "sorted": Workload(partial(d.sorted_by_label, 300_000, 40, rho=0.7)),
    "rare-events": Workload(partial(d.rare_events, 500_000, 30)),
    "square": Workload(_synthetic(5000, 1000, rho=0.5)),
    "few-rows": Workload(_synthetic(200, 20_000, rho=0.6)),
    "iris": Workload(partial(d.bundled, "iris")),
    "digits": Workload(partial(d.bundled, "digits")),
    "many-classes-raw": Workload(partial(d.unscaled, 20_000, 16, rho=0.5, classes=26)),
    "200-classes": Workload(_synthetic(30_000, 128, rho=0.8, classes=200, dtype="float32")),
    "embeddings": Workload(partial(d.embeddings, 10_000, 768, 2)),
    "embeddings-10": Workload(partial(d.embeddings, 5000, 1024, 10)),
    "flights-ids": Workload(d.flights_with_ids),
    "raw-counts": Workload(partial(d.imdb, tfidf=False)),
    "sparse-softmax": Workload(partial(d.word_counts, 20_000, 30_000, 60, 10), C=0.1),
    "million-columns": Workload(partial(d.word_counts, 200_000, 1_000_000, 30), C=0.1),
    "small-elastic-net": Workload(_synthetic(500, 40, rho=0.7, informative=8), l1_ratio=0.5),
    "softmax-lasso": Workload(
        _synthetic(5000, 200, rho=0.5, classes=5, informative=20), C=0.05, l1_ratio=1
    ),
}
QUICK = {"quick": Workload(_synthetic(2000, 10, rho=0.5))}
WORKLOADS = MAIN | OTHER | QUICK


def load(name):
    return d.cached(name, WORKLOADS[name].make)


def objective(X, y, coef, intercept, C, l1_ratio):
    """F in float64, by code that shares nothing with any contender."""
    coef = np.atleast_2d(np.asarray(coef, dtype=float))
    total = (l1_ratio * np.abs(coef).sum() + (1 - l1_ratio) / 2 * (coef**2).sum()) / C
    for start in range(0, len(y), 20_000):
        labels = y[start : start + 20_000]
        scores = X[start : start + 20_000] @ coef.T + np.ravel(intercept)
        if len(coef) == 1:
            scores = np.column_stack([np.zeros(len(labels)), scores])
        total += np.sum(logsumexp(scores, axis=1) - scores[np.arange(len(labels)), labels])
    return float(total)
