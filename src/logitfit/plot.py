"""Plots, with Matplotlib. Each draws on `ax` or on a new figure, and returns the Axes."""

from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from logitfit.estimators.cv import LogisticRegressionCV, mean_and_error
from logitfit.estimators.paths import RegularizationPath

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["coefficient_path", "cv_curve", "loss_curve", "odds_ratios"]

_MOST_LABELLED = 10  # curves: the colours in Matplotlib's default cycle
_MOST_MARKED = 40  # points on a curve, from which on their markers would run together
_WIDTH, _HEIGHT = 6.4, 4.0  # of a new figure, in inches
_FOREST_MARGIN, _FOREST_ROW = 1.2, 0.3  # inches of a forest plot's height: once, and for each ratio
_CLASS_BAND = 0.7  # the share of the space between two terms that one term's classes take
_THIN_LINE, _CAP_SIZE = 0.6, 3  # in points


def _axes(ax: "Axes | None", height: float = _HEIGHT) -> "Axes":
    if ax is not None:
        return ax
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError("Plots need Matplotlib: install logitfit's 'plot' extra.") from error
    return plt.subplots(figsize=(_WIDTH, height), layout="constrained")[1]


def _plain(name: Any) -> str:
    """Keep Matplotlib from reading a name as mathematics, or hiding it from a legend."""
    text = str(name).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def loss_curve(model: Any, ax: "Axes | None" = None) -> "Axes":
    """Plot the objective, over the total weight, after each iteration."""
    check_is_fitted(model, "loss_curve_")
    ax, losses = _axes(ax), model.loss_curve_
    ax.plot(
        np.arange(1, len(losses) + 1), losses, marker="o" if len(losses) < _MOST_MARKED else None
    )
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    ax.set(xlabel="iteration", ylabel="mean loss, with penalty")
    return ax


def coefficient_path(
    path: RegularizationPath, ax: "Axes | None" = None, *, label: Any = None
) -> "Axes":
    """Plot each coefficient against C, naming the largest. With K > 2, `label` picks one class."""
    classes = path.classes.tolist()[-path.coefs.shape[1] :]
    if label is not None and label not in classes:
        raise ValueError(f"label must be one of {classes}. Got {label!r}.")
    ax, order = _axes(ax), np.argsort(path.Cs)
    sizes = np.abs(path.coefs).max(axis=0)
    if label is not None:
        sizes[np.arange(len(classes)) != classes.index(label)] = 0
    rows, columns = np.nonzero(sizes)
    ranked = np.argsort(-sizes[rows, columns], kind="stable")
    curves = path.coefs[:, rows[ranked], columns[ranked]][order]
    if len(ranked) > _MOST_LABELLED:
        from matplotlib.collections import LineCollection

        rest = np.stack(np.broadcast_arrays(path.Cs[order], curves[:, _MOST_LABELLED:].T), axis=-1)
        ax.add_collection(LineCollection(list(rest), colors="0.8", linewidths=_THIN_LINE))
    for curve, entry in zip(curves.T, ranked[:_MOST_LABELLED], strict=False):
        name = (
            f"x{columns[entry]}"
            if path.feature_names is None
            else path.feature_names[columns[entry]]
        )
        name = f"{name} ({classes[rows[entry]]})" if len(classes) > 1 and label is None else name
        ax.plot(path.Cs[order], curve, label=_plain(name))
    ax.set(xscale="log", xlabel="C", ylabel="coefficient")
    if len(ranked):
        ax.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
    return ax


def cv_curve(model: LogisticRegressionCV, ax: "Axes | None" = None) -> "Axes":
    """Plot the mean held-out score against C, with its standard error, and mark the choice."""
    check_is_fitted(model, "scores_")
    ax, order = _axes(ax), np.argsort(model.Cs_)
    for l1_ratio, mean, error in zip(model.l1_ratios_, *mean_and_error(model.scores_), strict=True):
        ax.errorbar(
            model.Cs_[order],
            mean[order],
            error[order],
            marker="o",
            capsize=_CAP_SIZE,
            label=f"l1_ratio={l1_ratio:g}",
        )
    ax.axvline(model.C_, color="0.4", linestyle="--", label=f"chosen C={model.C_:.3g}")
    ax.set(
        xscale="log",
        xlabel="C",
        ylabel=model.scoring if isinstance(model.scoring, str) else "score",
    )
    ax.legend()
    return ax


def odds_ratios(summary: Any, ax: "Axes | None" = None) -> "Axes":
    """Draw a forest plot of a summary's odds ratios and their intervals, without the intercept."""
    first = int(summary.has_intercept)
    terms, ratios = summary.terms[first:], np.atleast_2d(summary.odds_ratio)[:, first:]
    intervals = np.exp(summary.conf_int).reshape(len(ratios), -1, 2)[:, first:]
    ax = _axes(ax, height=_FOREST_MARGIN + _FOREST_ROW * ratios.size)
    for k, (ratio, interval) in enumerate(zip(ratios, intervals, strict=True)):
        places = np.arange(len(terms)) + _CLASS_BAND * ((k + 0.5) / len(ratios) - 0.5)
        name = _plain(f"{summary.classes[k + 1]} vs {summary.classes[0]}")
        ax.errorbar(
            ratio, places, xerr=np.abs(interval.T - ratio), fmt="o", capsize=_CAP_SIZE, label=name
        )
    ax.axvline(1, color="0.4", linestyle="--")
    ax.set_yticks(range(len(terms)), [_plain(term) for term in terms])
    ax.set(
        xscale="log",
        ylim=(len(terms) - 0.5, -0.5),
        xlabel=f"odds ratio, with {100 * summary.level:g}% interval",
    )
    if len(ratios) > 1:
        ax.legend()
    return ax
