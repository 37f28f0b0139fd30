"""The benchmarks and the demonstration run, and reach the accuracy that they claim."""

import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from benchmarks import fit, workloads
from benchmarks.gpu import profile, tables
from benchmarks.gpu.limits import in_child

ROOT = Path(__file__).parents[1]
needs_posix = pytest.mark.skipif(os.name != "posix", reason="time limits use fork and signals")


def output_of(*arguments):
    return subprocess.check_output([sys.executable, *map(str, arguments)], cwd=ROOT, text=True)


def test_the_quick_mode(tmp_path):
    pytest.importorskip("matplotlib")
    chart = tmp_path / "speed.png"
    (row,) = fit.main(
        ["quick", "--search", "--peers", "lbfgs", "--rounds", "1", "--chart", str(chart)]
    )
    assert row.peer == "lbfgs"
    assert row.gap <= workloads.GAP
    assert chart.read_bytes().startswith(b"\x89PNG")


def tables_in(text):
    """Return the rows of each section's table, by column."""
    found = {}
    for section in text.split("\n## ")[1:]:
        title, *lines = section.splitlines()
        rows = [[c.strip() for c in line.split("|")[1:-1]] for line in lines if line[:1] == "|"]
        found[title] = [dict(zip(rows[0], row, strict=True)) for row in rows[2:]]
    return found


@pytest.fixture(scope="module")
def gpu_report(tmp_path_factory):
    out = tmp_path_factory.mktemp("gpu")
    command = [sys.executable, "-m", "benchmarks.gpu", "--backend", "numpy", "--scale", "1e-4"]
    command += ["--out", out, "--workloads", "tall", "10-classes", "sparse"]
    text = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False).stdout
    assert (out / "gpu.md").read_text(encoding="utf-8") == text
    assert f"numpy {np.__version__}" in text
    return tables_in(text)


@needs_posix
def test_the_gpu_benchmark_on_a_cpu(gpu_report):
    for title in ("Tests", "Cold start", "Fits", "Costs"):
        assert {row["Failure"] for row in gpu_report[title]} == {""}
    fits = gpu_report["Fits"]
    assert [row["Workload"] for row in fits] == ["tall", "10-classes", "sparse"]
    assert all(float(row["Gap"]) <= workloads.GAP for row in fits)
    assert all(row["sklearn lbfgs"].endswith("s") for row in fits[:2])  # it reached the gap
    measured = {row["Measured"].strip("`").split("=")[0] for row in gpu_report["Costs"]}
    assert measured > {"call", "byte", "multiply_add", "factorisation", "score", "sparse_entry"}
    assert gpu_report["Profile"] == gpu_report["Trial: TF32 products"] == []


@needs_posix
def test_the_trial_of_small_blocks_keeps_the_gap(gpu_report):
    rows = gpu_report["Trial: one read of X a pass"]
    assert [row["Failure"] for row in rows] == [""] * 5
    assert all(float(row["Gap"]) <= workloads.GAP for row in rows)


def job_that(ending, *_):
    yield {"First": 1}
    ending()
    yield {"Second": 2}


@needs_posix
def test_a_job_that_hangs_crashes_or_raises_costs_only_the_rest_of_its_row():
    jobs = [
        tables.Job("before", partial(job_that, int), 1),
        tables.Job("hangs", partial(job_that, signal.pause), 1, lambda job, _: in_child(job, 3)),
        tables.Job("crashes", partial(job_that, partial(os._exit, 9)), 1),
        tables.Job("raises", partial(job_that, partial(bytes, 1 << 62)), 1),
        tables.Job("after", partial(job_that, int), 1),
    ]
    table, lines = tables.Table("Jobs", "", ["Job", "First", "Second"], jobs), []
    assert not tables.run([table], None, time.monotonic() + 600, lines.append)
    assert [list(row.values()) for row in tables_in("\n".join(lines))["Jobs"]] == [
        ["before", "1", "2", ""],
        ["hangs", "1", "", "stopped at its limit of 3 s"],
        ["crashes", "1", "", "crashed with exit code 9"],
        ["raises", "1", "", "MemoryError:"],
        ["after", "1", "2", ""],
    ]
    assert not tables.run([table], None, time.monotonic(), lines.append)
    assert all("no time was left" in line for line in lines[-len(jobs) :])


def test_a_profile_is_summed_by_kernel():
    events = [("add", 0.1), ("gemv", 0.4), ("add", 0.1), ("Memcpy DtoH", 0.1)]
    rows = [list(row.values()) for row in profile.rows("fit", 1.0, events)]
    assert [(row[0], row[1], row[3]) for row in rows] == [
        ("**fit**", 3, "100%"),
        ("idle", "", "30%"),
        ("`gemv`", 1, "40%"),
        ("`add`", 2, "20%"),
        ("other kernels", 0, "0%"),
        ("copies and fills", 1, "10%"),
    ]


def test_the_demonstration(tmp_path):
    pytest.importorskip("matplotlib")
    lines = output_of("examples/demo.py", tmp_path / "curves.png").splitlines()
    accuracies = [float(line[28:38]) for line in lines if line.endswith(" ms")]
    assert len(accuracies) == 6
    assert accuracies[0] == pytest.approx(accuracies[2], abs=0.01)
    assert accuracies[3] == pytest.approx(accuracies[5], abs=0.01)
    assert (tmp_path / "curves.png").stat().st_size > 10_000
