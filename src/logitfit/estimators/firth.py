"""Firth's bias-reduced estimator."""

from dataclasses import replace
from math import inf
from typing import Any, Self

from sklearn.utils import Tags

from logitfit.estimators import messages, parameters
from logitfit.estimators.base import LinearClassifier
from logitfit.estimators.progress import Progress
from logitfit.fitting import firth
from logitfit.fitting.problem import Problem


class FirthLogisticRegression(LinearClassifier):
    """Firth's logistic regression for two classes, whose coefficients are finite under separation.

    It maximises log L + log det(information) / 2, which also takes away the first-order bias of
    maximum likelihood. `summarize` gives its profile-likelihood intervals and likelihood-ratio
    tests. The parameters and attributes are those of `LogisticRegression`; `loss_curve_` is minus
    the penalised log likelihood, over the total weight.
    """

    def __init__(
        self,
        *,
        fit_intercept: bool = True,
        max_iter: int | None = None,
        backend: str = "auto",
        device: Any = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.fit_intercept = fit_intercept
        self.max_iter = max_iter
        self.backend = backend
        self.device = device
        self.n_jobs = n_jobs
        self.verbose = verbose

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> Self:
        """Fit the model. A weight counts as that many copies of its row."""
        draft = self._draft()
        with (
            draft._training(X, y, sample_weight, offset) as given,
            Progress(self.verbose, "fit") as progress,
        ):
            data = given.weighted(None)
            if len(data.classes) > 2:
                raise ValueError(
                    f"Only binary classification is supported. y has {len(data.classes)} classes."
                )
            settings = parameters.settings_from(vars(draft), draft.n_features_in_)
            settings = replace(settings, C=inf, report=progress.report)
            fit = firth.fit(Problem(data.training, settings))
        messages.warn_unless_optimal(fit, settings, draft._names)
        draft._keep(fit, data.classes)
        return self._adopt(draft)
