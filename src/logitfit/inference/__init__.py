"""Standard errors, tests and intervals for a fitted model."""

from logitfit.inference.estimate import summarize
from logitfit.inference.summary import Summary

__all__ = ["Summary", "summarize"]
