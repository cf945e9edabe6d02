"""What a block is given: its weights by name, and the ops that carry its state."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from wkvlab.core.request import Array
from wkvlab.models import maths, products
from wkvlab.models.architecture import Architecture
from wkvlab.models.state import State
from wkvlab.ops import recurrences
from wkvlab.ops.blocks import norm_blend

LAYER_NORM_EPS = 1e-5
MATRIX_CORE_RUNGS = (".plain", ".chunked", ".split")
# On those, `rwkv7_time_mix` rounds the keys, which it refuses to do in a smaller head.
LEAST_ROUNDED_HEAD = 32


class Weights:
    """The weights under one prefix. `p.w0` is a tensor, and `p.key(x)` applies `key.weight`."""

    def __init__(self, tensors: Mapping[str, Array], prefix: str = "") -> None:
        self._tensors = tensors
        self._prefix = prefix

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._tensors

    def __getitem__(self, name: str) -> Any:
        path = self._prefix + name
        return self._tensors[path] if name in self else Weights(self._tensors, path + ".")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def __call__(self, x: Array) -> Array:
        y = products.linear(x, self._tensors[self._prefix + "weight"])
        return y + self.bias if "bias" in self else y


def layer_norm(x: Array, p: Weights, eps: float) -> Array:
    """Of x [B,T,C]."""
    return norm_blend(x, (), p.weight, p.bias, eps=eps)[0][0]


@dataclass(frozen=True)
class WkvCall:
    """One layer's recurrence: `call.op(*call.args, **call.options)` runs it."""

    op: Callable[..., Any]
    inputs: dict[str, Array]  # by name, in the op's order
    options: dict[str, Any]

    @property
    def args(self) -> tuple[Array, ...]:
        return tuple(self.inputs.values())


@dataclass
class Layer:
    """A cursor that moves up through the layers during one call of the model."""

    architecture: Architecture
    group_norm_eps: float
    state: State
    kernel: str
    wkv_dtype: str | None = None  # what the WKV's activations are rounded to
    precision: str = "default"
    cu_seqlens: Array | None = None
    slots: Array | None = None  # given these, `state` is a pool, and is updated in place
    plainly: bool = False  # runs RWKV-7 as its plain equations, so that `last_wkv` shows its WKV

    index: int = 0
    v_first: Array | None = None  # RWKV-7 blends layer 0's values into every later layer's
    last_wkv: WkvCall | None = None
    has_run_wkv: bool = False
    streams: list[Array] | None = None  # if given, gets the residual stream before each block

    def __post_init__(self) -> None:
        self.final: dict[str, list[Array]] = {part: [] for part in State.PARTS}

    def heads(self, x: Array) -> Array:
        """[B,T,H·N] as [B,T,H,N], where N is the size of a key or of a value."""
        heads = self.architecture.heads
        return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads)

    def head_norm(self, y: Array, p: Weights) -> Array:
        """Standardize each head of [B,T,H,N] by itself, giving [B,T,H·N]."""
        y = maths.standardize(y, self.group_norm_eps)
        return y.reshape(*y.shape[:-2], len(p.weight)) * p.weight + p.bias

    def shift_for_time_mix(self, x: Array) -> Array:
        return self._advance("time_shift", recurrences.token_shift, x)

    def shift_for_channel_mix(self, x: Array) -> Array:
        """This only reads the state. `gate` writes it, fused with the block's last step."""
        state = self.state.channel_shift[self.index]
        indices: dict[str, Any] = {"state_map": self.slots, "cu_seqlens": self.cu_seqlens}
        return recurrences.token_shift(x, state=state, **indices)[0]

    def gate(self, x: Array, v: Array, r: Array | None = None) -> Array:
        """σ(r) ⊙ v, or v with no r; and x's last token becomes the channel mix's state."""
        return self._advance("channel_shift", recurrences.channel_mix, x, v, r)

    def wkv(self, op: str, *, decay: str, **inputs: Array) -> Array:
        options: dict[str, Any] = {"decay": decay, "kernel": self.kernel}
        call = WkvCall(getattr(recurrences, op), inputs, {"decay": decay})
        if op != "wkv4":  # which is exact on every kernel
            options["precision"] = self.precision
        if self.wkv_dtype is not None:
            options["out_dtype"] = inputs["v"].dtype
            inputs = {
                name: x if name in ("w", "u") else maths.cast(x, self.wkv_dtype)
                for name, x in inputs.items()
            }
        y = self._advance("wkv", call.op, *inputs.values(), **options)
        self.last_wkv, self.has_run_wkv = call, True
        return y

    @property
    def is_fused(self) -> bool:
        """The fused ops have no separate WKV whose activations could be rounded."""
        head = min(self.architecture.head_size, self.architecture.value_size)
        may_round_keys = head >= LEAST_ROUNDED_HEAD and self.precision != "high"
        if not may_round_keys and str(self.kernel).endswith(MATRIX_CORE_RUNGS):
            return False
        return self.architecture.version == "7" and self.wkv_dtype is None and not self.plainly

    def fused_wkv(self, op: Callable[..., Any], *inputs: Array) -> Array:
        options = {"eps": self.group_norm_eps, "precision": self.precision, "kernel": self.kernel}
        y = self._advance("wkv", op, *inputs, **options)
        self.has_run_wkv = True
        return y

    def norm_blend(
        self, part: str, x: Array, stream: Array | None, mixes: list[Array], p: Weights, eps: float
    ) -> tuple[tuple[Array, ...], Array]:
        """The blends of the norm of x + stream, and that sum."""
        inputs = x, mixes, p.weight, p.bias, stream
        blends, total = self._advance(part, norm_blend, *inputs, eps=eps)
        return blends, x if stream is None else total

    def _advance(self, part: str, op: Callable[..., Any], *args: Any, **options: Any) -> Any:
        *outputs, final = op(
            *args,
            state=getattr(self.state, part)[self.index],
            state_map=self.slots,
            cu_seqlens=self.cu_seqlens,
            inplace=self.slots is not None,
            **options,
        )
        self.final[part].append(final)
        return outputs[0] if len(outputs) == 1 else outputs
