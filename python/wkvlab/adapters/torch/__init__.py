"""The ops on torch tensors.

Plain eager calls go straight to the compiled library, because torch's dispatcher would cost more
than decoding a token does. Whatever traces or transforms tensors gets `library`'s operators.
"""

from typing import Any

import torch
from torch import Tensor

from wkvlab import _core
from wkvlab.adapters.kinds import Pullback, require_one_kind
from wkvlab.adapters.numpy import NDArray
from wkvlab.adapters.torch import library
from wkvlab.adapters.torch.arrays import ARRAYS, host_tensor, prepare, refuse_tangents, run_backward
from wkvlab.adapters.torch.autocast import autocast
from wkvlab.adapters.torch.private import (
    increment_versions,
    is_autocasting,
    is_in_forward_mode,
    is_mapped_cotangent,
    is_watched,
)
from wkvlab.core.registry import ALL_OPS
from wkvlab.core.request import Array, Request, wanting

__all__ = ["apply", "from_numpy", "vjp"]

_PLAIN = (Tensor, torch.nn.Parameter)


def from_numpy(array: NDArray, like: Tensor) -> Tensor:
    return host_tensor(array).to(like.device)


def _likes(outputs: tuple[Array, ...]) -> list[Any]:
    return [None if x is None else (x.shape, x.dtype) for x in outputs]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, request: Request, *inputs: Tensor | None) -> tuple[Array, ...]:
        outputs, saved, kernel = _core.forward(ARRAYS, request, True)
        op, _, indices, options = request
        # Index tensors are saved too, so that torch notices a change before the backward pass.
        ctx.save_for_backward(saved, *inputs, *[x for x in indices if isinstance(x, Tensor)])
        ctx.set_materialize_grads(False)
        ctx.call = (op, len(inputs), indices, options, kernel, _likes(outputs))
        return outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        op, count, indices, options, kernel, likes = ctx.call
        saved, *arrays = ctx.saved_tensors
        options = wanting(op, options.on_kernel(kernel), ctx.needs_input_grad[1:])
        request = Request(op, tuple(arrays[:count]), indices, options)
        is_mapped = any(map(is_mapped_cotangent, [x for x in cotangents if x is not None]))
        if torch.is_grad_enabled() or is_watched() or is_mapped:
            return None, *library.backward(request, saved, cotangents)
        return None, *run_backward(request, saved, likes, cotangents)


def _apply_through_operators(request: Request) -> tuple[Array, ...]:
    for field, x in zip(ALL_OPS[request.op].inputs, request.inputs, strict=True):
        if x is None and not field.optional:
            raise TypeError(f"{request.op}: {field.name} must be an array, got none")
        if x is not None and not isinstance(x, Tensor):
            require_one_kind(request)
        if x is not None and type(x) not in _PLAIN and hasattr(x, "device_mesh"):
            raise TypeError(
                f"{request.op}: {field.name} is a DTensor, which the ops do not take; pass each "
                "rank's own batch rows or heads with to_local(), or see wkvlab.distributed"
            )
    return library.apply(request)


def apply(request: Request) -> tuple[Array, ...]:
    if is_watched() or request.inputs[0].is_meta:
        return _apply_through_operators(request)
    requires_grad = False
    for x in request.inputs:
        if x is None:
            continue
        if type(x) not in _PLAIN or x.is_neg():
            return _apply_through_operators(request)
        if x.requires_grad:
            requires_grad = True
    if is_in_forward_mode():
        refuse_tangents(request)
    if is_autocasting():
        request = autocast(request)
    request = prepare(request)
    if requires_grad and torch.is_grad_enabled():
        return _Differentiable.apply(request, *request.inputs)  # type: ignore[no-any-return]
    outputs = _core.forward(ARRAYS, request, False)[0]
    if request.options.inplace:
        increment_versions(outputs[-1:])
    return outputs


def vjp(request: Request) -> tuple[tuple[Array, ...], Pullback]:
    inputs = tuple(None if x is None else x.resolve_neg() for x in request.inputs)
    request = prepare(request._replace(inputs=inputs))
    outputs, saved, kernel = _core.forward(ARRAYS, request, True)
    likes = _likes(outputs)

    def pullback(*cotangents: Array | None) -> tuple[Array | None, ...]:
        return run_backward(request.on_kernel(kernel), saved, likes, cotangents)

    return outputs, pullback
