"""The table of coefficients, and the ways to show it."""

from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np

from logitfit.fitting.settings import HostArray


@dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """Estimates and their uncertainty. The intercept comes first.

    With two classes the arrays are (terms,). With K > 2 they are (K - 1, terms): each later class
    against the first. `conf_int` has a last axis of 2, and `cov` is over the flattened `coef`.
    """

    terms: list[str]
    classes: HostArray
    has_intercept: bool
    coef: HostArray
    cov: HostArray
    p_value: HostArray
    conf_int: HostArray
    level: float
    method: str
    n_obs: float
    log_likelihood: float
    null_log_likelihood: float

    @property
    def std_err(self) -> HostArray:
        """The roots of the diagonal of `cov`."""
        return np.sqrt(np.diag(self.cov)).reshape(self.coef.shape)

    @property
    def z(self) -> HostArray:
        """Each coefficient over its standard error."""
        return self.coef / self.std_err

    @property
    def odds_ratio(self) -> HostArray:
        """exp(coef)."""
        return _exp(self.coef)

    @property
    def aic(self) -> float:
        """2 (parameters) - 2 log L."""
        return 2 * self.coef.size - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        """log(n_obs) (parameters) - 2 log L."""
        return float(np.log(self.n_obs) * self.coef.size - 2 * self.log_likelihood)

    def _columns(self) -> dict[str, HostArray]:
        columns = {
            "coef": self.coef,
            "std_err": self.std_err,
            "z": self.z,
            "p_value": self.p_value,
            "conf_low": self.conf_int[..., 0],
            "conf_high": self.conf_int[..., 1],
            "odds_ratio": self.odds_ratio,
        }
        return {name: values.ravel() for name, values in columns.items()}

    def to_frame(self) -> Any:
        """Return a pandas data frame, indexed by term, or by class and term."""
        import pandas as pd

        index = pd.Index(self.terms, name="term")
        if self.coef.ndim == 2:
            index = pd.MultiIndex.from_product(
                [self.classes[1:], self.terms], names=["class", "term"]
            )
        return pd.DataFrame(self._columns(), index=index)

    def _cells(self) -> tuple[int, list[list[str]]]:
        """Return how many columns hold names, and the rows of text with the header first."""
        names = [["term"], *([term] for term in self.terms)]
        if self.coef.ndim == 2:
            names = [
                ["class", "term"],
                *([str(label), term] for label in self.classes[1:] for term in self.terms),
            ]
        numbers = [
            [
                name,
                *(
                    format(value, {"z": ".2f", "p_value": ".3g"}.get(name, "#.5g"))
                    for value in values
                ),
            ]
            for name, values in self._columns().items()
        ]
        return len(names[0]), [
            [*left, *right] for left, *right in zip(names, *numbers, strict=True)
        ]

    def _notes(self) -> tuple[str, str]:
        outcome = f"{self.classes[1]}" if self.coef.ndim == 1 else "each class"
        return (
            f"Log odds of {outcome} against {self.classes[0]}; {self.method}; "
            f"{100 * self.level:g}% intervals",
            f"n = {self.n_obs:,.10g}, log-likelihood = {self.log_likelihood:.3f} "
            f"(null {self.null_log_likelihood:.3f}), AIC = {self.aic:.2f}, BIC = {self.bic:.2f}",
        )

    def __repr__(self) -> str:
        (n_names, rows), (title, footer) = self._cells(), self._notes()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(
                f"{cell:{'<' if i < n_names else '>'}{widths[i]}}" for i, cell in enumerate(row)
            )
            for row in rows
        ]
        return "\n".join([title, "", *lines, "", footer])

    def _repr_html_(self) -> str:
        (n_names, rows), (title, footer) = self._cells(), self._notes()
        head, *body = (
            "<tr>"
            + "".join(
                f"<{tag}>{escape(cell)}</{tag}>"
                for i, cell in enumerate(row)
                for tag in ["th" if i < n_names or row is rows[0] else "td"]
            )
            + "</tr>"
            for row in rows
        )
        return (
            f"<table><caption>{escape(title)}</caption><thead>{head}</thead>"
            f"<tbody>{''.join(body)}</tbody></table><p>{escape(footer)}</p>"
        )


def _exp(values: HostArray) -> HostArray:
    with np.errstate(over="ignore"):  # per unit of a tiny column, an odds ratio may be infinite
        return np.exp(values)
