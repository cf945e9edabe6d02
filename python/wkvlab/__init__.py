"""RWKV's WKV recurrences: a readable reference beside fast, checked kernels."""

import importlib
from typing import TYPE_CHECKING, Any

from wkvlab import (
    _loader,  # noqa: F401  (first, since it decides which `_core` the rest get)
    _released,
    emulator,
)
from wkvlab.checking.grader import check
from wkvlab.checking.gradient_check import assert_gradients, gradcheck
from wkvlab.checking.inspection import attention, trace
from wkvlab.checking.samples import random_inputs
from wkvlab.core.registry import Kernel, KernelRefused, kernels
from wkvlab.core.threads import get_num_threads, set_num_threads
from wkvlab.models import load
from wkvlab.ops.blocks import cross_entropy, norm_blend, rwkv7_time_mix, segment_sum, squared_relu
from wkvlab.ops.chunked import chunked_form
from wkvlab.ops.decoding import linear, rwkv7_projections, sample
from wkvlab.ops.delta_family import delta_rule, gla
from wkvlab.ops.gradients import vjp
from wkvlab.ops.lstm import lstm
from wkvlab.ops.recurrences import channel_mix, token_shift, wkv4, wkv5, wkv6, wkv7
from wkvlab.ops.relatives import conv1d, conv_transpose1d, im2col1d, rope

_released.restore()

__version__ = "0.1.0"

__all__ = [
    "Kernel",
    "KernelRefused",
    "assert_gradients",
    "attention",
    "channel_mix",
    "check",
    "chunked_form",
    "conv1d",
    "conv_transpose1d",
    "cross_entropy",
    "delta_rule",
    "emulator",
    "get_num_threads",
    "gla",
    "gradcheck",
    "im2col1d",
    "kernels",
    "linear",
    "load",
    "lstm",
    "norm_blend",
    "random_inputs",
    "rope",
    "rwkv7_projections",
    "rwkv7_time_mix",
    "sample",
    "segment_sum",
    "set_num_threads",
    "squared_relu",
    "token_shift",
    "trace",
    "vjp",
    "wkv4",
    "wkv5",
    "wkv6",
    "wkv7",
]

if TYPE_CHECKING:
    from wkvlab import hip as hip
    from wkvlab import plot as plot
    from wkvlab import recall as recall
    from wkvlab import torch as torch
else:

    def __getattr__(name: str) -> Any:
        """These modules are imported on first use: matplotlib, for one, is slow to import."""
        if name in ("hip", "plot", "recall", "torch"):
            return importlib.import_module(f"wkvlab.{name}")
        raise AttributeError(f"module 'wkvlab' has no attribute {name!r}")
