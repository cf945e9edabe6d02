"""The private names of torch that wkvlab uses. A new release of torch can break only this file."""

from typing import Any

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _get_tracing_state,
    _is_any_autocast_enabled,
    _len_torch_dispatch_stack,
)
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

is_transforming = _are_functorch_transforms_active
is_autocasting = _is_any_autocast_enabled
# `is_grads_batched` maps a backward pass by an older means than torch.func.
is_mapped_cotangent = is_legacy_batchedtensor
# Tells autograd that these tensors were written in place.
increment_versions = torch._C._increment_version
# Tells the compiler a fact about a symbol.
assume = torch._check

# Inductor's way to torch's allocators, which takes a quarter of the time of torch.empty.
_guards: Any = torch._C._dynamo.guards
empty_on_cpu = _guards._empty_strided_cpu
empty_on_current_gpu = _guards._empty_strided_cuda

# Builds of torch for the CPU alone have no such functions, and never need them.
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)


def is_watched() -> bool:
    """Whether something needs to see each operator that runs."""
    return bool(
        is_dynamo_compiling()
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _get_tracing_state()
    )


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def script_as_operator(function: Any, operator: str) -> None:
    """Makes TorchScript, where torch still has it, call that operator in place of the function."""
    if builtins := getattr(torch.jit, "_builtins", None):
        builtins._register_builtin(function, operator)


def member(module: torch.nn.Module, name: str) -> Any:
    """`getattr`, for eager code. That finds a parameter or a layer only after a costly miss."""
    if name in module._parameters:
        return module._parameters[name]
    return module._modules[name] if name in module._modules else getattr(module, name)


def drop_gradients(module: torch.nn.Module) -> None:
    """`zero_grad`, without making each parameter's name on the way to it."""
    for parameter in module._parameters.values():
        if parameter is not None:
            parameter.grad = None
    for child in module._modules.values():
        if child is not None:
            drop_gradients(child)


def eager_apply(function: type[torch.autograd.Function], *arguments: Any) -> Any:
    """`function.apply`, without its search of the arguments for torch.func's wrappers."""
    return super(torch.autograd.Function, function).apply(*arguments)  # type: ignore[misc]


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling the module would do more than its `forward`."""
    every = torch.nn.modules.module
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or every._global_forward_pre_hooks
        or every._global_forward_hooks
        or every._global_backward_pre_hooks
        or every._global_backward_hooks
        or "forward" in vars(module)  # as accelerate's offloading puts it there
    )


def release_saved_tensors(ctx: Any) -> None:
    """In a backward pass: lets go of what was saved, unless the graph is to be kept."""
    ctx.maybe_clear_saved_tensors()
