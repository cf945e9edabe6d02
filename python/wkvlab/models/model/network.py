"""A model's arithmetic, from the embedding through the blocks to the head, run or replayed."""

from wkvlab.core.request import Array, dtype_name
from wkvlab.models import maths
from wkvlab.models.blocks import BY_VERSION, rwkv7_fused
from wkvlab.models.layer import MATRIX_CORE_RUNGS, Layer, Weights, layer_norm
from wkvlab.models.model.weights import ModelWeights, checked_precision
from wkvlab.models.state import State


class Network(ModelWeights):
    def unembed(self, x: Array) -> Array:
        """The logits of residual streams [..., width]: the last norm, and the head."""
        width = self.architecture.width
        if tuple(x.shape[-1:]) != (width,):
            raise ValueError(f"x must have shape [..., {width}], got {list(x.shape)}")
        logits = self._head(x.reshape(1, -1, width)).reshape(*x.shape[:-1], self.vocab_size)
        return maths.cast(logits, self.placement.sum_dtype)

    def _cursor(
        self, state: State, kernel: str, wkv_dtype: object = None, precision: str | None = None
    ) -> Layer:
        own = self.placement.activation_dtype
        rounding = None if wkv_dtype is None else dtype_name(wkv_dtype)
        if rounding not in (None, "bfloat16", "float16", own):
            raise TypeError(
                f"wkv_dtype must be bfloat16, float16 or the model's own, got {rounding}"
            )
        if rounding is None and str(kernel).endswith(MATRIX_CORE_RUNGS):
            rounding = "bfloat16"  # the matrix cores take nothing wider
        if rounding == own:
            rounding = None
        if rounding is not None and own == "float64":
            raise TypeError(f"a float64 model cannot run its WKV in {rounding}; load it in float32")
        precision = checked_precision(self.precision if precision is None else precision)
        return Layer(self.architecture, self.group_norm_eps, state, kernel, rounding, precision)

    def _embed(self, tokens: Array) -> Array:
        table = self._storage.arrays["emb.weight"]
        return maths.cast(table[tokens], self.placement.activation_dtype)

    def _run_blocks(self, tokens: Array, layer: Layer, count: int) -> Array:
        """Tokens [B,T] give the residual stream [B,T,C]."""
        return self._run_embedded(self._embed(tokens), layer, count)

    def _run_embedded(self, x: Array, layer: Layer, count: int) -> Array:
        """The skeleton that every version shares."""
        block, p = BY_VERSION[self.version], Weights(self._storage.arrays)
        if "blocks.0.ln0.weight" in p:
            x = layer_norm(x, p["blocks.0.ln0"], self.norm_eps)
        if layer.is_fused:
            return rwkv7_fused.run_blocks(x, p, layer, count, self.norm_eps)
        for layer.index in range(count):
            if layer.streams is not None:
                layer.streams.append(x)
            weights = p[f"blocks.{layer.index}"]
            h = layer_norm(x, weights.ln1, self.norm_eps)
            x = x + block.time_mix(h, layer.shift_for_time_mix(h), weights.att, layer)
            h = layer_norm(x, weights.ln2, self.norm_eps)
            x = x + block.channel_mix(h, layer.shift_for_channel_mix(h), weights.ffn, layer)
        return x

    def _head(self, x: Array) -> Array:
        p = Weights(self._storage.arrays)
        return p.head(layer_norm(x, p.ln_out, self.output_norm_eps))

    def _may_replay(self, layer: Layer, rows: int, steps: int) -> bool:
        # The one model that has biases adds them with NumPy.
        is_only_ops = layer.is_fused and layer.kernel == "auto" and not self.has("head.bias")
        return self._graphs.suit(self._storage, layer.state, rows, steps, is_only_ops)

    def _advance(
        self,
        layer: Layer,
        tokens: Array,
        slots: Array,
        *bounds: Array,
        replays: bool,
        with_head: bool = False,
    ) -> Array:
        """Runs the blocks in place on slots of the cursor's pool. Nothing waits for a GPU."""

        is_embedded = self.placement.framework == "numpy"  # whose graphs hold nothing but ops
        first = self._embed(tokens) if is_embedded else tokens
        blocks = self._run_embedded if is_embedded else self._run_blocks

        def run(x: Array, slots: Array, cu_seqlens: Array | None = None) -> Array:
            layer.slots, layer.cu_seqlens = slots, cu_seqlens
            x = blocks(x, layer, self.architecture.layers)
            return self._head(x) if with_head else x

        if not replays:
            return run(first, slots, *bounds)
        epsilons = layer.group_norm_eps, self.norm_eps, self.output_norm_eps if with_head else None
        key = (layer.kernel, layer.wkv_dtype, layer.precision, *epsilons)
        return self._graphs.advance(run, key, layer.state, first, slots, *bounds)

    def _step(self, layer: Layer, tokens: Array, slots: Array, replays: bool) -> Array:
        """`_advance`, and then the head.

        A GPU is still busy while Python calls the head. A CPU would stand idle, with the
        interpreter pushed out of its caches by the weights, so there the head is replayed too.
        """
        if self.placement.framework == "numpy":
            return self._advance(layer, tokens, slots, replays=replays, with_head=True)
        return self._head(self._advance(layer, tokens, slots, replays=replays))
