"""Turns a training set and settings into an objective, and its parameters back into a model."""

from collections.abc import Callable
from dataclasses import replace
from math import inf

import numpy as np

from logitfit.backends import Array, to_numpy
from logitfit.data import Source
from logitfit.data.columns import check_finite, mean_and_variance, survey
from logitfit.data.training import TrainingSet
from logitfit.fitting.settings import Fit, HostArray, Model, Moments, Settings
from logitfit.losses import log_loss_for
from logitfit.objective import Objective
from logitfit.penalty import Penalty
from logitfit.solvers.result import PROMISED_ABSOLUTE_GAP, PROMISED_GAP, Goal, Result

# Up to this many entries, a problem is one working block in float64, and is solved to rounding.
SMALL = 12_000


class Problem:
    """The objective in the coordinates that a solver sees: columns (X - shift) / scale.

    The exact solver gets whatever frame saves digits. For the first-order solvers the coordinates
    are part of the method, so they get the user's own, or standardised ones.
    """

    origin: HostArray | float
    scale: HostArray | float
    spread: HostArray | float
    moments: Moments
    moments_in_frame: tuple[Array, Array] | None

    def __init__(
        self, training: TrainingSet, settings: Settings, earlier: Moments | None = None
    ) -> None:
        """`earlier` describes rows seen before these, which also count for `standardize`."""
        self.training, self.settings = training, settings
        source, backend = training.source, training.source.backend
        self.backend, self.n_columns, self.entries_read = backend, source.layout.n_columns, 0.0
        # The promise depends on the precision given, even where more is used.
        self.is_float64 = source.layout.dtype == backend.xp.float64
        self.is_small = source.layout.entries <= SMALL
        if self.is_small and not self.is_float64:
            source = source.astype(backend.xp.float64)
        plain = settings.solver == "gd" or (
            settings.solver == "sgd" and settings.learning_rate is not None
        )
        frame = survey(source, rescale=settings.solver not in {"gd", "sgd"})
        source, centre = source.reframed(frame.shift, frame.scale), frame.centre
        shift = 0.0 if frame.shift is None else to_numpy(frame.shift)
        self.scale = 1.0 if frame.scale is None else to_numpy(frame.scale)
        # What the intercept absorbs, in the user's units. The rest of the shift is the anchor.
        self.origin = shift if settings.fit_intercept and not plain else 0.0
        self.spread = 1 / self.scale  # each column's unit of penalty, in the frame
        weight, mean = source.layout.n_rows * training.weight_unit, to_numpy(centre) * self.scale
        self.moments = Moments(weight, mean + shift, to_numpy(frame.spread) ** 2)
        self.moments_in_frame = None
        if settings.standardize or (settings.solver == "sgd" and not plain):
            self.moments = self._moments(source, shift, earlier)
        if settings.standardize:
            self.spread = np.sqrt(np.where(self.moments.variance > 0, self.moments.variance, 1.0))
            if plain:
                self.origin = self.moments.mean if settings.fit_intercept else 0.0
                self.scale, self.spread = self.spread, 1.0
                source = source.reframed(None, backend.asarray(self.scale))
        anchor = (shift - self.origin) / self.scale
        self.objective = Objective(
            source,
            log_loss_for(backend, len(training.class_totals)),
            self.penalty(settings.C, settings.l1_ratio),
            settings.fit_intercept,
            backend.asarray(training.class_totals),
            centre,
            None if isinstance(anchor, float) or not anchor.any() else backend.asarray(anchor),
        )

    def _moments(
        self, source: Source, shift: HostArray | float, earlier: Moments | None
    ) -> Moments:
        """Return the moments of the unshifted columns, and keep those of the shifted ones."""
        mean, variance = map(to_numpy, mean_and_variance(source))
        if not np.isfinite(variance).all():
            check_finite(source)
        moments = Moments(source.layout.n_rows * self.training.weight_unit, mean + shift, variance)
        if earlier is not None:
            moments = earlier.merged(moments)
            mean = moments.mean - shift
        self.moments_in_frame = self.backend.asarray(mean), self.backend.asarray(moments.variance)
        return moments

    def _per_parameter(self, of_columns: HostArray | float, of_intercept: float) -> Array:
        values = np.full(self.n_columns + self.settings.fit_intercept, of_intercept)
        values[: self.n_columns] = of_columns
        return self.backend.asarray(values)

    def penalty(self, C: float, l1_ratio: float) -> Penalty:
        """Return the penalty in the solver's coordinates and units of weight."""
        settings = self.settings
        strength: HostArray | float = 1 / (C * self.training.weight_unit)
        any_free = all_free = inf == C
        if settings.penalty_factor is not None:
            strength = strength * settings.penalty_factor
            any_free, all_free = not np.all(strength), not np.any(strength)
        # A column so small that its penalty would overflow has a coefficient of zero either way.
        ridge = self._per_parameter(
            np.minimum((1 - l1_ratio) * strength * self.spread * self.spread, 1e200), 0.0
        )
        lasso = bounds = None
        if (l1_ratio > 0 and not all_free) or settings.bounds is not None:
            lasso = self._per_parameter(l1_ratio * strength * self.spread, 0.0)
        if settings.bounds is not None:
            lower, upper = (bound * self.scale for bound in settings.bounds)
            bounds = self._per_parameter(lower, -inf), self._per_parameter(upper, inf)
        all_ridged = l1_ratio < 1 and not any_free and isinstance(self.scale, float)
        return Penalty(self.backend, ridge, lasso, bounds, all_ridged, any_free)

    def parameters(self, model: Model) -> Array:
        """Return a model in the solver's coordinates."""
        coef, asarray = np.asarray(model.coef, float), self.backend.asarray
        intercept = model.intercept + (coef * self.origin).sum(axis=1)
        theta = self.objective.join(asarray(coef * self.scale), asarray(intercept[:, None]))
        return self.objective.penalty.clip(self.objective.identify(theta))

    def model(self, theta: Array, objective: Objective | None = None) -> Model:
        """Return parameters as a model in the user's units."""
        values = to_numpy((objective or self.objective).identify(theta))
        coef = values[:, : self.n_columns] / self.scale + 0.0  # no -0.0
        intercept = values[:, -1].copy() if self.settings.fit_intercept else np.zeros(len(coef))
        if not isinstance(self.origin, float):
            intercept -= coef @ self.origin
            intercept -= intercept.mean() if len(coef) > 1 else 0.0
        return Model(np.ascontiguousarray(coef), intercept)

    def for_exact_solver(self) -> "Problem":
        """Return the same problem for the default solver, to be solved well within the promise."""
        tol = min(self.settings.tol or PROMISED_GAP, PROMISED_GAP) / 100
        return Problem(
            self.training,
            replace(self.settings, solver="auto", tol=tol, max_iter=None, report=None),
        )

    def first_order_goal(self, steps: int) -> Goal:
        """Return the goal of a solver for which `tol` may also loosen the promise."""
        tol = self.settings.tol
        absolute = PROMISED_ABSOLUTE_GAP if tol is None and self.is_float64 else inf
        relative = PROMISED_GAP if tol is None else tol
        return Goal(
            relative, absolute, max_iter=self.settings.max_iter or steps, report=self.reporter()
        )

    def reporter(self) -> Callable[[float, float], None] | None:
        """Return what tells the settings' `report` about F and the gap, in its terms."""
        report, n_rows = self.settings.report, self.training.source.layout.n_rows
        if report is None:
            return None
        return lambda value, gap: report(value / n_rows, gap / max(value, 1e-300))

    def fit_of(self, result: Result, objective: Objective | None = None) -> Fit:
        """Describe a solver's result, with the passes made since the last such description."""
        source = self.training.source
        passes = (source.meter.entries - self.entries_read) / max(source.meter.per_pass, 1)
        self.entries_read = source.meter.entries
        separating = (
            None if result.separating is None else np.flatnonzero(to_numpy(result.separating))
        )
        curve = np.array(result.values) / source.layout.n_rows
        gap = result.gap / max(result.point.value, 1e-300)
        return Fit(
            self.model(result.point.theta, objective),
            result.stop,
            curve,
            passes,
            gap,
            self.moments,
            separating,
        )
