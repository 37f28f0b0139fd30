"""PyTorch, as an array library. Autograd stays unused."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import array_api_compat
import numpy as np

from logitfit.backends.base import Array, Backend, DType
from logitfit.backends.costs import CPU, GPU


class TorchBackend(Backend):
    """Tensors on one device: by default the current CUDA card, or else the CPU."""

    def __init__(self, device: Any = None) -> None:
        try:
            import array_api_compat.torch as xp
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
        super().__init__(xp, device, CPU if device.type == "cpu" else GPU)
        self.torch = torch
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

    def class_totals(self, labels: Array, weights: Array | None, n_classes: int) -> Array:
        weights = None if weights is None else weights.double()
        return self.torch.bincount(labels.long(), weights, n_classes).double()

    @contextmanager
    def session(self, n_jobs: int | None = None) -> Iterator[None]:
        # Under the caller's autocast, products would be computed in half precision.
        with self.torch.autocast(self.device.type, enabled=False), super().session(n_jobs):
            yield
