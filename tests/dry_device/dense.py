"""cuBLAS and cuSOLVER. The parameters are those of their manuals."""

# ruff: noqa: PLR0913, PLR0917

import numpy as np
from scipy.linalg import get_blas_funcs, get_lapack_funcs

from tests.dry_device.bridge import require
from tests.dry_device.libraries import (
    R_32F,
    R_64F,
    data_type,
    launches,
    matrix,
    scalar,
    update,
    workspace,
)
from tests.dry_device.memory import device, host

_INT_BYTES = 4  # of a pivot or a status
_LOWER = 0  # cublasFillMode_t
_TF32_MATH = 3  # cublasMath_t
_32F, _32F_PEDANTIC, _64F, _64F_PEDANTIC, _TF32 = 68, 69, 70, 71, 77  # cublasComputeType_t
_COMPUTE_TYPES = {_32F: "f4", _32F_PEDANTIC: "f4", _TF32: "f4", _64F: "f8", _64F_PEDANTIC: "f8"}
_TF32_DROPPED_BITS = 13  # of float32's 23 bits of mantissa, TF32 keeps 10

workspace("cusolverDn?potrf_bufferSize", 5, np.int32)
workspace("cusolverDn?getrf_bufferSize", 5, np.int32)
workspace("cusolverDn?geqrf_bufferSize", 5, np.int32)
workspace("cusolverDnXsyevd_bufferSize", 11, count=2)


def _vector(pointer, dtype, size, step, overwritten=False):
    require(step > 0, f"the increment {step} is not positive.")
    return device(pointer, dtype, (size,), (step,), overwritten=overwritten)


def _batch(count, *tables):
    """Give each index of a batch, with its pointer from each table."""
    pointers = (device(table, np.int64, (count,)).tolist() for table in tables)
    return zip(range(count), *pointers, strict=True)


def _product(a, b, tf32):
    if tf32 and a.dtype == np.float32:
        half = np.int32(1 << _TF32_DROPPED_BITS - 1)
        a, b = (
            np.where(np.isnan(x), x, (x.view(np.int32) + half & -2 * half).view(np.float32))
            for x in (a, b)
        )
    # Transposed, the result is column-major like its target.
    return (b.mT @ a.mT).mT


def _triangle(size, uplo):
    return np.tri(size, dtype=bool) if uplo == _LOWER else np.tri(size, dtype=bool).T


@launches("cublas?dot")
def dot(dtype, handle, n: int, x, incx: int, y, incy: int, result):
    scalar(handle, result, dtype)[...] = _vector(x, dtype, n, incx) @ _vector(y, dtype, n, incy)


@launches("cublas?gemv")
def gemv(
    dtype, handle, trans: int, m: int, n: int, alpha, A, lda: int, x, incx: int, beta, y, incy: int
):
    alpha, beta = scalar(handle, alpha, dtype), scalar(handle, beta, dtype)
    A = matrix(A, dtype, (n, m) if trans else (m, n), lda, trans)
    if A.size:  # otherwise BLAS leaves y as it is
        values = A @ _vector(x, dtype, A.shape[1], incx)
        update(_vector(y, dtype, len(A), incy, overwritten=not beta), alpha, values, beta)


@launches("cublasGemmStridedBatchedEx")
def gemm_strided_batched_ex(
    handle, transa: int, transb: int, m: int, n: int, k: int, alpha,
    A, Atype: int, lda: int, strideA, B, Btype: int, ldb: int, strideB, beta,
    C, Ctype: int, ldc: int, strideC, count: int, compute: int,
):  # fmt: skip
    require(compute in _COMPUTE_TYPES, f"compute type {compute} is not modelled.")
    dtype = np.dtype(_COMPUTE_TYPES[compute])
    require(
        Atype == Btype == Ctype and np.promote_types(data_type(Atype), "f4") == dtype,
        "the operands' types do not go together.",
    )
    require(count < 2 or strideC or not m * n, "the results of the batch overlap.")
    alpha, beta = scalar(handle, alpha, dtype), scalar(handle, beta, dtype)
    A = matrix(A, data_type(Atype), (m, k), lda, transa, batch=(count, strideA))
    B = matrix(B, data_type(Btype), (k, n), ldb, transb, batch=(count, strideB))
    C = matrix(C, data_type(Ctype), (m, n), ldc, batch=(count, strideC), overwritten=not beta)
    tf32 = compute == _TF32 or handle.math_mode == _TF32_MATH
    update(C, alpha, _product(np.asarray(A, dtype), np.asarray(B, dtype), tf32), beta)


