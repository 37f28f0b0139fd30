"""An unpenalised fit names separation where there is some, and only there."""

import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning

from logitfit import LogisticRegression
from tests.reference import assert_keeps_promise, make, make_sparse


def warning_of(X, y, **parameters):
    with pytest.warns(ConvergenceWarning, match="separation") as caught:
        model = LogisticRegression(**({"C": np.inf} | parameters)).fit(X, y)
    assert not model.converged_
    assert np.isfinite(model.coef_).all()
    return str(caught[0].message)


def test_complete(place):
    X, _ = make(300, 3)
    assert "columns 0, 1" in warning_of(place(X), X[:, 0] > X[:, 1])


def test_one_class_of_three(place):
    X, y = load_iris(return_X_y=True)
    assert "column" in warning_of(place(X), y)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_category_with_one_row_is_named(dtype):
    X, y = make(100_000, 3)
    frame = (
        pd.DataFrame(X, columns=list("abc")).assign(lone=np.arange(100_000) == 777).astype(dtype)
    )
    assert "by column 'lone'," in warning_of(frame, y)


def test_a_reference_category_is_named_through_the_others():
    X, y = make(3000, 1)
    level = np.minimum(np.arange(3000) // 5, 1 + np.arange(3000) % 2)
    y[level == 0] = 1
    assert "by columns 1, 2," in warning_of(np.column_stack([X, level == 1, level == 2]), y)


def test_with_too_many_columns_for_a_hessian():
    X, y = make_sparse(20_000, 6000, 3)
    assert "more" in warning_of(X, y)


def test_only_unpenalised_columns_that_may_move_count():
    X, y = make(200, 2)
    X[:, 1] = (y == 1) & (X[:, 0] > 0)
    assert "column 1," in warning_of(X, y, C=1, l1_ratio=1, penalty_factor=[1, 0])
    assert LogisticRegression(penalty_factor=[0, 1]).fit(X, y).converged_
    assert LogisticRegression(C=np.inf, bounds=(None, 3)).fit(X, y).coef_[0, 1] == 3


def test_well_predicted_data_raises_no_alarm():
    X, y = make(20_000, 3, strength=150)
    assert_keeps_promise(LogisticRegression(C=np.inf).fit(X, y), X, y)


@pytest.mark.parametrize("size", [1e6, 1e12, -1e12])
def test_an_outlier_raises_no_alarm(size):
    X, y = make(500, 2)
    X[7, 0] = size
    assert_keeps_promise(LogisticRegression(C=np.inf).fit(X, y), X, y)


@given(st.integers(0, 10_000))
def test_agrees_with_a_linear_programme(seed):
    X, y = make(24, 4, seed=seed, strength=2)
    X = np.round(X)
    signed = np.column_stack([X, np.ones(24)]) * (2 * y - 1)[:, None]
    separated = linprog(-signed.sum(axis=0), -signed, np.zeros(24), bounds=(-1, 1)).fun < -1e-7
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = LogisticRegression(C=np.inf).fit(X, y)
    assert model.converged_ != separated
    assert ["separation" in str(warning.message) for warning in caught] == [True] * int(separated)
