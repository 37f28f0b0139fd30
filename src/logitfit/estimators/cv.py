"""Chooses the penalty by cross-validation."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.metrics import get_scorer
from sklearn.model_selection import check_cv
from sklearn.utils.validation import check_is_fitted

from logitfit import fitting, path
from logitfit.backends import is_device_array, to_numpy
from logitfit.estimators import inputs, labels, messages, parameters, scoring
from logitfit.estimators.base import LinearClassifier
from logitfit.estimators.folds import Fold
from logitfit.estimators.intake import Labelled
from logitfit.estimators.paths import check_grid
from logitfit.estimators.progress import Progress
from logitfit.fitting import Fit, Model, Settings, Stop
from logitfit.fitting.settings import HostArray
from logitfit.losses import n_scores_for

_MOST_PATH_ENTRIES = 5_000_000  # 40 MB: larger paths are not kept in `coefs_paths_`


@dataclass(frozen=True)
class _Candidate:
    score: float
    l1_ratio: float
    C: float
    fit: Fit


class LogisticRegressionCV(LinearClassifier):
    """Logistic regression whose `C` and `l1_ratio` are chosen by cross-validation, then refitted.

    Parameters
    ----------
    Cs : int or list of float
        The values of C, or how many to space geometrically from 1e-4 to 1e4.
    l1_ratios : list of float
        The mixtures to try: 0 is the ridge, and 1 the lasso.
    cv : int, scikit-learn splitter, or list of (train, test) indices
        An integer means that many stratified folds.
    scoring : str or callable
        A scikit-learn scorer, or its name.
    one_standard_error : bool
        Choose the smallest C whose mean score is within one standard error of the best.
    refit : bool
        If false, the model is no optimum, but the mean of each fold's best model, as in
        scikit-learn. Folds that lack a class have no part in it.
    penalty : {"auto", "l1", "l2", "elasticnet"}
        "l1" and "l2" take the place of `l1_ratios`.
    solver, random_state
        Accepted as scikit-learn's are. The exact solver is always used, and needs no seed.
    use_legacy_attributes : False
        The attributes are those that scikit-learn has with this setting.

    The other parameters are those of `LogisticRegression`.

    Attributes
    ----------
    C_, l1_ratio_ : float
        The choice.
    Cs_, l1_ratios_ : ndarray
        What was tried.
    scores_ : ndarray of shape (folds, l1_ratios, Cs)
        The held-out scores.
    coefs_paths_ : ndarray of shape (folds, l1_ratios, Cs, rows of coef_, features)
        Each fold's coefficients, with the intercept as one more feature if it is fitted. It is
        None if it would have over five million entries.
    """

    def __init__(  # noqa: PLR0913
        self,
        *,
        Cs: Any = 10,
        l1_ratios: Any = (0.0,),
        cv: Any = 5,
        scoring: Any = "neg_log_loss",
        one_standard_error: bool = False,
        refit: bool = True,
        penalty: str | None = "auto",
        solver: str = "auto",
        random_state: Any = None,
        use_legacy_attributes: bool = False,
        fit_intercept: bool = True,
        class_weight: Any = None,
        standardize: bool = False,
        penalty_factor: Any = None,
        bounds: Any = None,
        tol: float | None = None,
        max_iter: int | None = None,
        backend: str = "auto",
        device: Any = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.Cs = Cs
        self.l1_ratios = l1_ratios
        self.cv = cv
        self.scoring = scoring
        self.one_standard_error = one_standard_error
        self.refit = refit
        self.penalty = penalty
        self.solver = solver
        self.random_state = random_state
        self.use_legacy_attributes = use_legacy_attributes
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.standardize = standardize
        self.penalty_factor = penalty_factor
        self.bounds = bounds
        self.tol = tol
        self.max_iter = max_iter
        self.backend = backend
        self.device = device
        self.n_jobs = n_jobs
        self.verbose = verbose

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None, groups: Any = None
    ) -> Self:
        """Score each penalty on each fold, and refit the best. `groups` goes to `cv`."""
        draft = self._draft()
        grid = check_grid(self.Cs)
        draft.Cs_ = path.default_grid(grid) if isinstance(grid, int) else grid
        if self.penalty is None or self.solver in {"gd", "sgd"}:
            raise ValueError(
                "Cross-validation needs a penalty, and the exact solver. Got "
                f"penalty={self.penalty!r}, solver={self.solver!r}."
            )
        ratios = [
            parameters.strength(self.penalty, 1.0, r)[1]
            for r in _check_ratios(self.l1_ratios).tolist()
        ]
        draft.l1_ratios_ = np.array(
            ratios if self.penalty in {"auto", "elasticnet"} else ratios[:1]
        )
        if self.one_standard_error and not self.refit:
            raise ValueError(
                "one_standard_error chooses a C to refit with, so it needs refit=True."
            )
        get_scorer(self.scoring)
        with draft._training(X, y, sample_weight, offset) as given:
            as_given = scoring.wants_features(self.scoring)
            data = given if as_given else given.compressed()
            draft._fit(data, X, groups)
        return self._adopt(draft)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """Return the accuracy, or the score by a `scoring` other than the default."""
        if self.scoring in ("neg_log_loss", "accuracy", None):
            return super().score(X, y, sample_weight, offset=offset)
        if offset is not None:
            raise ValueError(
                "A scorer cannot be given an offset. Score the output of predict_proba."
            )
        check_is_fitted(self)
        model = copy(self).set_params(scoring=None)  # the scorer may call its `score`
        if scoring.needs_numbers(self.scoring, self.classes_):
            found, codes = labels.encode(labels.check_labels(y, type(self).__name__))
            known = self.classes_.tolist()
            known += [label for label in found.tolist() if label not in known]
            y = np.take(labels.check_among(found, np.array(known, object)), codes)
            model.classes_ = np.arange(len(self.classes_))
        return scoring.apply(get_scorer(self.scoring), model, X, y, sample_weight)

    def _folds(self, data: Labelled, groups: Any) -> list[tuple[HostArray, HostArray]]:
        rows = data.training.source.whole()
        if rows is None:
            raise ValueError(
                "Cross-validation needs X in one array, sparse matrix or mapped file that the "
                "device can hold. For larger data, use regularization_path and a held-out set."
            )
        y = to_numpy(rows.labels)  # numbers split as the labels do, and sort much faster than text
        if groups is not None:
            groups = to_numpy(groups) if is_device_array(groups) else np.asarray(groups)
            inputs.check_length("groups", len(groups), len(y))
        splitter = check_cv(self.cv, y, classifier=True)
        splits = splitter.split(np.empty((len(y), 0)), y, groups)
        everything = np.arange(len(y))
        folds = [(everything[train], everything[test]) for train, test in splits]
        if not folds or not all(len(train) and len(test) for train, test in folds):
            raise ValueError(
                "cv must give at least one split, each with training and held-out rows."
            )
        return folds

    def _fit(self, data: Labelled, X: Any, groups: Any) -> None:
        settings = parameters.settings_from(vars(self) | {"penalty": "auto"}, self.n_features_in_)
        whole, folds = data.weighted(self.class_weight), self._folds(data, groups)
        class_weight = self.class_weight
        if len(whole.classes) < len(data.classes):  # the folds must lack the same classes
            kept = whole.classes.tolist()
            data = data.weighted({label: label in kept for label in data.classes.tolist()})
            if isinstance(class_weight, Mapping):
                class_weight = {label: class_weight.get(label, 1) for label in kept}
        self.scores_ = np.empty((len(folds), len(self.l1_ratios_), len(self.Cs_)))
        each = n_scores_for(len(data.classes)), self.n_features_in_ + self.fit_intercept
        kept_paths = self.scores_.size * each[0] * each[1] <= _MOST_PATH_ENTRIES
        self.coefs_paths_ = np.empty((*self.scores_.shape, *each)) if kept_paths else None
        with Progress(self.verbose, "cross-validation", self.scores_.size + 1) as progress:
            settings, winners = replace(settings, report=progress.report), []
            for index, (train, test) in enumerate(folds):
                fold = Fold(data, train, test, class_weight)
                winner = self._try_all(index, fold, settings, X, progress)
                winners += [winner] if winner and not self.refit and fold.present.all() else []
            fit = (
                self._refit(whole, settings) if self.refit else self._mean(whole, settings, winners)
            )
            progress.note(advance=True)
        self._keep(fit, whole.classes)

    def _try_all(
        self, index: int, fold: Fold, settings: Settings, X: Any, progress: Progress
    ) -> _Candidate | None:
        """Score every penalty on one fold, and return the best, if any has a score."""
        score, best = fold.scorer(self.scoring, X, self._names), None
        for place, model, fit in fold.models(settings, self.l1_ratios_, self.Cs_):
            l1_ratio, C = self.l1_ratios_[place[0]], self.Cs_[place[1]]
            if fit is not None:
                context = f"In fold {index}, at C={C:g}: "
                messages.warn_unless_optimal(fit, settings, self._names, context)
            self.scores_[index][place] = value = score(model)
            if fit is not None and value > (best.score if best else -np.inf):
                best = _Candidate(value, l1_ratio, C, fit)
            if self.coefs_paths_ is not None:
                parts = [model.coef, model.intercept] if self.fit_intercept else [model.coef]
                self.coefs_paths_[index][place] = np.column_stack(parts)
            progress.note(advance=True)
        return best

    def _refit(self, whole: Labelled, settings: Settings) -> Fit:
        mean, error = mean_and_error(self.scores_)
        order = np.argsort(self.Cs_, kind="stable")  # a tie goes to the stronger penalty
        mean, error = mean[:, order], error[:, order]
        row, column = np.unravel_index(np.nanargmax(mean), mean.shape)
        if self.one_standard_error:
            column = np.argmax(mean[row] >= mean[row, column] - error[row, column])
        self.l1_ratio_, self.C_ = float(self.l1_ratios_[row]), float(self.Cs_[order[column]])
        fit = fitting.fit(whole.training, replace(settings, C=self.C_, l1_ratio=self.l1_ratio_))
        messages.warn_unless_optimal(fit, settings, self._names)
        return fit

    def _mean(self, whole: Labelled, settings: Settings, winners: list[_Candidate]) -> Fit:
        if not winners:
            raise ValueError(
                "refit=False needs a fold that has a score, and trains on every class."
            )
        self.l1_ratio_ = float(np.mean([winner.l1_ratio for winner in winners]))
        self.C_ = float(np.mean([winner.C for winner in winners]))
        fits = [winner.fit for winner in winners]
        coef = np.mean([fit.model.coef for fit in fits], axis=0)
        model = Model(coef, np.mean([fit.model.intercept for fit in fits], axis=0))
        stop = next((fit.stop for fit in fits if fit.stop is not Stop.CONVERGED), Stop.CONVERGED)
        settings = replace(settings, C=self.C_, l1_ratio=self.l1_ratio_)
        return fitting.describe(whole.training, settings, model, stop)


def mean_and_error(scores: HostArray) -> tuple[HostArray, HostArray]:
    """Return the mean over folds and its standard error, without the folds that gave no score."""
    scores = scores[~np.isnan(scores).all(axis=(1, 2))]
    if not len(scores):
        raise ValueError(
            "The scorer gave NaN on every fold. Do the held-out folds have every class?"
        )
    deviation = scores.std(axis=0, ddof=1) if len(scores) > 1 else np.zeros(scores.shape[1:])
    return scores.mean(axis=0), deviation / np.sqrt(len(scores))


def _check_ratios(l1_ratios: Any) -> HostArray:
    ratios = np.atleast_1d(np.array(l1_ratios))
    if (
        ratios.dtype.kind not in "iuf"
        or ratios.ndim != 1
        or not ratios.size
        or not ((ratios >= 0) & (ratios <= 1)).all()
    ):
        raise ValueError(
            f"l1_ratios must be a list of numbers in the range [0, 1]. Got {l1_ratios!r}."
        )
    return ratios.astype(float)
