"""Tables with stiff and nearly collinear columns, and a reference that can resolve them."""

import numpy as np
from scipy import linalg, sparse
from scipy.special import softmax

from tests.reference import Truth

MILLISECONDS_2023, YEAR = 1.7e12, 3.15e10


def one_hot(rng, n, levels, per_row=5):
    entries = np.repeat(np.arange(n), per_row), rng.integers(levels, size=per_row * n)
    return sparse.csr_array((np.ones(per_row * n), entries), shape=(n, levels))


def events(n, levels, seconds, classes=2):
    """Return one-hot columns, each event's start and duration in milliseconds, and labels."""
    rng = np.random.default_rng(0)
    H = one_hot(rng, n, levels)
    start = np.round(MILLISECONDS_2023 + rng.uniform(0, YEAR, n))
    lasted = np.round(rng.exponential(1000 * seconds, n))
    scores = H @ rng.normal(0, 0.5, levels) + 1.5 * (lasted / 1000 / seconds - 1)
    cuts = np.linspace(-1, 1, classes + 1)[1:-1] * (classes - 1)
    return H, start, lasted, np.searchsorted(cuts, scores + rng.logistic(size=n))


def survey(n, levels, classes=2, *, powers=True, cumulative=0):
    """Return one-hot columns of falling frequency, raw numeric columns, and labels."""
    rng = np.random.default_rng(1)
    entries = np.repeat(np.arange(n), 5), (levels ** rng.random(5 * n)).astype(int) - 1
    H = sparse.csr_array((np.ones(5 * n), entries), shape=(n, levels))
    year, age = rng.integers(1990, 2025, n) * 1.0, rng.integers(18, 90, n) * 1.0
    income = np.round(rng.lognormal(10.5, 0.7, n))
    raw = [year, year**2] + powers * [age, age**2, age**3, income, income * year]
    totals = np.round(rng.exponential(1e3, (cumulative, n))).cumsum(axis=0)
    raw = np.vstack([raw, totals + np.round(rng.uniform(0, 1e9, n))]).T
    scores = H @ rng.normal(0, 0.5, (levels, classes)) + rng.gumbel(size=(n, classes))
    scores += orthogonal(raw) @ rng.normal(0, raw.shape[1] ** -0.5, (raw.shape[1], classes))
    return H, raw, scores.argmax(axis=1)


def orthogonal(raw):
    """Return uncorrelated columns of unit variance that span the same margins."""
    return np.linalg.qr(raw - raw.mean(axis=0))[0] * len(raw) ** 0.5


def _factor(rng, n):
    """One variable's levels, all of them, so that they add up to the intercept."""
    levels = rng.integers(2, 12)
    codes = np.minimum(rng.zipf(1.5, n), levels) - 1
    return np.eye(levels)[codes], rng.normal(size=levels)[codes]


def _dense(rng, n):
    X = rng.standard_normal((n, rng.integers(1, 8))).cumsum(axis=1)
    return (X + rng.choice([0, 30])) * 10.0 ** rng.integers(-3, 5, X.shape[1]), X[:, 0]


def _polynomial(rng, n):
    low, high = [(1990, 2025), (18, 90)][rng.integers(2)]
    x = rng.integers(low, high, n).astype(float)
    return x[:, None] ** np.arange(1, rng.integers(3, 5)), ((x - x.mean()) / x.std()) ** 2


def _timestamps(rng, n):
    start = np.round(MILLISECONDS_2023 + rng.uniform(0, YEAR, n))
    lasted = rng.exponential(size=n)
    return np.column_stack([start, start + np.round(lasted * 10 ** rng.uniform(1, 7))]), lasted


def _cumulative(rng, n):
    parts = rng.exponential(size=(n, rng.integers(3, 9)))
    totals = np.round(1e3 * parts).cumsum(axis=1) + np.round(rng.uniform(0, 1e8, (n, 1)))
    return totals, parts[:, -1]


def _near_duplicates(rng, n):
    x, difference = rng.standard_normal((2, n))
    apart = 0 if rng.random() < 0.2 else 10 ** -rng.uniform(2, 10)
    return np.column_stack([x, x + apart * difference]) * 10.0 ** rng.integers(0, 11), difference


KINDS = _factor, _dense, _polynomial, _timestamps, _cumulative, _near_duplicates
PENALTIES = [
    {},
    {"C": 100},
    {"C": np.inf},
    {"l1_ratio": 1},
    {"l1_ratio": 1, "C": 0.05},
    {"l1_ratio": 0.5},
    {"bounds": (0, None)},
    {"l1_ratio": 1, "bounds": (-0.5, 0.5)},
]


