"""The benchmarks and the demonstration run, and reach the accuracy that they claim."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import fit, workloads

ROOT = Path(__file__).parents[1]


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


def test_the_gpu_benchmark_on_a_cpu():
    lines = output_of(
        "-m", "benchmarks.gpu", "--backend", "numpy", "--scale", 1e-4, "--no-tests"
    ).splitlines()
    rows = [line.split(" | ") for line in lines[4:]]
    assert len(rows) == 5
    assert all(float(row[3]) <= workloads.GAP for row in rows)
    assert rows[0][7].endswith("s")  # scikit-learn reached the gap, and was timed


def test_the_demonstration(tmp_path):
    pytest.importorskip("matplotlib")
    lines = output_of("examples/demo.py", tmp_path / "curves.png").splitlines()
    accuracies = [float(line[28:38]) for line in lines if line.endswith(" ms")]
    assert len(accuracies) == 6
    assert accuracies[0] == pytest.approx(accuracies[2], abs=0.01)
    assert accuracies[3] == pytest.approx(accuracies[5], abs=0.01)
    assert (tmp_path / "curves.png").stat().st_size > 10_000
