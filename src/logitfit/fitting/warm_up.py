"""Finds a start for the exact solver by solving roughly on growing samples of the rows."""

from collections.abc import Callable
from dataclasses import replace

from logitfit.backends import Array, to_numpy
from logitfit.data.columns import magnitudes_and_support
from logitfit.data.sampling import boost_for, sample
from logitfit.objective import Objective
from logitfit.objective.joint import Joint
from logitfit.penalty import Penalty
from logitfit.solvers.keeper import EXACT_DOUBT, Keeper
from logitfit.solvers.ladder import Rung, first_rung, joint_rung
from logitfit.solvers.result import Goal, Heirloom, Result, WorkingSet

_GROWTH = 8
_ROWS_PER_COLUMN = 25
# A column that varies in fewer of a sample's rows than this is rare.
_RARE_COLUMN = 20


def _sample_sizes(objective: Objective) -> list[int]:
    """Return the sizes of the samples that should pay, the smallest first."""
    n_rows, (n_scores, width) = objective.source.layout.n_rows, objective.shape
    least = max(_ROWS_PER_COLUMN * width * max(12, n_scores) // 12, 1000)
    most = objective.source.most_sampled_rows()
    row_seconds, sizes = objective.pass_seconds() / n_rows, [n_rows]
    while least <= min(most, sizes[0] / 6):
        # A pass that is hardly more than its fixed costs cannot be made cheaper.
        seconds = sizes[0] * row_seconds - 2 * objective.source.preview.pass_overhead()
        if objective.source.backend.costs.is_mostly_calls(seconds):
            break
        sizes.insert(0, min(most, max(least, sizes[0] // _GROWTH)))
    return sizes[:-1]


def _prior_for_rare_columns(smaller: Objective, boost: float) -> Penalty | None:
    """Return a stronger penalty if there are rare columns, which a few rows would pull anywhere."""
    backend, xp = smaller.backend, smaller.backend.xp
    magnitudes, support = magnitudes_and_support(smaller.source, backend)
    if not backend.read(backend.total(support * smaller.source.layout.n_rows < _RARE_COLUMN))[0]:
        return None
    # This expects a sparse column to change a margin by about 1/2.
    prior = xp.where(support < 0.05, 4 * boost * magnitudes**2, 0.0)
    prior = smaller.join(xp.where(prior < 1e200, prior, 0.0)[None, :], backend.full((1, 1), 0))[
        0, :
    ]
    return replace(smaller.penalty, ridge=smaller.penalty.ridge + prior)


def _bequeath(
    sample: Objective, result: Result, wanted: Rung, boost: float, any_rare: bool
) -> Heirloom | None:
    """Return what a fit on `boost` times as many rows should start with, if it wants this rung."""
    if isinstance(result.heirloom, WorkingSet):
        return None
    guide = result.heirloom and replace(result.heirloom, only_a_guide=True)
    serves = wanted.kind is Joint and not any_rare
    if guide and not serves:
        return guide
    fraction = 3 * wanted.fraction * boost if guide else 1.0
    keeper = Keeper(
        sample, result.point, guide, joint_rung(sample, fraction if fraction < 0.3 else 1.0)
    )
    # The sample's rows are among all rows, so its Hessian overstates by at most their weight.
    return Heirloom(keeper.hessian, boost * keeper.doubt / EXACT_DOUBT, only_a_guide=not serves)


def warm_up(
    objective: Objective, solve: Callable[[Objective, Goal, Array | None, Heirloom | None], Result]
) -> tuple[Array | None, Heirloom | None]:
    """Return the last sample's optimum and its Hessian, or nothing if the data is too small."""
    theta, heirloom, any_rare = None, None, True
    sizes, n_rows = _sample_sizes(objective), objective.source.layout.n_rows
    for size in sizes:
        class_boost = boost_for(objective.source.backend, to_numpy(objective.class_totals))
        smaller = replace(objective, source=sample(objective.source, size, class_boost))
        boost = n_rows / size
        prior = _prior_for_rare_columns(smaller, boost) if any_rare else None
        any_rare, smaller.penalty = prior is not None, prior or objective.penalty
        # The sample's optimum is itself about this far from the true one, so more would be wasted.
        sampling_gap = 0.5 * objective.shape[0] * objective.shape[1] * boost
        goal = Goal(relative=0.02, absolute=0.5 * sampling_gap, max_iter=30, rough=True)
        result = solve(smaller, goal, theta, heirloom)
        theta = result.point.theta
        heirloom = _bequeath(smaller, result, first_rung(objective), boost, any_rare)
    return theta, heirloom
