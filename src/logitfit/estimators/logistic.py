"""The main estimator."""

from typing import Any, Self

import numpy as np

from logitfit import fitting
from logitfit.estimators import messages, parameters
from logitfit.estimators.base import LinearClassifier
from logitfit.estimators.intake import Labelled


class LogisticRegression(LinearClassifier):
    def __init__(
        self,
        penalty: str | None = "auto",
        *,
        C: float = 1.0,
        l1_ratio: float | None = 0.0,
        fit_intercept: bool = True,
        class_weight: Any = None,
        standardize: bool = False,
        penalty_factor: Any = None,
        bounds: Any = None,
        solver: str = "auto",
        tol: float | None = None,
        max_iter: int | None = None,
        warm_start: bool = False,
        learning_rate: float | str = "auto",
        batch_size: int = 256,
        random_state: Any = None,
        backend: str = "auto",
        device: Any = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.penalty = penalty
        self.C = C
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.standardize = standardize
        self.penalty_factor = penalty_factor
        self.bounds = bounds
        self.solver = solver
        self.tol = tol
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.random_state = random_state
        self.backend = backend
        self.device = device
        self.n_jobs = n_jobs
        self.verbose = verbose

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> Self:
        """Fit the model. `offset` is added to the margins: (rows,), or (rows, K) for K > 2 classes."""
        draft = self._draft()
        with draft._training(X, y, sample_weight, offset) as data:
            draft._fit(data)
        return self._adopt(draft)

    def _fit(self, data: Labelled) -> None:
        settings = parameters.settings_from(self.__dict__, self.n_features_in_)
        data = data.weighted(self.class_weight)
        fit = fitting.fit(data.training, settings, self._earlier_model(data) if self.warm_start else None)
        messages.warn_unless_optimal(fit, settings, self._names)
        self._keep(fit, data.classes)

    def _earlier_model(self, data: Labelled) -> fitting.Model | None:
        """Return the fitted model, if it has the same classes and number of features."""
        if "coef_" not in self.__dict__ or self.coef_.shape[1] != self.n_features_in_:
            return None
        return self._model() if np.array_equal(self.classes_, data.classes) else None
