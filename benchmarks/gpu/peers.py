"""The other libraries that can fit on a card, and the search for each one's best tolerance."""

import math
import time
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

from benchmarks.gpu.limits import OutOfTimeError, time_limit
from benchmarks.gpu.problems import GAP
from benchmarks.timing import duration

TOLERANCES = [10 ** (-half / 2) for half in range(2, 19)]  # down to where float32 has no digits
MAX_ITER = 2000  # so that the tolerance is what ends a fit
WARM_UP_ITER = 2  # enough to load the libraries and compile every kernel
REPEAT_SECONDS = 1  # a longer fit is timed once, since it is warm and the search needs the time


def cuml(problem, tol, max_iter):
    from cuml import LogisticRegression

    penalty = "l1" if problem.w.l1_ratio else "l2"
    model = LogisticRegression(penalty=penalty, C=problem.w.C, tol=tol, max_iter=max_iter)
    return model.fit(problem.X, problem.y)


def scikit_learn(solver, problem, tol, max_iter):
    from sklearn import config_context
    from sklearn.linear_model import LogisticRegression
    from sklearn.utils import get_tags

    w, model = problem.w, LogisticRegression(solver=solver, tol=tol, max_iter=max_iter)
    # From 1.10, newton-cg takes device arrays, and alpha = 1 / C takes the place of C.
    if w.l1_ratio or w.per_row or not get_tags(model).array_api_support:
        raise NotImplementedError
    model.set_params(**{"alpha": 1 / w.C} if hasattr(model, "alpha") else {"C": w.C})
    with config_context(array_api_dispatch=problem.machine.is_card):
        return model.fit(problem.X, problem.y)


def pytorch(problem, tol, max_iter):
    w, torch = problem.w, problem.machine.torch()
    if w.l1_ratio or w.per_row:
        raise NotImplementedError
    X, y, functional = *map(torch.from_dlpack, (problem.X, problem.y)), torch.nn.functional
    scores, loss_of = w.classes, functional.cross_entropy
    if w.classes == 2:
        scores, loss_of, y = 1, functional.binary_cross_entropy_with_logits, y.float()[:, None]
    coef = X.new_zeros((scores, w.columns), requires_grad=True)
    intercept = X.new_zeros(scores, requires_grad=True)
    solver = torch.optim.LBFGS(
        [coef, intercept],
        max_iter=max_iter,
        tolerance_grad=tol,
        tolerance_change=0,
        line_search_fn="strong_wolfe",
    )

    def closure():
        solver.zero_grad()
        loss = loss_of(functional.linear(X, coef, intercept), y)
        loss = loss + coef.square().sum() / (2 * w.C * w.rows)
        loss.backward()
        return loss

    solver.step(closure)
    return SimpleNamespace(coef_=coef, intercept_=intercept)


PEERS = {
    "cuML": cuml,
    "sklearn lbfgs": partial(scikit_learn, "lbfgs"),
    "sklearn newton-cg": partial(scikit_learn, "newton-cg"),
    "PyTorch L-BFGS": pytorch,
}


@dataclass(frozen=True)
class Outcome:
    text: str
    seconds: float = math.inf  # to reach the gap
    is_bound: bool = False  # it ran out of time, and would take longer than `seconds`


def warm_up(peer, problem):
    peer(problem, TOLERANCES[-1], WARM_UP_ITER)


def race(peer, problem, seconds):
    """Time a peer at the loosest tolerance that reaches the gap, searching for `seconds`."""
    machine, missed, reached, index = problem.machine, -1, len(TOLERANCES), 0
    best, longest, closest, started = None, 0, math.inf, None
    try:
        with time_limit(seconds):
            while missed < index < reached:
                started = time.perf_counter()
                took, model = machine.timed(partial(peer, problem, TOLERANCES[index], MAX_ITER))
                started, gap = None, problem.gap(problem.value(model))
                if gap <= GAP:
                    best, reached, index = took, index, index - 1
                    continue
                missed, longest, closest = index, max(longest, took), min(closest, gap)
                # The gap falls about tenfold a step, so half of the way can be skipped.
                steps = int(math.log10(gap / GAP) / 2) if math.isfinite(gap) else 1
                index = min(index + max(1, steps), reached - 1)
            if best is None:
                return Outcome(f"stalls at {closest:.0e}")
            if best < REPEAT_SECONDS:
                fit = partial(peer, problem, TOLERANCES[reached], MAX_ITER)
                best = machine.median(fit, REPEAT_SECONDS)[0]
    except OutOfTimeError:
        if best is None:
            longest = max(longest, time.perf_counter() - started if started else 0)
            progress = f" (gap {closest:.0e})" if math.isfinite(closest) else ""
            return Outcome(f"> {duration(longest)}{progress}", longest, is_bound=True)
    return Outcome(duration(best), best)
