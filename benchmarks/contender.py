"""Times one peer on one workload, in a process of its own that can be cut short.

Run as a module, this is that process: it answers each request on standard input with a line.
"""

import json
import os
import select
import subprocess
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

from threadpoolctl import threadpool_limits

from benchmarks import peers, workloads
from benchmarks.timing import median_time, timed

START_UP = 120  # seconds for imports, loading and compiling


@dataclass(frozen=True)
class Entry:
    peer: str
    tol: float
    threads: int
    seconds: float
    value: float


class Contender:
    def __init__(self, peer, workload):
        # adelie needs NumPy 1, so it lives in another environment.
        python = os.environ.get("ADELIE_PYTHON") if peer == "adelie" else None
        self.peer = peer
        self.process = subprocess.Popen(
            [python or sys.executable, "-m", __name__, peer, workload],
            cwd=Path(__file__).parents[1],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        self.ready = self._answer(START_UP) is not None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.communicate()

    def _answer(self, limit):
        waiting = select.select([self.process.stdout], [], [], limit)[0]
        line = self.process.stdout.readline() if waiting else ""
        return json.loads(line) if line else None

    def run(self, tol, threads, limit=None, *, repeat=False):
        """Return an Entry, or None if the peer failed or took over `limit` seconds."""
        print(json.dumps([tol, threads, repeat]), file=self.process.stdin, flush=True)
        answer = self._answer(limit)
        return answer and Entry(self.peer, tol, threads, *answer)

    def tune(self, goal, limit):
        """Find the loosest tolerance that reaches `goal`, then the better thread count."""
        for tol in peers.PEERS[self.peer].tolerances:
            entry = self.run(tol, os.cpu_count(), limit + 3)
            if entry is None or (entry.value > goal and entry.seconds > limit):
                return None
            if entry.value <= goal:
                break
        else:
            return None
        if entry.seconds > limit:
            return entry
        entries = [self.run(tol, n, repeat=entry.seconds < 2) for n in {1, os.cpu_count()}]
        reached = [e for e in entries if e and e.value <= goal]
        return min(reached or [entry], key=lambda e: e.seconds)


def serve(peer_name, workload_name):
    # Peers print from C, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    warnings.simplefilter("ignore")
    peer, workload = peers.PEERS[peer_name], workloads.WORKLOADS[workload_name]
    X, y = workloads.load(workload_name)
    problem = workload.C, workload.l1_ratio
    few = slice(None, None, max(1, len(y) // 2000))
    peer.fit(X[few][:, :50].copy(), y[few].copy(), *problem, peer.tolerances[0], 1)
    print("[]", file=answers, flush=True)
    for line in sys.stdin:
        tol, threads, repeat = json.loads(line)

        def fit(tol=tol, threads=threads):
            return peer.fit(X, y, *problem, tol, threads)

        with threadpool_limits(threads):
            seconds, answer = timed(fit)
            seconds = median_time(fit, 0.5) if repeat else seconds
        value = workloads.objective(X, y, *answer, *problem)
        print(json.dumps([seconds, value]), file=answers, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
