"""Data as people hold it gives the result of clean data, and bad data gets a clear error."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse
from sklearn.exceptions import DataConversionWarning

from logitfit import LogisticRegression, summarize
from tests.reference import Truth, make, make_sparse

X, Y = make(20_000, 4)
X = np.round(X * 3 + 15).clip(0)
CLEAN = LogisticRegression(tol=1e-15).fit(X, Y)
NAMES = ["age", "size", "rate", "count"]


def polars():
    return pytest.importorskip("polars")  # a GPU machine without it still runs the other tests


def polars_frame(columns):
    return polars().DataFrame(columns)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


FORMS = {
    "fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    "reversed": lambda X: X[::-1].copy()[::-1],
    "big-endian": lambda X: X.astype(">f8"),
    "uint8": lambda X: X.astype(np.uint8),
    "int64": lambda X: X.astype(np.int64),
    "object": lambda X: X.astype(object),
    "long double": lambda X: X.astype(np.longdouble),
    "list": np.ndarray.tolist,
    "read-only": read_only,
    "masked": np.ma.masked_invalid,
    "pandas": lambda X: pd.DataFrame(X).astype({0: int, 1: np.float32}),
    "nullable": lambda X: pd.DataFrame(X).astype(
        {0: "Int64", 1: "Float32", 2: "int32[pyarrow]", 3: object}
    ),
    "pandas sparse": lambda X: pd.DataFrame(X).astype(pd.SparseDtype(float, 0)),
    **{
        name: getattr(sparse, f"{name}_array")
        for name in ("csr", "csc", "coo", "lil", "dok", "bsr")
    },
    "integer csr": lambda X: sparse.csr_matrix(X.astype(np.int16)),
}


@pytest.mark.usefixtures("small_machine")
@pytest.mark.parametrize("form", FORMS)
def test_forms_of_x(form):
    model = LogisticRegression(tol=1e-15).fit(FORMS[form](X), Y)
    np.testing.assert_allclose(model.coef_, CLEAN.coef_, atol=1e-7)
    np.testing.assert_allclose(
        model.predict_proba(FORMS[form](X)), CLEAN.predict_proba(X), atol=1e-7
    )


def test_boolean_and_half_precision_columns():
    flags = X > 15
    expected = LogisticRegression().fit(flags.astype(float), Y)
    np.testing.assert_array_equal(LogisticRegression().fit(flags, Y).coef_, expected.coef_)
    half = LogisticRegression().fit(flags.astype(np.float16), Y)
    assert Truth(half, flags, Y).value() == pytest.approx(
        Truth(expected, flags, Y).value(), rel=1e-6
    )


TABLES = {
    "pandas": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "polars": polars_frame,
    "pyarrow": pa.table,
    "record batch": pa.record_batch,
}


@pytest.fixture(params=TABLES)
def table(request):
    def build(**changes):
        columns = {name: X[:300, j].tolist() for j, name in enumerate(NAMES)}
        columns |= {"age": X[:300, 0].astype(int).tolist(), "count": (X[:300, 3] > 15).tolist()}
        return TABLES[request.param](
            {k: v for k, v in (columns | changes).items() if v is not None}
        )

    return build


def test_tables_and_their_names(table):
    plain = np.column_stack([X[:300, :3], X[:300, 3] > 15])
    model = LogisticRegression(penalty=None).fit(table(), Y[:300])
    np.testing.assert_allclose(
        model.coef_, LogisticRegression(penalty=None).fit(plain, Y[:300]).coef_
    )
    assert model.feature_names_in_.tolist() == NAMES
    assert summarize(model, table(), Y[:300]).terms == ["intercept", *NAMES]
    assert model.predict_proba(table()).shape == (300, 2)
    with pytest.raises(ValueError, match="unseen at fit time:\n- years"):
        model.predict(table(age=None, years=[1] * 300))
    with pytest.raises(ValueError, match="same order"):
        model.predict(pd.DataFrame(plain, columns=NAMES[::-1]))
    assert not hasattr(model.fit(plain, Y[:300]), "feature_names_in_")


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (["a"] * 300, "'rate'.*OneHotEncoder"),
        (pd.date_range("2020", periods=300).to_pydatetime().tolist(), "'rate'.*days since"),
        ([None] + [1] * 299, "missing value.*'rate'.*SimpleImputer"),
        ([None] + [True] * 299, "missing value.*'rate'.*SimpleImputer"),
    ],
)
def test_a_bad_column_is_named_with_the_remedy(table, column, message):
    with pytest.raises(ValueError, match=message):
        LogisticRegression().fit(table(rate=column), Y[:300])


TEXT = np.array(["no", "yes"])[Y]


@pytest.mark.parametrize(
    "form",
    [
        list,
        tuple,
        pd.Series,
        lambda y: polars().Series(y),
        pa.array,
        pd.Categorical,
        lambda y: y.astype(object),
        lambda y: pd.Series(y, dtype="category"),
        lambda y: polars().Series(y).cast(polars().Categorical),
        lambda y: pa.chunked_array([y]).dictionary_encode(),
        lambda y: y.astype(np.dtypes.StringDType()),
    ],
)
def test_forms_of_y(form):
    model = LogisticRegression(tol=1e-15).fit(X, form(TEXT))
    np.testing.assert_array_equal(model.coef_, CLEAN.coef_)
    assert model.score(X, form(TEXT)) == CLEAN.score(X, Y)


@pytest.mark.parametrize("dtype", ["Int64", "boolean", "Float64", "int8[pyarrow]"])
def test_nullable_labels_and_weights(dtype):
    model = LogisticRegression(tol=1e-15).fit(
        X, pd.Series(Y).astype(dtype), pd.Series(Y * 0 + 1).astype(dtype)
    )
    np.testing.assert_allclose(model.coef_, CLEAN.coef_, atol=1e-7)


@pytest.mark.parametrize("form", [pd.DataFrame, polars_frame, pa.table])
def test_y_as_a_one_column_table(form):
    with pytest.warns(DataConversionWarning):
        model = LogisticRegression(tol=1e-15).fit(X, form({"y": TEXT}))
    np.testing.assert_array_equal(model.coef_, CLEAN.coef_)


def test_a_class_in_one_row_is_found(place):
    y = Y.copy()
    y[12_345] = 7
    assert LogisticRegression().fit(place(X), place(y)).classes_.tolist() == [0, 1, 7]


@pytest.mark.parametrize("standardize", [False, True])
def test_unsorted_and_repeated_entries_and_an_untouched_matrix(standardize):
    clean, y = make_sparse(2000, 100, 5)
    rows = np.repeat(np.arange(2000), np.diff(clean.indptr))
    order = np.lexsort((np.random.default_rng(0).random(2 * clean.nnz), np.tile(rows, 2)))
    parts = (
        np.r_[clean.data * 3, clean.data * -2][order],
        np.tile(clean.indices, 2)[order],
        clean.indptr * 2,
    )
    messy = sparse.csr_array(tuple(map(read_only, parts)), clean.shape)
    model = LogisticRegression(standardize=standardize, tol=1e-15)
    np.testing.assert_allclose(
        model.fit(messy, y).coef_.copy(), model.fit(clean, y).coef_, atol=1e-6
    )
    np.testing.assert_array_equal(messy.data, parts[0])
    np.testing.assert_array_equal(messy.indices, parts[1])


@pytest.mark.parametrize(
    "parameters",
    [{}, {"l1_ratio": 1}, {"solver": "gd"}, {"solver": "sgd"}, {"standardize": True}],
    ids=str,
)
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_a_value_that_is_not_finite_is_located(place, parameters, value, word):
    bad, weights = X.copy(), np.ones(len(Y))
    bad[17_001, 2], weights[17_001] = value, 0
    with pytest.raises(ValueError, match=f"{word}.* in column 2"):
        LogisticRegression(**parameters).fit(place(bad), Y, weights)
    with pytest.raises(ValueError, match=f"{word}.* in column 2"):
        CLEAN.predict(place(bad))


def with_first(array, value, dtype=float):
    array = array.astype(dtype)
    array[0] = value
    return array


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"X": X[:0], "y": Y[:0]}, "0 sample"),
        ({"X": X[:, :0]}, "0 feature"),
        ({"X": X[:, 0]}, "Reshape your data"),
        ({"X": X * 1j}, "Complex"),
        ({"X": X.astype(int).astype("datetime64[D]")}, "days since"),
        ({"X": np.ma.masked_equal(X, 3)}, "missing value"),
        ({"X": sparse.csr_array(with_first(X, np.nan))}, "NaN.*column 0"),
        ({"y": Y[1:]}, "inconsistent numbers of samples"),
        ({"y": None}, "requires y"),
        ({"y": Y + 0.5}, "continuous"),
        ({"y": with_first(Y, np.nan)}, "y contains NaN"),
        ({"y": with_first(TEXT, None, object)}, "missing value"),
        ({"y": [np.nan, *TEXT[1:].tolist()]}, "missing value"),
        ({"y": pd.Series(with_first(Y, np.nan)).astype("boolean")}, "missing value"),
        ({"y": np.c_[Y, Y]}, "1d array"),
        ({"y": np.arange(len(Y))}, "identifier"),
        ({"sample_weight": Y[1:]}, "sample_weight has 19999"),
        ({"sample_weight": with_first(Y, np.nan)}, "sample_weight contains NaN"),
        ({"sample_weight": 0 * Y}, "non-zero"),
        ({"sample_weight": Y}, "all but one class"),
        ({"sample_weight": TEXT}, "sample_weight must hold numbers"),
        ({"offset": X}, r"offset must have shape \(rows,\)"),
        ({"offset": with_first(Y, np.inf)}, "offset contains NaN or infinity"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(ValueError, match=message):
        LogisticRegression().fit(**({"X": X, "y": Y} | changes))


def test_a_sparse_matrix_without_entries():
    model = LogisticRegression().fit(sparse.csr_array((300, 400)), np.arange(300) < 100)
    assert not model.coef_.any()
    assert model.intercept_[0] == pytest.approx(np.log(0.5))


def test_a_missing_value_in_a_column_of_objects():
    frame = pd.DataFrame({"a": [1, pd.NA, 2], "b": 1.0})
    with pytest.raises(ValueError, match=r"missing value.*'a'"):
        LogisticRegression().fit(frame, [0, 1, 1])
    assert frame["a"][1] is pd.NA
