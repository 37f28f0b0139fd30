"""From the derivatives of the loss in the margins to those of F in the parameters.

With margins Z = W X' + b + offset, row weights s, and residuals R = s * d loss / dZ,

    dF/dW = R X + ridge * W        dF/db = R 1

The parameters `theta` are W with b as a last column: (scores, width), in float64.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from logitfit.backends import Array, Backend
from logitfit.data import Block, Pass, Results, Source
from logitfit.losses import Loss, log_loss_for
from logitfit.penalties import Penalty

# For the estimate of a pass's time. These are rough, and only tune speed.
_PRODUCTS_PER_PASS = 1.6  # there are two, but the second finds the block in cache
_CALLS_PER_PASS = 30  # array calls


@dataclass(slots=True)
class Point:
    """Parameters, with F there and the gradient of its smooth part."""

    theta: Array
    value: float
    gradient: Array
    slope: float  # along the direction by which the point was reached


def _of_margins(
    formula: Callable[..., Any],
    loss: Loss,
    products: Array,
    constant: Array,
    offset: Array,
    *rest: Array,
) -> Any:
    margins = products + constant
    return formula(loss, margins if offset is None else margins + offset, *rest)


@dataclass(slots=True)
class Affine:
    """Coefficients (k, columns) and constants (k, 1), on the data's device and in its precision."""

    coef: Array
    constant: Array

    def scores(self, block: Block) -> Array:
        """Return W X' + b."""
        return block.X.times(self.coef) + self.constant

    def margins(self, block: Block) -> Array:
        """Return W X' + b + offset."""
        return block.with_offset(self.scores(block))

    def of_margins(
        self, formula: Callable[..., Any], loss: Loss, block: Block, *rest: Array
    ) -> Any:
        """Return formula(loss, margins, *rest), with as much of it fused as the loss allows."""
        products = block.X.times(self.coef)
        return loss.fuse(_of_margins, formula)(products, self.constant, block.offset, *rest)

    def losses_and_residuals(self, loss: Loss, block: Block) -> tuple[Array, Array]:
        """Return the rows' weighted losses (1, rows), and their residuals R (scores, rows)."""
        formula = type(loss).loss_and_residual
        return self.of_margins(formula, loss, block, block.labels, block.weights)


@dataclass(frozen=True, slots=True)
class LossAndGradient(Pass):
    """The loss, R X and R 1. On a CPU, a block stays in cache between its two products."""

    loss: Loss
    affine: Affine
    only_multiplies = True

    def on_block(self, block: Block) -> Results:
        backend = self.loss.backend
        losses, residuals = self.affine.losses_and_residuals(self.loss, block)
        by_coef = block.X.transposed_times(residuals)
        return backend.total(losses), by_coef, backend.row_totals(residuals)


@dataclass(frozen=True, slots=True)
class _LossAndGradientAtEach(Pass):
    """Like `LossAndGradient`, at several stacked points that share the two products."""

    loss: Loss
    stacked: Affine
    only_multiplies = True

    def on_block(self, block: Block) -> Results:
        loss, backend, xp = self.loss, self.loss.backend, self.loss.backend.xp
        scores = xp.reshape(self.stacked.scores(block), (-1, loss.n_scores, block.n_rows))
        formula = loss.fuse(type(loss).loss_and_residual)
        pairs = [
            formula(block.with_offset(s), block.labels, block.weights) for s in xp.unstack(scores)
        ]
        losses, residuals = (xp.concat(part) for part in zip(*pairs, strict=True))
        by_coef = block.X.transposed_times(residuals)
        return backend.row_totals(losses), by_coef, backend.row_totals(residuals)


