"""Each half of a block as one node for autograd, with its backward pass written out.

It computes what the modules compute op by op, and they use it for eager training where they can.
A small model then waits less for Python, and a large one keeps a third less for the backward pass:

- the sum x + residual, and not its two terms;
- the squared ReLU's result, and not its argument;
- the factors of each large low-rank product, and not the product.

A view costs the host almost as much as a small product does. So activations stay matrices here, and
an op is given the pair (tensor, shape) in place of ``tensor.view(shape)``. The gradient of such a
pair comes in the tensor's own shape.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import linear

from wkvlab import _core
from wkvlab.adapters.torch import private
from wkvlab.adapters.torch.arrays import ARRAYS, prepare
from wkvlab.adapters.torch.private import member
from wkvlab.core.request import Indices, Options, Request, dtype_name
from wkvlab.ops.blocks import MIX_NAMES

Tensors = Sequence[Any]

# A smaller product is kept, since launching it again would cost more than its memory is worth.
_LEAST_BYTES_TO_RECOMPUTE = 2**25

_ZERO_ROWS: dict[tuple[int, torch.dtype, torch.device], Tensor] = {}

_PLAIN = (Tensor, nn.Parameter)
_SQUARE = Options(None, 1.0, False, None, "auto", (0,))
_SQUARE_FROM_OUTPUT = _SQUARE._replace(settings=(1,))


def is_plain(layer: nn.Module) -> bool:
    """Whether calling the layer is no more than a product with its weight."""
    return (
        type(layer) is nn.Linear
        and member(layer, "bias") is None
        and type(member(layer, "weight")) in _PLAIN
        and not private.has_hooks(layer)
    )


def is_eager_training(x: Tensor, ndim: int = 3) -> bool:
    """Whether `x` is a plain tensor, and nothing but autograd will look at what is done to it."""
    if private.is_watched() or private.is_in_forward_mode() or not torch.is_grad_enabled():
        return False
    return type(x) in _PLAIN and x.ndim == ndim and not x.is_meta and x.numel() > 0


def members(module: nn.Module, names: Sequence[str]) -> list[Any]:
    return [member(module, name) for name in names]


def weights_of(half: nn.Module, layers: Sequence[str]) -> list[Tensor]:
    return [member(member(half, name), "weight") for name in layers]


def suits(x: Tensor, half: nn.Module, layers: Sequence[str], dtype: torch.dtype | None) -> bool:
    """Whether a half that has these linear layers may run here. `dtype` is autocast's, if any."""
    if not is_eager_training(x) or not all(map(is_plain, members(half, layers))):
        return False
    if dtype is None:
        return True
    own = weights_of(half, layers[:1])[0].dtype
    return own in (torch.float32, dtype) and x.dtype in (own, dtype)


class Call(NamedTuple):
    """What is not differentiated."""

    indices: tuple[Indices, ...]
    eps: float
    dtype: torch.dtype | None  # of the blends
    time_mix: Options | None = None

    @staticmethod
    def of(x: Tensor, mask: Indices, cu_seqlens: Indices, *rest: Any) -> "Call":
        if mask is None and cu_seqlens is None:
            return Call((None, None, None), *rest)
        request = prepare(Request("norm_blend", (x,), (cu_seqlens, None, mask), _SQUARE))
        return Call(request.indices, *rest)


def _keep(ctx: Any, call: Call, *groups: Tensors) -> None:
    indices = [x for x in call.indices if isinstance(x, Tensor)]  # so that torch notices a change
    ctx.save_for_backward(*[x for group in groups for x in group], *indices)
    ctx.call, ctx.counts = call, [len(group) for group in groups]
    ctx.set_materialize_grads(False)


def _kept(ctx: Any) -> list[list[Any]]:
    """The groups given to `_keep`. Each tensor's memory is free once the caller drops it."""
    tensors, groups = list(ctx.saved_tensors), []
    private.release_saved_tensors(ctx)
    for count in ctx.counts:
        groups.append(tensors[:count])
        del tensors[:count]
    return groups


