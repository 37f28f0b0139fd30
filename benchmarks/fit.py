"""Times `fit` beside the fastest peer, at equal accuracy. Prints a table and draws a chart."""

import argparse
import json
import statistics
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from benchmarks import datasets, peers, workloads
from benchmarks.contender import Contender
from benchmarks.timing import duration, median_time, peak_bytes, processor, table
from logitfit import LogisticRegression

PAUSE = 0.2  # seconds for the last contender's idle threads to stop spinning
SEARCH_LIMIT = 25  # seconds for one fit by a peer, until a faster peer is known


@dataclass
class Row:
    name: str
    seconds: float
    peer: str
    peer_seconds: float
    gap: float
    passes: float
    peak_share: float
    products: float

    @property
    def ratio(self):
        return self.peer_seconds / self.seconds

    def cells(self):
        return (
            self.name,
            duration(self.seconds),
            f"{self.peer}, {duration(self.peer_seconds)}",
            f"{self.ratio:.1f}x",
            f"{max(self.gap, 0):.0e}",
            f"{self.passes:.1f}",
            f"{self.peak_share:.0%}",
            f"{self.products:.0f}",
        )


HEADER = [
    "Workload",
    "logitfit",
    "Fastest peer",
    "Ratio",
    "Gap",
    "Passes",
    "Memory / X",
    "Time / `X @ w`",
]


def search(name, X, y, goal, allowed):
    """Tune every peer that applies. Return those within 1.5 times of the fastest."""
    entries, limit = [], SEARCH_LIMIT
    for peer in allowed:
        if peers.applies(peers.PEERS[peer], X, y, workloads.WORKLOADS[name].l1_ratio):
            with Contender(peer, name) as contender:
                if not contender.ready:
                    print(f"{name}: {peer} did not start; is it installed?")
                elif entry := contender.tune(goal, limit):
                    entries.append(entry)
                    limit = min(limit, 1.5 * entry.seconds)
    return [asdict(entry) for entry in entries if entry.seconds <= limit]


def finalists(name, X, y, goal, options):
    """Return the best peers' settings. The search is slow, so its outcome is kept."""
    file = datasets.CACHE / f"{name}.json"
    if options.search or not file.exists():
        file.write_text(json.dumps(search(name, X, y, goal, options.peers)))
    return sorted(json.loads(file.read_text()), key=lambda entry: entry["seconds"])[:2]


def measure(name, options):
    workload, (X, y) = workloads.WORKLOADS[name], workloads.load(name)
    problem = workload.C, workload.l1_ratio

    def fit(tol=None):
        return LogisticRegression(C=workload.C, l1_ratio=workload.l1_ratio, tol=tol).fit(X, y)

    def value(model):
        return workloads.objective(X, y, model.coef_, model.intercept_, *problem)

    model, best = fit(), value(fit(tol=1e-10))
    settings = finalists(name, X, y, best * (1 + workloads.GAP), options)
    ours, theirs = [], {}
    for entry in settings:
        with Contender(entry["peer"], name) as contender:
            # Taking turns spreads a shared machine's slow spells over both sides.
            for _ in range(options.rounds):
                for threads in (
                    {entry["threads"], 1} if entry["seconds"] < 0.5 else {entry["threads"]}
                ):
                    time.sleep(PAUSE)
                    result = contender.run(entry["tol"], threads, repeat=entry["seconds"] < 0.5)
                    best = min(best, result.value)
                    if threads == entry["threads"] or result.value <= best * (1 + workloads.GAP):
                        theirs.setdefault((entry["peer"], threads), []).append(result.seconds)
                time.sleep(PAUSE)
                ours.append(median_time(fit, 0.5))
    if not theirs:
        raise SystemExit(f"No peer reached the gap on {name} within {SEARCH_LIMIT} s.")
    peer = min(theirs, key=lambda peer: statistics.median(theirs[peer]))
    seconds, vector = statistics.median(ours), np.ones(X.shape[1], X.dtype)
    size = X.nbytes if isinstance(X, np.ndarray) else X.data.nbytes + X.indices.nbytes
    gap, products = value(model) / best - 1, seconds / median_time(lambda: X @ vector, 0.1)
    peer_seconds = statistics.median(theirs[peer])
    return Row(
        name, seconds, peer[0], peer_seconds, gap, model.n_passes_, peak_bytes(fit) / size, products
    )


def draw(rows, file):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 1 + 0.32 * len(rows)), layout="constrained")
    ax = figure.subplots()
    bars = ax.barh([row.name for row in rows], [row.ratio for row in rows])
    ax.bar_label(
        bars, [f"{row.ratio:.1f}x {row.peer}" for row in rows], padding=3, fontsize="small"
    )
    ax.axvline(1, color="0.3", linewidth=1)
    ax.set(
        xlim=(0, 1.3 * max(row.ratio for row in rows)),
        xlabel="speed over the fastest peer's, at equal accuracy",
    )
    ax.invert_yaxis()
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=110)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"'other', or any of: {' '.join(workloads.WORKLOADS)}"
    )
    parser.add_argument("--search", action="store_true", help="tune the peers again")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each side")
    parser.add_argument("--peers", nargs="+", default=list(peers.PEERS), choices=list(peers.PEERS))
    parser.add_argument(
        "--chart", type=Path, default=Path(__file__).parent / "output" / "speed.png"
    )
    options = parser.parse_args(arguments)
    names = workloads.OTHER if options.names == ["other"] else options.names or workloads.MAIN
    print(processor(), table(HEADER, []), sep="\n\n")
    rows = []
    for name in names:
        rows.append(measure(name, options))
        print("| " + " | ".join(rows[-1].cells()) + " |", flush=True)
    draw(rows, options.chart)
    return rows


if __name__ == "__main__":
    main()
