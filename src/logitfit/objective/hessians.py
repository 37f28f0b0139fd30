"""What models of the Hessian share, and the ones that leave parts of it out.

All of them work in centred coordinates, where the intercept is b + W . centre. That takes away the
coupling between the intercept and the columns, which is most of the trouble with raw data.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

from logitfit.backends import TINY, Array
from logitfit.objective.chain_rule import Objective
from logitfit.objective.curvature import CurvatureSums
from logitfit.objective.factor import NO_CURVATURE, NOISE, Factor, UnusableHessianError
from logitfit.objective.gram import GramPass, PerClassGrams, PooledGram, bordered
from logitfit.penalty import Penalty


@dataclass(slots=True)
class Request:
    """Where to compute a Hessian, from what share of the rows, and in what precision."""

    objective: Objective
    theta: Array
    fraction: float
    in_float64: bool
    previous: "Hessian | None" = None  # tells where the columns' means lie, and which rows matter

    def centre(self) -> Array:
        """Return the point on which to centre the rows."""
        objective, previous = self.objective, self.previous
        centre = objective.centre if previous is None else previous.overall_mean()
        return centre if objective.intercept else objective.backend.xp.zeros_like(centre)

    def gram_pass(
        self, kind: type[GramPass], centre: Array, *, by_leverage: bool = True
    ) -> GramPass:
        """Return a pass that computes it."""
        objective, previous, xp = self.objective, self.previous, self.objective.backend.xp
        device, stacked = objective.source.backend, self.theta
        if by_leverage and self.fraction < 1 and previous is not None:
            stacked = xp.concat([stacked, previous.probes(3 if objective.shape[0] == 1 else 1)])
        mean_leverage = objective.shape[1] / objective.source.layout.n_rows
        return kind(
            objective.loss,
            objective.affine(stacked),
            device.asarray(centre),
            device.xp.float64 if self.in_float64 else device.xp.float32,
            self.fraction,
            mean_leverage,
        )


class Hessian(ABC):
    """A positive definite stand-in for the Hessian of F's smooth part at `theta`."""

    centre: Array  # of the coordinates: (columns,), or (scores, columns)
    totals: Array  # (scores, 1): each class's total curvature
    means: Array  # (scores, columns): the columns' means, weighted by each class's curvature

    def __init__(self, request: Request) -> None:
        self.objective = request.objective
        self.backend = request.objective.backend
        self.theta = request.theta
        self.in_float32 = not request.in_float64
        self.penalty: Penalty | None = None
        self.noise = NOISE[8 if request.in_float64 else 4]

    def set_penalty(self, penalty: Penalty) -> None:
        """Add a penalty's curvature to the data's, in place of any earlier one."""
        if penalty is not self.penalty:
            self._prepare(penalty)
            self.penalty = penalty

    @abstractmethod
    def _prepare(self, penalty: Penalty) -> None:
        """Get ready to solve with this penalty."""

    @abstractmethod
    def _solve(self, gradient: Array) -> Array:
        """Apply the inverse to a stack (count, scores, width), in centred coordinates."""

    @abstractmethod
    def _unwhiten(self, noise: Array) -> Array:
        """Turn a stack of standard normal draws into draws whose covariance is the inverse."""

    def centred(self, gradient: Array) -> Array:
        """Return a gradient in centred coordinates."""
        if not self.objective.intercept:
            return gradient
        return gradient - gradient[..., -1:] * self._padded_centre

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
        return xp.concat([self.centre, xp.zeros_like(self.centre[..., :1])], axis=-1)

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

    def in_parameters(self, gram: Array) -> Array:
        """Turn the Hessian in (W, centred intercept), (k, width, k, width), into a matrix."""
        objective, xp = self.objective, self.backend.xp
        if objective.anchor is not None:
            # The margins' constant is then no parameter, but W . anchor.
            gram = gram[..., :-1] + gram[..., -1:] * objective.anchor
            gram = gram[:, :-1, ...] + gram[:, -1:, ...] * objective.anchor[:, None, None]
        elif not objective.intercept:
            gram = gram[:, :-1, :, :-1]
        size = gram.shape[0] * gram.shape[1]
        return xp.reshape(gram, (size, size))

    def _factor(self, matrix: Array, ridge: Array) -> Factor:
        xp = self.backend.xp
        matrix = self.backend.add_diagonal(xp.asarray(matrix, copy=True), ridge)
        return Factor(self.backend, matrix, xp.linalg.diagonal(matrix), self.noise)


