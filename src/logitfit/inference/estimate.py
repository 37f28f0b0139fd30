"""Computes a Summary from the exact Hessian, and refuses where its numbers would mislead."""

from dataclasses import replace
from math import inf
from numbers import Real
from typing import Any

import numpy as np
from scipy.special import chdtrc, ndtr, ndtri

from logitfit.backends import Array, is_device_array, to_numpy
from logitfit.estimators import inputs, messages, partitions
from logitfit.estimators.base import LinearClassifier
from logitfit.estimators.firth import FirthLogisticRegression
from logitfit.estimators.parameters import settings_from
from logitfit.fitting import Settings, exact, firth
from logitfit.fitting.problem import Problem
from logitfit.fitting.settings import HostArray
from logitfit.hessian import information
from logitfit.hessian.full import FullHessian
from logitfit.inference.summary import Summary
from logitfit.objective import Point
from logitfit.solvers.result import StoppingCriteria, first_point

_COVARIANCES = ("nonrobust", "HC0", "HC1", "cluster")
# The model must be within this many standard errors of the data's optimum. No z statistic
# then differs by much more than this from the optimum's.
_MOST_DISTANCE = 0.02


def summarize(  # noqa: PLR0913
    model: LinearClassifier,
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    offset: Any = None,
    cov: str = "nonrobust",
    groups: Any = None,
    level: float = 0.95,
) -> Summary:
    """Return standard errors, tests and intervals for an unpenalised model, or for Firth's.

    Parameters
    ----------
    model
        A fitted `LogisticRegression(penalty=None)` or `FirthLogisticRegression`.
    X, y, sample_weight, offset
        What it was fitted on. After `fit_batches`, give the batches as X, and no y. A weight counts
        as that many copies of its row.
    cov : {"nonrobust", "HC0", "HC1", "cluster"}
        The inverse information, or a sandwich. "HC1" is "HC0" times n / (n - parameters), and
        "cluster" has Stata's factor G / (G - 1).
    groups : array of shape (rows,)
        Each row's cluster.
    level : float
        The intervals' coverage.
    """
    settings = _check_request(model, cov, groups, level)
    reader = model._draft()
    if y is None and (hasattr(X, "shape") or sample_weight is not None or offset is not None):
        raise ValueError(
            "summarize needs y, unless X is a stream of batches, which hold their own weights."
        )
    opened = (
        reader._training_on_batches(X, reset=False)
        if y is None
        else reader._training(X, y, sample_weight, offset, reset=False)
    )
    with opened as given:
        data = given.weighted(None)
        if data.classes.tolist() != model.classes_.tolist():
            raise ValueError(
                f"The model has classes {model.classes_.tolist()}, but y has "
                f"{data.classes.tolist()}."
            )
        analysis = _Analysis(model, Problem(data.training, settings))
        is_firth = isinstance(model, FirthLogisticRegression)
        return analysis.firth(level) if is_firth else analysis.wald(cov, groups, level)


