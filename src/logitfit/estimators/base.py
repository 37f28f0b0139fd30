"""What every estimator shares: taking data in, predicting, and keeping a fit."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial
from itertools import chain, repeat
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression as SklearnLogisticRegression
from sklearn.utils import Tags
from sklearn.utils.validation import validate_data

from logitfit import prediction
from logitfit.backends import (
    NUMPY,
    Array,
    Backend,
    backend_of,
    select_backend,
    to_numpy,
)
from logitfit.estimators import (
    frames,
    inputs,
    intake,
    labels,
    messages,
    parameters,
    partitions,
    shards,
)
from logitfit.estimators.agreement import accuracy
from logitfit.estimators.batches import Batches
from logitfit.fitting import Fit, Model, Stop
from logitfit.fitting.settings import HostArray


class LinearClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A logistic model. Subclasses say how it is fitted."""

    backend: str
    device: Any
    n_jobs: int | None
    classes_: HostArray
    coef_: HostArray
    intercept_: HostArray
    n_features_in_: int

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    @property
    def _names(self) -> Any:
        return self.__dict__.get("feature_names_in_")

    def _check_features(self, X: Any, *, reset: bool, least_rows: int = 1) -> Any:
        """Check X, and record its width and names or compare them with those recorded."""
        frame = frames.as_frame(X)
        values = inputs.check_features(X if frame is None else frames.values_of(frame), least_rows)
        width, known = values.shape[1], self.__dict__.get("n_features_in_")
        names = None if frame is None else list(frame.columns)
        # scikit-learn's check words the errors, but takes longer than a small prediction.
        if reset and names is None:
            self.n_features_in_ = width
            self.__dict__.pop("feature_names_in_", None)
        elif (
            reset
            or width != known
            or names != (None if self._names is None else self._names.tolist())
        ):
            validate_data(
                self,
                values if frame is None else frames.native(frame),
                reset=reset,
                skip_check_array=True,
            )
        return values

    def _draft(self) -> Self:
        """Return a copy to fit, so that a failed or interrupted fit leaves this model as it was."""
        parameters.check(type(self).__name__, self.__dict__)
        draft = object.__new__(type(self))
        draft.__dict__.update(self.__dict__)
        return draft

    def _adopt(self, draft: Self) -> Self:
        self.__dict__ = draft.__dict__
        return self

    @contextmanager
    def _session(self, backend: Backend) -> Iterator[None]:
        with backend.session(self.n_jobs), messages.naming_bad_values(self._names):
            yield

    @contextmanager
    def _training(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        offset: Any,
        *,
        reset: bool = True,
        classes: HostArray | None = None,
    ) -> Iterator[intake.Labelled]:
        """Check the data, and enter the backend that is to compute on it."""
        if y is not None and partitions.is_dask(X):
            with self._training_on_dask(X, y, sample_weight, offset, reset=reset) as data:
                yield data
            return
        y, sample_weight, offset = map(partitions.computed, (y, sample_weight, offset))
        y = labels.check_labels(y, type(self).__name__)
        X = self._check_features(X, reset=reset)
        backend = select_backend(self.backend, self.device, X)
        if self.backend == "auto" and self.device is None:
            for name, values in (("y", y), ("sample_weight", sample_weight), ("offset", offset)):
                inputs.check_device(name, values, backend)
        with self._session(backend):
            yield intake.from_arrays(X, y, sample_weight, offset, backend, classes)

    @contextmanager
    def _training_on_batches(
        self, batches: Any, classes: Any = None, *, reset: bool = True, with_offset: bool = False
    ) -> Iterator[intake.Labelled]:
        resets = chain([reset], repeat(False))  # only the first batch says what the columns are
        stream = Batches(
            batches, lambda X: self._check_features(X, reset=next(resets)), with_offset=with_offset
        )
        backend = select_backend(self.backend, self.device, stream.first_features())
        with self._session(backend):
            yield stream.finish_first_pass(backend, classes)

    @contextmanager
    def _training_on_dask(
        self, X: Any, y: Any, sample_weight: Any, offset: Any, *, reset: bool
    ) -> Iterator[intake.Labelled]:
        self._check_features(partitions.example_of(X), reset=reset, least_rows=0)
        if (client := partitions.current_client()) is None:
            batches = partitions.as_batches(X, y, sample_weight, offset)
            with self._training_on_batches(batches, reset=False, with_offset=True) as data:
                yield data
            return
        backend = select_backend(self.backend, self.device, X._meta)
        with self._session(backend):
            yield shards.on_cluster(client, backend, X, y, sample_weight, offset)

    def _keep(self, fit: Fit, classes: HostArray) -> None:
        self.classes_ = classes
        self.coef_, self.intercept_ = fit.model.coef, fit.model.intercept
        self.loss_curve_ = fit.loss_curve
        self.n_iter_ = np.array([len(fit.loss_curve)], dtype=np.int32)
        self.n_passes_ = fit.n_passes
        self.gap_ = fit.relative_gap
        self.converged_ = fit.stop is Stop.CONVERGED

    def _model(self) -> Model:
        if "coef_" not in self.__dict__:
            raise NotFittedError(
                f"This {type(self).__name__} instance is not fitted yet. Call 'fit' with "
                "appropriate arguments before using this estimator."
            )
        coef: Any = self.coef_
        return Model(coef if isinstance(coef, np.ndarray) else coef.toarray(), self.intercept_)

    def _predict(self, X: Any, offset: Any, output: str) -> Array:
        model = self._model()
        if partitions.is_dask(X):
            return self._predict_lazily(X, offset, output)
        X = self._check_features(X, reset=False)
        backend = backend_of(X)
        with self._session(backend):
            if offset is not None:
                inputs.check_device("offset", offset, backend)
                offset = inputs.check_offset(offset, X.shape[0], backend)
                inputs.check_offset_scores(offset.shape[0], len(self.classes_))
            result = prediction.predict(inputs.as_matrix(X, backend), model, output, offset)
            if output != "codes":
                return result
            if backend is NUMPY or self.classes_.dtype.kind not in "biuf":
                return self.classes_.take(to_numpy(result))
            return backend.xp.take(backend.asarray(self.classes_), result)

    def _predict_lazily(self, X: Any, offset: Any, output: str) -> Array:
        example = self._check_features(partitions.example_of(X), reset=False, least_rows=0)
        shape = (0,) if output == "margins" and len(self.classes_) == 2 else (0, len(self.classes_))
        empty = (
            self.classes_[:0]
            if output == "codes"
            else np.empty(shape, NUMPY.compute_dtype(example.dtype))
        )
        empty = backend_of(X._meta).asarray(empty) if empty.dtype.kind in "biuf" else empty
        frozen = copy(self)  # a later fit must not change predictions that are yet to be computed
        return partitions.predict_lazily(partial(frozen._predict, output=output), empty, X, offset)

    def decision_function(self, X: Any, *, offset: Any = None) -> Array:
        """Return the margins: (rows, K), or for two classes (rows,) in favour of the second."""
        return self._predict(X, offset, "margins")

    def predict(self, X: Any, *, offset: Any = None) -> Array:
        """Return the most likely class of each row."""
        return self._predict(X, offset, "codes")

    def predict_proba(self, X: Any, *, offset: Any = None) -> Array:
        """Return the probabilities (rows, K), in the order of `classes_`."""
        return self._predict(X, offset, "probabilities")

    def predict_log_proba(self, X: Any, *, offset: Any = None) -> Array:
        """Return the log probabilities (rows, K), which stay finite at any margin."""
        return self._predict(X, offset, "log_probabilities")

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """Return the accuracy."""
        return accuracy(y, self.predict(X, offset=offset), sample_weight)

    def sparsify(self) -> Self:
        """Store `coef_` as a SciPy sparse matrix."""
        self.coef_ = NUMPY.sparse.csr_matrix(self._model().coef)
        return self

    def densify(self) -> Self:
        """Store `coef_` as an array again."""
        self.coef_ = self._model().coef
        return self

    def to_sklearn(self) -> SklearnLogisticRegression:
        """Return a fitted scikit-learn estimator that predicts as this one does."""
        model = self._model()
        other = SklearnLogisticRegression()
        other.coef_, other.intercept_ = model.coef.copy(), model.intercept.copy()
        other.classes_, other.n_iter_ = self.classes_.copy(), self.n_iter_.copy()
        other.n_features_in_ = self.n_features_in_
        if self._names is not None:
            other.feature_names_in_ = self._names.copy()
        return other
