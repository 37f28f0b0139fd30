"""Plain words on why a fit failed, or is not the optimum."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from sklearn.exceptions import ConvergenceWarning

from logitfit.backends import to_numpy
from logitfit.data.columns import NonFiniteError
from logitfit.fitting import Fit, Settings, Stop
from logitfit.hessian.information import CollinearError, TooManyParametersError

_MOST_NAMED = 10  # columns in one message, so that it stays readable


def name_columns(columns: Iterable[int], names: Any) -> str:
    """List columns by name, or else by position."""
    listed = [str(column) if names is None else repr(str(names[column])) for column in columns]
    rest = f" and {len(listed) - _MOST_NAMED} more" if len(listed) > _MOST_NAMED else ""
    return f"column{'s' * (len(listed) > 1)} {', '.join(listed[:_MOST_NAMED])}{rest}"


@contextmanager
def naming_bad_values(names: Any) -> Iterator[None]:
    """Turn what a pass found wrong with X into a ValueError that names the column."""
    try:
        yield
    except NonFiniteError as error:
        where = name_columns([error.column], names)
        if error.is_nan:
            message = (
                f"Input X contains NaN (a missing value) in {where}. Fill it in, for example with "
                "SimpleImputer, or drop those rows."
            )
        else:
            message = f"Input X contains infinity in {where}. Replace it, or drop those rows."
        raise ValueError(message) from None
    except CollinearError as error:
        where = name_columns(to_numpy(error.columns).nonzero()[0], names)
        raise ValueError(
            f"X is collinear in {where}: one is constant or a combination of the others, so their "
            "coefficients are not determined. Drop one, such as a level of each one-hot variable."
        ) from None
    except TooManyParametersError as error:
        size = error.args[0]
        raise ValueError(
            f"There are too many parameters: {size:,} of them need a {size:,} x {size:,} matrix of "
            f"{8 * size**2 / 1e9:,.1f} GB, and several copies. Use fewer columns."
        ) from None
    except OverflowError:
        raise ValueError(
            "X holds values so far apart in size that their products overflow."
        ) from None


def separation(columns: Iterable[int], names: Any) -> str:
    """Explain that there is no optimum."""
    return (
        "There is no optimum, because of separation: the class of some rows is predicted "
        f"perfectly by {name_columns(columns, names)}, so coefficients grow without limit. Use a "
        "penalty (a finite C) or FirthLogisticRegression, or drop or merge those columns."
    )


def why_not_optimal(fit: Fit, settings: Settings, names: Any) -> str:
    """Explain a stop other than convergence."""
    if fit.stop is Stop.SEPARATED:
        assert fit.separating is not None
        return separation(fit.separating, names)
    if fit.stop is Stop.DIVERGED:
        return (
            f"The descent diverged: the loss rose with learning_rate={settings.learning_rate}. "
            "Lower the rate, or set learning_rate='auto'."
        )
    gap = (
        f" The relative gap is at most {fit.relative_gap:.1e}." if 0 < fit.relative_gap < 1 else ""
    )
    if fit.stop is Stop.STALLED:
        return (
            f"The fit did not converge: rounding error stopped its progress.{gap} Some columns are "
            "probably almost collinear (drop some, or strengthen the penalty), or a few values are "
            "vastly larger than the rest (such as a code for missing data)."
        )
    advice = "" if settings.solver == "auto" else ", set standardize=True, or use solver='auto'"
    steps = len(fit.loss_curve)
    return f"The fit did not converge in max_iter={steps} steps.{gap} Raise max_iter{advice}."


def warn_unless_optimal(fit: Fit, settings: Settings, names: Any, context: str = "") -> None:
    """Warn of a fit that is not the optimum, unless only a number of steps was asked for."""
    if fit.stop is not Stop.CONVERGED and not (
        settings.only_counts_steps and fit.stop is Stop.MAX_ITER
    ):
        warnings.warn(
            context + why_not_optimal(fit, settings, names), ConvergenceWarning, stacklevel=4
        )
