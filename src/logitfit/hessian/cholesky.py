"""Cholesky factors of matrices that are known only up to rounding."""

from functools import cached_property

from logitfit.backends import TINY, Array, Backend, Triangle

# The error of a Gram matrix relative to its diagonal, when computed in float32 and in float64.
FLOAT32_NOISE, FLOAT64_NOISE = 1e-6, 1e-13
# Stands in for the curvature of a column that has none. Its gradient is zero as well, unless a
# sample missed the column, which an absurd step then gives away.
NO_CURVATURE = 1e-100
_MOST_TRIES, _NOISE_GROWTH = 6, 100  # which take float64's noise to a thousandth of the diagonal


class UnusableHessianError(OverflowError):
    """A Hessian overflowed, or its rounding errors outweigh it."""


def least_curvature(backend: Backend, diagonal: Array) -> Array:
    """Return NO_CURVATURE, or less if the whole Hessian has all but vanished."""
    largest = backend.xp.max(diagonal) if diagonal.shape[-1] else backend.full((), 1)
    return backend.xp.minimum(NO_CURVATURE * largest + TINY, NO_CURVATURE)


def on_active_set(backend: Backend, matrix: Array, active: Array) -> Array:
    """Return the block of a matrix for the entries in a mask, with the identity elsewhere."""
    inside = backend.xp.astype(backend.xp.reshape(active, (-1,)), backend.xp.float64)
    return backend.add_diagonal(matrix * inside * inside[:, None], 1.0 - inside)


def factor_from_below(backend: Backend, matrix: Array, noise: float) -> Triangle | None:
    """Factor matrix - noise * diag(matrix), which is below the true matrix despite rounding.

    Return None if that is not positive definite. The matrix is overwritten.
    """
    lowering = TINY - noise * backend.xp.linalg.diagonal(matrix)
    triangle = backend.cholesky(backend.add_diagonal(matrix, lowering))
    if triangle is None or (triangle.fault is not None and not backend.read(triangle.fault)[0] < 1):
        return None
    return triangle


class Factor:
    """A triangular factor of a matrix whose errors are about `noise` times `diagonal`."""

    def __init__(self, backend: Backend, triangle: Triangle, diagonal: Array, noise: float) -> None:
        self.backend, self.triangle, self.diagonal, self.noise = backend, triangle, diagonal, noise

    @classmethod
    def of(cls, backend: Backend, matrix: Array, diagonal: Array, noise: float) -> "Factor":
        """Factor matrix + noise * diagonal, with more noise if need be. It is overwritten."""
        diagonal = backend.xp.abs(diagonal)
        least = least_curvature(backend, diagonal)
        for _ in range(_MOST_TRIES):
            matrix = backend.add_diagonal(matrix, noise * diagonal + least)
            if (triangle := backend.cholesky(matrix)) is not None:
                factor = cls(backend, triangle, diagonal, noise)
                if triangle.fault is None:
                    return factor
                # One wait for the device serves both questions.
                fault, least = backend.read(triangle.fault, factor.weakest()[1])
                if fault < 1:
                    factor.least_eigenvalue = least
                    return factor
            noise *= _NOISE_GROWTH
        raise UnusableHessianError

    def solve(self, rows: Array) -> Array:
        """Apply the inverse to each row."""
        return self.triangle.backward(self.triangle.forward(rows))

    def weakest(self) -> tuple[Array, Array]:
        """Return rows near the least eigenvector, and its eigenvalue, by inverse iteration."""
        backend, root = self.backend, self.backend.xp.sqrt(self.diagonal)
        probe = backend.normal((2, root.shape[0]), 0)
        image = self.solve(probe * root) * root
        return image, (backend.dot(probe, image) + TINY) / (backend.dot(image, image) + TINY)

    @cached_property
    def least_eigenvalue(self) -> float:
        """An estimate of the least eigenvalue, with the diagonal scaled to 1."""
        return self.backend.read(self.weakest()[1])[0]
