"""The allocations that CuPy's pools have handed out, and checked NumPy views of them."""

import bisect
import ctypes
import threading
import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from tests.dry_device.bridge import Fault, require
from tests.dry_device.recording import note_memory

# Bytes of all ones are NaN as floats of any width, and -1 as integers.
_POISON = 0xFF


class _Current(threading.local):
    card = 0


current = _Current()


@dataclass
class Allocation:
    """The memory of one array and its views."""

    start: int
    stop: int
    card: int
    dtype: np.dtype | None = None  # the float type that it was last used as, if that is known


_allocations = {}
_starts = []  # sorted
# Reentrant, because the garbage collector may free an array while another is being looked up.
_lock = threading.RLock()


def find(pointer):
    """Return the live device allocation that holds this address, or None."""
    with _lock:
        index = bisect.bisect(_starts, pointer)
        found = _allocations[_starts[index - 1]] if index else None
    return found if found and pointer < found.stop else None


def locate(pointer, nbytes):
    """Return the live device allocation that holds all these bytes."""
    if not (found := find(pointer)):
        raise Fault(f"{pointer:#x} is not in a live device allocation.")
    if (excess := pointer + nbytes - found.stop) > 0:
        raise Fault(f"an operand ends {excess} bytes beyond its allocation.")
    return found


def host(pointer, dtype, shape=(), strides=None):
    """View memory as a NumPy array, unchecked. Strides are in bytes."""
    interface = {"data": (pointer, False), "typestr": np.dtype(dtype).str, "version": 3}
    interface.update(shape=shape, strides=strides)
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def device(pointer, dtype, shape, steps=None, *, overwritten=False):
    """View an operand, if it lies on the current card and has this type. Steps are in elements."""
    dtype = np.dtype(dtype)
    require(min(shape, default=0) >= 0, f"the dimensions {shape} are negative.")
    if 0 in shape:
        return np.empty(shape, dtype)
    require(pointer and pointer % dtype.itemsize == 0, f"a {dtype} pointer is null or misaligned.")
    array = host(pointer, dtype, shape, steps and tuple(dtype.itemsize * step for step in steps))
    first, last = np.lib.array_utils.byte_bounds(array)
    found = locate(first, last - first)
    require(
        found.card == current.card, f"card {current.card} was given card {found.card}'s memory."
    )
    if dtype.kind == "f":
        if not overwritten and found.dtype is not None and found.dtype != dtype:
            raise Fault(f"{found.dtype} values were passed as {dtype}.")
        found.dtype = dtype
    return array


def attach(cupy):
    """Watch CuPy's two default pools."""
    pool, pinned_pool = cupy.get_default_memory_pool(), cupy.get_default_pinned_memory_pool()
    cupy.cuda.set_allocator(lambda size: _watch(pool.malloc(size), size))
    cupy.cuda.set_pinned_memory_allocator(lambda size: _watch_pinned(pinned_pool.malloc(size)))


class _Token:
    """Is stored on a piece of memory, which takes no weak references, and dies with it."""


def _on_release(memory, *call):
    memory.token = _Token()
    weakref.finalize(memory.token, *call).atexit = False


def _watch(pointer, size):
    if size:
        ctypes.memset(pointer.ptr, _POISON, size)
        allocation = Allocation(pointer.ptr, pointer.ptr + size, pointer.device_id)
        with _lock:
            if pointer.ptr not in _allocations:
                bisect.insort(_starts, pointer.ptr)
            _allocations[pointer.ptr] = allocation
        note_memory("device", pointer.mem.size)
        _on_release(pointer.mem, _forget, allocation, pointer.mem.size)
    return pointer


def _forget(allocation, size):
    with _lock:
        # Another thread may already have been given the same address.
        if _allocations.get(allocation.start) is allocation:
            _starts.remove(allocation.start)
            del _allocations[allocation.start]
    note_memory("device", -size)


def _watch_pinned(pointer):
    if size := pointer.mem.size:
        ctypes.memset(pointer.ptr, _POISON, size)
        note_memory("pinned", size)
        _on_release(pointer.mem, note_memory, "pinned", -size)
    return pointer
