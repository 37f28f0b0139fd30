"""Checks `gap_` against an extended-precision reference, on many tables of stiff columns.

python -m benchmarks.proofs 0 4000    # the first seed, and one more than the last
"""

import sys
import warnings
from collections import Counter

import numpy as np

from benchmarks.timing import table
from logitfit import LogisticRegression
from tests.hostile import SharpTruth, hostile_fit

MOST_STEPS = 500  # so that a fit which crawls is counted, and not waited for


def outcome(seed):
    X, y, weights, given, parameters = hostile_fit(seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = LogisticRegression(**{"max_iter": MOST_STEPS} | parameters).fit(given, y, weights)
    with np.errstate(all="ignore"):
        true = SharpTruth(model, X, y, weights).relative_gap() if model.gap_ < np.inf else 0
    if true > model.gap_ or (model.converged_ and model.gap_ > 1e-6):
        return "WRONG"
    if model.converged_:
        return "converged"
    if "no optimum" in str(caught[0].message):
        return "separated"
    if "max_iter" in parameters:
        return "cut short, " + ("with a bound" if model.gap_ < np.inf else "with none")
    return "WARNED"


def main(first=0, stop=4000):
    counts = Counter()
    for seed in range(first, stop):
        counts[result := outcome(seed)] += 1
        if result.isupper():
            print(seed, result, flush=True)
    print(table(["Outcome", "Fits"], sorted(counts.items())))
    return counts["WRONG"]


if __name__ == "__main__":
    sys.exit(bool(main(*map(int, sys.argv[1:]))))
