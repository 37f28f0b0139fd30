"""The log loss and its derivatives with respect to the margins. See `docs/mathematics.md`.

Margins have shape (scores, rows): one score for two classes, and K scores for K > 2 classes.
Labels are integers from 0, of shape (rows,). No formula overflows or loses its relative accuracy,
however large a margin is.

These are the only copies of the formulas. On a GPU, `fuse` traces a stretch of elementwise
operations and compiles it as one kernel. For two classes a whole formula is such a stretch. Softmax
has a stretch between each two of its sums or maxima over the classes.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from logitfit.backends import TINY, Array, Backend, Namespace

_CERTAIN = 40.0  # beyond this margin u, log(1 + exp(u)) rounds to u and sigmoid(u) to 1
_LEADING = 0.75  # a probability above this, which only one class can have, is close to 1


def weighted(values: Array, weights: Array | None) -> Array:
    """Multiply (..., rows) by the rows' weights, if they have any."""
    return values if weights is None else values * weights


@dataclass(frozen=True)
class Binary:
    """Two classes: P(y = 1) = sigmoid(z) = 1 / (1 + exp(-z))."""

    backend: Backend
    n_classes = 2
    n_scores = 1
    max_curvature = 0.25

    def fuse(self, formula: Callable[..., Any], *constants: Any) -> Callable[..., Any]:
        """Return formula(*constants, self, ...), which may use this loss's formulas, fused."""
        return self.backend.fuse(formula, *constants, self)

    def loss_and_residual(
        self, margins: Array, labels: Array, weights: Array | None = None
    ) -> tuple[Array, Array]:
        """Return each row's loss in float64 and its derivative p - y, both (1, rows) and weighted.

        With s = 1 - 2y, the margin of the wrong class is u = s z, and

            loss = log(1 + exp(u))
            d loss / dz = s exp(u) / (1 + exp(u)) = p - y
        """
        xp = self.backend.xp
        sign = xp.astype(1 - 2 * labels, margins.dtype)
        wrong = sign * margins
        odds = xp.exp(xp.minimum(wrong, _CERTAIN))
        loss = weighted(xp.maximum(xp.log1p(odds), wrong), weights)
        residual = weighted(sign * (odds / (1.0 + odds)), weights)
        return xp.astype(loss, xp.float64, copy=False), residual

    def curvature(self, margins: Array) -> Array:
        """Return the second derivative, p (1 - p) = e / (1 + e)^2 with e = exp(-|z|)."""
        xp = self.backend.xp
        odds = xp.exp(-xp.abs(margins))
        return odds / xp.square(1.0 + odds)

    def hessian_factors(self, margins: Array) -> Array:
        """Return f such that `assemble` of the Gram matrix of the rows f_i x_i is the Hessian.

        Here f = sqrt(p (1 - p)) = 1 / (2 cosh(z / 2)).
        """
        return 0.5 / self.backend.xp.cosh(0.5 * margins)

    def discounted_factors(self, margins: Array, weights: Array | None, floor: float) -> Array:
        """Like `hessian_factors`, for u^2 / (u + floor) in place of u = s p (1 - p)."""
        curvature = weighted(self.curvature(margins), weights)
        return curvature / self.backend.xp.sqrt(curvature + floor)

    def discounted_move(
        self, margins: Array, changes: Array, weights: Array | None, floor: float
    ) -> tuple[Array, Array]:
        """Return how changes in the margins move the residuals under that discounted curvature.

        Also return a bound on each move, as a share of the probability that it is taken from.
        """
        curvature = weighted(self.curvature(margins), weights)
        kept = curvature / (curvature + floor) * changes
        return curvature * kept, self.backend.xp.abs(kept)

    def assemble(self, gram: Array) -> Array:
        """Return the Hessian: sum_i p_i (1 - p_i) x_i x_i' is the Gram matrix itself."""
        return gram

    def hessian_roots(self, factors: Array) -> Iterator[Array]:
        """Yield vectors f whose products f f' add up to each row's second derivative: just one."""
        yield factors

    def probabilities(self, margins: Array) -> Array:
        """Return the probabilities (2, rows)."""
        xp = self.backend.xp
        return 1.0 / (1.0 + xp.exp(xp.concat([margins, -margins])))

    def log_probabilities(self, margins: Array) -> Array:
        """Return log sigmoid(-z) and log sigmoid(z), as min(z, 0) - log(1 + exp(-|z|))."""
        xp = self.backend.xp
        return xp.minimum(xp.concat([-margins, margins]), 0.0) - xp.log1p(xp.exp(-xp.abs(margins)))

    def decide(self, margins: Array) -> Array:
        """Return the most likely class of each row."""
        xp = self.backend.xp
        return xp.astype(margins[0, :] > 0, xp.int64)

    def leads(self, margins: Array, labels: Array) -> Array:
        """Return how far each row's own class is ahead of the other (1, rows)."""
        return self.backend.xp.astype(2 * labels - 1, margins.dtype) * margins

    def null_margins(self, class_totals: Array) -> Array:
        """Return the best constant margin (1,): the log odds."""
        return self.backend.xp.log(class_totals[1:] / class_totals[:1])


