"""cuSPARSE. The parameters are those of its manual."""

# ruff: noqa: PLR0913, PLR0917

from functools import partial

import numpy as np
from scipy import sparse

from tests.dry_device.bridge import models, require
from tests.dry_device.libraries import (
    create,
    data_type,
    launches,
    matrix,
    objects,
    scalar,
    update,
    workspace,
)  # fmt: skip
from tests.dry_device.memory import device

_INDEX_TYPES = {2: np.int32, 3: np.int64}  # cusparseIndexType_t
_ROW_MAJOR = 2  # cusparseOrder_t

workspace("cusparseSpMV_bufferSize", 9)
workspace("cusparseSpMM_bufferSize", 10)
workspace("cusparseSparseToDense_bufferSize", 4)
workspace("cusparseCsr2cscEx2_bufferSize", 14)
workspace("cusparse?csrgeam2_bufferSizeExt", 19)
for _format in ("csr", "csc", "coo"):
    workspace(f"cusparseX{_format}sort_bufferSizeExt", 6)


def _ints(pointer, size):
    return device(pointer, np.int32, (size,))


def _compressed(kind, shape, nnz, offsets, indices, values, dtype, index_type=np.int32):
    """Copy a CSR or CSC matrix, after checking what cuSPARSE would take on trust."""
    major, minor = shape if kind is sparse.csr_array else shape[::-1]
    offsets, indices = (
        device(offsets, index_type, (major + 1,)),
        device(indices, index_type, (nnz,)),
    )
    require(
        offsets[0] == 0 and offsets[-1] == nnz and (np.diff(offsets) >= 0).all(),
        f"the offsets do not rise from 0 to {nnz}.",
    )
    require(not nnz or 0 <= indices.min() <= indices.max() < minor, "an index is out of range.")
    values = np.ones(nnz) if dtype is None else device(values, dtype, (nnz,))
    return kind((values, indices, offsets), shape=shape, copy=True)


# A descriptor is kept as a function that makes its view, as its memory may be written later.


def _describe_compressed(
    kind, place, rows, columns, nnz, offsets, indices, values,
    offset_type: int, index_type: int, base: int, dtype: int,
):  # fmt: skip
    require(offset_type == index_type and not base, "the kinds of index are not modelled.")
    parts = offsets, indices, values, data_type(dtype), _INDEX_TYPES[index_type]
    create(place, partial(_compressed, kind, (rows, columns), nnz, *parts))


models("cusparseCreateCsr")(partial(_describe_compressed, sparse.csr_array))
models("cusparseCreateCsc")(partial(_describe_compressed, sparse.csc_array))


@models("cusparseCreateSpVec")
def describe_sparse_vector(place, _size, nnz, indices, values, index_type: int, _base, dtype: int):
    parts = (indices, _INDEX_TYPES[index_type]), (values, data_type(dtype))
    create(place, lambda: [device(*part, (nnz,)) for part in parts])


@models("cusparseCreateDnVec")
def describe_vector(place, size, values, dtype: int):
    create(place, partial(device, values, data_type(dtype), (size,)))


@models("cusparseCreateDnMat")
def describe_matrix(place, rows, columns, ld, values, dtype: int, order: int):
    create(
        place, partial(matrix, values, data_type(dtype), (rows, columns), ld, order == _ROW_MAJOR)
    )


@models("cusparseSetMatType", "cusparseSetMatIndexBase")
def set_property(_descriptor, value: int):
    require(not value, "only general matrices that count from 0 are modelled.")


@launches("cusparseSpMM")
def spmm(handle, opA: int, opB: int, alpha, A, B, beta, C, compute: int):
    A, B, C, dtype = objects[A](), objects[B](), objects[C](), data_type(compute)
    A, B = A.T if opA else A, B.T if opB else B
    require(A.dtype == B.dtype == C.dtype == dtype, "the operands' types differ.")
    require((*A.shape, *B.shape[1:]) == (len(C), len(B), *C.shape[1:]), "the shapes do not fit.")
    update(C, scalar(handle, alpha, dtype), A @ B, scalar(handle, beta, dtype))


@launches("cusparseSpMV")
def spmv(handle, opA: int, alpha, A, x, beta, y, compute: int):
    spmm(handle, opA, 0, alpha, A, x, beta, y, compute)


