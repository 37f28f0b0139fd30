"""Clocks and memory gauges shared by the benchmarks."""

import platform
import statistics
import time
import tracemalloc
from pathlib import Path


def timed(call):
    """Return the seconds that one call took, and its result."""
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def median_time(call, seconds=1.5):
    """Median over about `seconds` of repeats: at least three, at most 301."""
    times = []
    while len(times) < 3 or (sum(times) < seconds and len(times) < 301):
        times.append(timed(call)[0])
    return statistics.median(times)


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def duration(seconds):
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} µs"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def table(header, rows):
    """Lay rows out as a Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def processor():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    return f"{len(names)} x {names[0]}" if names else platform.processor()
