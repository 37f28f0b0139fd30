"""The project's checks and commands. `nox` alone runs lint, types and tests."""

import os
import re
import tempfile
from importlib.metadata import distributions
from pathlib import Path

import nox

nox.options.sessions = ["lint", "types", "tests"]
nox.options.reuse_venv = "yes"
PROJECT = nox.project.load_toml("pyproject.toml")
ROOT = Path(__file__).parent.resolve()
ON_DRY_DEVICE = ("-p", "tests.dry_device", "--backend", "cupy")


def group(name):
    return nox.project.dependency_groups(PROJECT, name)


def large_libraries(*names):
    """Return those of these that nox's own Python has, and all that LOGITFIT_TEST_WITH names."""
    present = [
        f"{found.name}=={found.version.split('+')[0]}"
        for found in distributions()
        if found.name in names
    ]
    return [*present, *os.environ.get("LOGITFIT_TEST_WITH", "").split()]


@nox.session
def tests(session):
    """Run the tests on NumPy and array-api-strict, and on PyTorch and CuPy where they can run.

    Those two are large, so they are installed only if the Python that runs nox has them, or if
    LOGITFIT_TEST_WITH names them, as in `LOGITFIT_TEST_WITH="torch cupy-cuda12x[ctk]"`.
    """
    libraries = large_libraries("torch", "cupy-cuda12x", "cupy-cuda13x")
    session.install("-e", ".[dask,plot]", *group("test"), *libraries)
    session.run("pytest", *session.posargs)


@nox.session
def dry_gpu(session):
    """Run the CuPy tests with no GPU, on tests/dry_device. It needs Linux and g++."""
    session.install("-e", ".[dask,plot]", *group("test"), *group("dry-gpu"))
    session.run("pytest", *ON_DRY_DEVICE, *session.posargs)


@nox.session
def lint(session):
    """Check style, and that imports point down the layers."""
    session.install(*group("lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports", env={"PYTHONPATH": "src"})


@nox.session
def types(session):
    """Check the source's annotations."""
    session.install("-e", ".", *group("types"))
    session.run("mypy")


@nox.session
def demo(session):
    """Run the demonstration."""
    session.install("-e", ".[plot]")
    session.run("python", "examples/demo.py")


@nox.session
def benchmarks(session):
    """Run one benchmark: `nox -s benchmarks -- fit cancer adult`. The default is `fit`."""
    session.install("-e", ".[dask,plot]", *group("benchmarks"))
    name, *arguments = session.posargs or ["fit"]
    # adelie needs NumPy 1.
    adelie = Path(session.create_tmp()).resolve() / "adelie"
    if name in {"fit", "paths"} and not adelie.exists():
        session.run("python", "-m", "venv", adelie)
        session.run(
            adelie / "bin/pip", "install", "-q", "adelie", "numpy<2", "threadpoolctl", external=True
        )
    session.run(
        "python",
        "-m",
        f"benchmarks.{name}",
        *arguments,
        env={"ADELIE_PYTHON": str(adelie / "bin/python")},
    )


@nox.session(reuse_venv=False)
@nox.parametrize("source", ["wheel", "git"])
def install(session, source):
    """Install into a clean environment, and run the README's example outside the checkout."""
    example = re.search(
        r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL
    )[1]
    with tempfile.TemporaryDirectory() as folder:
        if source == "wheel":
            session.run("python", "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, ".")
        session.install(
            next(Path(folder).glob("*.whl")).as_posix()
            if source == "wheel"
            else f"git+{ROOT.as_uri()}"
        )
        with session.chdir(folder):
            session.run("python", "-c", example)


@nox.session(python="3.11")
@nox.parametrize("device", ["host", "dry"])
def oldest(session, device):
    """Run the tests with the oldest versions of the dependencies that are declared.

    On the host that is NumPy, array-api-strict, and PyTorch if `tests` would have it. CuPy has an
    environment of its own, because a CUDA build of PyTorch brings other versions of its libraries.
    """
    extras = PROJECT["project"]["optional-dependencies"]
    declared = [*PROJECT["project"]["dependencies"], *extras["plot"], *extras["dask"]]
    floors = [need.replace(">=", "==") for need in declared]
    libraries = group("dry-gpu") if device == "dry" else large_libraries("torch")
    session.install("-e", ".", *floors, *group("test"), *libraries)
    options = ON_DRY_DEVICE if device == "dry" else ()
    # Old releases use what newer ones around them have deprecated.
    session.run("pytest", *options, "-W", "ignore::DeprecationWarning", *session.posargs)
