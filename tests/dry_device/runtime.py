"""The CUDA runtime, for two cards that cannot address each other's memory.

Work is done as soon as it is queued, so streams and events have nothing to do.
"""

import ctypes
import itertools

import numpy as np
from cupy_backends.cuda.api import runtime as cuda

from tests.dry_device import memory
from tests.dry_device.bridge import models, require
from tests.dry_device.memory import current
from tests.dry_device.recording import note

_CARDS = 2
# Each card is described as an H100, under CUDA 13.2.
_CARD_BYTES = 80 << 30
_VERSION = 13020
_ATTRIBUTES = {
    75: 9,  # the major and minor compute capability, which CuPy has no names for
    76: 0,
    cuda.cudaDevAttrMultiProcessorCount: 132,
    cuda.cudaDevAttrMaxThreadsPerBlock: 1024,
    cuda.cudaDevAttrMaxSharedMemoryPerBlock: 48 << 10,
    cuda.cudaDevAttrWarpSize: 32,
}
_PROPERTIES = {"name": b"Dry device", "warpSize": 32, "totalGlobalMem": _CARD_BYTES}
_ALIGNMENT = 512  # what CuPy's pool takes for granted
_INVALID_VALUE, _OUT_OF_MEMORY, _INVALID_DEVICE = 1, 2, 101  # cudaError_t

handles = itertools.count(1 << 8)  # the lowest numbers mean the default streams
_blocks = {}  # address: (the NumPy array that owns the bytes, card or None if pinned)

models("runtime_getDeviceCount")(lambda: _CARDS)
models("runtime_getDevice", "driver_ctxGetDevice")(lambda: current.card)
models("runtime_getDeviceProperties")(lambda: dict(_PROPERTIES))
models("runtime_driverGetVersion", "runtime_runtimeGetVersion")(lambda: _VERSION)
models("runtime__getLocalRuntimeVersion")(lambda: _VERSION)
models("runtime__getCUDAMajorVersion")(lambda: _VERSION // 1000)
models("runtime_deviceCanAccessPeer", "runtime_streamIsCapturing")(lambda: False)
models("runtime_streamQuery", "runtime_eventQuery")(lambda: 0)
models(
    "runtime_streamCreate", "runtime_streamCreateWithFlags", "runtime_streamCreateWithPriority",
    "runtime_eventCreate", "runtime_eventCreateWithFlags",
)(lambda: next(handles))  # fmt: skip
models(
    "runtime__ensure_context", "runtime_streamDestroy", "runtime_streamWaitEvent",
    "runtime_eventDestroy", "runtime_eventRecord",
)(lambda: None)  # fmt: skip


@models("runtime_streamSynchronize", "runtime_eventSynchronize", "runtime_deviceSynchronize")
def wait():
    note("wait", "synchronize", 0, current.card)


@models("runtime_setDevice")
def set_card(card: int):
    if not 0 <= card < _CARDS:
        raise cuda.CUDARuntimeError(_INVALID_DEVICE)
    current.card = card


@models("runtime_deviceGetAttribute")
def attribute(which: int):
    # CuPy asks for all attributes at once, and leaves out those that raise this.
    if which not in _ATTRIBUTES:
        raise cuda.CUDARuntimeError(_INVALID_VALUE)
    return _ATTRIBUTES[which]


@models("runtime_memGetInfo")
def free_and_total():
    taken = sum(block.size for block, card in list(_blocks.values()) if card == current.card)
    return _CARD_BYTES - taken, _CARD_BYTES


def _allocate(size, card):
    block = np.empty(size + _ALIGNMENT, np.uint8)
    address = block.ctypes.data + -block.ctypes.data % _ALIGNMENT
    _blocks[address] = block, card
    return address


@models("runtime_malloc")
def allocate(size):
    if size > free_and_total()[0]:
        raise cuda.CUDARuntimeError(_OUT_OF_MEMORY)
    return _allocate(size, current.card)


@models("runtime_hostAlloc")
def allocate_pinned(size):
    return _allocate(size, None)


@models("runtime_free", "runtime_freeHost")
def free(pointer):
    del _blocks[pointer]


@models("runtime_pointerGetMemoryType")
def memory_type(pointer):
    if memory.find(pointer):
        return cuda.memoryTypeDevice
    pinned = any(
        card is None and 0 <= pointer - start < block.size - _ALIGNMENT
        for start, (block, card) in list(_blocks.items())
    )
    return cuda.memoryTypeHost if pinned else cuda.memoryTypeUnregistered


@models("runtime_pointerGetAttributes")
def pointer_attributes(pointer):
    found = memory.find(pointer)
    places = (found.card, pointer, 0) if found else (current.card, 0, pointer)
    return cuda.PointerAttributes(*places, memory_type(pointer))


@models("runtime_memset", "runtime_memsetAsync")
def fill(pointer, value: int, size):
    note("memset", "memset", size, memory.locate(pointer, size).card)
    ctypes.memset(pointer, value, size)


@models("runtime_memcpyAsync")
def copy(target, source, size, kind: int):
    if not size:
        return
    ends = [memory.find(pointer) and memory.locate(pointer, size) for pointer in (source, target)]
    direction, event = {
        (False, False): (cuda.memcpyHostToHost, None),
        (False, True): (cuda.memcpyHostToDevice, "upload"),
        (True, False): (cuda.memcpyDeviceToHost, "read"),
        (True, True): (cuda.memcpyDeviceToDevice, "copy"),
    }[tuple(map(bool, ends))]
    require(kind in {direction, cuda.memcpyDefault}, "an end of the copy is not where it is said.")
    if event:
        note(event, "memcpy", size, (ends[1] or ends[0]).card)
    if ends[1]:
        ends[1].dtype = ends[0] and ends[0].dtype
    ctypes.memmove(target, source, size)


@models("runtime_memcpy")
def copy_and_wait(target, source, size, kind: int):
    copy(target, source, size, kind)
    if not (memory.find(target) and memory.find(source)):
        wait()


@models("runtime_memcpyPeer", "runtime_memcpyPeerAsync")
def copy_between_cards(target, _target_card, source, _source_card, size):
    copy(target, source, size, cuda.memcpyDeviceToDevice)
