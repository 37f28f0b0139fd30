"""Finds a start for the exact solver by solving roughly on growing samples of the rows."""

import logging
from collections.abc import Callable
from dataclasses import replace

from logitfit.backends import Array, to_numpy
from logitfit.data.columns import magnitudes_and_support
from logitfit.data.sampling import boost_for, sample
from logitfit.hessian.options import HessianOption, first_option, full_option
from logitfit.hessian.policy import HessianPolicy, WarmStart
from logitfit.objective import Objective
from logitfit.penalties import Penalty
from logitfit.solvers.result import Result, StoppingCriteria, WorkingSet

_log = logging.getLogger(__name__)

# These only tune speed, since a sample gives no more than a start. They were chosen by trial.
_GROWTH, _LEAST_GROWTH = 8, 6  # in rows from one sample to the next: the usual, and the least
_FEWEST_ROWS, _ROWS_PER_COLUMN = 1000, 25  # in the smallest sample
_MANY_SCORES = 12  # beyond which the rows for each column grow in step with the scores
_RELATIVE_GAP, _MOST_STEPS = 0.02, 30  # of the fit on a sample
_EXTRA_DRAWS = 3  # times the rows that the whole fit's Hessian would draw, for a warm start's
_MOST_FRACTION = 0.3  # of a sample's rows; from here on, the Hessian takes them all
# A column that varies in fewer of a sample's rows than this is rare.
_RARE_COLUMN = 20
_SPARSE_SUPPORT = 0.05  # the prior is on the columns that vary in less than this share of the rows
_PRIOR_PRECISION = 4  # 1 / (1/2)^2: it expects such a column to change a margin by about 1/2
_LARGEST_PRIOR = 1e200  # a larger one is dropped, before products with it overflow


def _sample_sizes(objective: Objective) -> list[int]:
    """Return the sizes of the samples that should pay, the smallest first."""
    n_rows, (n_scores, width) = objective.source.layout.n_rows, objective.shape
    least = _ROWS_PER_COLUMN * width * max(_MANY_SCORES, n_scores) // _MANY_SCORES
    least = max(least, _FEWEST_ROWS)
    most = objective.source.most_sampled_rows()
    row_seconds, sizes = objective.pass_seconds() / n_rows, [n_rows]
    while least <= min(most, sizes[0] / _LEAST_GROWTH):
        # A pass that is hardly more than its fixed costs cannot be made cheaper.
        seconds = sizes[0] * row_seconds - 2 * objective.source.preview.pass_overhead()
        if objective.source.backend.costs.is_mostly_calls(seconds):
            break
        sizes.insert(0, min(most, max(least, sizes[0] // _GROWTH)))
    return sizes[:-1]


def _prior_for_rare_columns(smaller: Objective, boost: float) -> Penalty | None:
    """Return a stronger penalty if there are rare columns, which a few rows would overfit."""
    backend, xp = smaller.backend, smaller.backend.xp
    magnitudes, support = magnitudes_and_support(smaller.source, backend)
    if not backend.read(backend.total(support * smaller.source.layout.n_rows < _RARE_COLUMN))[0]:
        return None
    prior = xp.where(support < _SPARSE_SUPPORT, _PRIOR_PRECISION * boost * magnitudes**2, 0.0)
    prior = xp.where(prior < _LARGEST_PRIOR, prior, 0.0)
    prior = smaller.join(prior[None, :], backend.full((1, 1), 0))[0, :]
    return replace(smaller.penalty, ridge=smaller.penalty.ridge + prior)


def _warm_start_from(
    sample: Objective, result: Result, wanted: HessianOption, boost: float, any_rare: bool
) -> WarmStart | None:
    """Return the warm start for a fit on `boost` times the rows, whose Hessian is `wanted`."""
    if isinstance(result.warm_start, WorkingSet):
        return None
    guide = result.warm_start and replace(result.warm_start, only_a_guide=True)
    serves = wanted.is_full and not any_rare
    if guide and not serves:
        return guide
    fraction = _EXTRA_DRAWS * wanted.fraction * boost if guide else 1.0
    option = full_option(sample, fraction if fraction < _MOST_FRACTION else 1.0)
    policy = HessianPolicy(sample, result.point, guide, option)
    return replace(policy.warm_start(), only_a_guide=not serves)


def warm_up(
    objective: Objective,
    solve: Callable[[Objective, StoppingCriteria, Array | None, WarmStart | None], Result],
) -> tuple[Array | None, WarmStart | None]:
    """Return the last sample's optimum and its Hessian, or nothing if the data is too small."""
    theta, warm_start, any_rare = None, None, True
    sizes, n_rows = _sample_sizes(objective), objective.source.layout.n_rows
    for size in sizes:
        class_boost = boost_for(objective.source.backend, to_numpy(objective.class_totals))
        smaller = replace(objective, source=sample(objective.source, size, class_boost))
        boost = n_rows / size
        prior = _prior_for_rare_columns(smaller, boost) if any_rare else None
        any_rare, smaller.penalty = prior is not None, prior or objective.penalty
        # The sample's optimum is itself about this far from the true one, so more would be wasted.
        sampling_gap = 0.5 * objective.shape[0] * objective.shape[1] * boost
        criteria = StoppingCriteria(
            relative=_RELATIVE_GAP, absolute=0.5 * sampling_gap, max_iter=_MOST_STEPS, rough=True
        )
        _log.debug(
            "route: a warm-up on %d rows%s", size, ", with a prior on rare columns" * any_rare
        )
        result = solve(smaller, criteria, theta, warm_start)
        theta = result.point.theta
        warm_start = _warm_start_from(smaller, result, first_option(objective), boost, any_rare)
    return theta, warm_start
