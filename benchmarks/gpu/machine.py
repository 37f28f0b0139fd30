"""NumPy or CuPy, with a clock that waits for the device."""

import platform
import statistics
import sys
import time
from importlib import import_module
from importlib.util import find_spec

import numpy as np

from benchmarks.timing import peak_bytes, processor
from logitfit.backends import select_backend

MOST_REPEATS = 9  # enough for a steady median
REPEAT_SECONDS = 3  # longer than compiling the few kernels that a first call may still lack
LIBRARIES = ("numpy", "scipy", "sklearn", "cupy", "torch", "cuml")


class Machine:
    def __init__(self, name):
        self.name, self.backend = name, select_backend(name, None, None)
        self.is_card = name == "cupy"
        self.xp = self.backend.cupy if self.is_card else np

    def wait(self):
        if self.is_card:
            self.xp.cuda.runtime.deviceSynchronize()

    def timed(self, call):
        self.wait()
        start = time.perf_counter()
        result = call()
        self.wait()
        return time.perf_counter() - start, result

    def median(self, call, seconds=REPEAT_SECONDS):
        """Return the median time of the calls that fit in `seconds`, and the last one's result.

        The first call warms up, and counts only if it left no time at all for a second.
        """
        times = []
        while len(times) <= MOST_REPEATS and sum(times) <= seconds:
            took, result = self.timed(call)
            times.append(took)
        return statistics.median(times[1:] or times), result

    def torch(self):
        """Return PyTorch, if it can compute where this machine's arrays lie."""
        import torch

        if self.is_card and not torch.cuda.is_available():
            raise ImportError("PyTorch has no CUDA here")
        return torch

    def release(self):
        """Empty the libraries' caches of device memory, which they cannot lend to each other."""
        if self.is_card:
            self.xp.get_default_memory_pool().free_all_blocks()
            if torch := sys.modules.get("torch"):
                torch.cuda.empty_cache()

    def extra_bytes(self, call):
        """The most that a call adds to the device's memory."""
        if not self.is_card:
            return peak_bytes(call)
        self.release()
        pool = self.xp.get_default_memory_pool()
        before = pool.total_bytes()
        call()
        return pool.total_bytes() - before


def describe(name):
    machine, device = Machine(name), processor()
    if machine.is_card:
        runtime = machine.xp.cuda.runtime
        card, driver = runtime.getDeviceProperties(0)["name"].decode(), runtime.driverGetVersion()
        device = (
            f"{card}\n\n{runtime.memGetInfo()[1] / 2**30:.0f} GiB, a driver for CUDA "
            f"{driver // 1000}.{driver % 1000 // 10}, beside {device}"
        )
    yield {"device": device}
    versions = [f"{n} {import_module(n).__version__}" for n in LIBRARIES if find_spec(n)]
    yield {"versions": ", ".join([f"Python {platform.python_version()}", *versions])}