def _check_request(model: Any, cov: str, groups: Any, level: float) -> Settings:
    """Refuse what needs no look at the data. Return the settings of the plain likelihood."""
    if not isinstance(model, LinearClassifier):
        raise TypeError(
            f"summarize needs one of logitfit's estimators. Got {type(model).__name__}."
        )
    coef = model._model().coef
    if cov not in _COVARIANCES:
        raise ValueError(f"cov must be one of {_COVARIANCES}. Got {cov!r}.")
    if (cov == "cluster") != (groups is not None):
        raise ValueError("cov='cluster' and groups go together: give both or neither.")
    if not (isinstance(level, Real) and 0 < level < 1):
        raise ValueError(f"level must be between 0 and 1, such as 0.95. Got {level!r}.")
    parameters = vars(model) | {
        "C": getattr(model, "C_", getattr(model, "C", inf)),
        "solver": "auto",
    }
    settings = settings_from(parameters, coef.shape[1])
    if inf > settings.C and (settings.penalty_factor is None or settings.penalty_factor.any()):
        raise ValueError(
            "The model is penalised, so its coefficients are biased and standard errors would "
            "mislead. Refit with penalty=None, or use FirthLogisticRegression."
        )
    if parameters.get("class_weight") is not None:
        raise ValueError(
            "With class_weight the fit is not the likelihood's maximum, so standard errors would "
            "mislead. Refit without it."
        )
    if isinstance(model, FirthLogisticRegression) and cov != "nonrobust":
        raise ValueError(
            "Firth's intervals and tests come from the likelihood, so cov must be 'nonrobust'."
        )
    if (
        settings.bounds
        and (
            held := ((coef <= settings.bounds[0]) | (coef >= settings.bounds[1])).any(axis=0)
        ).any()
    ):
        where = messages.name_columns(np.flatnonzero(held), model._names)
        raise ValueError(
            f"A bound holds the coefficient of {where}, so it has no standard error. Refit "
            "without bounds, or without it."
        )
    return Settings(C=inf, fit_intercept=settings.fit_intercept)


