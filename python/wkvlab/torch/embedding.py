"""An embedding whose gradient is `segment_sum`, which takes a GPU less time than torch's does."""

from typing import Any

import torch
from torch import Tensor, nn

from wkvlab.adapters.torch.private import has_hooks, is_watched
from wkvlab.ops.blocks import segment_sum
from wkvlab.torch.by_hand import is_eager_training


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, tokens: Tensor) -> Tensor:
        ctx.save_for_backward(tokens)
        ctx.words = table.shape[0]
        return torch.embedding(table, tokens)

    @staticmethod
    def backward(ctx: Any, dx: Tensor) -> tuple[Tensor, None]:
        (tokens,) = ctx.saved_tensors
        return segment_sum(dx.flatten(0, 1), tokens.flatten(), ctx.words), None


def _is_plain(layer: nn.Embedding) -> bool:
    """Whether calling the layer is no more than looking up rows of its weight."""
    if type(layer) is not nn.Embedding or has_hooks(layer):
        return False
    has_no_limits = layer.padding_idx is None and layer.max_norm is None
    return has_no_limits and not layer.sparse and not layer.scale_grad_by_freq


def embed(layer: nn.Embedding, tokens: Tensor) -> Tensor:
    """``layer(tokens)``, for `tokens` [B,T]."""
    if is_watched() or not (_is_plain(layer) and is_eager_training(layer.weight, ndim=2)):
        return layer(tokens)  # type: ignore[no-any-return]
    return _Embedding.apply(layer.weight, tokens)  # type: ignore[no-any-return]