@launches("cusparseSparseToDense")
def to_dense(handle, A, B):
    A = objects[A]()
    require(A.tocoo().tocsr().nnz == A.nnz, "an entry is stored twice.")
    objects[B]()[...] = A.toarray()


@launches("cusparseGather")
def gather(handle, y, x):
    indices, values = objects[x]()
    values[...] = objects[y]()[indices]


@launches("cusparseCreateIdentityPermutation")
def identity(handle, n: int, p):
    _ints(p, n)[...] = np.arange(n)


@launches("cusparseXcsr2coo")
def csr_to_coo(handle, offsets, nnz: int, m: int, rows):
    _ints(rows, nnz)[...] = np.repeat(np.arange(m), np.diff(_ints(offsets, m + 1)))


@launches("cusparseXcoo2csr")
def coo_to_csr(handle, rows, nnz: int, m: int, offsets):
    require((np.diff(_ints(rows, nnz)) >= 0).all(), "the rows are not sorted.")
    _ints(offsets, m + 1)[...] = np.searchsorted(_ints(rows, nnz), np.arange(m + 1))


def _sort_entries(major, minor, permutation):
    order = np.lexsort((minor, major))
    for array in (major, minor, permutation):
        array[...] = array[order]


@launches("cusparseXcsrsort")
def sort_csr(handle, m: int, _n, nnz: int, _descriptor, offsets, columns, P):
    rows = np.repeat(np.arange(m), np.diff(_ints(offsets, m + 1)))
    _sort_entries(rows, _ints(columns, nnz), _ints(P, nnz))


@launches("cusparseXcscsort")
def sort_csc(handle, m: int, n: int, nnz: int, descriptor, offsets, rows, P):
    sort_csr(handle, n, m, nnz, descriptor, offsets, rows, P)


@launches("cusparseXcoosortByRow")
def sort_coo_by_row(handle, _m, _n, nnz: int, rows, columns, P):
    _sort_entries(_ints(rows, nnz), _ints(columns, nnz), _ints(P, nnz))


@launches("cusparseXcoosortByColumn")
def sort_coo_by_column(handle, m, n, nnz: int, rows, columns, P):
    sort_coo_by_row(handle, n, m, nnz, columns, rows, P)


@launches("cusparseCsr2cscEx2")
def csr_to_csc(
    handle, m: int, n: int, nnz: int, values, offsets, columns,
    new_values, new_offsets, rows, dtype: int,
):  # fmt: skip
    A = _compressed(sparse.csr_array, (m, n), nnz, offsets, columns, values, data_type(dtype))
    A = A.tocsc()
    device(new_values, A.dtype, (nnz,), overwritten=True)[...] = A.data
    _ints(new_offsets, n + 1)[...], _ints(rows, nnz)[...] = A.indptr, A.indices


@launches("cusparseXcsrgeam2Nnz")
def count_sum(
    handle, m: int, n: int, _A, nnzA: int, offsetsA, columnsA, _B, nnzB: int, offsetsB, columnsB,
    _C, offsetsC, nnzC,
):  # fmt: skip
    A = _compressed(sparse.csr_array, (m, n), nnzA, offsetsA, columnsA, None, None)
    C = A + _compressed(sparse.csr_array, (m, n), nnzB, offsetsB, columnsB, None, None)
    _ints(offsetsC, m + 1)[...], scalar(handle, nnzC, np.int32)[...] = C.indptr, C.nnz


@launches("cusparse?csrgeam2")
def add(
    dtype, handle, m: int, n: int, alpha, _A, nnzA: int, valuesA, offsetsA, columnsA,
    beta, _B, nnzB: int, valuesB, offsetsB, columnsB, _C, valuesC, _offsetsC, columnsC,
):  # fmt: skip
    A = _compressed(sparse.csr_array, (m, n), nnzA, offsetsA, columnsA, valuesA, dtype).tocoo()
    B = _compressed(sparse.csr_array, (m, n), nnzB, offsetsB, columnsB, valuesB, dtype).tocoo()
    # Unlike A + B in SciPy, this keeps the entries that cancel.
    values = np.r_[scalar(handle, alpha, dtype) * A.data, scalar(handle, beta, dtype) * B.data]
    C = sparse.csr_array((values, np.hstack([A.coords, B.coords])), shape=(m, n))
    device(valuesC, dtype, (C.nnz,), overwritten=True)[...] = C.data
    _ints(columnsC, C.nnz)[...] = C.indices