@dataclass(slots=True)
class Objective:
    """F for one data set and penalty.

    The source's columns may have been shifted to save digits. An intercept absorbs the shift; where
    none may, the shift is the `anchor`, and W . anchor is added back to the margins.

    The source and the loss lie on the device that makes the passes. All else lies on `backend`,
    which is that device or the host.
    """

    source: Source
    loss: Loss
    penalty: Penalty
    intercept: bool
    class_totals: Array
    centre: Array  # roughly the mean of each of the source's columns
    spread: Array  # and roughly its standard deviation, outliers aside; 0 if that is not known
    anchor: Array | None = None
    concentrated: bool = False  # whether the columns vary mostly in a few directions

    @property
    def backend(self) -> Backend:
        """Where the parameters lie, and the solver's own algebra runs."""
        return self.penalty.backend

    @property
    def local_loss(self) -> Loss:
        """The loss, for arrays that lie with the parameters."""
        return log_loss_for(self.backend, self.loss.n_classes)

    def sum(self, job: Pass, n_scores: int = 1) -> Results:
        """Make a pass with `n_scores` numbers a row, and bring its results to the parameters."""
        return self.source.sum(job, self.backend, n_scores)

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the parameters."""
        return self.loss.n_scores, self.centre.shape[0] + self.intercept

    def coefficients(self, theta: Array) -> Array:
        """Return the parameters without the intercept."""
        return theta[..., :-1] if self.intercept else theta

    def join(self, coef: Array, intercept: Array) -> Array:
        """Return parameters from (..., columns) and (..., 1)."""
        return self.backend.xp.concat([coef, intercept], axis=-1) if self.intercept else coef

    def origin(self, mean: Array) -> Array:
        """Return the point on which rows may be centred: a mean, if an intercept can absorb it."""
        if self.intercept:
            return mean
        return self.backend.xp.zeros_like(mean) if self.anchor is None else -self.anchor

    def null(self) -> Array:
        """Return the best parameters that ignore X and offsets, moved within bounds."""
        coef = self.backend.full((self.loss.n_scores, self.source.layout.n_columns), 0)
        return self.penalty.clip(
            self.join(coef, self.local_loss.null_margins(self.class_totals)[:, None])
        )

    def affine(self, theta: Array) -> Affine:
        """Prepare parameters for blocks. The vector is cast down, or X would be cast up."""
        xp, device, layout = self.backend.xp, self.source.backend, self.source.layout
        if self.intercept:
            coef, constant = theta[:, :-1], theta[:, -1:]
        else:
            coef, constant = theta, xp.zeros_like(theta[:, :1])
        if self.anchor is not None:
            constant = constant + coef @ self.anchor[:, None]
        if layout.is_sparse:
            coef = device.for_csr_products(coef)
        elif coef.shape[0] > 1 and self.source.is_float64:
            coef = xp.reshape(xp.reshape(coef, (-1,)), coef.shape)  # without gaps between its rows
        return Affine(device.asarray(coef, layout.dtype), device.asarray(constant, layout.dtype))

    def pull_back(self, by_coef: Array, by_constant: Array) -> Array:
        """Turn derivatives in an Affine's (k, columns) and (k,) into those in the parameters."""
        by_constant, xp = by_constant[:, None], self.backend.xp
        if self.source.layout.is_sparse and by_coef.shape[0] > 1:
            by_coef = xp.reshape(xp.reshape(by_coef, (-1,)), by_coef.shape)  # class by class again
        if self.anchor is not None:
            by_coef = by_coef + by_constant * self.anchor
        return self.join(by_coef, by_constant)

    def evaluate(self, theta: Array, direction: Array | None = None) -> Point:
        """Compute F and its gradient in one pass. A NaN in X shows in the value or the slope."""
        backend, penalty = self.backend, self.penalty
        job = LossAndGradient(self.loss, self.affine(theta))
        loss, by_coef, by_constant = self.sum(job, theta.shape[0])
        gradient = self.pull_back(by_coef, by_constant) + penalty.gradient(theta)
        slope = backend.dot(gradient, theta if direction is None else direction)
        value, slope = backend.read(loss + penalty.value(theta), slope)
        return Point(theta, value, gradient, slope)

    def evaluate_each(self, thetas: list[Array], penalties: list[Penalty]) -> list[Point]:
        """Evaluate several parameters, each with a penalty of its own, in one pass."""
        xp, stacked = self.backend.xp, self.backend.xp.concat(thetas)
        job = _LossAndGradientAtEach(self.loss, self.affine(stacked))
        losses, *derivatives = self.sum(job, stacked.shape[0])
        gradients = xp.reshape(self.pull_back(*derivatives), (-1, *self.shape))
        pairs = list(enumerate(zip(thetas, penalties, strict=True)))
        values = self.backend.read(
            *(losses[i] + penalty.value(theta) for i, (theta, penalty) in pairs)
        )
        return [
            Point(theta, values[i], gradients[i, ...] + penalty.gradient(theta), 0.0)
            for i, (theta, penalty) in pairs
        ]

    def with_penalty(self, penalty: Penalty, point: Point) -> tuple["Objective", Point]:
        """Change the penalty, and carry a point over without a pass."""
        theta, old = point.theta, self.penalty
        (change,) = self.backend.read(penalty.value(theta) - old.value(theta))
        gradient = point.gradient - old.gradient(theta) + penalty.gradient(theta)
        return replace(self, penalty=penalty), Point(theta, point.value + change, gradient, 0.0)

    def identify(self, theta: Array) -> Array:
        """Make columns sum to zero over classes, where doing so does not raise F.

        Softmax ignores what is added to every class, and a ridge term is least at a zero sum.
        """
        if self.loss.n_scores == 1:
            return theta
        xp = self.backend.xp
        mean = self.backend.total(theta, -2)[..., None, :] / self.loss.n_scores
        return theta - (
            mean if self.penalty.smooth else xp.where(self.penalty.sums_to_zero(), mean, 0.0)
        )

    def with_best_shift(self, point: Point) -> Point:
        """Move softmax parameters to where a lasso term is least and the loss is the same.

        The loss has no curvature in that direction, so steps would only creep along it.
        """
        penalty, old = self.penalty, point.theta
        if self.loss.n_scores == 1 or penalty.smooth:
            return point
        new = penalty.clip(old - penalty.best_shift(old))
        (change,) = self.backend.read(penalty.value(new) - penalty.value(old))
        return Point(new, point.value + change, point.gradient + penalty.gradient(new - old), 0.0)

    def narrow(self, values: Array, entries: Array) -> Array:
        """Return the part of (..., width) at some indices in the parameters."""
        return self.backend.xp.take(values, entries, axis=values.ndim - 1)

    def with_intercept_index(self, columns: Array) -> Array:
        """Return the indices in the parameters of these columns, and of the intercept."""
        last = self.backend.full(int(self.intercept), self.shape[1] - 1, columns.dtype)
        return self.backend.xp.concat([columns, last])

    def describing(self, columns: Array) -> "Objective":
        """Return the penalty and the coordinates of some columns, for algebra on their parameters.

        Its source still has every column.
        """
        take = self.backend.xp.take
        return replace(
            self,
            penalty=self.penalty.take(self.with_intercept_index(columns)),
            centre=take(self.centre, columns),
            spread=take(self.spread, columns),
            anchor=None if self.anchor is None else take(self.anchor, columns),
        )

    def take_columns(self, columns: Array) -> "Objective":
        """Return the objective with every other coefficient held at zero."""
        narrow = replace(self.describing(columns), source=self.source.take_columns(columns))
        return narrow.with_rows_on_host()

    def widen(self, values: Array, entries: Array) -> Array:
        """Put values (..., entries) at those sorted indices in the parameters, among zeros."""
        return self.backend.scatter(values, entries, self.shape[1])

    def with_rows_on_host(self) -> "Objective":
        """Copy the rows to the parameters, if they are so few that the host is faster."""
        device = self.source.backend
        if device is self.backend or self.source.layout.nbytes(device) > device.costs.host_bytes:
            return self
        source = self.source.on_host()
        return replace(self, source=source, loss=log_loss_for(source.backend, self.loss.n_classes))

    def pass_seconds(self) -> float:
        """Estimate the time of `evaluate`."""
        layout, device, n_scores = self.source.layout, self.source.backend, self.loss.n_scores
        costs, products = (
            device.costs,
            _PRODUCTS_PER_PASS * layout.product_seconds(device, n_scores),
        )
        return (
            _CALLS_PER_PASS * costs.call
            + self.source.pass_overhead()
            + products
            + layout.n_rows * n_scores * costs.score
        )
