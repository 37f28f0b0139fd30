"""Finds a start for the exact solver by solving roughly on a sample of the rows."""

from collections.abc import Callable
from dataclasses import replace

from logitfit.backends import Array, to_numpy
from logitfit.data.columns import magnitudes_and_support
from logitfit.data.sampling import sample
from logitfit.data.source import COPY_SHARE
from logitfit.objective import Objective
from logitfit.solvers.ladder import first_rung
from logitfit.solvers.result import Goal, Heirloom, Result
from logitfit.solvers.schedule import bequeath

import os
_ROWS_PER_COLUMN = float(os.environ.get("RPC", 30))
# A column that varies in fewer of a sample's rows than this is rare.
_RARE_COLUMN = 20


def _sample_size(objective: Objective) -> int:
    """Return how many rows to draw, or 0 if a sample would not pay."""
    n_rows, (n_scores, width) = objective.source.layout.n_rows, objective.shape
    if objective.pass_seconds() < 500 * objective.backend.costs.call:
        return 0
    least = int(max(_ROWS_PER_COLUMN * width * max(1, n_scores / 4), 1000))
    size = max(least, int(0.95 * COPY_SHARE * n_rows))
    size = min(size, objective.source.preview.layout.n_rows)
    return size if least <= size <= n_rows / 6 else 0


def warm_up(
    objective: Objective, solve: Callable[[Objective, Goal], Result]
) -> tuple[Array, Heirloom | None] | None:
    """Return a sample's optimum and its Hessian, or None if the data is too small."""
    size = _sample_size(objective)
    if not size:
        return None
    backend, xp, totals = objective.backend, objective.backend.xp, to_numpy(objective.class_totals)
    rare_class = totals.min() < 0.1 * totals.mean()
    rows = sample(objective.source, size, 1.0 / objective.class_totals if rare_class else None)
    smaller, boost = replace(objective, source=rows), objective.source.layout.n_rows / size
    magnitudes, support = magnitudes_and_support(rows)
    rare = support * size < _RARE_COLUMN
    any_rare = bool(backend.read(backend.total(rare))[0])
    if any_rare:
        # A few rows would pull a rare column's coefficient anywhere. Expect an effect of about 1/2.
        ridge = objective.penalty.ridge
        prior = xp.where(magnitudes > 0, 4 * boost * magnitudes**2, 0.0)
        prior = objective.join(xp.where(support < 0.05, prior, 0.0)[None, :], backend.full((1, 1), 0))[0, :]
        smaller.penalty = replace(objective.penalty, ridge=ridge + prior)
    # The sample's optimum is itself about this far from the true one, so more would be wasted.
    sampling_gap = 0.5 * objective.shape[0] * objective.shape[1] * boost
    result = solve(smaller, Goal(relative=0.01, absolute=0.2 * sampling_gap, max_iter=30, rough=True))
    if any_rare or not objective.penalty.smooth:
        guide = result.heirloom and replace(result.heirloom, only_a_guide=True)
        return result.point.theta, guide
    return result.point.theta, bequeath(smaller, result, first_rung(objective), boost)
