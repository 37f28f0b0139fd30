"""What each kind of work costs on a CPU and on a GPU."""

from dataclasses import dataclass

FLOAT32_BYTES, FLOAT64_BYTES = 4, 8
INDEX_BYTES = 4  # for the column of a sparse entry
BYTES_BESIDE_ROW = 16  # allowed for a row's label, its weight and its place in a sample
# When a block is sized, this many entries of a row that a pass only multiplies count as one score.
ENTRIES_PER_SCORE = 4

_CALLS_IN_SHORT_PASS = 100  # array calls' worth of time, below which fewer rows save little
_LONGEST_PRODUCT_SECONDS = 0.5  # a longer one would keep Ctrl-C waiting
_FEWEST_GRAM_ROWS = 256  # however long they take, or the product would lose its speed


@dataclass(frozen=True)
class Costs:
    """A rough model of a machine, from which the solver chooses its methods.

    The figures are constants and not measurements, so that a fit repeats bit for bit. Only their
    ratios matter.
    """

    view_bytes: int  # of X in a block that is multiplied where it lies
    block_bytes: int  # of X in a block that is converted or copied
    block_scores: int  # rows x classes in one block
    gram_entries: int  # in a centred and weighted piece of rows that is multiplied by itself
    gram_scores: int  # rows x classes in a block from which such pieces are drawn
    spare_bytes: int  # the most that a Hessian, or a copy of a few columns, may take
    rounds_per_read: int  # of an inner loop, between two looks at whether it is done
    host_parameters: int  # the most for which the solver's own algebra is faster on the host
    host_matrix_size: int  # the largest Hessian that the host factors about as fast
    host_bytes: int  # the most rows that the host passes over in the time of the device's calls
    call: float  # seconds to start one array operation
    sampling: float  # seconds of calls that drawing rows by their leverage takes
    sampling_passes: float  # and the passes' worth of work on the rows
    byte: float  # seconds to stream one byte
    multiply_add: float  # seconds for one, in a large float32 product; float64 takes twice that
    factorisation: float  # seconds per cubed dimension of a Cholesky factor
    score: float  # seconds for the loss and residual of one score
    sparse_entry: float  # seconds to multiply by one stored entry
    sparse_products_below: float  # the density at which sparse x sparse gives way to dense blocks

    def is_mostly_calls(self, seconds: float) -> bool:
        """Say whether a pass this short spends its time on starting operations, not on rows."""
        return seconds < _CALLS_IN_SHORT_PASS * self.call

    def gram_rows(self, width: int, entries: int) -> int:
        """Return how many rows to multiply by themselves at once: those of about `entries`."""
        # A product of fewer rows than columns would take less time than adding up its result.
        interruptible = int(_LONGEST_PRODUCT_SECONDS / (self.multiply_add * width**2))
        least = min(2 * width, max(_FEWEST_GRAM_ROWS, interruptible))
        return max(entries // width, least)


CPU = Costs(
    view_bytes=5 << 19,
    block_bytes=5 << 19,
    block_scores=1 << 16,
    gram_entries=5 << 15,
    gram_scores=1 << 19,
    spare_bytes=1 << 29,
    rounds_per_read=1,
    host_parameters=1 << 15,
    host_matrix_size=1 << 15,
    host_bytes=1 << 22,
    call=1e-6,
    sampling=3e-4,
    sampling_passes=2.2,
    byte=2e-11,
    multiply_add=9e-12,
    factorisation=7e-12,
    score=3e-9,
    sparse_entry=7e-10,
    sparse_products_below=0.04,
)
# The times are from an H100's data sheet, not from timings. The sizes keep a pass's temporaries
# below 256 MB, and a block below the 2^31 entries that cuBLAS can count.
GPU = Costs(
    view_bytes=1 << 31,
    block_bytes=1 << 26,
    block_scores=1 << 23,
    gram_entries=1 << 24,
    gram_scores=5 << 20,
    spare_bytes=3 << 30,
    rounds_per_read=4,
    host_parameters=1 << 15,
    host_matrix_size=1 << 10,
    host_bytes=1 << 22,
    call=1e-5,
    sampling=5e-5,
    sampling_passes=0.7,
    byte=4e-13,
    multiply_add=5e-14,
    factorisation=2e-13,
    score=4e-11,
    sparse_entry=1e-11,
    sparse_products_below=0.0,  # CuPy's can return zeros when they have billions of terms
)
