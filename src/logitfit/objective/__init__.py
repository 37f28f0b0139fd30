"""The objective F: its value and gradient, models of its Hessian, and when it has no minimum."""

from logitfit.objective.chain_rule import Objective, Point

__all__ = ["Objective", "Point"]
