"""The types that backends hand out."""

from typing import Any, Protocol, TypeAlias

# The standard has no static types yet.
Array: TypeAlias = Any
DType: TypeAlias = Any
Namespace: TypeAlias = Any


class Triangle(Protocol):
    """A Cholesky factor L, applied to each row of a matrix."""

    lower: Array  # L; what lies above its diagonal is zero
    fault: Array | None  # a scalar that is below 1 if the factor is right; None if that is known

    def forward(self, rows: Array) -> Array:
        """Return L^-1 applied to each row."""

    def backward(self, rows: Array) -> Array:
        """Return L^-T applied to each row."""

    def log_determinant(self) -> Array:
        """Return log det L."""


class InvertedTriangle:
    """Solves by products with L^-1, which every library has and which suit a GPU."""

    def __init__(self, xp: Namespace, lower: Array, inverse: Array, fault: Array | None) -> None:
        self.xp, self.lower, self.inverse, self.fault = xp, lower, inverse, fault

    def forward(self, rows: Array) -> Array:
        return rows @ self.inverse.T

    def backward(self, rows: Array) -> Array:
        return rows @ self.inverse

    def log_determinant(self) -> Array:
        return -self.xp.sum(self.xp.log(self.xp.linalg.diagonal(self.inverse)))
