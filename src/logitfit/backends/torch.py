"""PyTorch, as an array library. Autograd stays unused."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial, reduce
from operator import add
from types import ModuleType
from typing import Any

import array_api_compat
import numpy as np

from logitfit.backends.base import Backend, out_of_memory
from logitfit.backends.costs import CPU, FLOAT64_BYTES, GPU
from logitfit.backends.types import Array, DType, Namespace


def _extreme(of_tensors: Any, bound: str, left: Array, right: Array) -> Array:
    if isinstance(right, int | float):
        return left.clamp(**{bound: right})
    return of_tensors(left, right)


@cache
def _namespace() -> Namespace:
    """Return array-api-compat's namespace, but with no upload for a number given as a bound."""
    import array_api_compat.torch as compat

    xp = ModuleType(compat.__name__)
    vars(xp).update(
        vars(compat),
        minimum=partial(_extreme, compat.minimum, "max"),
        maximum=partial(_extreme, compat.maximum, "min"),
    )
    return xp


class TorchBackend(Backend):
    """Tensors on one device: by default the current CUDA card, or else the CPU."""

    def __init__(self, device: Any = None) -> None:
        try:
            import torch
        except ImportError as error:
            raise ImportError("backend='torch' needs PyTorch: pip install torch") from error
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        try:
            device = torch.zeros(1, dtype=torch.float64, device=device).device
        except (AssertionError, RuntimeError, TypeError) as error:
            message = f"PyTorch cannot hold float64 values on device {device!r}: {error}"
            raise RuntimeError(message) from error
        super().__init__(_namespace(), device, CPU if device.type == "cpu" else GPU)
        self.torch, self.linalg_error = torch, torch.linalg.LinAlgError
        self.on_host = device.type == "cpu"

    def asarray(self, values: Any, dtype: DType = None) -> Array:
        if array_api_compat.is_torch_array(values):
            return values.detach().to(self.device, dtype)
        if array_api_compat.is_cupy_array(values):
            return self.torch.from_dlpack(values).to(self.device, dtype)
        if isinstance(values, np.ndarray) and not values.flags.writeable:
            with warnings.catch_warnings():  # we never write to it
                warnings.filterwarnings("ignore", "The given NumPy array is not writable")
                return self._from_host(values, dtype)
        return self._from_host(values, dtype)

    def _from_host(self, values: Any, dtype: DType) -> Array:
        if isinstance(values, np.ndarray) and min(values.strides, default=0) < 0:
            values = values.copy()  # tensors have no negative strides
        return super().asarray(values, dtype)

    def free_bytes(self) -> float:
        if self.device.type != "cuda":
            return super().free_bytes()
        cuda, device = self.torch.cuda, self.device
        cached = cuda.memory_reserved(device) - cuda.memory_allocated(device)
        return float(cuda.mem_get_info(device)[0] + cached)

    def pack(self, matrix: Array, dtype: DType) -> Array:
        return matrix.to(dtype)

    def _rounds_products(self) -> bool:
        """Say whether the process lets float32 products use TF32 or bfloat16."""
        library = getattr(self.torch.backends, "mkldnn" if self.on_host else "cuda")
        matmul = getattr(library, "matmul", None)
        if precision := getattr(matmul, "fp32_precision", None):  # since PyTorch 2.9
            return precision not in ("none", "ieee")
        return bool(self.torch.get_float32_matmul_precision() != "highest")

    def product(self, left: Array, right: Array) -> Array:
        if len(left) == 1 and self.device.type == "cuda":
            return self.torch.mv(right.T, left[0])[None, :]  # PyTorch's gemv never uses TF32
        if left.dtype == self.torch.float64 or not self._rounds_products():
            return left @ right
        # The setting is the whole process's, so it is left alone, and float64 gets around it. The
        # longest dimension is that of a block's rows, of which only a piece is cast at a time.
        (m, k), n = left.shape, right.shape[1]
        step = max(1, self.costs.block_bytes // (FLOAT64_BYTES * sorted((m, k, n))[1]))
        if k >= max(m, n):
            pairs = zip(left.split(step, 1), right.split(step), strict=True)
            return reduce(add, (a.double() @ b.double() for a, b in pairs)).float()
        left = left.double()
        return self.torch.cat([(left @ b.double()).float() for b in right.split(step, 1)], 1)

    def class_totals(self, labels: Array, weights: Array | None, n_classes: int) -> Array:
        weights = None if weights is None else weights.double()
        return self.torch.bincount(labels.long(), weights, n_classes).double()

    @contextmanager
    def session(self, n_jobs: int | None = None) -> Iterator[None]:
        # Under the caller's autocast, products would be computed in half precision.
        with self.torch.autocast(self.device.type, enabled=False), super().session(n_jobs):
            try:
                yield
            except self.torch.cuda.OutOfMemoryError as error:
                raise out_of_memory(error) from error