class Diagonal(Hessian):
    """Each column's variance under each class's curvature. It takes one pass and little memory."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        objective, backend, xp = self.objective, self.backend, self.backend.xp
        job = CurvatureSums(objective.loss, objective.affine(self.theta))
        totals, sums, squares = objective.sum(job, self.theta.shape[0])
        if not backend.read(backend.total(squares))[0] < float("inf"):
            raise UnusableHessianError
        self.totals = totals + TINY
        self.centre = self.means = sums / self.totals
        noise = NOISE[8 if objective.source.is_float64 else 4]
        variances = xp.maximum(squares - sums * self.means, noise * squares)
        if not objective.intercept:
            means = self.means if objective.anchor is None else self.means + objective.anchor
            variances = variances + self.totals * means * means
        self.of_data = objective.join(variances, self.totals) + NO_CURVATURE

    def _prepare(self, penalty: Penalty) -> None:
        # Columns overlap, so in most directions the data has less curvature than its diagonal says.
        # Leaning towards the ridge saves a quarter of the steps on text.
        self.diagonal = (0.25 if penalty.smooth else 1.0) * self.of_data + penalty.ridge

    def _solve(self, gradient: Array) -> Array:
        return gradient / self.diagonal

    def _unwhiten(self, noise: Array) -> Array:
        return noise / self.backend.xp.sqrt(self.diagonal)


class Shared(Hessian):
    """One covariance B of the columns, which class k scales by its total curvature a_k.

    Class k's block is a_k B + diag(ridge). One change of basis makes B and the ridge both diagonal,
    so all the blocks are inverted by two products, however many classes there are.
    """

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        objective = self.objective
        job = request.gram_pass(PooledGram, request.centre(), by_leverage=False)
        *parts, totals, sums = job.sums(objective)
        self.totals = totals + TINY
        self.means = sums / self.totals
        matrix = self.in_parameters(bordered(objective, *parts)) / self.totals.shape[0]
        if objective.intercept:  # eliminating it centres the columns on their means
            matrix = matrix[:-1, :-1] - matrix[:-1, -1:] * (
                matrix[-1:, :-1] / (matrix[-1, -1] + TINY)
            )
        self.of_data = matrix
        self.centre = self.means

    def _prepare(self, penalty: Penalty) -> None:
        xp, ridge = self.backend.xp, self.objective.coefficients(penalty.ridge)
        triangle = self._factor(self.of_data, ridge).triangle
        whitened = triangle.forward(self.backend.eye(ridge.shape[0]))
        ridge_share, basis = xp.linalg.eigh((whitened.T * ridge) @ whitened)
        self.basis = whitened @ basis
        sizes = self.totals / xp.mean(self.totals)
        self.spectrum = sizes * xp.maximum(1.0 - ridge_share, 0.0) + xp.abs(ridge_share)

    def _solve(self, gradient: Array) -> Array:
        coef = (self.objective.coefficients(gradient) @ self.basis / self.spectrum) @ self.basis.T
        return self.objective.join(coef, gradient[..., -1:] / self.totals)

    def _unwhiten(self, noise: Array) -> Array:
        sqrt = self.backend.xp.sqrt
        coef = (self.objective.coefficients(noise) / sqrt(self.spectrum)) @ self.basis.T
        return self.objective.join(coef, noise[..., -1:] / sqrt(self.totals))


class PerClass(Hessian):
    """Each class's own block of the Hessian, without the coupling between classes."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        xp, self.centre = self.backend.xp, request.centre()
        grams = request.gram_pass(PerClassGrams, self.centre).matrices(self.objective)
        last_rows = xp.stack([gram[0, -1, 0, :] for gram in grams])
        self.totals = last_rows[:, -1:] + TINY
        self.means = self.centre + last_rows[:, :-1] / self.totals
        self.of_data = [self.in_parameters(gram) for gram in grams]

    def _prepare(self, penalty: Penalty) -> None:
        self.factors = self.backend.map(lambda m: self._factor(m, penalty.ridge), self.of_data)

    def _solve(self, gradient: Array) -> Array:
        rows = [factor.solve(gradient[:, k, :]) for k, factor in enumerate(self.factors)]
        return self.backend.xp.stack(rows, axis=1)

    def _unwhiten(self, noise: Array) -> Array:
        rows = [f.triangle.backward(noise[:, k, :]) for k, f in enumerate(self.factors)]
        return self.backend.xp.stack(rows, axis=1)
