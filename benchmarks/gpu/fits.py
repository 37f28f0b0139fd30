"""Whole fits, beside the peers."""

import math
import time
from functools import partial

from benchmarks.gpu.limits import FAILURE, explain
from benchmarks.gpu.peers import PEERS, WARM_UP_ITER, Outcome, race, warm_up
from benchmarks.gpu.problems import GAP, WORKLOADS, Problem
from benchmarks.gpu.tables import Job, Table
from benchmarks.timing import duration

TARGET_RATIO = 3  # the fastest peer's time over ours
TARGET_SECONDS = {"easy": 0.15, "correlated": 0.15}  # for 20M x 256, resident on an H100
PEER_SHARE = 0.7  # of the time that is left; the rest is for our fits on PyTorch and from the host
LEAST_PEER_SECONDS = 1  # even on a row that is late
COLUMNS = [
    *("Workload", "Shape", "Resident", "Passes", "Gap", "Extra memory", "From host", "On PyTorch"),
    *PEERS,
    *("Ratio", "Targets"),
]


def verdict(name, ours, outcomes, at_full_size):
    cells, targets = {"Ratio": "no peer"}, []
    fastest = min(outcomes, key=lambda outcome: outcome.seconds, default=Outcome(""))
    if math.isfinite(fastest.seconds):
        ratio = fastest.seconds / ours
        cells["Ratio"] = f"{'> ' * fastest.is_bound}{ratio:.2f}x"
        short = "open" if fastest.is_bound else "missed"
        targets.append(f"{TARGET_RATIO}x {'met' if ratio >= TARGET_RATIO else short}")
    if at_full_size and (most := TARGET_SECONDS.get(name)):
        targets.append(f"{most} s {'met' if ours <= most else 'missed'}")
    return cells | {"Targets": ", ".join(targets)}


def attempt(problem, call):
    """Return a contender's result, or an Outcome that says why there is none."""
    try:
        return call()
    except (ImportError, NotImplementedError):
        return Outcome("n/a")
    except Exception as error:  # one contender's failure must not cost the rest of the row
        return Outcome(explain(error))
    finally:
        problem.machine.release()


def peer_outcomes(problem, deadline):
    ready = []
    for name, peer in PEERS.items():
        if excuse := attempt(problem, partial(warm_up, peer, problem)):
            yield name, excuse
        else:
            ready.append(name)
    end = deadline - (1 - PEER_SHARE) * (deadline - time.monotonic())
    for done, name in enumerate(ready):
        seconds = max(LEAST_PEER_SECONDS, (end - time.monotonic()) / (len(ready) - done))
        yield name, attempt(problem, partial(race, PEERS[name], problem, seconds))


def other_way(problem, backend, X, y):
    """Time our fit with another backend or place of the data, and show its gap if it misses."""
    fit = partial(problem.estimator(backend=backend).fit, X, y)
    took, model = problem.machine.median(fit)
    gap = problem.gap(problem.value(model))
    return Outcome(duration(took) + ("" if gap <= GAP else f" (gap {gap:.0e})"))


def on_pytorch(problem):
    if problem.w.per_row:
        raise NotImplementedError
    X, y = map(problem.machine.torch().from_dlpack, (problem.X, problem.y))
    problem.estimator(backend="torch", max_iter=WARM_UP_ITER).fit(X, y)
    return other_way(problem, "torch", X, y)


def from_host(problem):
    if not problem.machine.is_card:
        raise NotImplementedError
    return other_way(problem, "cupy", problem.X.get(), problem.y.get())


def measure(name, options, seconds):
    """Yield the cells that matter most first, in case the row is cut short."""
    deadline = time.monotonic() + seconds
    problem = Problem.named(name, options)
    machine, X = problem.machine, problem.X
    yield {"Shape": problem.shape}
    extra = machine.extra_bytes(problem.fit)  # which also warms up
    size = X.data.nbytes + X.indices.nbytes if problem.w.per_row else X.nbytes
    yield {"Extra memory": f"{extra / 1e6:,.1f} MB, {extra / size:.0%} of X"}
    ours, model = machine.median(problem.fit)
    judged = partial(verdict, name, ours, at_full_size=options.scale == 1)
    yield {"Resident": duration(ours), "Passes": f"{model.n_passes_:.1f}"}
    yield {"Targets": judged([])["Targets"]}
    value, outcomes = problem.value(model), []
    problem.find_best()
    yield {"Gap": f"{problem.gap(value):.0e}"}
    for peer, outcome in peer_outcomes(problem, deadline):
        outcomes.append(outcome)
        yield {peer: outcome.text, "Gap": f"{problem.gap(value):.0e}"}  # it may have done better
    yield judged(outcomes)
    if not problem.gap(value) <= GAP:
        yield {FAILURE: "missed the gap"}
    for column, way in (("On PyTorch", on_pytorch), ("From host", from_host)):
        yield {column: attempt(problem, partial(way, problem)).text}


def tables(options):
    legend = (
        f"Warm medians, in float32, to a relative gap of {GAP:.0e}. logitfit runs on its defaults, "
        "and each peer at the loosest tolerance that reaches the gap. A peer that ran out of time "
        "shows a lower bound. The ratio is the fastest peer's time over the resident fit's."
    )
    jobs = [Job(n, partial(measure, n), WORKLOADS[n].seconds) for n in options.workloads]
    return [Table("Fits", legend, COLUMNS, jobs)]
