"""The fused ops of an RWKV block: all that it computes between its matrix products."""

from collections.abc import Sequence
from typing import Any

from wkvlab.adapters import apply, describe
from wkvlab.core.registry import Form, Named, implements
from wkvlab.core.request import Array, Indices, Precision, Request, make_options, plain_options
from wkvlab.ops import block_cases

MIX_NAMES = tuple(f"mix{j}" for j in range(6))


def _blend_request(
    x: Array,
    mixes: Sequence[Array],
    weight: Array | None,
    bias: Array | None,
    residual: Array | None,
    eps: float,
    state: Array | None,
    state_map: Indices | None,
    inplace: bool,
    cu_seqlens: Indices | None,
    mask: Indices | None,
    out_dtype: Any,
    kernel: str,
) -> Request:
    if not isinstance(mixes, (list, tuple)):
        raise TypeError(f"norm_blend: mixes must be a list of arrays [C], got {describe(mixes)}")
    if len(mixes) > len(MIX_NAMES):
        raise ValueError(f"norm_blend: takes at most {len(MIX_NAMES)} mixes, got {len(mixes)}")
    for j, mix in enumerate(mixes):
        if mix is None:
            raise TypeError(f"norm_blend: mixes[{j}] must be an array, got none")
    inputs = (x, residual, weight, bias, *mixes, *[None] * (len(MIX_NAMES) - len(mixes)), state)
    options = make_options("norm_blend", None, 1.0, inplace, out_dtype, kernel, eps)
    return Request("norm_blend", inputs, (cu_seqlens, state_map, mask), options)


def _nest_blends(outputs: tuple[Array, ...]) -> tuple[tuple[Array, ...], Array | None, Array]:
    *blends, residual, state = outputs
    return tuple([y for y in blends if y is not None]), residual, state


def _spread_blends(outputs: list[Any]) -> list[Any]:
    *blends, residual, state = outputs
    return [*blends, *[None] * (len(MIX_NAMES) - len(blends)), residual, state]


def _blend_gradients(flat: Named, given: Named) -> Named:
    mixes = type(given["mixes"])(flat[name] for name in MIX_NAMES if name in flat)
    return {name: x for name, x in flat.items() if name not in MIX_NAMES} | {"mixes": mixes}


@implements(
    cases=block_cases.NORM_BLEND,
    sample_sizes={"M": 2},
    draw=block_cases.draw_norm_blend,
    form=Form(
        _blend_request,
        _nest_blends,
        _blend_gradients,
        dict.fromkeys(MIX_NAMES, "mixes"),
        _spread_blends,
    ),
)
def norm_blend(
    x: Array,
    mixes: Sequence[Array] = (),
    weight: Array | None = None,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    eps: float = 1e-5,
    state: Array | None = None,
    state_map: Indices | None = None,
    inplace: bool = False,
    cu_seqlens: Indices | None = None,
    mask: Indices | None = None,
    out_dtype: Any = None,
    kernel: str = "auto",
) -> tuple[tuple[Array, ...], Array | None, Array]:
    """The residual connection, layer norm, token shift and blends, in one pass.

    With ``h = layer_norm(x + residual)``, each blend is ``h + mix * (token_shift(h) - h)``.

    Args:
        x: [B,T,C].
        mixes: A list of up to six arrays [C]. With none, the one blend is h itself.
        weight: [C], of the layer norm. Without it there is no norm.
        bias: [C], of the layer norm.
        residual: [B,T,C], in any dtype, such as float32 beside a 16-bit `x`.
        eps: Is added to the variance.
        state: [S,C]: the h before each sequence. The other keywords are those of `wkv7`.

    Returns:
        A tuple of the blends [B,T,C]; ``x + residual`` in the residual's dtype, or None without a
        residual; and the final state.
    """
    sequences = state, state_map, inplace, cu_seqlens, mask
    request = _blend_request(x, mixes, weight, bias, residual, eps, *sequences, out_dtype, kernel)
    return _nest_blends(apply(request))