@dataclass(frozen=True)
class Softmax:
    """K > 2 classes: P(y = k) = exp(z_k) / sum_l exp(z_l)."""

    backend: Backend
    n_classes: int
    max_curvature = 0.5

    @property
    def n_scores(self) -> int:
        """One for each class."""
        return self.n_classes

    def fuse(self, formula: Callable[..., Any], *constants: Any) -> Callable[..., Any]:
        """Return formula(*constants, self, ...). This loss's formulas fuse their own stretches."""
        return partial(formula, *constants, self)

    def loss_and_residual(
        self, margins: Array, labels: Array, weights: Array | None = None
    ) -> tuple[Array, Array]:
        """Return each row's loss in float64 (1, rows) and its derivatives (K, rows), weighted.

        With the odds e_k = exp(z_k - max z), and the lag of the row's own class, max z - z_y,

            loss = lag + log(sum_k e_k)
            d loss / dz_k = e_k / sum_l e_l - [k = y]

        The sum over the wrong classes is kept apart from the own class's term, which may be 1, so
        that a well-predicted row keeps its digits.
        """
        backend, xp = self.backend, self.backend.xp
        classes = backend.arange(self.n_classes, labels.dtype)[:, None]
        top = xp.max(margins, axis=0, keepdims=True)
        own, wrong = backend.fuse(_wrong_odds, xp)(margins, top, labels, classes)
        others, own_margins = backend.class_sums(wrong), self._own_margins(margins, labels)
        loss, scale = backend.fuse(_loss_and_scale, xp)(top, own_margins, others, weights)
        return loss, backend.fuse(_residuals, xp)(own, wrong, others, scale)

    def _own_margins(self, margins: Array, labels: Array) -> Array:
        backend, xp, n_rows = self.backend, self.backend.xp, labels.shape[0]
        places = backend.fuse(_flat_places, xp)(labels, backend.arange(n_rows, xp.int64), n_rows)
        return xp.take(xp.reshape(margins, (-1,)), places)

    def curvature(self, margins: Array) -> Array:
        """Return the diagonal, p_k (1 - p_k), of the second derivative diag(p) - p p'."""
        backend, xp = self.backend, self.backend.xp
        odds = self._odds(margins)
        # For a class that is nearly certain, 1 - p has no digits left: add up the others.
        p, trailing = backend.fuse(_without_leader, xp)(odds, backend.class_sums(odds))
        return backend.fuse(_variances, xp)(p, backend.class_sums(trailing))

    def hessian_factors(self, margins: Array) -> Array:
        """Return f such that `assemble` makes the Hessian from the Gram of rows f_i (x) x_i."""
        return self.probabilities(margins)

    def _discounted(
        self, margins: Array, weights: Array | None, floor: float
    ) -> tuple[Array, Array]:
        """Return each p times its discount u / (u + floor), for u = s p; and that discount."""
        odds = self._odds(margins)
        return self.backend.fuse(_discounted)(odds, self.backend.class_sums(odds), weights, floor)

    def discounted_factors(self, margins: Array, weights: Array | None, floor: float) -> Array:
        """Like `hessian_factors`, with weights, and with less for classes that are improbable."""
        p, _ = self._discounted(margins, weights, floor)
        return p if weights is None else p * self.backend.xp.sqrt(weights)

    def discounted_move(
        self, margins: Array, changes: Array, weights: Array | None, floor: float
    ) -> tuple[Array, Array]:
        """Return how changes d in the margins move the residuals, p_k sum_l p_l (d_k - d_l).

        Also return each move as a share of the undiscounted probability that it is taken from.
        """
        fuse, xp, class_sums = self.backend.fuse, self.backend.xp, self.backend.class_sums
        p, discounts = self._discounted(margins, weights, floor)
        # Measuring from a class that is nearly certain keeps the digits of its own move.
        leaders = class_sums(fuse(_of_leader, xp)(p, discounts, changes))
        changes, products = fuse(_relative)(p, changes, leaders)
        sums = class_sums(p), class_sums(products)
        return fuse(_moves, xp)(p, discounts, changes, *sums, weights)

    def assemble(self, gram: Array) -> Array:
        """Turn G_kl = sum_i p_ik p_il x_i x_i' into the Hessian; both are (K, width, K, width).

        H_kl = -G_kl for k != l, and H_kk = sum_{l != k} G_kl because 1 - p_k = sum_{l != k} p_l.
        """
        hessian = gram * (self.backend.eye(self.n_classes)[:, None, :, None] - 1.0)
        sums = -self.backend.xp.sum(hessian, axis=2)
        for k in range(self.n_classes):
            hessian[k, :, k, :] = sums[k, ...]
        return hessian

    def hessian_roots(self, factors: Array) -> Iterator[Array]:
        """Yield K - 1 vectors f, (K, rows), whose products f f' add up to what `assemble` makes.

        The k-th sets class k against the later ones. With S_k = sum_{l >= k} p_l, it is
        e_k - p_{l > k} / S_{k + 1}, times the root of S_0 p_k S_{k + 1} / S_k. Nothing cancels.
        """
        xp, classes = self.backend.xp, self.backend.arange(self.n_classes)[:, None]
        total = xp.sum(factors, axis=0)
        for k in range(self.n_classes - 1):
            later = xp.where(classes > k, factors, 0.0)
            rest = xp.sum(later, axis=0) + TINY
            size = xp.sqrt(total * factors[k, :] * (rest / (rest + factors[k, :])))
            yield size * xp.where(classes == k, 1.0, -later / rest)

    def probabilities(self, margins: Array) -> Array:
        """Return the probabilities (K, rows)."""
        odds = self._odds(margins)
        return odds / self.backend.class_sums(odds)

    def _odds(self, margins: Array) -> Array:
        xp = self.backend.xp
        return self.backend.fuse(_odds_against, xp)(margins, xp.max(margins, axis=0, keepdims=True))

    def log_probabilities(self, margins: Array) -> Array:
        """Return z_k - log sum_l exp(z_l)."""
        xp = self.backend.xp
        behind = margins - xp.max(margins, axis=0)
        return behind - xp.log(xp.sum(xp.exp(behind), axis=0))

    def decide(self, margins: Array) -> Array:
        """Return the most likely class of each row."""
        return self.backend.xp.argmax(margins, axis=0)

    def leads(self, margins: Array, labels: Array) -> Array:
        """Return how far each row's own class is ahead of each class (K, rows)."""
        return self._own_margins(margins, labels) - margins

    def null_margins(self, class_totals: Array) -> Array:
        """Return the best constant margins (K,): the log frequencies, summing to zero."""
        xp = self.backend.xp
        logs = xp.log(class_totals)
        return logs - xp.mean(logs)


