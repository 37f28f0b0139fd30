"""Runs a backend's tests, then times large float32 fits on it beside the peers that can run there.

python -m benchmarks.gpu                                   # CuPy, at full size
python -m benchmarks.gpu --backend numpy --scale 1e-4      # a trial on a CPU
"""

import argparse
import os
import subprocess
import sys
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

os.environ.setdefault("SCIPY_ARRAY_API", "1")  # scikit-learn needs it for CuPy arrays
ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "src"))

import numpy as np  # noqa: E402

from benchmarks.timing import duration, peak_bytes, processor, table  # noqa: E402
from logitfit import LogisticRegression  # noqa: E402
from logitfit.backends import select_backend, to_numpy  # noqa: E402

GAP = 1e-6
PIECE = 1 << 26  # entries that are generated, or judged in float64, at a time
PEER_SECONDS = 12  # for one peer on one workload, after which it gets no tighter tolerance


@dataclass(frozen=True)
class Workload:
    rows: int
    columns: int
    classes: int = 2
    rho: float = 0.0
    per_row: int = 0  # entries, if it is sparse
    C: float = 1.0
    l1_ratio: float = 0.0


WORKLOADS = {
    "binary, easy": Workload(20_000_000, 256),
    "binary, correlated": Workload(20_000_000, 256, rho=0.9),
    "1,000 classes": Workload(1_280_000, 1024, classes=1000, rho=0.5, C=0.01),
    "lasso": Workload(5_000_000, 500, rho=0.5, C=1e-3, l1_ratio=1),
    "sparse": Workload(5_000_000, 1_000_000, per_row=40, C=0.1),
}


def scaled(workload, scale):
    """Shrink the rows by `scale`, and the columns and classes by less."""
    shrink = scale ** (0.6 if workload.per_row else 0.25)
    classes = (
        workload.classes if workload.classes == 2 else max(3, round(workload.classes * scale**0.5))
    )
    rows, columns = max(500, round(workload.rows * scale)), max(8, round(workload.columns * shrink))
    return Workload(
        rows,
        columns,
        classes,
        workload.rho,
        workload.per_row,
        min(1.0, workload.C / scale**0.5),
        workload.l1_ratio,
    )


class Machine:
    """NumPy or CuPy, with a clock that waits for the device."""

    def __init__(self, name):
        self.name, self.backend = name, select_backend(name, None, None)
        self.xp = self.backend.cupy if name == "cupy" else np

    def describe(self):
        if self.xp is np:
            return processor()
        return self.xp.cuda.runtime.getDeviceProperties(0)["name"].decode()

    def timed(self, call):
        wait = self.xp.cuda.runtime.deviceSynchronize if self.name == "cupy" else lambda: None
        wait()
        start = time.perf_counter()
        result = call()
        wait()
        return time.perf_counter() - start, result

    def release(self):
        if self.name == "cupy":
            self.xp.get_default_memory_pool().free_all_blocks()

    def extra_bytes(self, call):
        """The most that a call adds to the device's memory."""
        if self.xp is np:
            return peak_bytes(call)
        self.release()
        pool = self.xp.get_default_memory_pool()
        before = pool.total_bytes()
        call()
        return pool.total_bytes() - before


def pieces(w):
    step = PIECE // max(w.per_row or w.columns, w.classes)
    return [slice(start, min(start + step, w.rows)) for start in range(0, w.rows, step)]


def generate(machine, w):
    """Draw X on the device, and labels from a softmax model whose scores have spread 2."""
    xp, rng = machine.xp, machine.xp.random.default_rng(0)
    if w.per_row:
        # One entry from each band of columns, with the early ones in a band the most frequent.
        band = w.columns // w.per_row
        columns = (band ** rng.random((w.rows, w.per_row), dtype=xp.float32)).astype(xp.int32)
        columns = xp.clip(columns - 1, 0, band - 1) + band * xp.arange(w.per_row, dtype=xp.int32)
        parts = (
            xp.ones(columns.size, xp.float32),
            columns.ravel(),
            xp.arange(w.rows + 1, dtype=xp.int32) * w.per_row,
        )
        X = machine.backend.sparse.csr_matrix(parts, shape=(w.rows, w.columns))
    else:
        lags = abs(np.subtract.outer(*[np.arange(w.columns)] * 2))
        mixing = xp.asarray(np.linalg.cholesky(w.rho**lags).T, xp.float32)
        X = xp.empty((w.rows, w.columns), xp.float32)
        for rows in pieces(w):
            X[rows] = rng.standard_normal(X[rows].shape, dtype=xp.float32) @ mixing
    coef = rng.standard_normal((w.columns, w.classes), dtype=xp.float32)
    coef[xp.arange(w.columns) % (10 if w.l1_ratio else 1) != 0] = 0
    first = X[: min(w.rows, 10_000)] @ coef
    coef *= (2 if w.classes > 2 else 2**0.5) / first.std(axis=0)
    middle, y = (X[: min(w.rows, 10_000)] @ coef).mean(axis=0), xp.empty(w.rows, xp.int64)
    for rows in pieces(w):
        scores = X[rows] @ coef - middle
        y[rows] = (scores - xp.log(-xp.log(rng.random(scores.shape)))).argmax(axis=1)
    y[: w.classes] = xp.arange(w.classes)
    return X, y


