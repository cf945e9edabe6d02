"""What a model is made of: its weights, where they live, and its few settings."""

import copy
import math
import operator
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

from wkvlab.core.request import Array, Precision
from wkvlab.models import saving
from wkvlab.models.fingerprint import Fingerprint, digest, digests_of
from wkvlab.models.formats.common import Progress, no_progress
from wkvlab.models.graphs import Graphs
from wkvlab.models.layer import LAYER_NORM_EPS
from wkvlab.models.placement import Placement
from wkvlab.models.storage import Storage, recognise_any

GROUP_NORM_EPS = 64e-5

_WEIGHTS_OF = operator.attrgetter("_storage.arrays")


class ModelWeights:
    def __init__(
        self,
        weights: Mapping[str, Array],
        *,
        device: object = "cpu",
        dtype: object = None,
        framework: str | None = None,
        precision: Precision = "default",
        group_norm_eps: float = GROUP_NORM_EPS,
        norm_eps: float = LAYER_NORM_EPS,
        output_norm_eps: float | None = None,
        progress: Progress = no_progress,
    ) -> None:
        self.group_norm_eps = _positive("group_norm_eps", group_norm_eps)  # of ln_x
        self.norm_eps = _positive("norm_eps", norm_eps)  # of ln0, ln1 and ln2
        self.output_norm_eps = _positive(  # of ln_out
            "output_norm_eps", norm_eps if output_norm_eps is None else output_norm_eps
        )
        self.precision = checked_precision(precision)
        self.placement = Placement.choose(device, dtype, framework)
        self.architecture, tensors = recognise_any(weights)
        self.source: Path | None = None
        self.files: tuple[Path, ...] = ()  # all that were read to make it
        loaded = digest(tensors)
        self._storage = Storage(tensors, self.placement, progress)
        self._graphs = Graphs(self.placement)
        self.stamp = Fingerprint(loaded, self, _WEIGHTS_OF)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)  # a copy is trained apart from its original
        self.stamp = Fingerprint(digests_of(self.stamp)[0], self, _WEIGHTS_OF)

    @property
    def weights(self) -> dict[str, Array]:
        """By their official names. They are the model's own, and may be changed or replaced.

        Asking a bfloat16 model on a GPU for them makes its tensors contiguous, after which it no
        longer skips idle feed-forward units.
        """
        return self._storage.lend()

    @weights.setter
    def weights(self, weights: dict[str, Array]) -> None:
        self._storage = copy.copy(self._storage)  # a shallow copy of the model keeps the old ones
        self._storage.arrays, self._storage.is_lent = weights, True

    def has(self, name: str) -> bool:
        """Whether there is a weight of this name."""
        return name in self._storage.arrays

    @property
    def fingerprint(self) -> str:
        """Of the weights as they are now. It reads them, so states are given `stamp` instead."""
        return str(self.stamp.now()[0])

    @property
    def version(self) -> str:
        return self.architecture.version

    @property
    def vocab_size(self) -> int:
        return self.architecture.vocab_size

    def __repr__(self) -> str:
        where = self.placement
        return f"<{self.architecture}, {where.framework} {where.dtype} on {where.device}>"

    def save(
        self, path: str | os.PathLike[str], names: str = "official", *, dtype: object = None
    ) -> None:
        """Write a `.pth` or `.safetensors` file or, with `names="fla"`, a folder for that library.

        The weights are written in the model's own dtype, unless `dtype` names another.
        """
        saving.save(
            path,
            self._storage.arrays,
            names=names,
            dtype=self.placement.dtype if dtype is None else dtype,
            norm_eps=self.norm_eps,
            group_norm_eps=self.group_norm_eps,
            output_norm_eps=self.output_norm_eps,
        )


def checked_precision(precision: str) -> str:
    if precision not in get_args(Precision):
        raise ValueError(f"precision must be 'default' or 'high', got {precision!r}")
    return precision


def _positive(name: str, value: float) -> float:
    if not (math.isfinite(value) and value > 0):
        raise ValueError(f"{name} must be positive, got {value}")
    return float(value)
