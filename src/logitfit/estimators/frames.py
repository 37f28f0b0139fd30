"""Turns pandas, polars and pyarrow tables into arrays."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from logitfit.backends.costs import FLOAT32_BYTES, FLOAT64_BYTES
from logitfit.fitting.settings import HostArray


def _refuse(name: Any, dtype: Any, is_time: bool) -> ValueError:
    remedy = (
        "Turn it into numbers, such as days since a start date"
        if is_time
        else "Encode it as numbers, for example with OneHotEncoder or get_dummies"
    )
    return ValueError(
        f"Column {name!r} of X has type {dtype}, which is not numeric. {remedy}, or drop it."
    )


def _pandas_values(frame: Any) -> Any:
    dtypes = set(frame.dtypes)
    for position, dtype in enumerate(
        frame.dtypes if any(d.kind not in "biuf" for d in dtypes) else ()
    ):
        if dtype.kind not in "biuf":
            column, name = frame.iloc[:, position], frame.columns[position]
            inferred = nw.dependencies.get_pandas().api.types.infer_dtype(column)
            if inferred not in {
                "boolean",
                "integer",
                "floating",
                "mixed-integer-float",
                "decimal",
                "empty",
            }:
                raise _refuse(name, dtype, inferred.startswith(("date", "time", "period")))
            frame = frame.copy(deep=False)
            frame.isetitem(
                position, column.astype(object).where(column.notna(), np.nan).astype(float)
            )
    if dtypes and all(getattr(dtype, "fill_value", None) == 0 for dtype in dtypes):
        return frame.sparse.to_coo()
    if len(dtypes) == 1 and isinstance(dtype := dtypes.pop(), np.dtype) and dtype.kind != "O":
        return frame.to_numpy()  # usually a view
    types = {(dtype.kind, getattr(dtype, "itemsize", FLOAT64_BYTES)) for dtype in frame.dtypes}
    widest_float = max((size for kind, size in types if kind == "f"), default=0)
    # float32 holds integers of two bytes exactly.
    small = all(kind in "fb" or size <= 2 for kind, size in types)
    single = small and widest_float == FLOAT32_BYTES
    return frame.to_numpy(np.float32 if single else np.float64, na_value=np.nan)


def _arrow_values(frame: nw.DataFrame[Any]) -> HostArray:
    schema = frame.schema
    for name, dtype in schema.items():
        if not (dtype.is_numeric() or dtype == nw.Boolean):
            raise _refuse(name, dtype, dtype.is_temporal())
    dtypes = set(schema.dtypes())
    single = nw.Float32 in dtypes and dtypes <= {
        nw.Float32,
        nw.Boolean,
        nw.Int8,
        nw.UInt8,
        nw.Int16,
        nw.UInt16,
    }
    if len(dtypes) == 1 and dtypes <= {nw.Float32, nw.Float64}:
        return frame.to_numpy()
    values = np.empty(frame.shape, np.float32 if single else np.float64, order="F")
    for position, column in enumerate(frame.iter_columns()):
        plain = not column.null_count() and column.dtype != nw.Decimal
        values[:, position] = (column if plain else column.cast(nw.Float64)).to_numpy()
    return values


def as_frame(data: Any) -> Any:
    """Return a pandas frame as it is, any other table as a narwhals one, and otherwise None."""
    if not hasattr(data, "columns"):
        return None
    if nw.dependencies.is_pandas_dataframe(data):
        return data
    if (pyarrow := nw.dependencies.get_pyarrow()) and isinstance(data, pyarrow.RecordBatch):
        data = pyarrow.Table.from_batches([data])
    frame = nw.from_native(data, pass_through=True, eager_only=True)
    return frame if isinstance(frame, nw.DataFrame) else None


def native(frame: Any) -> Any:
    """Return a frame from `as_frame` as its own library's."""
    return frame.to_native() if isinstance(frame, nw.DataFrame) else frame


def values_of(frame: Any) -> Any:
    """Return the numbers of a frame from `as_frame`. A missing value becomes NaN."""
    return _arrow_values(frame) if isinstance(frame, nw.DataFrame) else _pandas_values(frame)
