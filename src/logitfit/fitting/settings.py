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
    batch_size: int = 256
    seed: int = 0
    report: Callable[[float, float], None] | None = None  # told the loss, and the relative gap


@dataclass(frozen=True, slots=True)
class Model:
    """Coefficients (scores, columns) and intercepts (scores,), in the user's units."""

    coef: HostArray
    intercept: HostArray


@dataclass(frozen=True, slots=True)
class Fit:
    """A model, and how it was reached."""

    model: Model
    stop: Stop
    loss_curve: HostArray
    n_passes: float
    relative_gap: float
    separating: HostArray | None = None  # the indices of the columns responsible
