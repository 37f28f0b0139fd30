"""Detects separation: a direction in which no row's loss rises, so that F has no minimum."""

from dataclasses import dataclass
from math import inf

from logitfit.backends import Array
from logitfit.data import Block, Pass, Results
from logitfit.data.columns import weights_row
from logitfit.losses import Loss
from logitfit.objective.chain_rule import Affine, Objective
from logitfit.objective.curvature import Largest

# A row may go the wrong way by this share of the terms that make up its margin. That is about
# a hundred of float32's roundings, and was chosen by trial.
_SLACK = 1e-5
# A column is responsible if it moves its rows by this share of the largest effect. By trial.
_LEAST_EFFECT = 1e-3
_TINY_FLOAT32 = 1e-30  # keeps a divisor from being zero, where TINY would itself round to zero


def _counted(block: Block) -> Array:
    return block.X.backend.xp.astype(weights_row(block) > 0, block.X.dtype)


class _Magnitudes(Pass):
    """Each column's sum of |x|, and its count of entries that are not zero."""

    def on_block(self, block: Block) -> Results:
        xp, counted = block.X.backend.xp, _counted(block)
        present = block.X.apply(lambda values: xp.astype(values != 0, block.X.dtype))
        return block.X.apply(xp.abs).transposed_times(counted), present.transposed_times(counted)


@dataclass(frozen=True, slots=True)
class _WorstAndBestLeads(Largest):
    """How far a direction moves any row the wrong way, and the right way, beside its terms."""

    loss: Loss
    direction: Affine
    sizes: Affine

    def on_block(self, block: Block) -> Results:
        xp = self.loss.backend.xp
        terms = self.sizes.scores(block.with_matrix(block.X.apply(xp.abs))) + _TINY_FLOAT32
        leads = self.loss.leads(self.direction.scores(block), block.labels)
        leads = leads * _counted(block) / terms
        return xp.astype(xp.max(-leads), xp.float64), xp.astype(xp.max(leads), xp.float64)


def _unhindered(objective: Objective, direction: Array) -> Array:
    """Return the part of a direction that meets neither a penalty nor a bound."""
    penalty, xp = objective.penalty, objective.backend.xp
    free = penalty.unpenalised()
    if penalty.bounds is not None:
        free = free & xp.where(direction > 0, penalty.bounds[1] == inf, penalty.bounds[0] == -inf)
    return xp.where(free, direction, 0.0)


def _influential(objective: Objective, direction: Array) -> Array:
    """Return a mask (1, width) of the columns that move the rows in which they are not zero."""
    backend, xp = objective.backend, objective.backend.xp
    sums, counts = objective.sum(_Magnitudes())
    typical = objective.join(sums / xp.maximum(counts, 1.0), backend.full((1, 1), 1))
    effects = xp.max(xp.abs(direction), axis=0, keepdims=True) * typical
    return effects > _LEAST_EFFECT * xp.max(effects)


def separating_columns(objective: Objective, direction: Array) -> Array | None:
    """Return a mask of the columns responsible, if a direction separates the rows."""
    backend, xp, loss = objective.backend, objective.backend.xp, objective.loss
    direction = _unhindered(objective, direction)
    influential = _influential(objective, direction)
    # What is left of the other columns' convergence is noise, which would tip the rows that tie.
    for candidate in (xp.where(influential, direction, 0.0), direction):
        sizes = objective.affine(xp.max(xp.abs(candidate), axis=0, keepdims=True))
        sizes.constant = abs(sizes.constant)
        job = _WorstAndBestLeads(loss, objective.affine(candidate), sizes)
        worst, best = backend.read(*objective.sum(job, loss.n_scores))
        if best > 0 and worst <= _SLACK * min(best, 1):
            return objective.coefficients(influential)[0, :]
    return None


@dataclass(frozen=True, slots=True)
class _SignedSums(Pass):
    """Each class's sums of the positive entries in each column, and of the negative ones."""

    n_classes: int

    def on_block(self, block: Block) -> Results:
        backend, xp = block.X.backend, block.X.backend.xp
        member = block.labels == backend.arange(self.n_classes, block.labels.dtype)[:, None]
        member = xp.astype(member, block.X.dtype) * _counted(block)
        above = block.X.apply(lambda values: xp.maximum(values, 0.0))
        below = block.X.apply(lambda values: xp.maximum(-values, 0.0))
        return above.transposed_times(member), below.transposed_times(member)


def lone_separators(objective: Objective) -> Array | None:
    """Return a mask of the columns that each set a class apart alone, if there are any.

    Such a column is never positive in the class and never negative outside it, or the reverse: a
    category in which one class does not occur.
    """
    xp, loss = objective.backend.xp, objective.loss
    above, below = objective.sum(_SignedSums(loss.n_classes), loss.n_classes)
    lowered = (above == 0) & (xp.sum(below, axis=0) == below)
    raised = (below == 0) & (xp.sum(above, axis=0) == above)
    if loss.n_scores == 1:
        lowered, raised = lowered[1:, :], raised[1:, :]
    direction = xp.astype(raised, xp.float64) - xp.astype(lowered, xp.float64)
    direction = _unhindered(objective, objective.join(direction, xp.zeros_like(direction[:, :1])))
    lone = xp.any(objective.coefficients(direction) != 0, axis=0)
    if objective.anchor is not None:
        lone = lone & (objective.anchor == 0)
    return lone if objective.backend.read(objective.backend.total(lone))[0] else None
