"""The penalty sum_j (lasso_j |w_j| + ridge_j w_j^2 / 2), with bounds on w.

Parameters have shape (scores, width); the penalty's vectors have shape (width,) and are the same
for every class. An intercept is a column whose strengths are zero.
"""

from dataclasses import dataclass, replace
from math import inf

from logitfit.backends import Array, Backend

# Stands in for a ridge of zero as a divisor. Unlike TINY, it lets a lasso of 1e58 stay finite.
_LEAST_RIDGE = 1e-250


@dataclass(frozen=True)
class Penalty:
    """Strengths and bounds for each column. `lasso` is None exactly when the penalty is smooth."""

    backend: Backend
    ridge: Array
    lasso: Array | None = None
    bounds: tuple[Array, Array] | None = None
    # Facts about the feature columns, known on the host so that nobody waits for a device.
    all_ridged: bool = True
    any_free: bool = False

    @property
    def smooth(self) -> bool:
        """Whether there is neither a lasso term nor a bound."""
        return self.lasso is None

    def value(self, theta: Array) -> Array:
        """Return the penalty of parameters that are within bounds."""
        ridge = 0.5 * self.backend.dot(self.ridge * theta, theta)
        return ridge if self.lasso is None else ridge + self.lasso_value(theta)

    def lasso_value(self, theta: Array) -> Array:
        """Return the part of the penalty that has no gradient at zero."""
        return self.backend.total(self.lasso * self.backend.xp.abs(theta))

    def lasso_change(self, theta: Array, step: Array) -> Array:
        """Return lasso_value(theta + step) - lasso_value(theta) by entry, without cancellation."""
        xp = self.backend.xp
        after = theta + step
        same_side = theta * after > 0
        change = xp.where(
            same_side, xp.where(theta > 0, step, -step), xp.abs(after) - xp.abs(theta)
        )
        return self.lasso * change

    def gradient(self, theta: Array) -> Array:
        """Return the gradient of the ridge term: d(w^2 / 2) / dw = w."""
        return self.ridge * theta

    def clip(self, theta: Array) -> Array:
        """Return the nearest parameters within bounds."""
        return theta if self.bounds is None else clip(self.backend, theta, *self.bounds)

    def prox(self, theta: Array, step: Array | float) -> Array:
        """Return the w within bounds that minimises (w - theta)^2 / (2 step) + lasso |w|.

        Setting the subgradient to zero moves theta towards zero by step * lasso, and no further.
        """
        if self.lasso is None:
            return theta
        reach = step * self.lasso
        return self.clip(theta - clip(self.backend, theta, -reach, reach))

    def slopes(self, theta: Array, gradient: Array) -> tuple[Array, Array]:
        """Return the objective's slope as each entry rises, and as it falls; inf at a bound."""
        xp, lasso = self.backend.xp, self.lasso
        assert lasso is not None
        rising = xp.where(theta >= 0, lasso, -lasso) + gradient
        falling = xp.where(theta <= 0, lasso, -lasso) - gradient
        if self.bounds is None:
            return rising, falling
        lower, upper = self.bounds
        return xp.where(theta < upper, rising, inf), xp.where(theta > lower, falling, inf)

    def min_norm_subgradient(self, theta: Array, gradient: Array) -> Array:
        """Return the shortest subgradient. It is zero exactly at the optimum."""
        if self.lasso is None:
            return gradient
        xp = self.backend.xp
        rising, falling = self.slopes(theta, gradient)
        return xp.minimum(rising, 0.0) - xp.minimum(falling, 0.0)

    def active_set(self, theta: Array, subgradient: Array) -> tuple[Array, Array, Array]:
        """Return which entries may move, and the box around them in which the penalty is smooth."""
        xp = self.backend.xp
        assert self.lasso is not None
        side = xp.where(theta == 0, -subgradient, theta)
        kinked = self.lasso > 0
        zeros = xp.zeros_like(theta)
        low = xp.where(kinked & (side >= 0), zeros, -inf)
        high = xp.where(kinked & (side <= 0), zeros, inf)
        if self.bounds is not None:
            low, high = xp.maximum(low, self.bounds[0]), xp.minimum(high, self.bounds[1])
        return ((theta > low) & (theta < high)) | (subgradient != 0), low, high

    def best_shift(self, theta: Array) -> Array:
        """Return the number c for each column that minimises the penalty of theta - c.

        Between kinks, with m of the K classes below c, the slope is zero at mean + lasso (K - 2 m)
        / (ridge K). The minimiser is the median of these K + 1 numbers and the K kinks.
        """
        backend, xp, n_scores = self.backend, self.backend.xp, theta.shape[0]
        assert self.lasso is not None
        balance = 1.0 - 2.0 * backend.arange(n_scores + 1, xp.float64)[:, None] / n_scores
        # Without a ridge term the penalty may be flat in c; staying put then keeps the zeros.
        middle = xp.where(self.ridge > 0, xp.mean(theta, axis=0), 0.0)
        level = middle + balance * self.lasso / xp.maximum(self.ridge, _LEAST_RIDGE)
        shift = xp.sort(xp.concat([theta, level]), axis=0, stable=False)[n_scores, :]
        if self.bounds is None:
            return shift
        return clip(
            backend,
            shift,
            xp.max(theta, axis=0) - self.bounds[1],
            xp.min(theta, axis=0) - self.bounds[0],
        )

    def unpenalised(self) -> Array:
        """Return which columns have neither a ridge nor a lasso term."""
        return self.ridge == 0 if self.lasso is None else (self.ridge == 0) & (self.lasso == 0)

    def sums_to_zero(self) -> Array:
        """Return which columns have an optimum that sums to zero over softmax classes."""
        xp = self.backend.xp
        smooth = xp.ones_like(self.ridge, dtype=xp.bool) if self.lasso is None else self.lasso == 0
        if self.bounds is None:
            return smooth
        return smooth & (self.bounds[0] == -inf) & (self.bounds[1] == inf)

    def times(self, factor: float) -> "Penalty":
        """Return the penalty with every strength multiplied."""
        lasso = None if self.lasso is None else factor * self.lasso
        return replace(self, ridge=factor * self.ridge, lasso=lasso)

    def take(self, columns: Array) -> "Penalty":
        """Return the penalty on some of the columns."""
        take = self.backend.xp.take
        return replace(
            self,
            ridge=take(self.ridge, columns),
            lasso=None if self.lasso is None else take(self.lasso, columns),
            bounds=self.bounds and (take(self.bounds[0], columns), take(self.bounds[1], columns)),
        )


def clip(backend: Backend, values: Array, low: Array, high: Array) -> Array:
    """Like `xp.clip`, which waits for the device on CuPy."""
    return backend.xp.minimum(backend.xp.maximum(values, low), high)
