"""The routines of CUB and Thrust that come compiled into CuPy, and so have no source to run."""

import numpy as np

from tests.dry_device import memory
from tests.dry_device.bridge import require
from tests.dry_device.recording import note


def attach(cupy):
    """Replace the thin wrappers of those routines. CuPy still decides when to use them."""
    cub, thrust = cupy.cuda.cub, cupy.cuda.thrust
    reductions = {
        getattr(cub, f"CUPY_CUB_{name.upper()}"): getattr(np, name)
        for name in ("sum", "prod", "min", "max", "argmin", "argmax")
    }
    scans = {cub.CUPY_CUB_CUMSUM: np.cumsum, cub.CUPY_CUB_CUMPROD: np.cumprod}

    @np.errstate(all="ignore")
    def reduce(x, op, axes, _kept_axes, out=None, keepdims=False, _segment=0):
        function = reductions[op]
        _launch(f"cub_{function.__name__}", x.size)
        values = function(_view(x), None if len(axes) == x.ndim else axes, keepdims=keepdims)
        finds_index = function in {np.argmin, np.argmax}
        order = "C" if x.flags.c_contiguous else "F"
        result = cupy.empty(values.shape, np.int32 if finds_index else x.dtype, order)
        _view(result)[...] = values
        result = result.astype(np.int64) if finds_index else result
        return result if out is None else cupy._core.elementwise_copy(result, out)

    @np.errstate(all="ignore")
    def scan(x, op):
        _launch("cub_scan", x.size)
        x = cupy.ascontiguousarray(x)
        # A card adds in a tree, which loses much less than one long run in float32.
        wide = np.float64 if x.dtype.kind == "f" else None
        _view(x).flat = scans[op](_view(x), dtype=wide)
        return x

    def histogram(x, counts, bins):
        _launch("cub_histogram", x.size)
        edges = _view(bins) if isinstance(bins, cupy.ndarray) else np.arange(bins)
        require(counts.size == len(edges) - 1, "cub_histogram: the bins do not fit the result.")
        places = np.searchsorted(edges, _view(x).ravel(), side="right")
        _view(counts)[...] = np.bincount(places, minlength=len(edges) + 1)[1:-1]
        return counts

    cub.device_reduce = cub.device_segmented_reduce = reduce
    cub.device_scan, cub.device_histogram = scan, histogram
    thrust.sort, thrust.argsort, thrust.lexsort = _sort, _argsort, _lexsort


def _launch(name, size):
    note("kernel", name, int(size), memory.current.card)


def _view(array):
    steps = tuple(stride // array.itemsize for stride in array.strides)
    return memory.device(array.data.ptr, array.dtype, array.shape, steps or None, overwritten=True)


def _sort(dtype, data, _keys, shape):
    _launch("thrust_sort", np.prod(shape))
    memory.device(data, dtype, tuple(shape)).sort()


def _argsort(dtype, order, data, _keys, shape):
    _launch("thrust_argsort", np.prod(shape))
    values = memory.device(data, dtype, tuple(shape))
    memory.device(order, np.int64, tuple(shape))[...] = values.argsort(kind="stable")
    values.sort()


def _lexsort(dtype, order, keys, n_keys, size):
    _launch("thrust_lexsort", n_keys * size)
    ranks = np.lexsort(memory.device(keys, dtype, (n_keys, size)))
    memory.device(order, np.int64, (size,))[...] = ranks
