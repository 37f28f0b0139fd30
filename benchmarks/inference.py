"""Times a fit with its standard errors, and Firth's fit."""

import numpy as np
import statsmodels.api as sm
from glum import GeneralizedLinearRegressor
from scipy.special import expit

from benchmarks import datasets
from benchmarks.timing import duration, median_time, table, timed
from logitfit import FirthLogisticRegression, LogisticRegression, summarize


def ours(X, y):
    return summarize(LogisticRegression(penalty=None).fit(X, y), X, y).std_err


def statsmodels(X, y):
    return sm.Logit(y, sm.add_constant(X), check_rank=False).fit(disp=0).bse


def glum(X, y):
    model = GeneralizedLinearRegressor(family="binomial", alpha=0).fit(X, y)
    return model.std_errors(X, y, robust=False, dispersion=1.0, expected_information=True)


def exact_newton(X, y):
    """The textbook method: the whole Hessian at every step."""
    design, coef, step = np.column_stack([np.ones(len(X)), X]), np.zeros(X.shape[1] + 1), np.inf
    while np.max(np.abs(step)) > 1e-8:
        p = expit(design @ coef)
        rows = design * np.sqrt(p * (1 - p))[:, None]
        step = np.linalg.solve(rows.T @ rows, (y - p) @ design)
        coef += step
    return coef


def main():
    rows = []

    def compare(job, seconds, peer, peer_seconds):
        rows.append(
            [
                job,
                duration(seconds),
                f"{peer}, {duration(peer_seconds)}",
                f"{peer_seconds / seconds:.2g}x",
            ]
        )

    X, y = datasets.synthetic(1_000_000, 100, rho=0.5)
    seconds = median_time(lambda: ours(X, y))
    for peer in (statsmodels, glum):
        np.testing.assert_allclose(peer(X, y), ours(X, y), rtol=1e-3)
        compare(
            "fit and summary, 1M x 100",
            seconds,
            peer.__name__,
            timed(lambda peer=peer: peer(X, y))[0],
        )
    X, y = datasets.synthetic(100_000, 50, rho=0.5)
    seconds = median_time(lambda: FirthLogisticRegression().fit(X, y))
    compare(
        "Firth, 100,000 x 50",
        seconds,
        "an ordinary exact Newton fit",
        median_time(lambda: exact_newton(X, y)),
    )
    ordinary = median_time(lambda: LogisticRegression(penalty=None).fit(X, y))
    compare("Firth, 100,000 x 50", seconds, "our own unpenalised fit", ordinary)
    print(table(["Job", "logitfit", "Beside", "Its time over ours"], rows))


if __name__ == "__main__":
    main()
