"""Tells, as the exact solver runs, whether an unpenalised direction goes on for ever."""

from logitfit.backends import Array
from logitfit.objective import Objective, Point
from logitfit.objective.hessians import Hessian
from logitfit.objective.joint import Joint
from logitfit.objective.separation import flattened_parts, lone_separators, separating_columns
from logitfit.solvers.line_search import Step


class SeparationWatch:
    """`columns` becomes a mask of the columns responsible once separation is found."""

    def __init__(self, objective: Objective) -> None:
        self.active = objective.penalty.any_free
        self.columns: Array | None = None
        self.threshold = 1e-7 * objective.source.layout.n_rows
        self.creeping: Array | None = None  # the last step that crept

    def at_point(self, objective: Objective, point: Point, *, stalled: bool = False) -> None:
        """If next to no loss is left, the parameters themselves may separate every row."""
        if self.active and self.columns is None and (stalled or point.value < self.threshold):
            self.threshold = 1e-3 * point.value
            self.columns = separating_columns(objective, point.theta)
            if self.columns is not None or stalled:
                self.look_at_each_column(objective)

    def at_creeping_step(self, objective: Objective, step: Step) -> None:
        """Look at a Newton step that gains next to nothing, yet moves some margins far."""
        if self.active:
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
        if self.columns is not None or not isinstance(hessian, Joint):
            return
        if stalled or self.creeping is not None or hessian.is_blurred(1e-10):
            guesses = [point.theta] if self.creeping is None else [point.theta, self.creeping]
            found = (
                separating_columns(objective, d)
                for d in flattened_parts(objective, point.theta, hessian, guesses)
            )
            self.columns = next((columns for columns in found if columns is not None), None)
            self.look_at_each_column(objective)
