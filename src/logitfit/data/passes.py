"""A pass: what to compute on each block of rows, and how to combine the blocks' results."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, TypeAlias

from logitfit.backends import Backend
from logitfit.data.block import Block
from logitfit.data.dense import add_each, even_cuts

Results: TypeAlias = tuple[Any, ...]


class Pass(ABC):
    """A small, picklable description of some work. Its arrays lie on the device of the rows.

    Neither method may wait for that device.
    """

    __slots__ = ()
    # A pass that only multiplies by X makes no array of a block's size, so it can take large ones.
    only_multiplies: ClassVar[bool] = False

    @abstractmethod
    def on_block(self, block: Block) -> Results:
        """Compute one block's results."""

    def combine(self, backend: Backend, left: Results, right: Results) -> Results:
        """Combine the results of earlier and later rows: by default, add them."""
        return add_each(left, right)


class SquaredNorms(Pass):
    """A bound on each column's weighted sum of squares."""

    def on_block(self, block: Block) -> Results:
        return (block.X.squared_norms(block.weights),)


@dataclass(frozen=True, slots=True)
class Sweep:
    """A pass, and how to cut the rows into blocks for it."""

    job: Pass
    most_rows: int
    loaded: bool  # small blocks, ready for products; else large ones, which the pass cuts itself

    def on_block(self, block: Block) -> Results:
        """Compute one block's results."""
        return self.job.on_block(block.load() if self.loaded else block)

    def on_parts(self, parts: Sequence[Block], splits: dict[Any, list[Block]]) -> Results:
        """Combine the results of some parts. `splits` keeps their blocks for the next pass."""
        backend = parts[0].X.backend
        costs = backend.costs
        in_place = self.job.only_multiplies and costs.view_bytes > costs.block_bytes
        key = self.most_rows, self.loaded, in_place
        if key not in splits:
            splits[key] = [
                block
                for part in parts
                for block in part.split(
                    part.X.cuts(self.most_rows, in_place=in_place)
                    if self.loaded
                    else even_cuts(part.n_rows, self.most_rows)
                )
            ]
        return backend.fold(self.on_block, splits[key], partial(self.job.combine, backend))
