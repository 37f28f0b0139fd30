"""The test suite's cases for the libraries that run on a card."""

import os
import re
import signal
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from functools import partial
from importlib.util import find_spec

from benchmarks.gpu import ROOT
from benchmarks.gpu.limits import FAILURE
from benchmarks.gpu.tables import Job, Table

WEIGHTS = {"cupy": 80, "torch": 35}  # CuPy has its kernels to compile
TRIAL_FILE = "tests/test_derivatives.py"  # on a CPU; the whole suite would run this benchmark again
MOST_WORKERS = 12  # each holds a CUDA context, and they take turns on the card
SUMMARY_SECONDS = 5  # for an interrupted pytest to print its failures
MOST_NAMED = 10  # failures; the log has the rest
COLUMNS = ["Backend", "Passed", "Failed", "Skipped", "Not collected"]


def run_pytest(arguments, log, limit):
    """Return pytest's exit code, or None if it had to be stopped."""
    command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "--color=no", "--durations=10"]
    command += ["--continue-on-collection-errors", *arguments]
    workers = min(MOST_WORKERS, (os.cpu_count() or 1) - 1)
    if workers > 1 and find_spec("xdist"):
        command += ["-n", str(workers), "--dist", "worksteal"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    del environment["SCIPY_ARRAY_API"]  # users do not need it, so the tests must not have it
    with log.open("w") as output:
        pytest = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=output, stderr=output, process_group=0
        )
    grace = min(SUMMARY_SECONDS, limit / 2)
    try:
        return pytest.wait(limit - grace)
    except subprocess.TimeoutExpired:
        os.killpg(pytest.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            pytest.wait(grace)
        return None
    finally:
        with suppress(ProcessLookupError):  # no worker may go on running beside the timings
            os.killpg(pytest.pid, signal.SIGKILL)
        pytest.wait()


def summarise(text, code):
    """Count by the lines of progress, which even a killed run leaves."""
    results = [
        (outcome[1], test[0])
        for line in text.splitlines()
        if re.search(r"\[ *\d+%\]", line)
        and (outcome := re.search(r"\b(PASSED|FAILED|ERROR|SKIPPED)\b", line))
        and (test := re.search(r"\S+::\S+", line))
    ]
    counts = Counter(outcome for outcome, _ in results)
    failed = [test for outcome, test in results if outcome in {"FAILED", "ERROR"}]
    # A file that needs a missing package is no failure, but any other that cannot be imported is.
    errors = dict(re.findall(r"ERROR collecting (\S+).*?^E +(.*?)$", text, re.DOTALL | re.M))
    lacking = {
        file: package[1]
        for file, error in errors.items()
        if (package := re.search(r"No module named '(?!logitfit|tests|benchmarks)(\w+)", error))
    }
    faults = [*(file for file in errors if file not in lacking), *failed][:MOST_NAMED]
    if code not in (0, 1):
        faults.insert(0, "stopped at its limit" if code is None else f"exit code {code}")
    elif not counts["PASSED"]:
        faults.insert(0, "no test passed")
    absent = ", ".join(f"{file} (needs {package})" for file, package in lacking.items())
    found = counts["PASSED"], len(failed), counts["SKIPPED"], absent
    cells = dict(zip(COLUMNS[1:], found, strict=True))
    return cells | ({FAILURE: ", ".join(faults)} if faults else {})


def measure(backend, options, _seconds, limit):
    log = options.out / f"tests-{backend}.log"
    files = [TRIAL_FILE] if backend == "numpy" else []
    code = run_pytest(["--backend", backend, *files], log, limit)
    yield summarise(log.read_text(errors="replace"), code)


def in_parent(job, limit):
    """Run the job here: pytest is a child already, and is stopped with its workers."""
    return job(limit)


def tables(options):
    legend, weights = "pytest's output is in `tests-*.log`.", WEIGHTS
    if options.backend != "cupy":
        legend, weights = f"The suite needs a card, so this runs `{TRIAL_FILE}`.", {"numpy": 60}
    jobs = [Job(name, partial(measure, name), weights[name], in_parent) for name in weights]
    return [Table("Tests", legend, COLUMNS, jobs)]
