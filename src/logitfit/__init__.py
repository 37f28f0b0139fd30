"""Fast, exact logistic regression on NumPy, CuPy and PyTorch."""

from logitfit import metrics, plot
from logitfit.backends import available_backends
from logitfit.estimators.cv import LogisticRegressionCV
from logitfit.estimators.firth import FirthLogisticRegression
from logitfit.estimators.logistic import LogisticRegression
from logitfit.estimators.paths import RegularizationPath, regularization_path
from logitfit.inference import Summary, summarize
from logitfit.persistence import load, save

__all__ = [
    "FirthLogisticRegression",
    "LogisticRegression",
    "LogisticRegressionCV",
    "RegularizationPath",
    "Summary",
    "available_backends",
    "load",
    "metrics",
    "plot",
    "regularization_path",
    "save",
    "summarize",
]