def _odds_against(xp: Namespace, margins: Array, top: Array) -> Array:
    return xp.exp(margins - top)


def _wrong_odds(
    xp: Namespace, margins: Array, top: Array, labels: Array, classes: Array
) -> tuple[Array, Array]:
    own = labels == classes
    return own, xp.where(own, 0.0, _odds_against(xp, margins, top))


def _loss_and_scale(
    xp: Namespace, top: Array, own_margins: Array, others: Array, weights: Array | None
) -> tuple[Array, Array]:
    lag = top - own_margins
    loss = weighted(lag + xp.log1p(others + xp.expm1(-lag)), weights)
    return xp.astype(loss, xp.float64, copy=False), weighted(1.0 / (others + xp.exp(-lag)), weights)


def _residuals(xp: Namespace, own: Array, wrong: Array, others: Array, scale: Array) -> Array:
    return xp.where(own, -others, wrong) * scale


def _flat_places(xp: Namespace, labels: Array, rows: Array, n_rows: int) -> Array:
    return xp.astype(labels, xp.int64) * n_rows + rows


def _without_leader(xp: Namespace, odds: Array, total: Array) -> tuple[Array, Array]:
    p = odds / total
    return p, xp.where(p > _LEADING, 0.0, p)


def _variances(xp: Namespace, p: Array, trailing: Array) -> Array:
    return p * xp.where(p > _LEADING, trailing, 1.0 - p)


def _discounted(
    odds: Array, total: Array, weights: Array | None, floor: float
) -> tuple[Array, Array]:
    p = odds / total
    mass = weighted(p, weights)
    discount = mass / (mass + floor)
    return p * discount, discount


def _of_leader(xp: Namespace, p: Array, discount: Array, changes: Array) -> Array:
    return xp.where(p > _LEADING * discount, changes, 0.0)


def _relative(p: Array, changes: Array, leader: Array) -> tuple[Array, Array]:
    changes = changes - leader
    return changes, p * changes


def _moves(xp: Namespace, p: Array, discount: Array, *rest: Array) -> tuple[Array, Array]:
    changes, total, mean, weights = rest
    apart = total * changes - mean
    return weighted(p * apart, weights), discount * xp.abs(apart)


Loss: TypeAlias = Binary | Softmax


def n_scores_for(n_classes: int) -> int:
    """Return how many margins a row has."""
    return 1 if n_classes == 2 else n_classes


def log_loss_for(backend: Backend, n_classes: int) -> Loss:
    """Return the loss for this many classes."""
    return Binary(backend) if n_classes == 2 else Softmax(backend, n_classes)
