"""What each kind of work costs on a CPU and on a GPU."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Costs:
    """A rough model of a machine, from which the solver chooses its methods.

    The figures are constants and not measurements, so that a fit repeats bit for bit. Only their
    ratios matter.
    """

    block_bytes: int  # of X in one block
    block_scores: int  # rows x classes in one block
    spare_bytes: int  # the most that a Hessian, or a copy of a few columns, may take
    rounds_per_read: int  # of an inner loop, between two looks at whether it is done
    call: float  # seconds to start one array operation
    byte: float  # seconds to stream one byte
    multiply_add: float  # seconds for one, in a large float32 product; float64 takes twice that
    factorisation: float  # seconds per cubed dimension of a Cholesky factor
    score: float  # seconds for the loss and residual of one score
    sparse_entry: float  # seconds to multiply by one stored entry
    sparse_products_below: float  # the density at which sparse x sparse gives way to dense blocks

    def is_mostly_calls(self, seconds: float) -> bool:
        """Say whether a pass this short spends its time on starting operations, not on rows."""
        return seconds < 100 * self.call

    def gram_rows(self, width: int, entry_bytes: int) -> int:
        """Return how many rows to multiply by themselves at once."""
        # A product of fewer rows than columns would take less time than adding up its result. But
        # one that takes over half a second would keep Ctrl-C waiting.
        least = min(2 * width, max(256, int(0.5 / (self.multiply_add * width**2))))
        return max(self.block_bytes // (entry_bytes * width), least)


CPU = Costs(
    block_bytes=5 << 19,
    block_scores=1 << 16,
    spare_bytes=1 << 29,
    rounds_per_read=1,
    call=1e-6,
    byte=2e-11,
    multiply_add=9e-12,
    factorisation=7e-12,
    score=3e-9,
    sparse_entry=7e-10,
    sparse_products_below=0.04,
)
# From an H100's data sheet, not from timings.
GPU = Costs(
    block_bytes=1 << 30,
    block_scores=1 << 25,
    spare_bytes=1 << 31,
    rounds_per_read=4,
    call=1e-5,
    byte=4e-13,
    multiply_add=5e-14,
    factorisation=2e-13,
    score=4e-11,
    sparse_entry=1e-11,
    sparse_products_below=0.0,  # CuPy's can return zeros when they have billions of terms
)
