"""Finds a start for the exact solver by solving roughly on growing samples of the rows."""

from collections.abc import Callable
from dataclasses import replace

from logitfit.backends import Array, to_numpy
from logitfit.data.columns import magnitudes_and_support
from logitfit.data.sampling import boost_for, sample
from logitfit.objective import Objective
from logitfit.penalty import Penalty
from logitfit.solvers.ladder import first_rung
from logitfit.solvers.result import Goal, Heirloom, Result
from logitfit.solvers.schedule import bequeath

_GROWTH = 8
_ROWS_PER_COLUMN = 25
# A column that varies in fewer of a sample's rows than this is rare.
_RARE_COLUMN = 20


def _sample_sizes(objective: Objective) -> list[int]:
    """Return the sizes of the samples that should pay, the smallest first."""
    n_rows, (n_scores, width) = objective.source.layout.n_rows, objective.shape
    least = max(_ROWS_PER_COLUMN * width * max(4, n_scores) // 4, 1000)
    most = objective.source.most_sampled_rows()
    # A pass that is hardly more than its fixed costs cannot be made cheaper.
    fixed = 100 * objective.backend.costs.call + 2 * objective.source.preview.pass_overhead()
    row_seconds, sizes = objective.pass_seconds() / n_rows, [n_rows]
    while sizes[0] * row_seconds > fixed and least <= min(most, sizes[0] / 6):
        sizes.insert(0, min(most, max(least, sizes[0] // _GROWTH)))
    return sizes[:-1]


def _prior_for_rare_columns(smaller: Objective, boost: float) -> Penalty | None:
    """Return a stronger penalty if there are rare columns, which a few rows would pull anywhere."""
    backend, xp = smaller.backend, smaller.backend.xp
    magnitudes, support = magnitudes_and_support(smaller.source)
    if not backend.read(backend.total(support * smaller.source.layout.n_rows < _RARE_COLUMN))[0]:
        return None
    # This expects a sparse column to change a margin by about 1/2.
    prior = xp.where(support < 0.05, 4 * boost * magnitudes**2, 0.0)
    prior = smaller.join(xp.where(prior < 1e200, prior, 0.0)[None, :], backend.full((1, 1), 0))[
        0, :
    ]
    return replace(smaller.penalty, ridge=smaller.penalty.ridge + prior)


def warm_up(
    objective: Objective, solve: Callable[[Objective, Goal, Array | None, Heirloom | None], Result]
) -> tuple[Array | None, Heirloom | None]:
    """Return the last sample's optimum and its Hessian, or nothing if the data is too small."""
    theta, heirloom, any_rare = None, None, True
    sizes, n_rows = _sample_sizes(objective), objective.source.layout.n_rows
    for size in sizes:
        class_boost = boost_for(objective.backend, to_numpy(objective.class_totals))
        smaller = replace(objective, source=sample(objective.source, size, class_boost))
        boost = n_rows / size
        prior = _prior_for_rare_columns(smaller, boost) if any_rare else None
        any_rare, smaller.penalty = prior is not None, prior or objective.penalty
        # The sample's optimum is itself about this far from the true one, so more would be wasted.
        sampling_gap = 0.5 * objective.shape[0] * objective.shape[1] * boost
        goal = Goal(relative=0.02, absolute=0.5 * sampling_gap, max_iter=30, rough=True)
        result = solve(smaller, goal, theta, heirloom)
        theta, guide = result.point.theta, result.heirloom
        heirloom = (
            bequeath(
                smaller,
                result.point,
                replace(guide, only_a_guide=True) if isinstance(guide, Heirloom) else None,
                None if any_rare else first_rung(objective),
                boost,
            )
            if guide is None or isinstance(guide, Heirloom)
            else None
        )
    return theta, heirloom