def hostile_table(seed, classes=2):
    """Return a few groups of columns of random kinds side by side, and labels that need them."""
    rng = np.random.default_rng(seed)
    n = int(10 ** rng.uniform(2.4, 3.7))
    groups = [KINDS[kind](rng, n) for kind in rng.integers(len(KINDS), size=rng.integers(2, 6))]
    signals = np.column_stack([signal for _, signal in groups])
    signals = (signals - signals.mean(axis=0)) / (signals.std(axis=0) + 1e-9)
    scores = signals @ rng.normal(0, 0.6, (len(groups), classes)) + rng.gumbel(size=(n, classes))
    return np.hstack([columns for columns, _ in groups]), scores.argmax(axis=1)


def hostile_fit(seed):
    """Return a hostile table with labels and weights, the form to fit it in, and parameters."""
    rng = np.random.default_rng([seed, 1])
    classes = rng.choice([2, 2, 3, 4])
    X, y = hostile_table(seed, classes)
    parameters = dict(PENALTIES[rng.integers(len(PENALTIES))])
    for name, value, chance in (("fit_intercept", False, 0.15), ("standardize", True, 0.15)):
        parameters |= {name: value} if rng.random() < chance else {}
    if rng.random() < 0.25:
        parameters["max_iter"] = int(rng.integers(1, 9))
    weights = None
    if rng.random() < 0.2:
        weights = rng.exponential(size=len(y)) * (rng.random(len(y)) > 0.1)
    if rng.random() < 0.3:
        H = one_hot(rng, len(y), int(rng.integers(20, 250 if classes == 2 else 40))).toarray()
        X = X if parameters.get("C") == np.inf else np.hstack([H, X])
    X = X.astype(np.float32) if rng.random() < 0.15 else X
    return X, y, weights, sparse.csr_array(X) if rng.random() < 0.25 else X, parameters


class SharpTruth(Truth):
    """F in extended precision, and Newton steps by the SVD of the weighted rows themselves."""

    def __post_init__(self):
        super().__post_init__()
        self.X, self.theta = self.X.astype(np.longdouble), self.theta.astype(np.longdouble)
        if self.model.fit_intercept:
            X = self.given.astype(np.longdouble)
            middle = np.median(X, axis=0)
            self.X[:, :-1] = X - middle
            self.theta[:, -1] = self.model.intercept_ + self.theta[:, :-1] @ middle
            if len(self.theta) > 1:  # what all classes share would only add rounding
                self.theta[:, -1] -= self.theta[:, -1].mean()

    def _newton_step(self, theta, free, slope):
        p = softmax(self.scores(theta), axis=1).astype(float)
        roots = np.sqrt(p * self.weights[:, None])[:, :, None] * (np.eye(p.shape[1]) - p[:, None])
        if len(theta) == 1:
            roots = np.sqrt(self.weights * p.prod(axis=1))[:, None, None]
        rows = (roots[..., None] * self.X.astype(float)[:, None, None, :]).reshape(-1, theta.size)
        rows = np.vstack([rows, np.diag(np.tile(self.ridge, len(theta)) ** 0.5)])[:, free.ravel()]
        lengths = np.linalg.norm(rows, axis=0) + 1e-100
        _, sizes, basis = linalg.svd(np.linalg.qr(rows / lengths, mode="r"), lapack_driver="gesvd")
        along = basis @ (slope[free] / lengths).astype(float)
        step = np.zeros(theta.shape)
        step[free] = -(along / np.where(sizes > 1e-11, sizes**2, 1e-6)) @ basis / lengths
        return step

    def _steps(self, theta):
        """Yield steps on the entries that are free, and with each violator let in as well."""
        slope = self.subgradient(theta)
        free = ((theta != 0) | (self.lasso == 0)) & (theta > self.lower) & (theta < self.upper)
        if free.any():
            yield self._newton_step(theta, free, slope)
        for entry in np.argwhere(~free & (slope != 0))[:8]:
            wider = free.copy()
            wider[tuple(entry)] = True
            yield self._newton_step(theta, wider, slope)

    def least(self):
        theta, value = self.theta, self.value()
        for _ in range(12):
            start, before = theta, value
            for step in self._steps(start):
                for length in (1, 0.3, 0.03):
                    trial = (start + length * step).clip(self.lower, self.upper)
                    if (trial_value := self.value(trial)) < value:
                        theta, value = trial, trial_value
            if before - value <= 1e-15 * value:
                break
        return value

    def relative_gap(self):
        """The gap, less what this class's own rounding of the margins may have added."""
        value, terms = self.value(), np.max(abs(self.X) @ abs(self.theta).T)
        return (
            float(value - self.least() - np.finfo(np.longdouble).eps * terms * value**0.5) / value
        )
