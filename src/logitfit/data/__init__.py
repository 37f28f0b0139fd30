"""Rows of data. A block does algebra on some rows; a source runs a pass over its blocks."""

from logitfit.data.block import Block, Layout, Matrix
from logitfit.data.dense import Dense
from logitfit.data.passes import Pass, Results
from logitfit.data.source import MemorySource, Source
from logitfit.data.sparse import Sparse

__all__ = [
    "Block",
    "Dense",
    "Layout",
    "Matrix",
    "MemorySource",
    "Pass",
    "Results",
    "Source",
    "Sparse",
]
