"""Runs CuPy's kernels on the host, from the source that NVRTC has just accepted."""

import ctypes
import hashlib
import math
import re
import subprocess
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.dry_device import memory
from tests.dry_device.bridge import NATIVE, build, models, require
from tests.dry_device.recording import note
from tests.dry_device.runtime import handles

# A card's limits on a launch.
_MOST_THREADS, _MOST_SHARED_BYTES, _MOST_BLOCKS_Y_Z = 1024, 48 << 10, 65535
# The length of `Report` in kernel.h.
_REPORT_WORDS = 2 + 2 * 256
_FLOATS = {4: np.dtype(np.float32), 8: np.dtype(np.float64)}
_FLAGS = [
    "-std=c++17", "-O2", "-fPIC", "-w", "-fpermissive", "-fno-exceptions", "-fno-math-errno",
    "-fno-strict-aliasing", "-fwrapv", "-U_FORTIFY_SOURCE", f"-I{NATIVE}",
]  # fmt: skip


class _Kernel(NamedTuple):
    name: str
    identity: str  # what NVRTC compiled
    grid_stride: bool
    launch: object


_modules = {}
_kernels = {}

models("driver_moduleLoadData")(lambda: next(handles))
models("driver_moduleUnload")(lambda: None)
models("driver_occupancyMaxActiveBlocksPerMultiprocessor")(lambda: 2)


def attach(cupy):
    """Keep the source of each module, as the driver is given only the compiled code."""
    compile_module = cupy.cuda.compiler._compile_module_with_cache

    def compile_and_keep(source, options=(), **settings):
        module = compile_module(source, options, **settings)
        expressions = {mangled: name for name, mangled in (module.mapping or {}).items()}
        _modules[module.ptr] = source, [flag for flag in options if flag[:2] == "-D"], expressions
        return module

    cupy.cuda.compiler._compile_module_with_cache = compile_and_keep


@cache
def _compiler():
    """Build what all kernels share, and return the command that compiles one."""
    import cupy

    # The cache must not outlive the headers or the compiler.
    parts = [path.read_bytes() for path in sorted(NATIVE.rglob("*.*"))]
    parts += [cupy.__version__.encode(), subprocess.check_output(["g++", "--version"])]
    include = Path(cupy.__file__).parent / "_core/include"
    folders = include, include / "cupy/_cccl/thrust", include / "cupy/_cccl/libcudacxx"
    command = ["g++", *_FLAGS, *(f"-I{folder}" for folder in folders)]
    command.append(f"-DBUILD_{hashlib.sha256(b''.join(parts)).hexdigest()}")
    threads = build("threads.so", '#include "threads.cpp"', [*command, "-shared", "-xc++", "-"])
    ctypes.CDLL(threads, ctypes.RTLD_GLOBAL)
    # This drops the headers' unused functions, which would take most of the time.
    command.append("-fwhole-program")
    header = build("kernel.h.gch", "", [*command, "-xc++-header", str(NATIVE / "kernel.h")])
    command += ["-include", str(header.with_suffix("")), "-pipe", "-shared", "-xc++", "-"]
    return [*command, "-nostdlib", "-lm", "-lc", "-lgcc"]


def _adapt(source):
    """Return the source for the host, and the fastest order of threads that gives its result."""
    source = re.sub(
        r"extern __shared__ (.+?) (\w+)\[\];", r"\1 *\2 = (\1 *)dynamic_shared;", source
    )
    source = source.replace("static __shared__", "__shared__")
    no_barriers = "#define __syncthreads()\n"
    if "cub::BlockReduce" in source:
        # One thread takes the items of the whole block.
        source = re.sub(
            r"(ITEMS_PER_THREAD +\d+)\n(#define BLOCK_SIZE) +(\d+)", r"\1 * \3\n\2 1", source
        )
        source = re.sub(r"#include <cub/.*", "", source)
        return f'#include "cub.h"\n{no_barriers}{source}', "ONE_THREAD"
    if "_REDUCE(_block);" in source and source.count("__syncthreads") == 2:
        # In CuPy's plain reduction, a thread waits only for the final sums of later threads.
        return no_barriers + source, "LAST_TO_FIRST"
    if re.search("__sync|__shfl", source):
        return source, "IN_TURNS"
    # One thread can make all turns of a grid-stride loop, unless a turn may leave the loop.
    _, loop, body = source.partition("CUPY_FOR")
    macros = "".join(re.findall("#define.*", source.replace("\\\n", "")))
    leaves = re.search(r"\b(return|break|goto)\b", body + macros)
    alone = loop and not leaves and not re.search("(thread|block)Idx", source)
    return source, "ONE_THREAD" if alone else "LAST_TO_FIRST"


@models("driver_moduleGetFunction")
def load(module, name: object):
    source, definitions, expressions = _modules[module]
    name = expressions.get(name, name)
    adapted, order = _adapt(source)
    defined = "".join(f"#define {flag[2:].replace('=', ' ', 1)}\n" for flag in definitions)
    program = f"{defined}{adapted}\nEXPORT({order}, {name})"
    # PyDLL holds the interpreter's lock, so one kernel runs at a time.
    library = ctypes.PyDLL(build(f"{name[:100]}.so", program, _compiler()))
    grid_stride = order == "ONE_THREAD" and "CUPY_FOR" in source
    _kernels[handle := next(handles)] = _Kernel(name, defined + source, grid_stride, library.launch)
    return handle


@models("driver_launchKernel")
def launch(  # noqa: PLR0913, PLR0917
    handle, gx: int, gy: int, gz: int, bx: int, by: int, bz: int, shared: int, _stream, arguments
):
    kernel, grid, block = _kernels[handle], (gx, gy, gz), (bx, by, bz)
    require(
        min(*grid, *block) > 0 and max(gy, gz) <= _MOST_BLOCKS_Y_Z
        and math.prod(block) <= _MOST_THREADS and shared <= _MOST_SHARED_BYTES,
        f"{kernel.name} cannot have {grid} blocks of {block} threads, and {shared} shared bytes.",
    )  # fmt: skip
    report = (ctypes.c_long * _REPORT_WORDS)(-1)
    dimensions = (ctypes.c_uint * 6)(*((1, 1, 1) if kernel.grid_stride else grid), *block)
    kernel.launch(dimensions, ctypes.c_void_p(arguments), report)
    size, count = report[:2]
    for index in range(2, 2 + 2 * count, 2):
        memory.locate(report[index], 1).dtype = _FLOATS[report[index + 1]]
    if "cub::BlockReduce" in kernel.identity:
        # Its third and fourth arguments are the sizes of a segment and of the whole array.
        places = memory.host(arguments, np.int64, (4,))[2:].tolist()
        segment, whole = (int(memory.host(place, np.int32)) for place in places)
        size = whole if kernel.name.endswith("_pass1") else segment * gx
    elif size < 0:
        size = math.prod(grid + block)
    note("kernel", kernel.name, size, memory.current.card, kernel.identity)
