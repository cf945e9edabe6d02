"""The few functions that the blocks need, on NumPy arrays and on torch tensors alike."""

import importlib
from collections.abc import Callable, Sequence
from types import ModuleType

import numpy as np

from wkvlab.adapters import kind_of
from wkvlab.core.request import Array


def is_torch(x: Array) -> bool:
    return kind_of(x) == "torch"


def namespace(x: Array) -> ModuleType:
    return importlib.import_module("torch") if is_torch(x) else np


def cast(x: Array, dtype: str) -> Array:
    if is_torch(x):
        return x.to(getattr(namespace(x), dtype))
    return x.astype(dtype, copy=False)


def stack(arrays: Sequence[Array]) -> Array:
    return namespace(arrays[0]).stack(arrays)


def moved(array: Array, like: Array) -> Array:
    """A small NumPy array, put where `like` is. A GPU gets it without being waited for."""
    if not is_torch(like):
        return array
    return (
        namespace(like).from_numpy(np.ascontiguousarray(array)).to(like.device, non_blocking=True)
    )


def start_fetching(x: Array) -> Callable[[], Array]:
    """Gives a GPU's tensor on the host, without waiting for the work that is queued later."""
    cuda = namespace(x).cuda
    copy = x.to("cpu", non_blocking=True)
    copied = cuda.current_stream(x.device).record_event()

    def finish() -> Array:
        copied.synchronize()
        return copy

    return finish


def positions(x: Array) -> Array:
    """0, 1, ... for each entry along the first axis."""
    return namespace(x).arange(len(x), device=x.device) if is_torch(x) else np.arange(len(x))


def broadcast_to(x: Array, shape: tuple[int, ...]) -> Array:
    return namespace(x).broadcast_to(x, shape)


def exp(x: Array) -> Array:
    return namespace(x).exp(x)


def tanh(x: Array) -> Array:
    return namespace(x).tanh(x)


def sigmoid(x: Array) -> Array:
    if is_torch(x):
        return x.sigmoid()
    with np.errstate(over="ignore"):  # 1 / inf is the right answer
        return 1 / (1 + np.exp(-x))


def silu(x: Array) -> Array:
    return x * sigmoid(x)


def relu(x: Array) -> Array:
    return x.relu() if is_torch(x) else np.maximum(x, 0)


def dot(x: Array, y: Array) -> Array:
    """Along the last axis, which stays, with length 1."""
    return (x * y).sum(-1)[..., None]


def unit(x: Array) -> Array:
    """Scaled to length 1 along the last axis."""
    if is_torch(x):
        return namespace(x).nn.functional.normalize(x, dim=-1, eps=1e-12)
    return x / np.maximum(np.sqrt(dot(x, x)), 1e-12)


def standardize(x: Array, eps: float) -> Array:
    """Mean 0 and variance 1 along the last axis."""
    if is_torch(x):
        return namespace(x).nn.functional.layer_norm(x, x.shape[-1:], eps=eps)
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt(dot(centred, centred) / x.shape[-1] + eps)


def linear(x: Array, weight: Array) -> Array:
    """x Wᵀ as one matrix product, however many leading axes x has."""
    return (x.reshape(-1, x.shape[-1]) @ weight.T).reshape(*x.shape[:-1], len(weight))


def dense_copy(x: Array) -> Array:
    """Laid out row by row."""
    return x.clone(memory_format=namespace(x).contiguous_format) if is_torch(x) else x.copy()


def take_rows(x: Array, rows: list[int]) -> Array:
    """x[:, rows], laid out contiguously."""
    return x[:, rows].contiguous() if is_torch(x) else np.take(x, np.array(rows, np.intp), axis=1)
