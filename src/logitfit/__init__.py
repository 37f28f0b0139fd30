"""Fast, exact logistic regression on NumPy, CuPy and PyTorch."""

from logitfit import metrics, plot
from logitfit.backends import available_backends
from logitfit.estimators.cv import LogisticRegressionCV
from logitfit.estimators.logistic import LogisticRegression
from logitfit.estimators.paths import RegularizationPath, regularization_path

__all__ = [
    "LogisticRegression",
    "LogisticRegressionCV",
    "RegularizationPath",
    "available_backends",
    "metrics",
    "plot",
    "regularization_path",
]
