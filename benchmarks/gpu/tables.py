"""Runs the jobs of a table one after another, and lays out what they find."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from benchmarks.gpu.limits import FAILURE, in_child
from benchmarks.timing import table

OVERRUN = 2  # a job is stopped at this multiple of its share of the time,
START_SECONDS = 20  # plus this, in case it has CUDA's libraries to load and kernels to compile


@dataclass(frozen=True)
class Job:
    """`measure(options, seconds)` yields cells by column. One in the first column starts a row.

    It should plan to take `seconds`. It is called through `runner(call, limit)`.
    """

    name: str
    measure: Callable
    weight: float  # the seconds that it may need on an H100; the time is shared in proportion
    runner: Callable = in_child


@dataclass(frozen=True)
class Table:
    title: str
    legend: str
    columns: list[str] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)

    @property
    def weight(self):
        return sum(job.weight for job in self.jobs)


def line(cells):
    return "| " + " | ".join(" ".join(str(c).replace("|", "/").split()) for c in cells) + " |"


def rows_of(job, options, share, limit, first_column):
    rows = [{first_column: job.name}]
    if limit <= 0:
        return [rows[0] | {FAILURE: "no time was left"}]
    for cells in job.runner(partial(job.measure, options, min(share, limit)), limit):
        if first_column in cells and len(rows[-1]) > 1:
            rows.append({})
        rows[-1].update(cells)
    return rows


def run(tables, options, deadline, write):
    """Write each table as it is measured, and say whether all of it was.

    Time that a job leaves over is shared among those that follow.
    """
    weight, complete = sum(each.weight for each in tables), True
    for each in tables:
        write(f"\n## {each.title}\n\n{each.legend}")
        columns = [*each.columns, FAILURE]
        if each.jobs:
            write("\n" + table(columns, []))
        for job in each.jobs:
            left = deadline - time.monotonic()
            share = left * job.weight / weight
            weight -= job.weight
            # However it overruns, half of what it would leave is kept for the rest.
            limit = min(OVERRUN * share + START_SECONDS, (left + share) / 2)
            for row in rows_of(job, options, share, limit, columns[0]):
                write(line(row.get(column, "") for column in columns))
                complete &= FAILURE not in row
    return complete