def _backward_pass(backward: Callable[..., Tensors]) -> Callable[..., Tensors]:
    """It has no derivative, and keeps the forward pass's dtypes even if called under autocast."""
    once: Callable[..., Tensors] = once_differentiable(backward)

    def run(ctx: Any, *cotangents: Any) -> Tensors:
        if not private.is_autocasting():
            return (once if torch.is_grad_enabled() else backward)(ctx, *cotangents)
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            return once(ctx, *cotangents)

    return run


def _zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """One row, broadcast. The rows are kept for good, since a graph may have captured them."""
    key = shape[-1], dtype, device
    if (row := _ZERO_ROWS.get(key)) is None:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            row = torch.zeros(shape[-1], dtype=dtype, device=device)
        else:  # a copy waits until it is done, so any stream may read it
            row = _ZERO_ROWS[key] = torch.zeros(shape[-1], dtype=dtype, device="cpu").to(device)
    return row.expand(shape)


def _in_shape(shape: Sequence[int], tensors: Tensors) -> list[Any]:
    return [(x, shape) for x in tensors]


def _blend_request(call: Call, terms: Tensors, weights: Tensors, options: Options) -> Request:
    """`weights` has the norm's weight and bias, the mixes and the state."""
    weight, bias, *mixes, state = weights
    absent = [None] * (len(MIX_NAMES) - len(mixes))
    inputs = *terms, weight, bias, *_in_shape((-1,), mixes), *absent, state
    return Request("norm_blend", inputs, call.indices, options)


def _blend(ctx: Any, call: Call, inputs: Tensors, mixes: Tensors) -> tuple[Any, ...]:
    """`inputs` is (x, residual, state, weight, bias).

    Returns the blends of any mixes as matrices, the stream, the final state, and what to keep.
    """
    x, residual, state, *norm = inputs
    shape, weights = x.shape, (*norm, *mixes, state)
    dtype = None if call.dtype is None else dtype_name(call.dtype)
    options = Options(None, 1.0, False, dtype, "auto", (call.eps, 0))
    request = _blend_request(call, (x, residual), weights, options)
    shapes = (*[(-1, shape[2])] * len(MIX_NAMES), None, None) if mixes else None
    outputs, saved, kernel = _core.forward(ARRAYS, request, True, None, shapes)
    stream, final = outputs[-2:]
    if stream is None and mixes and norm[0] is not None:
        stream = x  # so that the op adds the stream's gradient, and autograd need not
    ctx.blend = kernel, outputs[0].dtype, shape, residual is not None, stream is not None
    kept = saved, x if stream is None else stream, *weights
    return outputs[: len(mixes) or 1], stream, final, kept


def _blend_gradients(
    ctx: Any, kept: Tensors, d_blends: Tensors, d_stream: Tensor | None, d_final: Tensor | None
) -> tuple[Tensors, Tensors]:
    """Those of the `inputs` and the `mixes` of `_blend`."""
    kernel, dtype, shape, has_residual, has_stream = ctx.blend
    saved, total, *weights = kept
    terms, shares = (total, None), False
    if has_stream:  # the sum stands for the residual, and zeros for x
        terms = _zeros(shape, dtype, total.device), total
        shares = total.dtype is dtype or not has_residual  # so that one gradient serves both
        if d_stream is None:
            d_stream = _zeros(shape, total.dtype, total.device)
    options = Options(None, 1.0, False, None, kernel, (ctx.call.eps, int(shares)))
    request = _blend_request(ctx.call, terms, weights, options)
    absent = [None] * (len(MIX_NAMES) - len(d_blends))
    cotangents = (*_in_shape(shape, d_blends), *absent, d_stream, d_final)
    dx, d_residual, d_weight, d_bias, *d_mixes, d_state = _core.backward(
        ARRAYS, request, cotangents, saved
    )
    d_terms = d_residual if shares else dx, d_residual if has_residual else None
    d_inputs = *d_terms, d_state, d_weight, d_bias
    return d_inputs, d_mixes[: len(d_blends)]


def _as_rows(cotangent: Tensor | None, rows: Tensor, weight: Tensor) -> Tensor:
    """That of ``linear(rows, weight)``, as a matrix."""
    shape = rows.shape[0], weight.shape[0]
    return rows.new_zeros(shape) if cotangent is None else cotangent.reshape(shape)


