"""Checks an estimator's parameters, and resolves them into Settings."""

import warnings
from collections.abc import Callable, Mapping
from math import inf
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np
from sklearn.utils import check_random_state

from logitfit import backends
from logitfit.fitting import SOLVERS, Settings
from logitfit.fitting.settings import HostArray

Rule: TypeAlias = tuple[Callable[[Any], bool], str]

_MEANING_AUTO = ("lbfgs", "liblinear", "newton-cg", "newton-cholesky", "sag", "saga", "qn")
_N_SEEDS = 2**31  # as many as `randint` can draw where its integers have 32 bits


def _is_real(value: Any) -> bool:
    return type(value) is float or (isinstance(value, Real) and not isinstance(value, bool))


def _is_whole(value: Any) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def _one_of(*options: str | None) -> Rule:
    return lambda v: isinstance(v, str | None) and v in options, f"one of {options}"


def _or_none(rule: Rule) -> Rule:
    return lambda v: v is None or rule[0](v), f"None or {rule[1]}"


_FLAG: Rule = (lambda v: isinstance(v, bool | np.bool_), "True or False")
_COUNT: Rule = (lambda v: _is_whole(v) and v >= 1, "an integer of at least 1")
RULES: dict[str, Rule] = {
    "penalty": _one_of("auto", "l1", "l2", "elasticnet", None),
    "C": (lambda v: _is_real(v) and v > 0, "a number in the range (0, inf]"),
    "l1_ratio": _or_none((lambda v: _is_real(v) and 0 <= v <= 1, "a number in the range [0, 1]")),
    "fit_intercept": _FLAG,
    "standardize": _FLAG,
    "warm_start": _FLAG,
    "class_weight": (
        lambda v: v is None or isinstance(v, Mapping) or (isinstance(v, str) and v == "balanced"),
        "None, 'balanced' or a dict",
    ),
    "solver": _one_of(*SOLVERS, *_MEANING_AUTO),
    "tol": _or_none((lambda v: _is_real(v) and 0 <= v < inf, "a number of at least 0")),
    "max_iter": _or_none(_COUNT),
    "learning_rate": (
        lambda v: v == "auto" if isinstance(v, str) else _is_real(v) and 0 < v < inf,
        "'auto' or a positive number",
    ),
    "batch_size": _or_none(_COUNT),
    "random_state": _or_none(
        (
            lambda v: isinstance(v, np.random.RandomState) or (_is_whole(v) and v >= 0),
            "a seed or a RandomState",
        )
    ),
    "backend": _one_of(*backends.NAMES),
    "n_jobs": _or_none((lambda v: _is_whole(v) and v != 0, "an integer other than 0")),
    "verbose": (lambda v: isinstance(v, Integral | np.bool_) and int(v) >= 0, "True or False"),
    "one_standard_error": _FLAG,
    "refit": _FLAG,
    "use_legacy_attributes": (lambda v: v is False, "False"),
}


def check(owner: str, parameters: Mapping[str, Any]) -> None:
    """Raise ValueError for the first parameter that breaks its rule."""
    for name, value in parameters.items():
        if (rule := RULES.get(name)) and not rule[0](value):
            raise ValueError(
                f"The {name!r} parameter of {owner} must be {rule[1]}. Got {value!r} instead."
            )


def strength(penalty: str | None, C: float, l1_ratio: float | None) -> tuple[float, float]:
    """Return the C and l1_ratio that hold, once `penalty` has had its say."""
    if penalty == "elasticnet" and l1_ratio is None:
        raise ValueError("l1_ratio must be specified when penalty is elasticnet.")
    if penalty in {"auto", "elasticnet"}:
        return float(C), float(l1_ratio or 0)
    implied = float(penalty == "l1")
    ignored = [f"l1_ratio={l1_ratio}"] if l1_ratio and l1_ratio != implied else []
    ignored += [f"C={C}"] if penalty is None and C not in {1, inf} else []
    if ignored:
        warnings.warn(
            f"penalty={penalty!r} conflicts with {' and '.join(ignored)}; penalty wins.",
            stacklevel=5,
        )
    return inf if penalty is None else float(C), implied


def _per_feature(name: str, values: Any, n_features: int, default: float) -> HostArray:
    try:
        listed = np.asarray(values)
        array = np.where(np.equal(listed, None), default, listed).astype(float)  # type: ignore[call-overload]
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers. Got {values!r}.") from error
    if array.shape not in {(), (n_features,)} or np.isnan(array).any():
        raise ValueError(
            f"{name} must be a number, or one for each of the {n_features} features, without NaN."
        )
    return np.broadcast_to(array, n_features)


def _penalty_factor(values: Any, n_features: int) -> HostArray | None:
    if values is None:
        return None
    factors = _per_feature("penalty_factor", values, n_features, 1.0)
    if not ((factors >= 0) & (factors < inf)).all():
        raise ValueError(
            "penalty_factor must be finite and at least 0. To fix a coefficient, use bounds."
        )
    return factors


def _bounds(bounds: Any, n_features: int) -> tuple[HostArray, HostArray] | None:
    if bounds is None:
        return None
    if not isinstance(bounds, tuple | list | np.ndarray) or len(bounds) != 2:
        raise ValueError(f"bounds must be a pair (lower, upper). Got {bounds!r}.")
    lower = _per_feature("bounds[0]", bounds[0], n_features, -inf)
    upper = _per_feature("bounds[1]", bounds[1], n_features, inf)
    if (wrong := np.flatnonzero((lower > upper) | (lower == inf) | (upper == -inf))).size:
        raise ValueError(
            f"bounds leave no value for feature {wrong[0]}: [{lower[wrong[0]]}, {upper[wrong[0]]}]."
        )
    return (lower, upper) if np.isfinite([lower, upper]).any() else None


def settings_from(parameters: Mapping[str, Any], n_features: int) -> Settings:
    """Resolve checked parameters. Any that an estimator lacks keep their defaults."""
    get = parameters.get
    C, l1_ratio = strength(get("penalty", "auto"), get("C", 1.0), get("l1_ratio"))
    solver, rate = get("solver", "auto"), get("learning_rate", "auto")
    return Settings(
        C=C,
        l1_ratio=l1_ratio,
        fit_intercept=bool(parameters["fit_intercept"]),
        standardize=bool(get("standardize")),
        penalty_factor=_penalty_factor(get("penalty_factor"), n_features),
        bounds=_bounds(get("bounds"), n_features),
        solver="auto" if solver in _MEANING_AUTO else solver,
        tol=get("tol"),
        max_iter=get("max_iter"),
        learning_rate=None if isinstance(rate, str) else float(rate),
        batch_size=get("batch_size"),
        seed=int(check_random_state(get("random_state")).randint(_N_SEEDS))
        if solver == "sgd"
        else 0,
    )