@launches("cublasGemmEx")
def gemm_ex(
    handle, transa: int, transb: int, m: int, n: int, k: int, alpha,
    A, Atype: int, lda: int, B, Btype: int, ldb: int, beta, C, Ctype: int, ldc: int, compute: int,
):  # fmt: skip
    gemm_strided_batched_ex(
        handle, transa, transb, m, n, k, alpha,
        A, Atype, lda, 0, B, Btype, ldb, 0, beta, C, Ctype, ldc, 0, 1, compute,
    )  # fmt: skip


@launches("cublas?gemmStridedBatched")
def gemm_strided_batched(
    dtype, handle, transa: int, transb: int, m: int, n: int, k: int, alpha,
    A, lda: int, strideA, B, ldb: int, strideB, beta, C, ldc: int, strideC, count: int,
):  # fmt: skip
    code, compute = (R_32F, _32F) if dtype == np.float32 else (R_64F, _64F)
    gemm_strided_batched_ex(
        handle, transa, transb, m, n, k, alpha,
        A, code, lda, strideA, B, code, ldb, strideB, beta, C, code, ldc, strideC, count, compute,
    )  # fmt: skip


@launches("cublas?gemm")
def gemm(
    dtype, handle, transa: int, transb: int, m: int, n: int, k: int, alpha,
    A, lda: int, B, ldb: int, beta, C, ldc: int,
):  # fmt: skip
    gemm_strided_batched(
        dtype, handle, transa, transb, m, n, k, alpha, A, lda, 0, B, ldb, 0, beta, C, ldc, 0, 1
    )


@launches("cublas?gemmBatched")
def gemm_batched(
    dtype, handle, transa: int, transb: int, m: int, n: int, k: int, alpha,
    As, lda: int, Bs, ldb: int, beta, Cs, ldc: int, count: int,
):  # fmt: skip
    for _, A, B, C in _batch(count, As, Bs, Cs):
        gemm(dtype, handle, transa, transb, m, n, k, alpha, A, lda, B, ldb, beta, C, ldc)


@launches("cublas?geam")
def geam(
    dtype, handle, transa: int, transb: int, m: int, n: int,
    alpha, A, lda: int, beta, B, ldb: int, C, ldc: int,
):  # fmt: skip
    alpha, beta = scalar(handle, alpha, dtype), scalar(handle, beta, dtype)
    values = alpha * matrix(A, dtype, (m, n), lda, transa) if alpha else 0
    if beta:
        values = values + beta * matrix(B, dtype, (m, n), ldb, transb)
    matrix(C, dtype, (m, n), ldc, overwritten=True)[...] = values


@launches("cublas?syrk")
def syrk(
    dtype, handle, uplo: int, trans: int, n: int, k: int, alpha, A, lda: int, beta, C, ldc: int
):
    alpha, beta = scalar(handle, alpha, dtype), scalar(handle, beta, dtype)
    A = matrix(A, dtype, (n, k), lda, trans)
    C = matrix(C, dtype, (n, n), ldc, overwritten=not beta)
    full = C.copy()
    update(full, alpha, _product(A, A.T, handle.math_mode == _TF32_MATH), beta)
    np.copyto(C, full, where=_triangle(n, uplo))


@launches("cublas?trsm")
def trsm(
    dtype, handle, side: int, uplo: int, trans: int, diag: int, m: int, n: int,
    alpha, A, lda: int, B, ldb: int,
):  # fmt: skip
    A, B = matrix(A, dtype, (n, n) if side else (m, m), lda), matrix(B, dtype, (m, n), ldb)
    solve = get_blas_funcs("trsm", dtype=dtype)
    B[...] = solve(scalar(handle, alpha, dtype), A, B, side, uplo == _LOWER, trans, diag)


@launches("cusolverDn?potrf")
def potrf(dtype, handle, uplo: int, n: int, A, lda: int, _work, _size, info):
    A, factor = matrix(A, dtype, (n, n), lda), get_lapack_funcs("potrf", dtype=dtype)
    A[...], device(info, np.int32, ())[...] = factor(A, lower=uplo == _LOWER, clean=False)


