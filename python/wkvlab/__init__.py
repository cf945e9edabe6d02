"""RWKV's WKV recurrences: a readable reference beside fast, checked kernels."""

import importlib
from typing import TYPE_CHECKING, Any

from wkvlab import (
    _loader,  # noqa: F401  (first, since it decides which `_core` the rest get)
    emulator,
)
from wkvlab.chunked import chunked_form
from wkvlab.grader import check
from wkvlab.gradient_check import gradcheck
from wkvlab.gradients import vjp
from wkvlab.inspection import attention, trace
from wkvlab.lstm_op import lstm
from wkvlab.models import load
from wkvlab.ops import channel_mix, token_shift, wkv4, wkv5, wkv6, wkv7
from wkvlab.registry import Kernel, kernels
from wkvlab.relatives import conv1d, conv_transpose1d, im2col1d, rope
from wkvlab.samples import random_inputs
from wkvlab.threads import get_num_threads, set_num_threads

__version__ = "0.1.0"

__all__ = [
    "Kernel",
    "attention",
    "channel_mix",
    "check",
    "chunked_form",
    "conv1d",
    "conv_transpose1d",
    "emulator",
    "get_num_threads",
    "gradcheck",
    "im2col1d",
    "kernels",
    "load",
    "lstm",
    "random_inputs",
    "rope",
    "set_num_threads",
    "token_shift",
    "trace",
    "vjp",
    "wkv4",
    "wkv5",
    "wkv6",
    "wkv7",
]

if TYPE_CHECKING:
    from wkvlab import plot as plot
    from wkvlab import recall as recall
    from wkvlab import torch as torch
else:

    def __getattr__(name: str) -> Any:
        """These modules are imported on first use: matplotlib, for one, is slow to import."""
        if name in ("plot", "recall", "torch"):
            return importlib.import_module(f"wkvlab.{name}")
        raise AttributeError(f"module 'wkvlab' has no attribute {name!r}")