class Norm(torch.autograd.Function):
    """A layer norm at either end of a model. Takes (call, x, residual, None, weight, bias)."""

    @staticmethod
    def forward(ctx: Any, call: Call, *inputs: Any) -> Tensor:
        (h,), _, _, kept = _blend(ctx, call, inputs, ())
        _keep(ctx, call, kept)
        return h  # type: ignore[no-any-return]

    @staticmethod
    @_backward_pass
    def backward(ctx: Any, dh: Tensor | None) -> Tensors:
        if dh is None:
            return (None,) * 6
        return None, *_blend_gradients(ctx, _kept(ctx)[0], [dh], None, None)[0]


class ChannelMix(torch.autograd.Function):
    """Takes (call, x, residual, state, the norm's weight and bias, x_k, key, value)."""

    @staticmethod
    def forward(ctx: Any, call: Call, *arguments: Any) -> Tensors:
        *inputs, mix, key, value = arguments
        (xk,), stream, final, of_blend = _blend(ctx, call, inputs, [mix])
        k = linear(xk, key), (*inputs[0].shape[:2], -1)
        (square,), _, _ = _core.forward(ARRAYS, Request("squared_relu", (k,), (), _SQUARE), False)
        _keep(ctx, call, of_blend, (xk, square, key, value))
        return linear(square, value), stream, final

    @staticmethod
    @_backward_pass
    def backward(ctx: Any, dy: Any, d_stream: Any, d_final: Any) -> Tensors:
        of_blend, (xk, square, key, value) = _kept(ctx)
        shape, rows = square.shape, square.flatten(0, 1)
        dy = _as_rows(dy, rows, value)
        d_value = dy.t().mm(rows) if ctx.needs_input_grad[-1] else None
        request = Request("squared_relu", ((rows, shape),), (), _SQUARE_FROM_OUTPUT)
        (dk,) = _core.backward(ARRAYS, request, ((dy.mm(value), shape),), None)
        d_key = dk.t().mm(xk) if ctx.needs_input_grad[-2] else None
        d_inputs, d_mixes = _blend_gradients(ctx, of_blend, [dk.mm(key)], d_stream, d_final)
        return None, *d_inputs, *d_mixes, d_key, d_value


