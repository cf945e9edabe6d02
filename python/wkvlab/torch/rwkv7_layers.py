"""RWKV-7's time mix, channel mix and block, as torch modules on the fused ops.

models/blocks/rwkv7.py has the same equations in plain form.
"""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wkvlab.adapters.arrays import repeat_row
from wkvlab.core.request import Indices, Precision, make_options
from wkvlab.distributed import context_parallel
from wkvlab.models.epsilons import Epsilons
from wkvlab.ops import blocks
from wkvlab.ops.recurrences import token_shift
from wkvlab.torch import by_hand, initialization


class Sequences(NamedTuple):
    """How the steps of a call make up sequences."""

    mask: Indices | None = None
    cu_seqlens: Indices | None = None
    context_group: Any = None
    """A process group whose ranks hold successive slices of time."""


class Output(NamedTuple):
    """What each of the modules returns."""

    x: Tensor
    state: Any
    v_first: Tensor | None = None
    residual: Tensor | None = None
    """The stream to which `x` is yet to be added, if the module was given one or a norm."""


_WHOLE_ROWS = Sequences()

# What the functions in `by_hand` take, in their order
_TIME_MIX_LAYERS = ("receptance", "key", "value", "output")
_CHANNEL_MIX_LAYERS = ("key", "value")
_MIXES_AND_VECTORS = ("x_r", "x_w", "x_k", "x_v", "x_a", "x_g", "w0", "a0", "k_k", "k_a", "r_k")
_LOW_RANK_PAIRS = ("w1", "w2", "a1", "a2", "g1", "g2")


def require_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not hasattr(size, "__index__"):
            raise TypeError(f"{name} must be a whole number, got {size!r}")
        if operator.index(size) < 1:
            raise ValueError(f"{name} must be at least 1, got {size}")


def _require_layer(layer: int, layers: int) -> None:
    require_sizes(layers=layers)
    if not 0 <= layer < layers:
        raise ValueError(f"layer must be in [0, {layers}), got {layer}")