@launches("cusolverDn?potrfBatched")
def potrf_batched(dtype, handle, uplo: int, n: int, As, lda: int, info, count: int):
    for i, A in _batch(count, As):
        potrf(dtype, handle, uplo, n, A, lda, 0, 0, info + _INT_BYTES * i)


@launches("cusolverDn?potrs")
def potrs(dtype, handle, uplo: int, n: int, nrhs: int, A, lda: int, B, ldb: int, info):
    A, B = matrix(A, dtype, (n, n), lda), matrix(B, dtype, (n, nrhs), ldb)
    solve = get_lapack_funcs("potrs", dtype=dtype)
    B[...], device(info, np.int32, ())[...] = solve(A, B, lower=uplo == _LOWER)


@launches("cusolverDn?geqrf")
def geqrf(dtype, handle, m: int, n: int, A, lda: int, scales, _work, _size, info):
    A, scales = matrix(A, dtype, (m, n), lda), _vector(scales, dtype, min(m, n), 1, True)
    A[...], scales[...], _, device(info, np.int32, ())[...] = get_lapack_funcs("geqrf", (A,))(A)


@launches("cusolverDn?getrf")
def getrf(dtype, handle, m: int, n: int, A, lda: int, _work, pivots, info):
    A = matrix(A, dtype, (m, n), lda)
    A[...], rows, device(info, np.int32, ())[...] = get_lapack_funcs("getrf", dtype=dtype)(A)
    device(pivots, np.int32, rows.shape)[...] = rows + 1  # SciPy counts from 0


@launches("cusolverDn?getrs")
def getrs(dtype, handle, trans: int, n: int, nrhs: int, A, lda: int, pivots, B, ldb: int, info):
    A, B = matrix(A, dtype, (n, n), lda), matrix(B, dtype, (n, nrhs), ldb)
    solve = get_lapack_funcs("getrs", dtype=dtype)
    B[...], status = solve(A, device(pivots, np.int32, (n,)) - 1, B, trans)
    host(info, np.int32)[...] = status  # on the host for the batched call


@launches("cublas?getrfBatched")
def getrf_batched(dtype, handle, n: int, As, lda: int, pivots, info, count: int):
    for i, A in _batch(count, As):
        getrf(dtype, handle, n, n, A, lda, 0, pivots + _INT_BYTES * n * i, info + _INT_BYTES * i)


@launches("cublas?getrsBatched")
def getrs_batched(
    dtype, handle, trans: int, n: int, nrhs: int,
    As, lda: int, pivots, Bs, ldb: int, info, count: int,
):  # fmt: skip
    for i, A, B in _batch(count, As, Bs):
        getrs(dtype, handle, trans, n, nrhs, A, lda, pivots + _INT_BYTES * n * i, B, ldb, info)


@launches("cublas?getriBatched")
def getri_batched(dtype, handle, n: int, As, lda: int, pivots, Cs, ldc: int, info, count: int):
    for i, A, C in _batch(count, As, Cs):
        matrix(C, dtype, (n, n), ldc, overwritten=True)[...] = np.eye(n)
        getrs(
            dtype,
            handle,
            0,
            n,
            n,
            A,
            lda,
            pivots + _INT_BYTES * n * i,
            C,
            ldc,
            info + _INT_BYTES * i,
        )
        # The status is the number of the first pivot that is zero.
        zero = matrix(A, dtype, (n, n), lda).diagonal() == 0
        device(info, np.int32, (count,))[i] = zero.any() * (zero.argmax() + 1)


@launches("cusolverDnXsyevd")
def syevd(
    handle, _params, jobz: int, uplo: int, n, Atype: int, A, lda, Wtype: int, W,
    _compute, _work, _size, _host_work, _host_size, info,
):  # fmt: skip
    A, W = matrix(A, data_type(Atype), (n, n), lda), _vector(W, data_type(Wtype), n, 1, True)
    decompose = get_lapack_funcs("syevd", dtype=A.dtype)
    W[...], A[...], device(info, np.int32, ())[...] = decompose(A, jobz, uplo == _LOWER)
