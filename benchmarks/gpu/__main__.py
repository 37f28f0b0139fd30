"""The command line."""

import argparse
import os
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks import gpu
from benchmarks.gpu import cold, costs, fits, machine, profile, suite, tables, trials
from benchmarks.gpu.limits import in_child
from benchmarks.gpu.problems import WORKLOADS

# The tests come first, since they leave most kernels compiled for the rest.
STAGES = {
    "tests": suite,
    "cold": cold,
    "fits": fits,
    "profile": profile,
    "costs": costs,
    "trials": trials,
}
DEADLINE = 560  # seconds: ten minutes, less a margin for the imports and the last child's exit
HEADING_SECONDS = 60  # the first child waits for PyTorch and CUDA to load from a cold disk


def parse():
    parser = argparse.ArgumentParser(
        description=gpu.__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("stages", nargs="*", help=f"any of: {', '.join(STAGES)}; by default all")
    add("--backend", choices=["cupy", "numpy"], default="cupy")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--scale", type=float, default=1.0, help="the share of each workload's rows")
    add("--seconds", type=float, default=DEADLINE, help="the deadline for everything")
    add("--out", type=Path, default=gpu.ROOT / "benchmarks/output", help="for gpu.md and the logs")
    options = parser.parse_args()
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"no such stage: {', '.join(sorted(unknown))}")
    return options


def main():
    options = parse()
    start = time.monotonic()
    os.environ["SCIPY_ARRAY_API"] = "1"  # in the children, scikit-learn needs it for CuPy arrays
    options.out.mkdir(parents=True, exist_ok=True)
    chosen = [STAGES[name] for name in STAGES if name in (options.stages or STAGES)]
    with (options.out / "gpu.md").open("w", encoding="utf-8") as report:

        def write(text):
            for stream in (sys.stdout, report):
                print(text, file=stream, flush=True)

        limit = min(HEADING_SECONDS, options.seconds)
        heading = in_child(partial(machine.describe, options.backend), limit)
        write("# " + "\n\n".join(text for cells in heading for text in cells.values()))
        planned = [table for stage in chosen for table in stage.tables(options)]
        complete = tables.run(planned, options, start + options.seconds, write)
        write(f"\nThis took {time.monotonic() - start:.0f} s, at scale {options.scale:g}.")
    return 0 if complete else 1


if __name__ == "__main__":
    sys.exit(main())
