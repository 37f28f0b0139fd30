"""The interface that every model of the Hessian has, and what they share.

All of them work in centred coordinates, where the intercept is b + W . centre. That takes away the
coupling between the intercept and the columns, which is most of the trouble with raw data.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import ClassVar, TypeVar

from logitfit.backends import Array
from logitfit.hessian.cholesky import FLOAT32_NOISE, FLOAT64_NOISE, Factor
from logitfit.hessian.gram import GramPass
from logitfit.objective.chain_rule import Objective
from logitfit.penalties import Penalty

Kind = TypeVar("Kind", bound=GramPass)
_PROBES = 3  # draws from which a row's leverage is estimated


class Precision(IntEnum):
    """How a Gram matrix is computed. Each resolves about twice the digits of the one before."""

    FLOAT32 = 0
    FLOAT64 = 1
    WHITENED = 2  # in float64, and then again on columns that the first result has made orthogonal


@dataclass(slots=True)
class Request:
    """Where to compute a Hessian, from what share of the rows, and in what precision."""

    objective: Objective
    theta: Array
    fraction: float
    precision: Precision
    previous: "Hessian | None" = None  # tells where the columns' means lie, and which rows matter
    columns: Array | None = None  # the Hessian is only that of these, and of the intercept
    floor: float | None = None  # at which the curvature is discounted, for a proof

    def centre(self) -> Array:
        """Return the point on which to centre the rows."""
        objective, previous, xp = self.objective, self.previous, self.objective.backend.xp
        centre = objective.centre if previous is None else previous.overall_mean()
        centre = centre if self.columns is None else xp.take(centre, self.columns)
        return centre if objective.intercept else xp.zeros_like(centre)

    def gram_pass(self, kind: type[Kind], centre: Array, *, by_leverage: bool = True) -> Kind:
        """Return a pass that computes it."""
        objective, previous, xp = self.objective, self.previous, self.objective.backend.xp
        device, stacked = objective.source.backend, self.theta
        if by_leverage and self.fraction < 1 and previous is not None:
            count = _PROBES if objective.shape[0] == 1 else 1  # each class's probe counts as one
            stacked = xp.concat([stacked, previous.probes(count)])
        return kind(
            objective.loss,
            objective.affine(stacked),
            device.asarray(centre),
            device.xp.float32 if self.precision is Precision.FLOAT32 else device.xp.float64,
            self.fraction,
            objective.shape[1] / objective.source.layout.n_rows,
            None if self.columns is None else device.asarray(self.columns),
            self.floor,
        )


class Hessian(ABC):
    """A positive definite stand-in for the Hessian of F's smooth part at `theta`."""

    centre: Array  # of the coordinates: (columns,), or (scores, columns)
    totals: Array  # (scores, 1): each class's total curvature
    means: Array  # (scores, columns): the columns' means, weighted by each class's curvature
    is_full: ClassVar[bool] = False  # whether it has every entry

    def __init__(self, request: Request) -> None:
        objective, columns = request.objective, request.columns
        self.objective = objective if columns is None else objective.describing(columns)
        self.backend, self.theta, self.precision = (
            objective.backend,
            request.theta,
            request.precision,
        )
        self.penalty: Penalty | None = None
        self.noise = FLOAT32_NOISE if request.precision is Precision.FLOAT32 else FLOAT64_NOISE

    @abstractmethod
    def variances(self) -> Array:
        """Return the data's curvature along each centred column, as a mean over the classes."""

    def is_ill_conditioned(self, noise: float = 0.0) -> bool:
        """Say whether its rounding, or some larger noise, hides a curvature that it should show."""
        return False

    def is_off_centre(self) -> bool:
        """Say whether the columns were centred so far from their means that digits were lost."""
        return False

    def reduced(self, gradient: Array) -> tuple[Array, Array]:
        """Return the gradient after a Newton step in the intercept alone, and that step's gain."""
        objective, by_intercept = self.objective, gradient[:, -1:]
        if not objective.intercept:
            return gradient, self.backend.full((), 0)
        gain = 0.5 * self.backend.dot(by_intercept, by_intercept / self.totals)
        return objective.join(gradient[:, :-1] - by_intercept * self.means, 0 * by_intercept), gain

    def set_penalty(self, penalty: Penalty) -> None:
        """Add a penalty's curvature to the data's, in place of any earlier one."""
        if penalty is not self.penalty:
            self._prepare(penalty)
            self.penalty = penalty

    @abstractmethod
    def _prepare(self, penalty: Penalty) -> None:
        """Get ready to solve with this penalty."""

    def _solve(self, gradient: Array) -> Array:
        """Apply the inverse to a stack (count, scores, width), in centred coordinates."""
        raise NotImplementedError  # a model that is made of others has its own `solve`

    def _unwhiten(self, noise: Array) -> Array:
        """Turn a stack of standard normal draws into draws whose covariance is the inverse."""
        raise NotImplementedError  # and its own `probes`

    def centred(self, gradient: Array) -> Array:
        """Return a gradient in centred coordinates."""
        if not self.objective.intercept:
            return gradient
        centred = -gradient[..., -1:] * self._padded_centre
        centred += gradient
        return centred

    def uncentred(self, step: Array) -> Array:
        """Return a step from centred coordinates. The step is overwritten."""
        if self.objective.intercept:
            step[..., -1] -= self.backend.xp.vecdot(step, self._padded_centre)
        return step

    def centred_step(self, step: Array) -> Array:
        """Undo `uncentred`. The step is overwritten."""
        if self.objective.intercept:
            step[:, -1] += self.backend.xp.vecdot(step, self._padded_centre)
        return step

    @cached_property
    def _padded_centre(self) -> Array:
        xp = self.backend.xp
        return xp.concat([self.centre, self.backend.full((*self.centre.shape[:-1], 1), 0)], axis=-1)

    def solve(self, gradient: Array) -> Array:
        """Apply the inverse to a stack of gradients, (count, scores, width)."""
        identify = self.objective.identify
        return identify(self.uncentred(self._solve(self.centred(identify(gradient)))))

    def probes(self, count: int) -> Array:
        """Return `count` draws from N(0, inverse), stacked as (count * scores, width)."""
        backend, xp = self.backend, self.backend.xp
        draws = self.uncentred(self._unwhiten(backend.normal((count, *self.objective.shape), 0)))
        probes = xp.reshape(self.objective.identify(draws), (-1, draws.shape[-1]))
        most = (
            float(xp.finfo(xp.float64 if self.objective.source.is_float64 else xp.float32).max) / 2
        )
        return xp.maximum(xp.minimum(probes, most), -most)

    def overall_mean(self) -> Array:
        """Return the columns' means, weighted by the curvature of all classes."""
        if self.means.shape[0] == 1:
            return self.means[0, :]
        return (self.totals.T @ self.means)[0, :] / self.backend.total(self.totals)

    def for_parameters(self, values: Array) -> Array:
        """Turn a last axis for (W, the margins' constant) into one for the parameters."""
        objective = self.objective
        if objective.anchor is not None:  # the constant is then no parameter, but W . anchor
            return values[..., :-1] + values[..., -1:] * objective.anchor
        return values if objective.intercept else values[..., :-1]

    def in_parameters(self, gram: Array) -> Array:
        """Turn the Hessian in (W, centred intercept), (k, width, k, width), into a matrix."""
        xp = self.backend.xp
        if not self.objective.intercept:
            gram = self.for_parameters(xp.permute_dims(self.for_parameters(gram), (2, 3, 0, 1)))
        size = gram.shape[0] * gram.shape[1]
        return xp.reshape(gram, (size, size))

    def _factor(self, matrix: Array, ridge: Array, uncentring: Array | float = 0.0) -> Factor:
        xp = self.backend.xp
        matrix = self.backend.add_diagonal(xp.asarray(matrix, copy=True), ridge)
        return Factor.of(self.backend, matrix, xp.linalg.diagonal(matrix) + uncentring, self.noise)
