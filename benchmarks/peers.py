"""How each peer is called. A peer's `fit` returns (coefficients, intercept)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import sparse

# liblinear penalises the intercept, by less as this grows.
INTERCEPT_SCALING = 100.0


def _ladder(loosest, tightest):
    """Tolerances from 10^loosest down to 10^tightest, two to a decade."""
    return tuple(10 ** (k / 2) for k in range(2 * loosest, 2 * tightest - 1, -1))


@dataclass(frozen=True)
class Peer:
    fit: Callable  # (X, y, C, l1_ratio, tol, threads)
    tolerances: tuple = _ladder(-2, -11)
    ratios: Callable = lambda l1_ratio: l1_ratio == 0
    softmax: bool = True
    largest_hessian: float = np.inf


def scikit_learn(solver, X, y, C, l1_ratio, tol, threads):  # noqa: PLR0913, PLR0917
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(C=C, l1_ratio=l1_ratio, solver=solver, tol=tol, max_iter=100_000)
    model.set_params(intercept_scaling=INTERCEPT_SCALING, random_state=0).fit(X, y)
    return model.coef_, model.intercept_


def intelex(X, y, C, l1_ratio, tol, threads):
    from sklearnex.linear_model import LogisticRegression

    model = LogisticRegression(C=C, tol=tol, max_iter=100_000, n_jobs=threads).fit(X, y)
    return model.coef_, model.intercept_


def glum(X, y, C, l1_ratio, tol, threads):
    from glum import GeneralizedLinearRegressor

    model = GeneralizedLinearRegressor(
        family="binomial", alpha=1 / (C * len(y)), l1_ratio=l1_ratio, gradient_tol=tol
    ).fit(X, y)
    return model.coef_, model.intercept_


def skglm(X, y, C, l1_ratio, tol, threads):
    from skglm import SparseLogisticRegression

    model = SparseLogisticRegression(
        alpha=1 / (C * len(y)), l1_ratio=l1_ratio, tol=tol, max_iter=200
    ).fit(X, y)
    return model.coef_, model.intercept_


def liblinear_multicore(X, y, C, l1_ratio, tol, threads):
    from liblinear.liblinearutil import train

    # -R leaves the intercept unpenalised.
    options = f"-s {6 if l1_ratio else 0} -c {C} -e {tol} -B 1 -R -m {threads} -q"
    model = train(y, sparse.csr_matrix(X, dtype=float), options)
    weights = np.ctypeslib.as_array(model.w, (X.shape[1] + 1,))
    weights = weights * (1 if model.get_labels()[0] == 1 else -1)
    return weights[:-1], weights[-1]


def adelie_path(X, y, Cs, l1_ratio, tol, threads):
    """Return adelie's coefficients and intercepts for each C."""
    import adelie as ad

    n_classes = y.max() + 1
    if n_classes == 2:
        family, strengths = ad.glm.binomial(y.astype(X.dtype)), 1 / (len(y) * Cs)
    else:  # its softmax loss is divided by the number of classes
        family = ad.glm.multinomial(np.eye(n_classes, dtype=X.dtype)[y])
        strengths = 1 / (len(y) * Cs * n_classes)
    if sparse.issparse(X):
        matrix = ad.matrix.sparse(X.tocsc(), n_threads=threads)
    else:
        matrix = ad.matrix.dense(np.asfortranarray(X), n_threads=threads)
    state = ad.grpnet(
        matrix,
        family,
        alpha=l1_ratio,
        lmda_path=strengths,
        tol=tol,
        irls_tol=tol,
        early_exit=False,
        progress_bar=False,
        n_threads=threads,
        **({"groups": np.arange(X.shape[1])} if n_classes == 2 else {}),
    )
    return state.betas, state.intercepts


def adelie(X, y, C, l1_ratio, tol, threads):
    coefs, intercepts = adelie_path(X, y, np.array([C]), l1_ratio, tol, threads)
    return coefs[-1].toarray(), intercepts[-1]


def _any(l1_ratio):
    return True


def _pure(l1_ratio):
    return l1_ratio in {0, 1}


# Those that are most often fastest come first, so that the rest can be cut short.
PEERS = {
    "adelie": Peer(adelie, _ladder(-4, -14), ratios=bool, softmax=False),
    "newton-cholesky": Peer(partial(scikit_learn, "newton-cholesky"), largest_hessian=2000),
    "newton-cg": Peer(partial(scikit_learn, "newton-cg")),
    "intelex": Peer(intelex, _ladder(3, -9)),
    "glum": Peer(glum, ratios=_any, softmax=False, largest_hessian=6000),
    "lbfgs": Peer(partial(scikit_learn, "lbfgs")),
    "liblinear-multicore": Peer(liblinear_multicore, ratios=_pure, softmax=False),
    "liblinear": Peer(partial(scikit_learn, "liblinear"), ratios=_pure, softmax=False),
    "skglm": Peer(skglm, ratios=bool, softmax=False),
    "saga": Peer(partial(scikit_learn, "saga"), _ladder(-1, -8), ratios=bool),
}


def applies(peer, X, y, l1_ratio):
    n_scores = 1 if y.max() == 1 else y.max() + 1
    return (
        peer.ratios(l1_ratio)
        and (n_scores == 1 or peer.softmax)
        and n_scores * X.shape[1] <= peer.largest_hessian
    )