def objective(machine, w, X, y, answer):
    """F in float64, by code that shares nothing with any contender."""
    xp = machine.xp
    coef, intercept = (xp.asarray(to_numpy(part), xp.float64) for part in answer)
    coef = coef.reshape(-1, w.columns)
    total = float(w.l1_ratio * abs(coef).sum() + (1 - w.l1_ratio) / 2 * (coef**2).sum()) / w.C
    for rows in pieces(w):
        scores = X[rows].astype(xp.float64) @ coef.T + intercept.ravel()
        scores = xp.hstack([0 * scores, scores]) if len(coef) == 1 else scores
        scores -= scores.max(axis=1, keepdims=True)
        total += float(
            (xp.log(xp.exp(scores).sum(axis=1)) - scores[xp.arange(len(scores)), y[rows]]).sum()
        )
    return total


def cuml(machine, w, X, y, tol):
    from cuml import LogisticRegression as Peer

    model = Peer(penalty="l1" if w.l1_ratio else "l2", C=w.C, tol=tol, max_iter=2000).fit(X, y)
    return model.coef_, model.intercept_


def scikit_learn(machine, w, X, y, tol):
    import sklearn
    from sklearn.linear_model import LogisticRegression as Peer

    if w.l1_ratio or (w.per_row and machine.name == "cupy"):
        raise NotImplementedError
    with sklearn.config_context(array_api_dispatch=machine.name == "cupy"):
        model = Peer(C=w.C, tol=tol, max_iter=300).fit(X, y)
    return model.coef_, model.intercept_


def pytorch(machine, w, X, y, tol):
    import torch

    if w.l1_ratio or w.per_row:
        raise NotImplementedError
    X, y, scores = torch.from_dlpack(X), torch.from_dlpack(y), 1 if w.classes == 2 else w.classes
    coef, intercept = (
        X.new_zeros(shape, requires_grad=True) for shape in ((scores, w.columns), scores)
    )
    targets, functional = y.float()[:, None], torch.nn.functional
    solver = torch.optim.LBFGS(
        [coef, intercept],
        max_iter=300,
        tolerance_grad=tol,
        tolerance_change=0,
        line_search_fn="strong_wolfe",
    )

    def closure():
        solver.zero_grad()
        z = functional.linear(X, coef, intercept)
        loss = (
            functional.binary_cross_entropy_with_logits(z, targets)
            if scores == 1
            else functional.cross_entropy(z, y)
        )
        loss = loss + coef.square().sum() / (2 * w.C * w.rows)
        loss.backward()
        return loss

    solver.step(closure)
    return coef, intercept


def time_peer(machine, peer, w, data, best):
    """Return the seconds at the loosest tolerance that reaches the gap, or a word on why not."""
    spent = 0
    for tol in 10.0 ** -np.arange(2, 8.1, 0.5):
        try:
            seconds, answer = machine.timed(lambda tol=tol: peer(machine, w, *data, tol))
        except (ImportError, NotImplementedError):
            return "n/a"
        except Exception as error:  # one peer's failure must not cost the rest of the table
            return type(error).__name__
        gap, spent = objective(machine, w, *data, answer) / best - 1, spent + seconds
        if gap <= GAP:  # again if there is time, in case that run paid for warming up
            return (
                min(seconds, machine.timed(lambda tol=tol: peer(machine, w, *data, tol))[0])
                if seconds < 3
                else seconds
            )
        if spent > PEER_SECONDS:
            break
    return f"gap {gap:.0e} after {duration(seconds)}"


def measure(machine, name, w):
    X, y = generate(machine, w)

    def fit(X=X, y=y, tol=None):
        return LogisticRegression(C=w.C, l1_ratio=w.l1_ratio, tol=tol, backend=machine.name).fit(
            X, y
        )

    def value(model):
        return objective(machine, w, X, y, (model.coef_, model.intercept_))

    best = value(fit(tol=1e-8))
    seconds, model = sorted((machine.timed(fit) for _ in range(3)), key=lambda run: run[0])[1]
    size = X.data.nbytes + X.indices.nbytes if w.per_row else X.nbytes
    extra = machine.extra_bytes(fit) / size
    on_host = (X.get(), y.get()) if machine.name == "cupy" else (X, y)
    from_host = machine.timed(lambda: fit(*on_host))[0]
    machine.release()
    peers = [time_peer(machine, peer, w, (X, y), best) for peer in (cuml, scikit_learn, pytorch)]
    times = [peer for peer in peers if isinstance(peer, float)]
    return [
        f"{name}, {w.rows:,} x {w.columns:,}",
        duration(seconds),
        duration(from_host),
        f"{max(0, value(model) / best - 1):.0e}",
        f"{model.n_passes_:.1f}",
        f"{extra:.0%}",
        *(duration(peer) if isinstance(peer, float) else peer for peer in peers),
        f"{min(times) / seconds:.1f}x" if times else "",
    ]


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--backend", choices=["cupy", "numpy"], default="cupy")
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--no-tests", action="store_true")
    options = parser.parse_args(arguments)
    machine, rows, failed = Machine(options.backend), [], False
    if not options.no_tests:
        failed = bool(
            subprocess.call(
                [
                    sys.executable,
                    "-m",
                    "pytest",
                    "-q",
                    "--backend",
                    options.backend,
                    "--continue-on-collection-errors",
                ],
                cwd=ROOT,
            )
        )
    header = "Workload|Resident|From host|Gap|Passes|Memory / X|cuML|scikit-learn|PyTorch|Ratio"
    print(machine.describe(), table(header.split("|"), []), sep="\n\n")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, workload in WORKLOADS.items():
            rows.append(measure(machine, name, scaled(workload, options.scale)))
            print("| " + " | ".join(rows[-1]) + " |", flush=True)
            machine.release()
    return rows, failed


if __name__ == "__main__":
    sys.exit(main()[1])
