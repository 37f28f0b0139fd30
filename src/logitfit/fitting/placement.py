"""Decides whether the parameters lie on the device of the rows, or on the host.

A solver's own algebra is many operations on small arrays. The host does one in a tenth of the time
that a GPU takes to start it. So a small state stays on the host, the device makes the passes, and
one copy a pass brings their sums back. It is the same solver on another array namespace.
"""

from math import inf

from logitfit.backends import NUMPY, Backend
from logitfit.data import Source
from logitfit.fitting.settings import Settings


def _largest_matrix(source: Source, settings: Settings, n_scores: int) -> int:
    """Return the size of the largest matrix that the fit is likely to factor."""
    layout, factors = source.layout, settings.penalty_factor
    if settings.solver == "gd":
        return 0
    if inf == settings.C or (factors is not None and not factors.all()):
        return n_scores * layout.n_columns  # an unpenalised column needs the whole Hessian
    if layout.is_sparse or settings.l1_ratio > 0:
        return 0  # a diagonal serves, or a working set of a few columns
    return min(layout.n_rows, layout.n_columns)


def backend_for_parameters(source: Source, settings: Settings, n_scores: int) -> Backend:
    """Return where the solver's own algebra should run."""
    device, costs = source.backend, source.backend.costs
    if device is NUMPY or settings.solver == "sgd":  # whose steps never wait for the device
        return device
    few = n_scores * source.layout.n_columns <= costs.host_parameters
    small = _largest_matrix(source, settings, n_scores) <= costs.host_matrix_size
    return NUMPY if few and small else device
