"""Turns a training set and settings into an objective, and its parameters back into a model."""

import logging
from dataclasses import replace
from math import fsum, inf

import numpy as np

from logitfit.backends import Array, to_numpy
from logitfit.data.training import TrainingSet
from logitfit.fitting import coordinates
from logitfit.fitting.placement import backend_for_parameters
from logitfit.fitting.settings import Fit, HostArray, Model, Moments, Settings
from logitfit.hessian.low_rank import is_concentrated
from logitfit.losses import log_loss_for
from logitfit.objective import Objective
from logitfit.penalties import Penalty
from logitfit.solvers.duality import Bound
from logitfit.solvers.result import PROMISED_ABSOLUTE_GAP, PROMISED_GAP, Result, Stop
from logitfit.solvers.stopping import bound_without_model

_log = logging.getLogger(__name__)

# Up to this many entries, a problem is one working block in float64, and is solved to rounding.
SMALL = 12_000
_FLOAT32_INPUTS = 4e-6  # the rounding of an offset below 100, which is held like X, as weights are
_LARGEST_RIDGE = 1e200
_FINEST_GAP = 1e-14  # the rounding of F, and of the coefficients on their way to the user's units


class Problem:
    """The objective, in the coordinates that a solver sees."""

    def __init__(
        self,
        training: TrainingSet,
        settings: Settings,
        earlier: Moments | None = None,
        *,
        largest_C: float = inf,
    ) -> None:
        """`earlier` describes rows seen before these, which also count for `standardize`.

        `largest_C` is that of the weakest penalty that will be asked for.
        """
        self.training, self.settings = training, settings
        source = training.source
        loss = log_loss_for(source.backend, len(training.class_totals))
        backend = backend_for_parameters(source, settings, loss.n_scores)
        self.backend, self.n_columns, self.entries_read = backend, source.layout.n_columns, 0.0
        # The promise depends on the precision given, even where more is used.
        self.is_float64 = source.is_float64
        self.is_small = source.layout.entries <= SMALL
        if self.is_small:
            source = source.in_float64()
        weight = source.layout.n_rows * training.weight_unit
        self.coordinates = coordinates.choose(source, backend, settings, weight, earlier, largest_C)
        self.objective = Objective(
            self.coordinates.source,
            loss,
            self.penalty(settings.C, settings.l1_ratio),
            settings.fit_intercept,
            backend.asarray(training.class_totals),
            self.coordinates.centre,
            self.coordinates.spread,
            self.coordinates.anchor(),
            settings.solver == "auto"
            and settings.l1_ratio == 0
            and is_concentrated(self.coordinates.source, backend, self.coordinates.centre),
        )
        _log.debug(
            "problem: %d x %d %s in float%d, %d scores; passes by %s, parameters with %s",
            source.layout.n_rows,
            self.n_columns,
            "sparse" if source.layout.is_sparse else "dense",
            64 if source.is_float64 else 32,
            loss.n_scores,
            type(source.backend).__name__,
            type(backend).__name__,
        )

    def _per_parameter(self, of_columns: HostArray | float, of_intercept: float) -> Array:
        values = np.full(self.n_columns + self.settings.fit_intercept, of_intercept)
        values[: self.n_columns] = of_columns
        return self.backend.asarray(values)

    def penalty(self, C: float, l1_ratio: float) -> Penalty:
        """Return the penalty in the solver's coordinates and units of weight."""
        settings, scale, factor = (
            self.settings,
            self.coordinates.scale,
            self.coordinates.penalty_scale,
        )
        strength: HostArray | float = 1 / (C * self.training.weight_unit)
        any_free = all_free = inf == C
        if settings.penalty_factor is not None:
            strength = strength * settings.penalty_factor
            any_free, all_free = not np.all(strength), not np.any(strength)
        # A column so small that its penalty would overflow has a coefficient of zero either way.
        ridge = self._per_parameter(
            np.minimum((1 - l1_ratio) * strength * factor * factor, _LARGEST_RIDGE), 0.0
        )
        lasso = bounds = None
        if (l1_ratio > 0 and not all_free) or settings.bounds is not None:
            lasso = self._per_parameter(l1_ratio * strength * factor, 0.0)
        if settings.bounds is not None:
            lower, upper = (bound * scale for bound in settings.bounds)
            bounds = self._per_parameter(lower, -inf), self._per_parameter(upper, inf)
        all_ridged = l1_ratio < 1 and not any_free and isinstance(scale, float)
        return Penalty(self.backend, ridge, lasso, bounds, all_ridged, any_free)

    def parameters(self, model: Model) -> Array:
        """Return a model in the solver's coordinates."""
        coef, asarray = np.asarray(model.coef, float), self.backend.asarray
        intercept = model.intercept + (coef * self.coordinates.origin).sum(axis=1)
        theta = self.objective.join(
            asarray(coef * self.coordinates.scale), asarray(intercept[:, None])
        )
        return self.objective.penalty.clip(self.objective.identify(theta))

    def model(self, theta: Array, objective: Objective | None = None) -> Model:
        """Return parameters as a model in the user's units."""
        values = to_numpy((objective or self.objective).identify(theta))
        coef = values[:, : self.n_columns] / self.coordinates.scale + 0.0  # no -0.0
        intercept = values[:, -1].copy() if self.settings.fit_intercept else np.zeros(len(coef))
        if not isinstance(self.coordinates.origin, float):
            # Huge terms may cancel, and a plain sum would round at each of them.
            terms = np.column_stack([intercept, -coef * self.coordinates.origin])
            intercept = np.array([fsum(row) for row in terms.tolist()])
            intercept -= intercept.mean() if len(coef) > 1 else 0.0
        return Model(np.ascontiguousarray(coef), intercept)

    def with_bound(self, result: Result, objective: Objective | None = None) -> Result:
        """Try to bound the gap of a result that was cut short."""
        cut_short = (
            result.stop in {Stop.MAX_ITER, Stop.STALLED} and not self.settings.only_counts_steps
        )
        if result.bound.gap < inf or not cut_short:
            return result
        gap = bound_without_model(objective or self.objective, result.point)
        return replace(result, bound=Bound(gap))

    def _gap_of_model(self, model: Model, result: Result) -> float:
        """Extend a bound to the model in the user's units, with their own weights and offsets."""
        gap, value = result.bound.gap, result.point.value
        error = 0.0 if self.is_float64 else _FLOAT32_INPUTS
        if not isinstance(self.coordinates.origin, float):  # the intercept absorbs large shifts
            terms = np.abs(model.coef) @ np.abs(self.coordinates.origin)
            error += 2 * np.finfo(float).eps * float(terms.max())
        # For an error in each margin: the total curvature is at most F, and the square of the slope
        # at most twice that times the gap.
        moved = error * value**0.5
        return gap + moved * (moved + (2 * min(gap, value)) ** 0.5)

    def fit_of(self, result: Result, objective: Objective | None = None) -> Fit:
        """Describe a solver's result, with the passes made since the last such description."""
        source = self.training.source
        passes = (source.meter.entries - self.entries_read) / max(source.meter.per_pass, 1)
        self.entries_read = source.meter.entries
        separating = (
            None if result.separating is None else np.flatnonzero(to_numpy(result.separating))
        )
        curve = np.array(result.values) / source.layout.n_rows
        model = self.model(result.point.theta, objective)
        gap, value = self._gap_of_model(model, result), result.point.value
        allowed = max(PROMISED_GAP, self.settings.tol or 0) * value
        if self.is_float64 and self.settings.solver == "auto":
            allowed = min(allowed, PROMISED_ABSOLUTE_GAP)
        unproven = (
            result.stop is Stop.CONVERGED and allowed < gap < inf and result.bound.gap <= allowed
        )
        gap = gap / value if value > 0 else inf
        return Fit(
            model,
            Stop.STALLED if unproven else result.stop,
            curve,
            passes,
            max(gap, _FINEST_GAP) if gap < 1 and separating is None else inf,
            self.coordinates.moments,
            separating,
        )
