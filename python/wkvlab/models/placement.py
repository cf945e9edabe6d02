"""Where a model's arrays live, and in which dtype."""

import importlib
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from wkvlab.adapters import to_numpy
from wkvlab.core.request import Array, dtype_name
from wkvlab.models import maths


@dataclass(frozen=True)
class Placement:
    framework: str  # "numpy" or "torch"
    device: str
    dtype: str

    @classmethod
    def choose(cls, device: object, dtype: object, framework: str | None) -> "Placement":
        on_cpu = str(device) == "cpu"
        framework = framework or ("numpy" if on_cpu else "torch")
        if framework not in ("numpy", "torch"):
            raise ValueError(f"framework must be 'numpy' or 'torch', got {framework!r}")
        if framework == "numpy" and not on_cpu:
            raise ValueError(f"a NumPy model runs on device 'cpu', got {device!r}")

        name = dtype_name(dtype) if dtype is not None else "float32" if on_cpu else "bfloat16"
        allowed = ["float32", "float64", "bfloat16"]
        if name not in allowed:
            reason = " (the activations of trained RWKV models overflow float16)"
            raise TypeError(
                f"a model's dtype must be one of {', '.join(allowed)}, "
                f"got {name}{reason if name == 'float16' else ''}"
            )
        return cls(framework, _torch_device(device) if framework == "torch" else "cpu", name)

    @property
    def sum_dtype(self) -> str:
        """Of states, decays and logits."""
        return "float64" if self.dtype == "float64" else "float32"

    @property
    def activation_dtype(self) -> str:
        """With NumPy, bfloat16 is only how the matrices are stored."""
        return self.sum_dtype if self.framework == "numpy" else self.dtype

    def put(self, array: Array, dtype: str, by_columns: bool = False) -> Array:
        """A dense copy of a NumPy array or a tensor, which owes nothing to where it came from."""
        if self.framework == "numpy":
            return _by_columns(to_numpy(array), dtype) if by_columns else _copy(array, dtype)
        torch = importlib.import_module("torch")
        if not maths.is_torch(array):
            array = importlib.import_module("wkvlab.adapters.torch.arrays").host_tensor(array)
        source = array.detach().to(self.device)
        shape = source.shape[::-1] if by_columns else source.shape
        copy = torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)
        return (copy.T if by_columns else copy).copy_(source)

    def indices(self, array: Array) -> Array:
        """Integers on the device, which is not waited for."""
        ids = np.asarray(array, np.int64, order="C")
        if self.framework == "numpy":
            return ids
        return importlib.import_module("torch").from_numpy(ids).to(self.device, non_blocking=True)

    def no_gradients(self) -> AbstractContextManager[Any]:
        if self.framework == "numpy":
            return nullcontext()
        context: AbstractContextManager[Any] = importlib.import_module("torch").no_grad()
        return context

    def zeros(self, *shape: int) -> Array:
        if self.framework == "numpy":
            return np.zeros(shape, self.sum_dtype)
        torch = importlib.import_module("torch")
        return torch.zeros(shape, dtype=getattr(torch, self.sum_dtype), device=self.device)

    def describe_sums(self) -> str:
        return f"{self.framework} {self.sum_dtype} on {self.device}"


def _copy(array: Array, dtype: str) -> Array:
    return np.array(to_numpy(array), dtype=dtype, order="C")


def _by_columns(matrix: Array, dtype: str) -> Array:
    """Transposing a band at a time keeps to the cache, and is several times faster."""
    band, copy = 64, np.empty(matrix.shape, dtype, order="F")
    for top in range(0, len(matrix), band):
        copy[top : top + band] = _copy(matrix[top : top + band], dtype)
    return copy


def describe(array: Array) -> str:
    """Comparable with `Placement.describe_sums`."""
    if maths.is_torch(array):
        return f"torch {dtype_name(array.dtype)} on {array.device}"
    return f"numpy {dtype_name(array.dtype)} on cpu"


def _torch_device(device: Any) -> str:
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        raise RuntimeError(
            f"a torch model on device {str(device)!r} needs torch: pip install torch"
        ) from None
    try:
        parsed = torch.device("cuda" if device == "gpu" else device)
    except (RuntimeError, TypeError):
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {device!r}")
    if parsed.type == "cpu":
        return "cpu"
    visible = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (parsed.index or 0) >= visible:
        raise RuntimeError(f"device {str(device)!r} is not available: torch sees {visible} GPUs")
    return f"cuda:{torch.cuda.current_device() if parsed.index is None else parsed.index}"
