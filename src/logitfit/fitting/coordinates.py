"""Chooses the coordinates in which a solver sees the columns.

The exact solver gets whatever saves digits. For plain gradient steps the coordinates are part of
the method, so they get the user's own, or standardised ones.
"""

from dataclasses import dataclass, replace

import numpy as np

from logitfit.backends import Array, Backend, to_numpy
from logitfit.data import Source
from logitfit.data.columns import check_finite, choose_transform, mean_and_variance
from logitfit.fitting.settings import HostArray, Moments, Settings


@dataclass(frozen=True, slots=True)
class Coordinates:
    """The source's columns are (X - shift) / scale. A plain number stands for every column."""

    source: Source
    backend: Backend  # of the parameters, and of the centre
    centre: Array  # roughly the mean of the source's columns
    spread: Array  # and roughly their standard deviation
    shift: HostArray | float
    scale: HostArray | float
    origin: HostArray | float  # the shift that the intercept absorbs
    penalty_scale: HostArray | float  # the factor on a coefficient in the penalty
    moments: Moments  # of X; rough, unless the settings need them

    def anchor(self) -> Array | None:
        """Return the rest of the shift, which has to be added back to the columns."""
        anchor = (self.shift - self.origin) / self.scale
        if isinstance(anchor, float) or not anchor.any():
            return None
        return self.backend.asarray(anchor)


def _negligible(settings: Settings, weight: float, largest_C: float) -> float:
    """Return the size below which the penalty keeps a column from moving any margin much.

    The penalty at the optimum is less than the rows' weight, which bounds each coefficient.
    """
    if settings.standardize or settings.bounds is not None:
        return 0.0
    factor = 1.0 if settings.penalty_factor is None else float(settings.penalty_factor.min())
    strength = factor / (largest_C * weight)
    return min(strength, 1.0)


def choose(
    source: Source,
    backend: Backend,
    settings: Settings,
    weight: float,
    earlier: Moments | None,
    largest_C: float,
) -> Coordinates:
    """Return coordinates for rows of some total weight. `earlier` rows count in the moments too."""
    first_order = settings.solver in {"gd", "sgd"}
    adaptive = settings.solver == "sgd" and settings.learning_rate is None
    plain = first_order and not adaptive
    negligible = 0.0 if first_order else _negligible(settings, weight, largest_C)
    transform = choose_transform(
        source,
        backend,
        rescale=not first_order,
        negligible=negligible,
        absorbed=settings.fit_intercept,
    )
    source = source.reframed(transform.shift, transform.scale)
    shift = 0.0 if transform.shift is None else to_numpy(transform.shift)
    scale = 1.0 if transform.scale is None else to_numpy(transform.scale)
    if settings.standardize or adaptive:
        mean, variance = mean_and_variance(source)
        if not np.isfinite(variance).all():
            check_finite(source)
        moments = Moments(weight, mean + shift, variance)
        moments = moments if earlier is None else earlier.merged(moments)
    else:
        moments = Moments(
            weight, to_numpy(transform.centre) * scale + shift, to_numpy(transform.spread) ** 2
        )
    origin = shift if settings.fit_intercept and not plain else 0.0
    spread = transform.spread if transform.scale is None else transform.spread / transform.scale
    chosen = Coordinates(
        source, backend, transform.centre, spread, shift, scale, origin, 1 / scale, moments
    )
    if not settings.standardize:
        return chosen
    std = np.sqrt(np.where(moments.variance > 0, moments.variance, 1.0))
    if not plain:
        return replace(chosen, penalty_scale=std)
    source = source.reframed(None, std)
    origin = moments.mean if settings.fit_intercept else 0.0
    return replace(chosen, source=source, scale=std, origin=origin, penalty_scale=1.0)
