"""The workloads, their data, and the judge of an answer."""

import math
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.gpu.draws import Draws
from benchmarks.gpu.machine import Machine
from logitfit import LogisticRegression
from logitfit.backends import to_numpy

GAP = 1e-6  # relative, in the objective: what every contender must reach
REFERENCE_TOL = 1e-8  # for the best value known: a hundredth of the gap that it is to judge
PIECE = 1 << 26  # entries that are generated, or judged in float64, at a time
SAMPLE_ROWS = 10_000  # enough to find the scores' mean and spread


@dataclass(frozen=True)
class Workload:
    rows: int
    columns: int
    classes: int = 2
    rho: float = 0.0  # the correlation of neighbouring columns
    per_row: int = 0  # entries, if it is sparse
    useful_every: int = 1  # one column in this many bears on the labels
    C: float = 1.0
    l1_ratio: float = 0.0
    seconds: float = 8  # that all the contenders together may need on an H100

    def scaled(self, scale):
        """Shrink the rows by `scale`, and the columns and classes by less."""
        shrink = scale ** (0.6 if self.per_row else 0.25)
        return replace(
            self,
            rows=max(500, round(self.rows * scale)),
            columns=max(8, self.per_row, round(self.columns * shrink)),
            classes=max(min(3, self.classes), round(self.classes * scale**0.5)),
            C=min(1.0, self.C / scale**0.5),
        )

    def pieces(self):
        step = PIECE // max(self.columns, self.classes) if not self.per_row else self.rows
        return [slice(start, min(start + step, self.rows)) for start in range(0, self.rows, step)]


# From small to large, so that the time that the small ones leave goes to the large. The first
# pays for compiling the peers' kernels.
WORKLOADS = {
    "small": Workload(2_000, 20, rho=0.5, seconds=25),
    "medium": Workload(50_000, 50, rho=0.5),
    "tall": Workload(1_000_000, 100, rho=0.5),
    "10-classes": Workload(200_000, 256, classes=10, rho=0.5, seconds=15),
    "wide-lasso": Workload(2_000, 5_000, rho=0.5, useful_every=100, C=0.02, l1_ratio=1),
    "100-classes": Workload(500_000, 512, classes=100, rho=0.5, C=0.1, seconds=20),
    "lasso": Workload(5_000_000, 500, rho=0.5, useful_every=10, C=1e-3, l1_ratio=1, seconds=25),
    "sparse": Workload(5_000_000, 1_000_000, per_row=40, C=0.1, seconds=20),
    "easy": Workload(20_000_000, 256, seconds=40),
    "correlated": Workload(20_000_000, 256, rho=0.9, seconds=45),
    "1000-classes": Workload(1_280_000, 1024, classes=1000, rho=0.5, C=0.01, seconds=70),
}


def sparse_features(machine, w, draws):
    """One entry from each band of columns, with the early ones in a band the most frequent."""
    xp, band = machine.xp, w.columns // w.per_row
    places = xp.exp(math.log(band) * draws.uniform(w.rows, w.per_row)).astype(xp.int32)
    columns = xp.maximum(places - 1, 0) + band * xp.arange(w.per_row, dtype=xp.int32)
    starts = xp.arange(w.rows + 1, dtype=xp.int32) * w.per_row
    parts = xp.ones(columns.size, xp.float32), columns.ravel(), starts
    return machine.backend.sparse.csr_matrix(parts, shape=(w.rows, w.columns))


def dense_features(machine, w, draws):
    """Standard normal columns, each rho times the one before it plus noise."""
    xp, places = machine.xp, np.arange(w.columns)
    mixing = np.triu((w.rho**places).astype(np.float32)[abs(places - places[:, None])])
    mixing[1:] *= math.sqrt(1 - w.rho**2)
    mixing, X = xp.asarray(mixing), xp.empty((w.rows, w.columns), xp.float32)
    for rows in w.pieces():
        X[rows] = draws.normal(rows.stop - rows.start, w.columns) @ mixing
    return X


class Problem:
    """A workload's float32 data on the device, and the best value that any answer has had."""

    def __init__(self, backend, workload):
        self.machine, self.w, self.best = Machine(backend), workload, math.inf
        draws = Draws(self.machine.xp)
        features = sparse_features if workload.per_row else dense_features
        self.X = features(self.machine, workload, draws)
        self.y = self._labels(draws)
        self.machine.release()

    @classmethod
    def named(cls, name, options):
        return cls(options.backend, WORKLOADS[name].scaled(options.scale))

    def _scores(self, rows, coef):
        """Return (scores, rows), since CuPy is slow to reduce a short last axis."""
        if self.w.per_row:  # slices of it would be copies
            X = self.X.astype(coef.dtype)
            return self.machine.xp.stack([(X @ each)[rows] for each in coef])
        return coef @ self.X[rows].astype(coef.dtype, copy=False).T

    def _labels(self, draws):
        """Draw from a softmax model whose margins have a spread of about 2."""
        xp, w = self.machine.xp, self.w
        coef = draws.normal(w.classes, w.columns) * (xp.arange(w.columns) % w.useful_every == 0)
        sample = to_numpy(self._scores(slice(SAMPLE_ROWS), coef))
        middle = xp.asarray(sample.mean(axis=1, keepdims=True))
        stretch = xp.asarray((2 if w.classes > 2 else 2**0.5) / sample.std(axis=1, keepdims=True))
        y = xp.empty(w.rows, xp.int64)
        for rows in w.pieces():
            scores = (self._scores(rows, coef) - middle) * stretch
            y[rows] = (scores - xp.log(-xp.log(draws.uniform(*scores.shape)))).argmax(axis=0)
        y[: w.classes] = xp.arange(w.classes)
        return y

    @property
    def shape(self):
        return f"{self.w.rows:,} x {self.w.columns:,}"

    def estimator(self, **settings):
        defaults = {"C": self.w.C, "l1_ratio": self.w.l1_ratio, "backend": self.machine.name}
        return LogisticRegression(**defaults | settings)

    def fit(self, **settings):
        return self.estimator(**settings).fit(self.X, self.y)

    def find_best(self):
        self.value(self.fit(tol=REFERENCE_TOL))

    def value(self, model):
        """F in float64, by code that shares nothing with any contender."""
        xp, w = self.machine.xp, self.w
        coef = to_numpy(model.coef_).astype(np.float64).reshape(-1, w.columns)
        intercept = to_numpy(model.intercept_).astype(np.float64).reshape(-1, 1)
        total = float(w.l1_ratio * abs(coef).sum() + (1 - w.l1_ratio) / 2 * (coef**2).sum()) / w.C
        coef, intercept = xp.asarray(coef), xp.asarray(intercept)
        for rows in w.pieces():
            scores, y = self._scores(rows, coef) + intercept, self.y[rows]
            if len(coef) == 1:
                losses = xp.logaddexp(0.0, (1 - 2 * y) * scores[0])
            else:
                scores -= scores.max(axis=0)
                losses = xp.log(xp.exp(scores).sum(axis=0)) - scores[y, xp.arange(len(y))]
            total += float(losses.sum())
        self.best = min(self.best, total)
        return total

    def gap(self, value):
        return value / self.best - 1
