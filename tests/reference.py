"""Data, and an objective and a solver that share no code with logitfit."""

from dataclasses import dataclass

import numpy as np
import pytest
from scipy import sparse
from scipy.special import logsumexp, softmax

X8 = np.array([0, 0, 0, 0, 1, 1, 1, 1.0])[:, None]
Y8 = np.array([0, 0, 0, 1, 0, 1, 1, 1])
X4 = np.array([0, 0, 1, 1.0])[:, None]
Y4 = np.array([0, 1, 0, 1])


def make(n, p, classes=2, *, rho=0.5, seed=0, strength=1.5):
    """Correlated normal columns, with labels from a softmax model on half of them."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, p))
    for j in range(1, p):
        X[:, j] = rho * X[:, j - 1] + np.sqrt(1 - rho**2) * X[:, j]
    return X, labels_for(X, classes, seed=seed, strength=strength)


def labels_for(X, classes=2, *, seed=0, strength=1.5):
    rng = np.random.default_rng(seed + 1)
    scores = X @ (
        rng.standard_normal((X.shape[1], classes)) * (np.arange(X.shape[1]) % 2 == 0)[:, None]
    )
    scores = strength * (scores - scores.mean(axis=0)) / scores.std()
    y = np.argmax(scores + rng.gumbel(size=scores.shape), axis=1)
    y[:classes] = np.arange(classes)
    return y


def make_sparse(n, p, per_row, classes=2, *, seed=0):
    """Counts whose columns' frequencies follow Zipf's law."""
    rng = np.random.default_rng(seed)
    columns = (p ** rng.random(n * per_row)).astype(int) - 1
    X = sparse.csr_array(
        (np.ones(n * per_row), (np.repeat(np.arange(n), per_row), columns)), (n, p)
    )
    return X, labels_for(X, classes, seed=seed)


@dataclass
class Truth:
    """F for the settings of a fitted model, on centred columns so that no digits are lost."""

    model: object
    X: object
    y: object
    weights: object = None
    offset: object = None

    def __post_init__(self):
        model, X = self.model, self.X
        X = np.asarray(X.toarray() if sparse.issparse(X) else X, float)
        self.given = X
        self.weights = np.ones(len(X)) if self.weights is None else np.asarray(self.weights, float)
        self.y = np.searchsorted(model.classes_, self.y)
        factors = (
            np.ones(X.shape[1])
            if model.penalty_factor is None
            else np.asarray(model.penalty_factor)
        )
        spread = np.ones(X.shape[1])
        if model.standardize:
            moved = X - X[0]
            variance = np.average(
                (moved - np.average(moved, 0, self.weights)) ** 2, 0, self.weights
            )
            spread = np.sqrt(np.where(variance > 0, variance, 1))
        self.lasso = model.l1_ratio / model.C * factors * spread
        self.ridge = (1 - model.l1_ratio) / model.C * factors * spread**2
        lower, upper = model.bounds or (None, None)
        self.lower = np.broadcast_to(-np.inf if lower is None else lower, X.shape[1])
        self.upper = np.broadcast_to(np.inf if upper is None else upper, X.shape[1])
        self.theta, self.X = model.coef_, X
        if model.fit_intercept:
            middle = np.median(X, axis=0)
            self.X = np.column_stack([X - middle, np.ones(len(X))])
            self.theta = np.column_stack([model.coef_, model.intercept_ + model.coef_ @ middle])
            self.lasso, self.ridge = np.append(self.lasso, 0), np.append(self.ridge, 0)
            self.lower, self.upper = np.append(self.lower, -np.inf), np.append(self.upper, np.inf)

    def scores(self, theta):
        scores = self.X @ theta.T + (
            0 if self.offset is None else np.reshape(self.offset, (len(self.y), -1))
        )
        return np.column_stack([np.zeros(len(scores)), scores]) if len(theta) == 1 else scores

    def value(self, theta=None):
        theta = self.theta if theta is None else theta
        scores = self.scores(theta)
        losses = logsumexp(scores - scores[np.arange(len(scores)), self.y, None], axis=1)
        return self.weights @ losses + np.sum(self.lasso * abs(theta) + self.ridge * theta**2 / 2)

    def subgradient(self, theta=None):
        """The shortest one, which is zero at the optimum and only there."""
        theta = self.theta if theta is None else theta
        residuals = softmax(self.scores(theta), axis=1)
        residuals[np.arange(len(self.y)), self.y] -= 1
        gradient = (residuals.T[-len(theta) :] * self.weights) @ self.X + self.ridge * theta
        at_zero = np.sign(gradient) * np.maximum(abs(gradient) - self.lasso, 0)
        shortest = np.where(theta == 0, at_zero, gradient + self.lasso * np.sign(theta))
        held = ((theta <= self.lower) & (shortest > 0)) | ((theta >= self.upper) & (shortest < 0))
        return np.where(held, 0, shortest)

    def _hessian(self, theta):
        p, count = softmax(self.scores(theta), axis=1).T[-len(theta) :], len(theta)
        blocks = [
            [(self.X.T * (self.weights * p[k] * ((k == m) - p[m]))) @ self.X for m in range(count)]
            for k in range(count)
        ]
        return np.block(blocks) + np.diag(np.tile(self.ridge, count))

    def least(self):
        """The least F that exact Newton steps, kept within each orthant, reach from the model."""
        theta, value = self.theta, self.value()
        for _ in range(40):
            slope, hessian, before = self.subgradient(theta), self._hessian(theta), value
            side = np.where(theta == 0, -slope, theta)
            inside = (
                ((theta != 0) | (self.lasso == 0)) & (theta > self.lower) & (theta < self.upper)
            )
            free = np.flatnonzero((inside | (slope != 0)).ravel() & (np.diag(hessian) > 0))
            scale = np.diag(hessian)[free] ** -0.5
            spectrum, basis = np.linalg.eigh(hessian[np.ix_(free, free)] * scale * scale[:, None])
            start = theta
            for damping in (1e-13, 1e-1):
                step = np.zeros(theta.size)
                step[free] = scale * (
                    basis @ (basis.T @ (slope.ravel()[free] * scale) / (abs(spectrum) + damping))
                )
                for length in (8, 1, 0.1):
                    trial = start - length * step.reshape(theta.shape)
                    trial = np.where((self.lasso > 0) & (trial * side < 0), 0, trial).clip(
                        self.lower, self.upper
                    )
                    if (trial_value := self.value(trial)) < value:
                        theta, value = trial, trial_value
            if before - value <= 1e-12 * value:
                break
        return value


def assert_keeps_promise(model, X, y, weights=None, offset=None):
    truth = Truth(model, X, y, weights, offset)
    value, least = truth.value(), truth.least()
    assert model.converged_
    assert value - least <= 1e-6 * least
    if X.dtype != np.float32:
        assert value - least <= 0.01 * truth.weights.mean()
    precision = 1e-5 if X.dtype == np.float32 else 1e-8
    assert model.loss_curve_[-1] == pytest.approx(value / truth.weights.sum(), rel=precision)
