"""What a fit is asked to do, and what it gives back. Everything here lives on the host."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from logitfit.solvers.result import Stop

HostArray: TypeAlias = np.ndarray[Any, Any]


@dataclass(frozen=True, slots=True)
class Settings:
    """An estimator's parameters, checked and resolved."""

    C: float = 1.0
    l1_ratio: float = 0.0
    fit_intercept: bool = True
    standardize: bool = False
    penalty_factor: HostArray | None = None
    bounds: tuple[HostArray, HostArray] | None = None
    solver: str = "auto"
    tol: float | None = None
    max_iter: int | None = None
    learning_rate: float | None = None
    batch_size: int | None = None
    seed: int = 0
    report: Callable[[float, float], None] | None = None  # told the loss, and the relative gap

    @property
    def only_counts_steps(self) -> bool:
        """Whether a number of steps was asked for, and no accuracy."""
        return (self.solver == "sgd" and not self.tol) or (self.solver == "gd" and self.tol == 0)


@dataclass(frozen=True, slots=True)
class Model:
    """Coefficients (scores, columns) and intercepts (scores,), in the user's units."""

    coef: HostArray
    intercept: HostArray


@dataclass(frozen=True, slots=True)
class Moments:
    """The columns' weighted means and variances, over rows of some total weight."""

    weight: float
    mean: HostArray
    variance: HostArray

    def merged(self, other: "Moments") -> "Moments":
        """Return the moments of both sets of rows together."""
        weight, apart = self.weight + other.weight, other.mean - self.mean
        share = other.weight / weight
        variance = (1 - share) * (self.variance + share * apart**2) + share * other.variance
        return Moments(weight, self.mean + share * apart, variance)


@dataclass(frozen=True, slots=True)
class Fit:
    """A model, and how it was reached."""

    model: Model
    stop: Stop
    loss_curve: HostArray
    n_passes: float
    relative_gap: float  # a proven bound on (F - F*) / F, or infinity
    moments: Moments  # of the columns; rough, unless the fit needed them
    separating: HostArray | None = None  # the indices of the columns responsible
