"""A whole RWKV-7 language model, to train."""

import math
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from wkvlab.adapters.torch import private
from wkvlab.adapters.torch.arrays import host_tensor
from wkvlab.core.request import Indices, Precision
from wkvlab.models import saving
from wkvlab.models.architecture import Architecture
from wkvlab.models.checkpoint import read_checkpoint
from wkvlab.models.fingerprint import Digest, Fingerprint, digest
from wkvlab.models.state import State
from wkvlab.torch import initialization
from wkvlab.torch.embedding import embed
from wkvlab.torch.losses import IGNORED, head_loss
from wkvlab.torch.rwkv7_layers import (
    RWKV7Block,
    Sequences,
    end_norm,
    product_dtype,
    require_sizes,
)


class _Stamp(Fingerprint):
    """It reads the weights only when asked, and holds none: they may be sharded or on meta."""

    def __init__(self, text: str, model: nn.Module) -> None:
        self._model = weakref.ref(model)

    def now(self) -> tuple[Digest, ...]:
        model = self._model()
        return (Digest(self) if model is None else digest(model.state_dict()),)


class RWKV7(nn.Module):
    """RWKV-7, with the initial weights and the `state_dict()` of RWKV-LM.

    Args:
        ffn_width: Of the channel mix; four times `width` by default.
        low_ranks: Changes some of the low-rank sizes "w", "a", "v" and "g".
        checkpointing: Keeps only each block's input, and runs the block again in the backward pass.
            It is an attribute too.
        precision: That of `wkvlab.rwkv7_time_mix`.
        kernel: Likewise.
    """

    def __init__(
        self,
        vocab_size: int,
        width: int,
        layers: int,
        head_size: int = 64,
        *,
        ffn_width: int | None = None,
        low_ranks: Mapping[str, int] | None = None,
        checkpointing: bool = False,
        precision: Precision = "default",
        kernel: str = "auto",
    ) -> None:
        super().__init__()
        require_sizes(vocab_size=vocab_size, width=width, layers=layers, head_size=head_size)
        options = {"low_ranks": low_ranks, "precision": precision, "kernel": kernel}
        self.emb = nn.Embedding(vocab_size, width)
        self.blocks = nn.ModuleList(
            RWKV7Block(width, layer, layers, head_size, ffn_width=ffn_width, **options)
            for layer in range(layers)
        )
        self.ln_out = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab_size, bias=False)
        self.checkpointing = checkpointing
        self.files: tuple[Path, ...] = ()  # all that `from_pretrained` read to make it
        self._describe(Architecture("7", layers, width, width // head_size, vocab_size))
        self._reset_ends()

    def _describe(self, architecture: Architecture) -> None:
        self.architecture, self._in_words = architecture, str(architecture)
        self._stamp = _Stamp("unknown", self)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_stamp": None}  # type: ignore[no-any-return, no-untyped-call]

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)  # type: ignore[no-untyped-call]
        self._describe(self.architecture)  # a copy is trained apart from its original

    def _reset_ends(self) -> None:
        nn.init.uniform_(self.emb.weight, -1e-4, 1e-4)  # ln0 scales it up, so it changes fast
        head = initialization.orthogonal(self.head.weight, 0.5, tall_gain=True)
        initialization.assign(self.head, {"weight": head})

    def reset_parameters(self) -> None:
        """Initializes all weights again, as a model that was made on the meta device needs."""
        for part in (*self.blocks, self.ln_out):
            part.reset_parameters()
        self._reset_ends()

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str],
        *,
        checkpointing: bool = False,
        precision: Precision = "default",
        kernel: str = "auto",
        **loading: Any,
    ) -> "RWKV7":
        """From whatever `wkvlab.load` takes, in float32 and on the CPU.

        `loading` has its keywords `state_tuning`, `entry`, `revision`, `norm_eps` and
        `group_norm_eps`.
        """
        if placing := sorted(loading.keys() & {"device", "dtype"}):
            raise TypeError(f"from_pretrained takes no {placing[0]}: call .to() on its result")
        stored = read_checkpoint(source, **loading)
        a, eps = stored.architecture, stored.epsilons
        if a.version != "7":
            raise ValueError(f"{source} holds {a}, and this class is for RWKV-7")
        with torch.device("meta"):
            model = cls(
                a.vocab_size, a.width, a.layers, a.width, precision=precision, kernel=kernel
            )
        model.checkpointing, model.files = checkpointing, tuple(stored.files)
        if "blocks.0.ln0.weight" not in stored.tensors:
            model.blocks[0].ln0 = None  # type: ignore[assignment]
        # Each tensor brings its own shape, since the sizes may differ from layer to layer.
        for name, array in saving.official_layout(stored.tensors).items():
            path, _, leaf = name.rpartition(".")
            module = model.get_submodule(path)
            trains = getattr(getattr(module, leaf), "requires_grad", True)
            setattr(module, leaf, nn.Parameter(host_tensor(array).float(), trains))
        for module in model.modules():
            if isinstance(module, nn.Linear):
                module.out_features, module.in_features = module.weight.shape
            elif isinstance(module, nn.GroupNorm):
                module.num_groups, module.num_channels = a.heads, a.value_width
                module.eps = eps.group_norm_eps
            elif isinstance(module, nn.LayerNorm):
                module.eps = eps.output_norm_eps if module is model.ln_out else eps.norm_eps
        model._describe(a)
        return model

    def save(
        self, path: str | os.PathLike[str], names: str = "official", dtype: object = None
    ) -> None:
        """As `Model.save`: a `.pth` or `.safetensors` file or, with ``names="fla"``, a folder."""
        weights = self.state_dict()
        if any(hasattr(weight, "device_mesh") for weight in weights.values()):
            raise TypeError(
                "the weights are sharded: gather them with get_model_state_dict, and give those to "
                "wkvlab.models.saving.save"
            )
        if any(".base_layer." in name for name in weights):
            raise ValueError("the model has adapters: call merge_and_unload() before saving it")
        first: Any = self.blocks[0]
        saving.save(
            path,
            weights,
            names=names,
            dtype=dtype,
            norm_eps=first.ln1.eps,
            group_norm_eps=first.att.ln_x.eps,
            output_norm_eps=self.ln_out.eps,
        )

    def parameter_groups(
        self, weight_decay: float = 0.0, lr: float | None = None
    ) -> list[dict[str, Any]]:
        """RWKV-LM's groups: only the large matrices decay, and `w0` learns twice as fast.

        Each group has that factor as "my_lr_scale". Given `lr`, it also has its own "lr".
        """
        if not 0 <= weight_decay < math.inf:
            raise ValueError(f"weight_decay must be at least 0, got {weight_decay}")
        plain: dict[str, Any] = {"params": [], "weight_decay": 0.0, "my_lr_scale": 1.0}
        fast: dict[str, Any] = plain | {"params": [], "my_lr_scale": 2.0}
        decayed: dict[str, Any] = plain | {"params": [], "weight_decay": weight_decay}
        for name, parameter in self.named_parameters():
            decays = weight_decay > 0 and parameter.ndim == 2 and name.endswith(".weight")
            group = fast if name.endswith(".att.w0") else decayed if decays else plain
            group["params"].append(parameter)
        groups = [group for group in (plain, fast, decayed) if group["params"]]
        return groups if lr is None else [g | {"lr": lr * g["my_lr_scale"]} for g in groups]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As any module's, in a fraction of the time."""
        if set_to_none:
            private.drop_gradients(self)
        else:
            super().zero_grad(set_to_none)

    def tune_state(self) -> dict[str, nn.Parameter]:
        """Freezes every weight, and gives each layer an initial state `att.time_state` to learn.

        Returns those by name. Saved with `torch.save`, they are a file for ``state_tuning=``.
        """
        self.requires_grad_(False)
        a, tuned = self.architecture, {}
        for layer in range(a.layers):
            att: Any = self.blocks[layer].att
            if att.time_state is None:  # stored as [H,V,K]
                att.time_state = nn.Parameter(att.w0.new_zeros(a.heads, a.value_size, a.head_size))
            tuned[f"blocks.{layer}.att.time_state"] = att.time_state.requires_grad_()
        return tuned

    def hidden(
        self,
        tokens: Tensor,
        state: State | None = None,
        mask: Indices | None = None,
        cu_seqlens: Indices | None = None,
        *,
        context_group: Any = None,
    ) -> tuple[Tensor, State]:
        """As a call of the model, but it stops before the head, at x [B,T,C]."""
        return self(tokens, state, mask, cu_seqlens, context_group=context_group, head=False)  # type: ignore[no-any-return]

    def loss(
        self,
        tokens: Tensor,
        targets: Tensor,
        state: State | None = None,
        mask: Indices | None = None,
        cu_seqlens: Indices | None = None,
        *,
        l2wrap: float | bool = 0.0,
        context_group: Any = None,
    ) -> tuple[Tensor, State]:
        """The mean cross-entropy against `targets` [B,T], without ever holding all the logits.

        A target of -100 is ignored, and so is a masked step's. `l2wrap` is that of `head_loss`.
        Under context parallelism, the ranks' losses add up to the mean.
        """
        if targets is None:
            raise TypeError("targets must be a tensor, got None")
        keywords = {"targets": targets, "l2wrap": l2wrap, "context_group": context_group}
        return self(tokens, state, mask, cu_seqlens, **keywords)  # type: ignore[no-any-return]

    def forward(
        self,
        tokens: Tensor,
        state: State | None = None,
        mask: Indices | None = None,
        cu_seqlens: Indices | None = None,
        *,
        targets: Tensor | None = None,
        l2wrap: float | bool = 0.0,
        context_group: Any = None,
        head: bool = True,
    ) -> tuple[Tensor, State]:
        """The logits [B,T,vocabulary] for `tokens` [B,T], and the final state.

        `mask` and `cu_seqlens` are those of the ops. The ranks of `context_group` each pass their
        own slice of time. With `targets` this is `loss`, and without the `head` it is `hidden`,
        since wrappers such as DistributedDataParallel see only this method.
        """
        sequences = Sequences(mask, cu_seqlens, context_group)
        x, residual, v_first, finals = self._embed(tokens), None, None, []
        for block, own in zip(self.blocks, self._layer_states(state), strict=True):
            arguments = (x, v_first, own, sequences, residual, True)
            if self.checkpointing and torch.is_grad_enabled():
                x, final, v_first, residual = checkpoint(block, *arguments, use_reentrant=False)
            else:
                x, final, v_first, residual = block(*arguments)
            finals.append(final)
        x = end_norm(x, self.ln_out, residual, sequences, product_dtype(x))
        time_shift, wkv, channel_shift = [torch.stack(part) for part in zip(*finals, strict=True)]
        state = State(time_shift, wkv, channel_shift, self._in_words, self._stamp, set())
        if targets is not None:
            return self._loss(x, targets, l2wrap, sequences), state
        return self.head(x) if head else x, state

    def _loss(self, x: Tensor, targets: Tensor, l2wrap: float, sequences: Sequences) -> Tensor:
        mask, _, group = sequences
        if mask is not None and isinstance(targets, Tensor) and targets.shape == x.shape[:2]:
            masked = torch.as_tensor(mask, device=targets.device) == 0
            wide = targets.to(torch.promote_types(targets.dtype, torch.int64))
            targets = wide.masked_fill(masked, IGNORED)
        loss = head_loss(x, self.head, targets, l2wrap)
        if group is None:
            return loss
        own = (targets.long() != IGNORED).sum()
        total = own.clone()
        dist.all_reduce(total, group=group)
        return loss * own / total.clamp(min=1)

    def _embed(self, tokens: Tensor) -> Tensor:
        if not isinstance(tokens, Tensor) or tokens.dtype not in (torch.int64, torch.int32):
            got = tokens.dtype if isinstance(tokens, Tensor) else type(tokens).__name__
            raise TypeError(f"tokens must be a tensor of int64 or int32, got {got}")
        if tokens.ndim != 2:
            raise ValueError(f"tokens must have shape [B, T], got {list(tokens.shape)}")
        try:
            return embed(self.emb, tokens)
        except IndexError:  # on the CPU. Looking first would make a GPU wait.
            size = self.architecture.vocab_size
            raise IndexError(
                f"tokens must be in [0, {size}), even at a masked step; "
                f"got {int(tokens.min())} to {int(tokens.max())}"
            ) from None

    def _layer_states(self, state: State | None) -> list[Any]:
        """A state may come from other weights, since these change with every step."""
        if state is None:
            return [None] * len(self.blocks)
        if not isinstance(state, State):
            raise TypeError(f"state must be a State or None, got {type(state).__name__}")
        if state.model != self._in_words:
            raise ValueError(
                f"the state is from another model: {state.model}, not {self._in_words}"
            )
        if not isinstance(state.wkv, Tensor):
            raise TypeError("the state holds NumPy arrays; load its model with framework='torch'")
        if state.interrupted:
            state.require_whole(range(len(state)))
        parts = state.time_shift, state.wkv, state.channel_shift
        return list(zip(*[part.unbind() for part in parts], strict=True))