class _Analysis:
    """A model's parameters on a data set. Contrasts are against the first of K > 2 classes."""

    def __init__(self, model: LinearClassifier, problem: Problem) -> None:
        self.model, self.problem, self.backend = model, problem, problem.backend
        self.unit = problem.training.weight_unit
        self.objective = firth.jeffreys_of(problem).objective  # the likelihood, in float64
        self.theta = problem.parameters(model._model())
        n_scores, width = self.objective.shape
        self.contrasts = slice(width if n_scores > 1 else 0, None)
        self.n_obs = self.objective.source.layout.n_rows * self.unit

    def _refuse_unconverged(self) -> None:
        if self.model.converged_:
            return
        columns = None
        if not isinstance(self.model, FirthLogisticRegression):
            columns = exact.solve(self.objective, StoppingCriteria(), self.theta).separating
        if columns is not None:
            raise ValueError(
                messages.separation(np.flatnonzero(to_numpy(columns)), self.model._names)
            )
        raise ValueError(
            "The fit did not converge, so its standard errors would mislead. Refit with "
            "solver='auto' and the default max_iter."
        )

    def _inverse(self, hessian: FullHessian, point: Point) -> Array:
        """Return the inverse information in centred coordinates, if the model is at the optimum."""
        part, xp = self.contrasts, self.backend.xp
        inverse = information.inverse_of(self.objective, hessian.of_data[part, part])
        gradient = xp.reshape(hessian.centred(point.gradient), (-1,))[part]
        distance = (self.unit * self.backend.read(gradient @ inverse @ gradient)[0]) ** 0.5
        if not distance <= _MOST_DISTANCE:
            raise ValueError(
                f"The model is not at the optimum of this data: it is {distance:.2g} standard "
                "errors away. Pass the X, y, sample_weight and offset that it was fitted on, or "
                "refit it with solver='auto'."
            )
        return inverse / self.unit

    def _to_terms(self, centre: Array | float) -> HostArray:
        """Return the map from one class's centred parameters to the user's, intercept first."""
        problem, n_columns = self.problem, self.problem.n_columns
        slopes = np.eye(n_columns, self.objective.shape[1]) / np.reshape(
            problem.coordinates.scale, (-1, 1)
        )
        if not self.objective.intercept:
            return slopes
        origin = problem.coordinates.origin / problem.coordinates.scale + (
            centre if isinstance(centre, float) else to_numpy(centre)
        )
        return np.vstack([np.append(-origin * np.ones(n_columns), 1.0), slopes])

    def _summary(
        self, hessian: FullHessian, centred_cov: Array, loss: float, method: str, level: float
    ) -> Summary:
        model, intercept = self.model, self.objective.intercept
        slopes = model._model().coef
        coef = np.column_stack([model.intercept_, slopes]) if intercept else slopes.copy()
        coef = coef[0] if len(coef) == 1 else coef[1:] - coef[0]
        to_terms = np.kron(np.eye(len(model.classes_) - 1), self._to_terms(hessian.centre))
        cov = to_terms @ to_numpy(centred_cov) @ to_terms.T
        errors = np.sqrt(np.diag(cov)).reshape(coef.shape)
        names = (
            [f"x{j}" for j in range(model.n_features_in_)]
            if model._names is None
            else model._names.tolist()
        )
        return Summary(
            terms=["intercept"] * intercept + names,
            classes=model.classes_,
            has_intercept=intercept,
            coef=coef,
            cov=(cov + cov.T) / 2,
            p_value=2 * ndtr(-np.abs(coef / errors)),
            conf_int=coef[..., None]
            + errors[..., None] * ndtri([(1 - level) / 2, (1 + level) / 2]),
            level=level,
            method=method,
            n_obs=self.n_obs,
            log_likelihood=-self.unit * loss,
            null_log_likelihood=-self.unit * exact.least_without_features(self.objective),
        )

    def wald(self, cov: str, groups: Any, level: float) -> Summary:
        """Summarise a maximum-likelihood fit."""
        hessian = information.exact_hessian(self.objective, self.theta)
        point = first_point(self.objective, self.theta)
        self._refuse_unconverged()
        inverse, part = self._inverse(hessian, point), self.contrasts
        if cov == "nonrobust":
            return self._summary(hessian, inverse, point.value, "model-based errors", level)
        if cov == "cluster":
            products, count = information.cluster_products(hessian, *self._numbered(groups))
            size, lost, method = count, 1, f"errors clustered in {count:,} groups"
            products = self.unit * products
        else:
            products, method = information.score_products(hessian), f"{cov} errors"
            size, lost = self.n_obs, inverse.shape[0] * (cov == "HC1")  # type: ignore[assignment]
        if size <= lost:
            raise ValueError(
                f"cov={cov!r} needs more than {lost} {'group' if cov == 'cluster' else 'rows'}."
            )
        sandwich = inverse @ products[part, part] @ inverse * (self.unit * size / (size - lost))
        return self._summary(hessian, sandwich, point.value, method, level)

    def _numbered(self, groups: Any) -> tuple[Array, int]:
        groups = partitions.computed(groups)
        groups = to_numpy(groups) if is_device_array(groups) else np.asarray(groups)
        if groups.ndim != 1 and groups.shape[1:] != (1,):
            raise ValueError(f"groups must have one entry for each row. Got shape {groups.shape}.")
        inputs.check_length("groups", len(groups), self.objective.source.layout.n_rows)
        try:
            names, codes = np.unique(groups.ravel(), return_inverse=True)
            missing = any(name is None or name != name for name in names.tolist())  # noqa: PLR0124
        except TypeError:
            missing = True
        if missing:
            raise ValueError("groups has a missing value, or mixes text with numbers.")
        return codes, len(names)

    def firth(self, level: float) -> Summary:
        """Summarise Firth's fit, with profile intervals and likelihood-ratio tests."""
        self._refuse_unconverged()
        jeffreys = firth.jeffreys_of(self.problem)
        first_point(self.objective, self.theta)
        best = jeffreys.evaluate(self.theta)
        if best is None:
            raise OverflowError
        method = "Firth's fit, with profile likelihood"
        summary = self._summary(
            best.hessian, self._inverse(best.hessian, best), best.loss, method, level
        )
        z, limits, statistics = float(ndtri((1 + level) / 2)), [], []
        for term, held in zip(summary.terms, self._to_terms(0.0), strict=True):
            profile = firth.Profile(jeffreys, best, self.backend.asarray(held[None, :]))
            try:
                limits.append([profile.limit(-z), profile.limit(z)])
                statistics.append(profile.statistic())
            except firth.ProfileError:
                raise ValueError(
                    f"The profile likelihood of {term!r} could not be followed. Centre the "
                    "columns, or drop those that are almost collinear."
                ) from None
        return replace(summary, conf_int=np.array(limits), p_value=chdtrc(1, statistics))