@implements(cases=block_cases.TIME_MIX, draw=block_cases.draw_time_mix, is_block=True)
def rwkv7_time_mix(
    r: Array,
    k: Array,
    v: Array,
    w: Array,
    a: Array,
    g: Array,
    w0: Array,
    a0: Array,
    k_k: Array,
    k_a: Array,
    r_k: Array,
    norm_weight: Array,
    norm_bias: Array,
    v_first: Array | None = None,
    v_gate: Array | None = None,
    v0: Array | None = None,
    *,
    eps: float = 64e-5,
    state: Array | None = None,
    state_map: Indices | None = None,
    inplace: bool = False,
    cu_seqlens: Indices | None = None,
    mask: Indices | None = None,
    out_dtype: Any = None,
    precision: Precision = "default",
    kernel: str = "auto",
) -> tuple[Array, Array]:
    """All of RWKV-7's time mix between its matrix products. For each head::

        eta = sigmoid(a + a0)
        kappa = normalize(k * k_k)
        k = k * (1 + (eta - 1) * k_a)
        v = v + sigmoid(v_gate + v0) * (v_first - v)        # if these three are given
        y = wkv7(r, k, v, w + w0, -kappa, kappa * eta, decay="sigmoid")
        y = (layer_norm(y, norm_weight, norm_bias, eps) + sum(r * k * r_k) * v) * g

    `r`, `k`, `w` and `a` are [B,T,H,K], and `v`, `g`, `v_first` and `v_gate` are [B,T,H,V]. The
    weights are [H,K] or [H,V], like what they act on. They and `w` may be float32 beside 16-bit
    activations. Returns `y` [B,T,H,V] and the final state [S,H,K,V]. The other keywords are those
    of `wkv7`.
    """
    weights = w0, a0, k_k, k_a, r_k, norm_weight, norm_bias
    inputs = (r, k, v, w, a, g, *weights, v_first, v_gate, v0, state)
    options = make_options("rwkv7_time_mix", None, 1.0, inplace, out_dtype, kernel, eps, precision)
    return apply(Request("rwkv7_time_mix", inputs, (cu_seqlens, state_map, mask), options))


def _square_request(x: Array, kernel: str) -> Request:
    """The setting `from_output` is for callers that run the backward pass themselves."""
    return Request("squared_relu", (x,), (), plain_options("squared_relu", kernel, False))


@implements(
    cases=block_cases.SQUARED_RELU,
    form=Form(_square_request, tuple, lambda gradients, given: gradients, {}),
)
def squared_relu(x: Array, *, kernel: str = "auto") -> Array:
    """``max(x, 0) ** 2`` of `x` [B,T,C]: the activation of the channel mix."""
    return apply(_square_request(x, kernel))[0]


@implements(cases=block_cases.CROSS_ENTROPY, draw=block_cases.draw_targets)
def cross_entropy(logits: Array, targets: Indices, *, kernel: str = "auto") -> tuple[Array, Array]:
    """The cross-entropy of each row of `logits` [B,C] against its entry of `targets` [B].

    Returns `loss` [B], and `peak` [B], which is each row's largest logit. Both are float32 (float64
    for float64 logits), both have gradients, and both are 0 where the target is -100. RWKV-LM's
    L2Wrap is the gradient of ``0.5e-4 * peak ** 2``.
    """
    options = plain_options("cross_entropy", kernel)
    return apply(Request("cross_entropy", (logits,), (targets,), options))


@implements(
    cases=block_cases.SEGMENT_SUM,
    sample_sizes={"L": "T", "N": 5},
    draw=block_cases.draw_ids,
    derive=lambda sizes, settings: {"N": settings["segments"]},
)
def segment_sum(x: Array, ids: Indices, segments: int, *, kernel: str = "auto") -> Array:
    """Adds each row of `x` [L,C] to the row of the result [segments,C] that `ids` [L] names.

    It is the gradient of an embedding's table, where `x` is that of the embedded tokens.
    """
    options = plain_options("segment_sum", kernel, segments)
    return apply(Request("segment_sum", (x,), (ids,), options))[0]
