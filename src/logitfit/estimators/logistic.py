"""The main estimator."""

from dataclasses import replace
from typing import Any, Self

import numpy as np

from logitfit import fitting
from logitfit.estimators import labels, messages, parameters, partitions
from logitfit.estimators.base import LinearClassifier
from logitfit.estimators.intake import Labelled
from logitfit.estimators.progress import Progress
from logitfit.fitting import first_order
from logitfit.fitting.settings import HostArray
from logitfit.losses import n_scores_for


class LogisticRegression(LinearClassifier):
    """Logistic regression that returns the optimum, or says why not.

    With row weights s and r = `l1_ratio`, it minimises scikit-learn's objective,

        F = sum_i s_i logloss_i + (r |W|_1 + (1 - r) |W|^2 / 2) / C

    to within 1e-6 F, and for float64 data also within 0.01. The intercept is never penalised.

    Parameters
    ----------
    penalty : {"auto", "l1", "l2", "elasticnet", None}
        Under "auto", `l1_ratio` decides. If the two conflict, `penalty` wins, with a warning.
    C : float
        The inverse of the penalty's strength. Infinity means no penalty.
    l1_ratio : float or None
        0 is the ridge, and 1 the lasso.
    fit_intercept : bool
    class_weight : dict, "balanced" or None
    standardize : bool
        Penalise as if each column had unit variance. `coef_` stays in the units of X.
    penalty_factor : array of shape (features,), optional
        Multiplies each feature's penalty. 0 leaves a feature unpenalised.
    bounds : (lower, upper), optional
        Each is None, a number, or one for each feature. `(0, None)` keeps coefficients
        non-negative.
    solver : {"auto", "gd", "sgd"}
        The exact solver, batch gradient descent, or mini-batches. The names of scikit-learn's
        solvers mean "auto".
    tol : float, optional
        A relative gap in F. Under "auto" it can only tighten the accuracy guarantee.
    max_iter : int, optional
        By default 10,000 for "auto", 1,000 for "gd", and 10 epochs for "sgd".
    warm_start : bool
        Start from the last fit, if it had the same classes and number of features.
    learning_rate : float or "auto"
        For "gd" and "sgd": the factor on the gradient of F over the total weight.
    batch_size, random_state : optional
        For "sgd" and `partial_fit`.
    backend : {"auto", "numpy", "cupy", "torch"}
        "auto" computes where X lives. The others move the data there.
    device : optional
        Which of the backend's devices, such as 1 or "cuda:1".
    n_jobs : int, optional
        Threads on NumPy; by default all that the process is allowed. The result does not depend on
        it.
    verbose : bool
        Show a progress bar.

    Attributes
    ----------
    classes_, coef_, intercept_, n_iter_, n_features_in_, feature_names_in_
        As in scikit-learn. They are NumPy arrays, whatever the backend.
    loss_curve_ : ndarray
        F over the total weight, after each iteration.
    converged_ : bool
    gap_ : float
        A proven upper bound on (F - F*) / F, also if the fit was cut short. It is infinite where
        nothing is proven.
    n_passes_ : float
        How many times the data was read. A pass over a sample counts as its share.
    """

    _online: first_order.Online

    def __init__(  # noqa: PLR0913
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
        batch_size: int | None = None,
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
        """Fit the model. `offset` is added to the margins: (rows,), or (rows, K) for K > 2."""
        draft = self._draft()
        with draft._training(X, y, sample_weight, offset) as data:
            draft._fit(data)
        return self._adopt(draft)

    def fit_batches(self, batches: Any, *, classes: Any = None) -> Self:
        """Fit, exactly, on data that is read in batches, a few times over.

        `batches` is a re-iterable, or a function that returns a fresh iterator, of `(X, y)` or
        `(X, y, weight)`. If `classes` is given, any other label is an error.
        """
        draft = self._draft()
        with draft._training_on_batches(batches, classes) as data:
            draft._fit(data)
        return self._adopt(draft)

    def partial_fit(
        self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None, *, offset: Any = None
    ) -> Self:
        """Update the model with one epoch of `solver="sgd"` on rows that are seen only once.

        The result is approximate. The first call needs `classes`: every label that will occur.
        """
        draft, fitted = self._draft(), "coef_" in self.__dict__
        classes = self._online_classes(classes)
        with draft._training(
            partitions.computed(X), y, sample_weight, offset, reset=not fitted, classes=classes
        ) as data:
            settings = parameters.settings_from(
                vars(draft) | {"solver": "sgd", "tol": None}, draft.n_features_in_
            )
            factors = labels.class_weights(self.class_weight, classes, data.training.class_totals)
            if not data.training.class_totals @ factors > 0:
                raise ValueError("Sample weights must contain at least one non-zero number.")
            earlier = (self._model(), self._online) if fitted else (None, None)
            fit, draft._online = first_order.update(
                data.training.weighted(factors), settings, *earlier
            )
        messages.warn_unless_optimal(fit, settings, draft._names)
        draft._keep(fit, classes)
        return self._adopt(draft)

    def _online_classes(self, given: Any) -> HostArray:
        if isinstance(self.class_weight, str):
            raise ValueError(
                "class_weight 'balanced' is not supported for partial_fit, which never sees all "
                "labels. Pass a dict."
            )
        known = self.__dict__.get("classes_")
        if given is None and known is None:
            raise ValueError("classes must be passed on the first call to partial_fit.")
        classes = self.classes_ if given is None else labels.given_classes(given)
        if known is not None and not np.array_equal(known, classes):
            raise ValueError(
                f"`classes={given!r}` is not the same as on last call to partial_fit, was: "
                f"{known!r}"
            )
        labels.check_class_count(classes, 2 * len(classes))
        return classes

    def _fit(self, data: Labelled) -> None:
        settings = parameters.settings_from(vars(self), self.n_features_in_)
        data = data.weighted(self.class_weight)
        start = self._earlier_model(data) if self.warm_start else None
        with Progress(self.verbose, "fit") as progress:
            fit = fitting.fit(
                data.training,
                replace(settings, report=progress.report) if self.verbose else settings,
                start,
            )
        messages.warn_unless_optimal(fit, settings, self._names)
        self._keep(fit, data.classes)
        self._online = first_order.after_fit(fit, data.training)

    def _earlier_model(self, data: Labelled) -> fitting.Model | None:
        """Return the fitted model, if it has the same classes and number of features."""
        shape, known = (n_scores_for(len(data.classes)), self.n_features_in_), vars(self)
        same_classes = np.array_equal(known.get("classes_", data.classes), data.classes)
        return self._model() if same_classes and np.shape(known.get("coef_", ())) == shape else None