def channel_mix(x: Tensor, mix: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """`ChannelMix` on whole rows, with no residual, state or norm."""
    call, absent = Call((None, None, None), 1.0, None), [None] * 4
    return ChannelMix.apply(call, x, *absent, mix.contiguous(), key, value)[0]  # type: ignore[no-any-return]


# The blends, in the order of their mixes
_R, _W, _K, _V, _A, _G = range(6)
# Each low-rank product's blend, and its activation with that one's gradient from its result
_LOW_RANKS: Any = (
    (_W, Tensor.tanh_, torch.ops.aten.tanh_backward.default),
    (_A, None, None),
    (_G, Tensor.sigmoid_, torch.ops.aten.sigmoid_backward.default),
    (_V, None, None),
)


def _time_mix_inputs(
    in_heads: Sequence[int],
    steps: Tensors,
    vectors: Tensors,
    v_first: Tensor | None,
    state: Tensor | None,
) -> tuple[Any, ...]:
    """`steps` has r, k, v and then the low-rank products, as matrices."""
    steps, vectors = _in_shape(in_heads, steps), _in_shape(in_heads[2:], vectors)
    residual = (None, None, None) if v_first is None else (v_first, steps[6], vectors[7])
    return *steps[:6], *vectors[:7], *residual, state


class TimeMix(torch.autograd.Function):
    """Takes (call, x, residual, shift, the norm's weight and bias, wkv, v_first), and then

    - the six mixes;
    - w0, a0, k_k, k_a, r_k, the weight and bias of ln_x, and v0;
    - the weights of receptance, key, value and output;
    - w1, w2, a1, a2, g1, g2, and with a v_first also v1 and v2.
    """

    @staticmethod
    def forward(ctx: Any, call: Call, *arguments: Any) -> Tensors:
        inputs, (state, v_first), mixes = arguments[:5], arguments[5:7], arguments[7:13]
        vectors, matrices, pairs = arguments[13:21], arguments[21:25], arguments[25:]
        B, T, _ = inputs[0].shape
        ctx.in_heads = in_heads = B, T, vectors[4].shape[0], -1

        blends, stream, shift, of_blend = _blend(ctx, call, inputs, mixes)
        rkv = [linear(blends[i], matrices[j]) for j, i in enumerate((_R, _K, _V))]
        lefts = []
        for (i, activate, _), down in zip(_LOW_RANKS, pairs[::2], strict=False):
            left = blends[i].mm(down)
            lefts.append(activate(left) if activate else left)
        products = [x.mm(up) for x, up in zip(lefts, pairs[1::2], strict=True)]

        all_inputs = _time_mix_inputs(in_heads, rkv + products, vectors, v_first, state)
        request = Request("rwkv7_time_mix", all_inputs, call.indices, call.time_mix)  # type: ignore[arg-type]
        shapes = (B, T, -1), None
        (y, final), saved, ctx.kernel = _core.forward(ARRAYS, request, True, None, shapes)
        kept = [] if y.nbytes >= _LEAST_BYTES_TO_RECOMPUTE else products
        of_op = saved, v_first, state
        _keep(ctx, call, of_blend, blends, rkv, lefts, kept, vectors, of_op, [y], matrices, pairs)
        own_values = rkv[2].view(in_heads) if v_first is None else None
        return linear(y, matrices[3]), stream, shift, final, own_values

    @staticmethod
    @_backward_pass
    def backward(ctx: Any, *cotangents: Any) -> Tensors:
        d_out, d_stream, d_shift, d_final, d_own_values = cotangents
        of_blend, blends, rkv, lefts, products, vectors, of_op, y, matrices, pairs = _kept(ctx)
        saved, v_first, state = of_op
        wanted = ctx.needs_input_grad[22:]  # for the matrices and then the pairs
        in_heads = ctx.in_heads

        d_out = _as_rows(d_out, blends[0], matrices[3])
        d_output = d_out.t().mm(y.pop().flatten(0, 1)) if wanted[3] else None
        dy = d_out.mm(matrices[3]), in_heads
        if not products:
            products = [x.mm(up) for x, up in zip(lefts, pairs[1::2], strict=True)]
        inputs = _time_mix_inputs(in_heads, rkv + products, vectors, v_first, state)
        options = ctx.call.time_mix.on_kernel(ctx.kernel)
        request = Request("rwkv7_time_mix", inputs, ctx.call.indices, options)
        found = _core.backward(ARRAYS, request, (dy, d_final), saved)
        del request, inputs, products, rkv, dy, saved, of_op, y
        if d_own_values is not None:
            found[2].view(in_heads).add_(d_own_values)

        d_blends: list[Any] = [None] * len(blends)
        d_matrices, d_pairs = [], []
        d_products = *found[3:6], found[14]
        for j, left in enumerate(lefts):
            (i, _, gradient), down, up = _LOW_RANKS[j], pairs[2 * j], pairs[2 * j + 1]
            d = d_products[j]
            d_left = gradient(linear(d, up), left) if gradient else linear(d, up)
            d_pairs.append(blends[i].t().mm(d_left) if wanted[4 + 2 * j] else None)
            d_pairs.append(left.t().mm(d) if wanted[5 + 2 * j] else None)
            d_blends[i] = linear(d_left, down)
        for j, i in enumerate((_R, _K, _V)):
            d = found[j]
            d_matrices.append(d.t().mm(blends[i]) if wanted[j] else None)
            so_far = d_blends[i]  # a large product adds to it while it computes, at little cost
            d_blends[i] = d.mm(matrices[j]) if so_far is None else so_far.addmm_(d, matrices[j])

        d_inputs, d_mixes = _blend_gradients(ctx, of_blend, d_blends, d_stream, d_shift)
        d_vectors = *found[6:13], found[15]
        d_weights = *d_mixes, *d_vectors, *d_matrices, d_output, *d_pairs
        return None, *d_inputs, found[16], found[13], *d_weights


apply_time_mix = functools.partial(private.eager_apply, TimeMix)  # it has some thirty arguments
