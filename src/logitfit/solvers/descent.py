"""The loop of every Newton-type solver: propose a step, judge the point, search along the step."""

from abc import ABC, abstractmethod
from enum import Enum, auto

from logitfit.objective import Point
from logitfit.solvers.line_search import Step
from logitfit.solvers.result import Result, Stop, StoppingCriteria


class Next(Enum):
    """What to do with a proposed step, if not to stop."""

    TAKE = auto()
    PROPOSE_AGAIN = auto()  # the model has changed since


class Descent(ABC):
    """One solve. A subclass supplies the directions, and the reasons to stop."""

    def __init__(self, point: Point, criteria: StoppingCriteria) -> None:
        self.point, self.criteria = point, criteria
        self.values: list[float] = []

    def run(self) -> Result:
        """Take steps until there is a reason to stop."""
        while True:
            step = self.propose()
            decision = self.decide(step)
            if decision is Next.TAKE:
                decision = self._advance(step)
            if isinstance(decision, Stop):
                return self.finish(decision, step)

    def _advance(self, step: Step) -> Stop | Next:
        before, after = self.point, self.search(step)
        if after is None:
            return self.stuck(step)
        self.point = after
        decision = self.moved(before, step)
        self.values.append(self.point.value)
        if self.criteria.report:
            self.criteria.report(self.point.value, step.predicted)
        return decision

    @property
    def out_of_steps(self) -> bool:
        """Whether to stop at this point, whatever the gap."""
        return self.criteria.is_spent(len(self.values), self.point.value)

    @abstractmethod
    def propose(self) -> Step:
        """Return the step to the least point of the model."""

    @abstractmethod
    def decide(self, step: Step) -> Stop | Next:
        """Say what to do at the current point."""

    @abstractmethod
    def search(self, step: Step) -> Point | None:
        """Return a lower point along the step, if there is one."""

    @abstractmethod
    def moved(self, before: Point, step: Step) -> Stop | Next:
        """Learn from a step that has been taken."""

    def stuck(self, step: Step) -> Stop | Next:
        """Deal with a step along which there is no lower point."""
        return Stop.STALLED

    @abstractmethod
    def finish(self, stop: Stop, step: Step) -> Result:
        """Return the result."""
