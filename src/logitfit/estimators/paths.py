"""The regularisation path."""

from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from logitfit import path
from logitfit.estimators import messages, parameters
from logitfit.estimators.logistic import LogisticRegression
from logitfit.estimators.progress import Progress
from logitfit.fitting import Stop
from logitfit.fitting.problem import Problem
from logitfit.fitting.settings import HostArray

_OPTIONS = {
    "fit_intercept", "class_weight", "standardize", "penalty_factor", "bounds", "tol", "max_iter",
    "backend", "device", "n_jobs", "verbose",
}  # fmt: skip
# The last C over the first, as in glmnet. Wide data is soon fitted perfectly.
_WIDE_SPAN, _TALL_SPAN = 100, 10_000


@dataclass(frozen=True)
class RegularizationPath:
    """The optimum at each C.

    `coefs[i]` and `intercepts[i]` have the shapes of an estimator's `coef_` and `intercept_`, and
    `gaps[i]` is its `gap_`.
    Where several points share passes, `n_passes` counts them for the first.
    """

    Cs: HostArray
    coefs: HostArray
    intercepts: HostArray
    converged: HostArray
    n_passes: HostArray
    classes: HostArray
    feature_names: HostArray | None
    gaps: HostArray


def check_grid(Cs: Any) -> HostArray | int:
    """Return a number of values of C, or the values."""
    if isinstance(Cs, Integral) and int(Cs) >= 1:
        return int(Cs)
    grid = np.array(Cs)
    if grid.dtype.kind not in "iuf" or grid.ndim != 1 or not grid.size or not (grid > 0).all():
        raise ValueError(
            f"Cs must be a count of at least 1, or a list of positive numbers. Got {Cs!r}."
        )
    return grid.astype(float)


def regularization_path(  # noqa: PLR0913
    X: Any,
    y: Any,
    sample_weight: Any = None,
    *,
    Cs: Any = 100,
    l1_ratio: float = 1.0,
    span: float | None = None,
    offset: Any = None,
    **options: Any,
) -> RegularizationPath:
    """Fit many values of C, each from the last, to the accuracy of a single fit.

    Parameters
    ----------
    X, y, sample_weight, offset
        As for `LogisticRegression.fit`.
    Cs : int or list of float
        The values of C, or how many to choose. The chosen ones rise geometrically from the largest
        C that zeroes every penalised coefficient; for a pure ridge, from 1e-4 to 1e4.
    l1_ratio : float
        1 is the lasso, and 0 the ridge.
    span : float, optional
        The last chosen C over the first: by default 100 with more columns than rows, else 10,000.
    **options
        `fit_intercept`, `class_weight`, `standardize`, `penalty_factor`, `bounds`, `tol`,
        `max_iter`, `backend`, `device`, `n_jobs` and `verbose`, as for `LogisticRegression`.
    """
    if unknown := options.keys() - _OPTIONS:
        raise TypeError(
            f"regularization_path() got an unexpected keyword argument {min(unknown)!r}"
        )
    if span is not None and not 1 <= span < np.inf:
        raise ValueError(f"span must be a number of at least 1. Got {span!r}.")
    grid, model = check_grid(Cs), LogisticRegression(l1_ratio=l1_ratio, **options)._draft()
    count = grid if isinstance(grid, int) else len(grid)
    with (
        Progress(model.verbose, "path", count) as progress,
        model._training(X, y, sample_weight, offset) as given,
    ):
        data, n_features = given.compressed().weighted(model.class_weight), model.n_features_in_
        settings = replace(
            parameters.settings_from(vars(model), n_features), report=progress.report
        )
        largest_C = np.inf if isinstance(grid, int) else float(grid.max())
        problem, start = Problem(data.training, settings, largest_C=largest_C), None
        if isinstance(grid, int):
            wide = n_features > data.training.source.layout.n_rows
            span = span or (_WIDE_SPAN if wide else _TALL_SPAN)
            grid, start = path.automatic_grid(problem, settings.l1_ratio, count, span)
        n_scores = problem.objective.shape[0]
        arrays = np.zeros((count, n_scores, n_features)), np.zeros((count, n_scores))
        result = RegularizationPath(
            grid,
            *arrays,
            np.zeros(count, bool),
            np.zeros(count),
            data.classes,
            model._names,
            np.zeros(count),
        )
        for place, fit in path.trace(problem, grid, settings.l1_ratio, start):
            messages.warn_unless_optimal(fit, settings, model._names, f"At C={grid[place]:g}: ")
            result.coefs[place], result.intercepts[place] = fit.model.coef, fit.model.intercept
            result.converged[place] = fit.stop is Stop.CONVERGED
            result.n_passes[place], result.gaps[place] = fit.n_passes, fit.relative_gap
            progress.note(advance=True)
    return result
