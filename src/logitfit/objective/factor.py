"""Cholesky factors of matrices that are known only up to rounding."""

from functools import cached_property

from logitfit.backends import Array, Backend

# The error of a Gram matrix relative to its diagonal, when computed in float32 and in float64.
NOISE = {4: 1e-6, 8: 1e-13}
# Stands in for the curvature of a column that has none. Its gradient is zero as well, unless a
# sample missed the column, which an absurd step then gives away.
NO_CURVATURE = 1e-100


class UnusableHessianError(OverflowError):
    """A Hessian overflowed, or its rounding errors outweigh it."""


class Factor:
    """Factors matrix + noise * diag(matrix), which is positive definite despite rounding."""

    def __init__(self, backend: Backend, matrix: Array, diagonal: Array, noise: float) -> None:
        """The matrix is overwritten. Its errors are about `noise` times `diagonal`."""
        self.backend = backend
        self.diagonal = diagonal = backend.xp.abs(diagonal)
        for _ in range(6):
            matrix = backend.add_diagonal(matrix, noise * diagonal + NO_CURVATURE)
            triangle = backend.cholesky(matrix)
            if triangle is not None:
                self.triangle, self.noise = triangle, noise
                if triangle.fault is None:
                    return
                # One wait for the device serves both questions.
                fault, self.least_eigenvalue = backend.read(
                    triangle.fault, self._inverse_iteration()
                )
                if fault < 1:
                    return
            noise *= 100
        raise UnusableHessianError

    def solve(self, rows: Array) -> Array:
        """Apply the inverse to each row."""
        return self.triangle.backward(self.triangle.forward(rows))

    def _inverse_iteration(self) -> Array:
        backend, root = self.backend, self.backend.xp.sqrt(self.diagonal)
        probe = backend.normal((2, root.shape[0]), 0)
        image = self.solve(probe * root) * root
        return backend.dot(probe, image) / (backend.dot(image, image) + 1e-300)

    @cached_property
    def least_eigenvalue(self) -> float:
        """An estimate of the least eigenvalue, with the diagonal scaled to 1."""
        return self.backend.read(self._inverse_iteration())[0]
