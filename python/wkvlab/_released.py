"""Names that release 0.1 documented, or used in its notebooks, and that have since moved."""

import importlib
import sys

from wkvlab.core.registry import ALL_OPS, KernelRefused
from wkvlab.models.model.weights import GROUP_NORM_EPS

MOVED = {
    "wkvlab.grader": "wkvlab.checking.grader",
    "wkvlab.grader.report": "wkvlab.checking.grader.report",
    "wkvlab.gradient_check": "wkvlab.checking.gradient_check",
    "wkvlab.host": "wkvlab.checking.host",
    "wkvlab.registry": "wkvlab.core.registry",
}


def _is_refusal(error: Exception) -> bool:
    return isinstance(error, KernelRefused)


def restore() -> None:
    for old, new in MOVED.items():
        parent, _, name = old.rpartition(".")
        sys.modules[old] = importlib.import_module(new)
        setattr(sys.modules[parent], name, sys.modules[old])
    vars(sys.modules["wkvlab.host"])["is_refusal"] = _is_refusal
    vars(sys.modules["wkvlab.models.model"])["GROUP_NORM_EPS"] = GROUP_NORM_EPS
    for name in ("wkv4", "wkv5", "wkv6", "wkv7", "token_shift", "channel_mix"):
        setattr(sys.modules["wkvlab.ops"], name, ALL_OPS[name].function)
