"""Tells, as the exact solver runs, whether an unpenalised direction goes on for ever."""

import logging
from math import inf

from logitfit.backends import Array
from logitfit.hessian.base import Hessian, Precision, Request
from logitfit.hessian.full import FullHessian
from logitfit.objective import Objective, Point
from logitfit.objective.separation import lone_separators, separating_columns
from logitfit.solvers.line_search import Step

_log = logging.getLogger(__name__)

# These were chosen by trial. They only pick the directions that `separating_columns` tests.
_VANISHED = 1e-9  # of a direction's curvature at zero
_COLLINEAR = 1e-12  # an eigenvalue, at a unit diagonal, that is taken for rounding
_NEGLIGIBLE = 1e-9  # of the smallest column scale: a direction this short is none
_NEARLY_SINGULAR = 1e-10  # a scaled Hessian's eigenvalue that suggests a vanished curvature
_LOSS_PER_ROW = 1e-7  # below which the parameters are first looked at
_FURTHER_FALL = 1e-3  # the factor by which F must then fall before each further look


def _flattened_parts(
    objective: Objective, theta: Array, near: FullHessian, guesses: list[Array]
) -> list[Array]:
    """Return the part of each guess in the directions whose curvature has vanished since the start.

    Only rows that are predicted perfectly depend on those. Directions that never had any curvature,
    from collinear columns, are left out.
    """
    backend, xp, shape = objective.backend, objective.backend.xp, theta.shape
    now, start = (
        FullHessian(Request(objective, at, 1.0, Precision.FLOAT64, near))
        for at in (theta, 0 * theta)
    )
    diagonal = xp.linalg.diagonal(start.of_data)
    free = xp.tile(objective.penalty.unpenalised(), (shape[0],)) & (diagonal > 0)
    scale = xp.where(free, diagonal**-0.5, 0.0)
    spectrum, basis = xp.linalg.eigh(start.of_data * scale * scale[:, None])
    whitening = xp.where(spectrum > _COLLINEAR, basis / xp.sqrt(xp.abs(spectrum)), 0.0)
    whitening = whitening * scale[:, None]
    ratios, basis = xp.linalg.eigh(whitening.T @ now.of_data @ whitening)
    flat = xp.where(ratios < _VANISHED, whitening @ basis, 0.0)
    if (
        not backend.read(xp.max(xp.abs(flat)))[0]
        > _NEGLIGIBLE * backend.read(xp.min(xp.where(free, scale, inf)))[0]
    ):
        return []
    centred = (
        xp.reshape(now.centred_step(xp.asarray(guess, copy=True)), (-1,)) for guess in guesses
    )
    return [
        objective.identify(now.uncentred(xp.reshape(flat @ (guess @ start.of_data @ flat), shape)))
        for guess in centred
    ]


class SeparationWatch:
    """`columns` becomes a mask of the columns responsible once separation is found."""

    def __init__(self, objective: Objective) -> None:
        self.active = objective.penalty.any_free
        self.columns: Array | None = None
        self.threshold = _LOSS_PER_ROW * objective.source.layout.n_rows
        self.creeping: Array | None = None  # the last step that crept

    def at_point(self, objective: Objective, point: Point, *, stalled: bool = False) -> None:
        """If next to no loss is left, the parameters themselves may separate every row."""
        if self.active and self.columns is None and (stalled or point.value < self.threshold):
            _log.debug("separation: looking at the parameters")
            self.threshold = _FURTHER_FALL * point.value
            self.columns = separating_columns(objective, point.theta)
            if self.columns is not None or stalled:
                self.look_at_each_column(objective)

    def at_creeping_step(self, objective: Objective, step: Step) -> None:
        """Look at a Newton step that gains next to nothing, yet moves some margins far."""
        if self.active:
            _log.debug("separation: looking at a Newton step")
            self.columns = separating_columns(objective, step.direction)
            if self.columns is not None or self.creeping is None:
                self.look_at_each_column(objective)
            self.creeping = step.direction

    def look_at_each_column(self, objective: Objective) -> None:
        """Add the columns that separate on their own."""
        if self.active and (lone := lone_separators(objective)) is not None:
            self.columns = lone if self.columns is None else self.columns | lone

    def at_end(
        self, objective: Objective, point: Point, hessian: Hessian, *, stalled: bool
    ) -> None:
        """Look for a direction that was followed until rounding hid its curvature."""
        self.at_point(objective, point, stalled=stalled)
        if self.columns is not None or not isinstance(hessian, FullHessian):
            return
        if stalled or self.creeping is not None or hessian.is_ill_conditioned(_NEARLY_SINGULAR):
            _log.debug("separation: looking at the directions that have lost their curvature")
            guesses = [point.theta] if self.creeping is None else [point.theta, self.creeping]
            found = (
                separating_columns(objective, d)
                for d in _flattened_parts(objective, point.theta, hessian, guesses)
            )
            self.columns = next((columns for columns in found if columns is not None), None)
            self.look_at_each_column(objective)