def _empty(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


def product_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype in which autocast would hand `x` to a matrix product, if it would change it."""
    if x.is_meta or x.dtype == torch.float64 or not torch.is_autocast_enabled(x.device.type):
        return None
    return torch.get_autocast_dtype(x.device.type)


def norm_blend(
    x: Tensor,
    mixes: Sequence[Tensor],
    norm: nn.LayerNorm | None,
    residual: Tensor | None,
    state: Tensor | None,
    sequences: Sequences,
    dtype: torch.dtype | None,
) -> tuple[tuple[Tensor, ...], Tensor | None, Tensor]:
    """`wkvlab.norm_blend` on a module's parameters. With a norm, there is always a stream."""
    mask, cu_seqlens, group = sequences
    if group is not None and mixes:  # the shift crosses the ranks, so it cannot be fused
        (h,), stream, _ = norm_blend(x, (), norm, residual, None, sequences, dtype)
        previous, state = context_parallel(
            token_shift, h, state=state, mask=mask, cu_seqlens=cu_seqlens, group=group
        )
        return tuple(torch.lerp(h, previous, mix.to(h.dtype)) for mix in mixes), stream, state

    weight, bias, eps = _parts(norm)
    keywords: dict[str, Any] = {
        "state": state,
        "mask": mask,
        "cu_seqlens": cu_seqlens,
        "out_dtype": dtype,
    }
    flat = [mix.view(-1) for mix in mixes]
    blends, stream, final = blocks.norm_blend(x, flat, weight, bias, residual, eps=eps, **keywords)
    return blends, _stream(x, stream, norm), final


def end_norm(
    x: Tensor,
    norm: nn.LayerNorm,
    residual: Tensor | None,
    sequences: Sequences,
    dtype: torch.dtype | None,
) -> Tensor:
    """``norm(x + residual)``, before the first block or after the last."""
    if sequences.context_group is not None or not by_hand.is_eager_training(x):
        return norm_blend(x, (), norm, residual, None, sequences, dtype)[0][0]
    weight, bias, eps = _parts(norm)
    call = by_hand.Call.of(x, sequences.mask, sequences.cu_seqlens, eps, dtype)
    return by_hand.Norm.apply(call, x, residual, None, weight, bias)  # type: ignore[no-any-return]


def _parts(norm: nn.LayerNorm | None) -> tuple[Tensor | None, Tensor | None, float]:
    if norm is None:
        return None, None, 1.0
    can_have_bias = isinstance(norm, nn.LayerNorm) or hasattr(norm, "bias")
    if not can_have_bias or (weight := norm.weight) is None:
        raise TypeError(f"norm must be a LayerNorm that has a weight, got {norm}")
    return weight, norm.bias, norm.eps


def _stream(x: Tensor, total: Tensor | None, norm: nn.LayerNorm | None) -> Tensor | None:
    return x if total is None and norm is not None else total


def _cast(matrices: list[Any], dtype: torch.dtype | None) -> list[Any]:
    return matrices if dtype is None else [matrix.to(dtype) for matrix in matrices]


class RWKV7TimeMix(nn.Module):
    """The half of a block that mixes steps. `layer` and `layers` set its initial weights.

    `low_ranks` may change the sizes "w", "a", "v" and "g". `precision` and `kernel` go to
    `wkvlab.rwkv7_time_mix`.
    """

    x_r: nn.Parameter
    x_w: nn.Parameter
    x_k: nn.Parameter
    x_v: nn.Parameter
    x_a: nn.Parameter
    x_g: nn.Parameter
    time_state: nn.Parameter | None

    def __init__(
        self,
        width: int,
        layer: int = 0,
        layers: int = 1,
        head_size: int = 64,
        *,
        low_ranks: Mapping[str, int] | None = None,
        precision: Precision = "default",
        kernel: str = "auto",
    ) -> None:
        super().__init__()
        require_sizes(width=width, head_size=head_size)
        _require_layer(layer, layers)
        if width % head_size:
            raise ValueError(f"width must be a multiple of head_size={head_size}, got {width}")
        ranks = initialization.low_ranks(width) | dict(low_ranks or {})
        if unknown := ranks.keys() - set("wavg"):
            raise ValueError(f"low_ranks takes 'w', 'a', 'v' and 'g'; got {min(unknown)!r}")
        require_sizes(**{f"low_ranks[{name!r}]": rank for name, rank in ranks.items()})
        if precision not in ("default", "high"):
            raise ValueError(f"precision must be 'default' or 'high', got {precision!r}")
        self.layer, self.layers, self.precision, self.kernel = layer, layers, precision, kernel

        def low_rank(name: str) -> tuple[nn.Parameter, nn.Parameter]:
            return _empty(width, ranks[name]), _empty(ranks[name], width)

        for name in "rwkvag":
            setattr(self, f"x_{name}", _empty(1, 1, width))
        (self.w1, self.w2), self.w0 = low_rank("w"), _empty(1, 1, width)
        (self.a1, self.a2), self.a0 = low_rank("a"), _empty(1, 1, width)
        (self.v1, self.v2), self.v0 = low_rank("v"), _empty(1, 1, width)
        self.g1, self.g2 = low_rank("g")
        self.k_k, self.k_a = _empty(1, 1, width), _empty(1, 1, width)
        self.r_k = _empty(width // head_size, head_size)
        self.register_parameter("time_state", None)
        self.receptance = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.output = nn.Linear(width, width, bias=False)
        self.ln_x = nn.GroupNorm(width // head_size, width, eps=Epsilons.group_norm_eps)
        # The first layer has no value residual. Its weights for one are only there for RWKV-LM's
        # files, and are frozen so that DistributedDataParallel does not wait for their gradients.
        for unused in (self.v0, self.v1, self.v2) if layer == 0 else ():
            unused.requires_grad_(False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialization.assign(self, initialization.time_mix(self, self.layer, self.layers))

    def forward(
        self,
        x: Tensor,
        v_first: Tensor | None = None,
        state: tuple[Tensor, Tensor] | None = None,
        sequences: Sequences = _WHOLE_ROWS,
        norm: nn.LayerNorm | None = None,
        residual: Tensor | None = None,
    ) -> Output:
        """The time mix of ``norm(x + residual)``. Its state is the pair (time_shift, wkv).

        Without `v_first` there is no value residual, and the layer returns its own values as that.
        """
        shift, wkv = (None, None) if state is None else state
        if wkv is None and self.time_state is not None:
            count = x.shape[0] if sequences.cu_seqlens is None else len(sequences.cu_seqlens) - 1
            wkv = repeat_row(self.time_state.transpose(1, 2)[None], count)
        dtype, is_local = product_dtype(x), sequences.context_group is None
        is_by_hand = is_local and by_hand.suits(x, self, _TIME_MIX_LAYERS, dtype)
        run = self._by_hand if is_by_hand else self._op_by_op
        y, total, shift, wkv, v = run(x, residual, shift, wkv, v_first, sequences, norm, dtype)
        return Output(y, (shift, wkv), v if v_first is None else v_first, _stream(x, total, norm))

    def _op_by_op(
        self,
        x: Tensor,
        residual: Tensor | None,
        shift: Tensor | None,
        wkv: Tensor | None,
        v_first: Tensor | None,
        sequences: Sequences,
        norm: nn.LayerNorm | None,
        dtype: torch.dtype | None,
    ) -> Sequence[Any]:
        mixes = self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g
        blends, total, shift = norm_blend(x, mixes, norm, residual, shift, sequences, dtype)
        xr, xw, xk, xv, xa, xg = blends
        r, k, v = self.receptance(xr), self.key(xk), self.value(xv)
        w = torch.tanh(xw @ self.w1) @ self.w2
        a = xa @ self.a1 @ self.a2
        g = torch.sigmoid(xg @ self.g1) @ self.g2

        H = self.r_k.shape[0]
        vectors = self.w0, self.a0, self.k_k, self.k_a, self.r_k, self.ln_x.weight, self.ln_x.bias
        inputs = [each.unflatten(2, (H, -1)) for each in (r, k, v, w, a, g)]
        inputs += [vector.view(H, -1) for vector in vectors]
        if v_first is not None:
            v_gate = xv @ self.v1 @ self.v2
            inputs += v_first, torch.unflatten(v_gate, 2, (H, -1)), self.v0.view(H, -1)
        mask, cu_seqlens, group = sequences
        keywords: dict[str, Any] = {"state": wkv, "mask": mask, "cu_seqlens": cu_seqlens}
        keywords.update(eps=self.ln_x.eps, precision=self.precision, kernel=self.kernel)
        if group is None:
            y, wkv = blocks.rwkv7_time_mix(*inputs, **keywords)
        else:
            y, wkv = context_parallel(blocks.rwkv7_time_mix, *inputs, **keywords, group=group)
        return self.output(y.flatten(2)), total, shift, wkv, inputs[2]

    def _by_hand(
        self,
        x: Tensor,
        residual: Tensor | None,
        shift: Tensor | None,
        wkv: Tensor | None,
        v_first: Tensor | None,
        sequences: Sequences,
        norm: nn.LayerNorm | None,
        dtype: torch.dtype | None,
    ) -> Sequence[Any]:
        *norm_weights, eps = _parts(norm)
        ln_x, v0 = by_hand.members(self, ("ln_x", "v0"))
        options = make_options(
            "rwkv7_time_mix", None, 1.0, False, None, self.kernel, ln_x.eps, self.precision
        )
        call = by_hand.Call.of(x, sequences.mask, sequences.cu_seqlens, eps, dtype, options)
        vectors = by_hand.members(self, _MIXES_AND_VECTORS)
        vectors += *by_hand.members(ln_x, ("weight", "bias")), v0
        matrices = by_hand.weights_of(self, _TIME_MIX_LAYERS)
        matrices += by_hand.members(self, _LOW_RANK_PAIRS)
        if v_first is not None:
            matrices += by_hand.members(self, ("v1", "v2"))
            (v_first,) = _cast([v_first], dtype)
        inputs = x, residual, shift, *norm_weights, wkv, v_first
        return by_hand.apply_time_mix(call, *inputs, *vectors, *_cast(matrices, dtype))  # type: ignore[no-any-return]


class RWKV7ChannelMix(nn.Module):
    """The half of a block that mixes channels. `ffn_width` is four times the width by default."""

    def __init__(
        self, width: int, layer: int = 0, layers: int = 1, *, ffn_width: int | None = None
    ) -> None:
        super().__init__()
        ffn_width = 4 * width if ffn_width is None else ffn_width
        require_sizes(width=width, ffn_width=ffn_width)
        _require_layer(layer, layers)
        self.layer, self.layers = layer, layers
        self.x_k = _empty(1, 1, width)
        self.key = nn.Linear(width, ffn_width, bias=False)
        self.value = nn.Linear(ffn_width, width, bias=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialization.assign(self, initialization.channel_mix(self, self.layer, self.layers))

    def forward(
        self,
        x: Tensor,
        state: Tensor | None = None,
        sequences: Sequences = _WHOLE_ROWS,
        norm: nn.LayerNorm | None = None,
        residual: Tensor | None = None,
    ) -> Output:
        """The channel mix of ``norm(x + residual)``. Its state is that of the token shift."""
        dtype = product_dtype(x)
        if sequences.context_group is None and by_hand.suits(x, self, _CHANNEL_MIX_LAYERS, dtype):
            weight, bias, eps = _parts(norm)
            call = by_hand.Call.of(x, sequences.mask, sequences.cu_seqlens, eps, dtype)
            matrices = _cast(by_hand.weights_of(self, _CHANNEL_MIX_LAYERS), dtype)
            weights = weight, bias, self.x_k, *matrices
            y, total, shift = by_hand.ChannelMix.apply(call, x, residual, state, *weights)
        else:
            (xk,), total, shift = norm_blend(x, [self.x_k], norm, residual, state, sequences, dtype)
            y = self.value(blocks.squared_relu(self.key(xk)))
        return Output(y, shift, None, _stream(x, total, norm))


class RWKV7Block(nn.Module):
    """Both halves, each with its layer norm and residual connection. Layer 0 has `ln0` too.

    The other keywords are those of `RWKV7TimeMix`.
    """

    def __init__(
        self,
        width: int,
        layer: int = 0,
        layers: int = 1,
        head_size: int = 64,
        *,
        ffn_width: int | None = None,
        **time_mix: Any,
    ) -> None:
        super().__init__()
        require_sizes(width=width)
        self.ln1 = nn.LayerNorm(width)
        self.ln2 = nn.LayerNorm(width)
        self.ln0 = nn.LayerNorm(width) if layer == 0 else None
        self.att = RWKV7TimeMix(width, layer, layers, head_size, **time_mix)
        self.ffn = RWKV7ChannelMix(width, layer, layers, ffn_width=ffn_width)

    def reset_parameters(self) -> None:
        for part in (self.ln0, self.ln1, self.ln2, self.att, self.ffn):
            if part is not None:
                part.reset_parameters()

    def forward(
        self,
        x: Tensor,
        v_first: Tensor | None = None,
        state: tuple[Tensor, Tensor, Tensor] | None = None,
        sequences: Sequences = _WHOLE_ROWS,
        residual: Tensor | None = None,
        defer: bool = False,
    ) -> Output:
        """The block's state is (time_shift, wkv, channel_shift), and its input ``x + residual``.

        With `defer`, its last addition is left to the next block, where it costs less.
        """
        if self.ln0 is not None:
            x = end_norm(x, self.ln0, residual, sequences, None)
            residual = None
        att = self.att(x, v_first, state and state[:2], sequences, self.ln1, residual)
        ffn = self.ffn(att.x, state and state[2], sequences, self.ln2, att.residual)
        final = (*att.state, ffn.state)
        if defer:
            return Output(ffn.x, final, att.v_first, ffn.residual)
        return Output(ffn.residual + ffn.x, final, att.v_first)
