"""Tells one model's weights from another's, so that a state goes back to the model that made it."""

import hashlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from wkvlab.adapters import to_numpy
from wkvlab.core.request import Array
from wkvlab.models.formats.common import BFLOAT16

SAMPLES = 64
# A tuned state is where a model starts, not what it computes; and no first layer uses the rest.
_NOT_HASHED = (".time_state", "blocks.0.att.v0", "blocks.0.att.v1", "blocks.0.att.v2")


class Digest(str):
    """A hash of samples of each `.weight`. `others` is that of the other tensors, where known."""

    others: str

    def __new__(cls, text: str, others: str = "") -> "Digest":
        made = super().__new__(cls, text)
        made.others = others
        return made

    def matches(self, other: "Digest") -> bool:
        return self == other and (self.others == other.others or "" in (self.others, other.others))


def digest(weights: Mapping[str, Array]) -> Digest:
    """The same for one model in any format, on any device. Saved states hold it, so it is fixed."""
    main, others = hashlib.sha256(), hashlib.sha256()
    for name in sorted(name for name in weights if not name.endswith(_NOT_HASHED)):
        shape = tuple(weights[name].shape)
        positions = np.linspace(0, np.prod(shape) - 1, SAMPLES).astype(np.int64)
        with np.errstate(all="ignore"):
            samples = to_numpy(weights[name][np.unravel_index(positions, shape)]).astype("<f4")
            if name.endswith(".weight"):
                main.update(samples.tobytes())
            else:
                others.update(_in_any_format(name, samples).tobytes())
    return Digest(main.hexdigest()[:16], others.hexdigest()[:16])


def _in_any_format(name: str, samples: Array) -> Array:
    """Formats round these numbers, repeat them along a head, and lose the sign of a zero."""
    if name.endswith(".time_first"):  # rwkv.cpp stores its exponential
        samples = np.exp(samples)
    elif name.endswith(".time_decay"):  # and the decay factor, which is about 1 or 0 past these
        samples = samples.clip(-12, 4)
    return np.unique(samples.astype(BFLOAT16).astype("<f4") + 0)


class Fingerprint(str):
    """What a model stamps on its states: its digest at loading, which can follow its training.

    Reading the weights again would make a GPU wait, so that is left until a state is saved or
    meets another model. Until then, a state belongs to the model whose stamp it carries.
    """

    def __new__(cls, loaded: str, *_: Any) -> "Fingerprint":
        return super().__new__(cls, loaded)

    def __init__(
        self, loaded: str, model: Any, weights_of: Callable[[Any], Mapping[str, Array]]
    ) -> None:
        self._model, self._weights_of = weakref.ref(model), weights_of
        self._weights = weights_of(model)
        # This differs from `loaded` where the weights were rounded on their way in.
        self._at_first = self._latest = digest(self._weights)
        weakref.finalize(model, self._let_go).atexit = False

    def now(self) -> tuple[Digest, ...]:
        """The digests that the weights answer to: their file's while unchanged, and their own."""
        if (model := self._model()) is not None:
            self._weights = self._weights_of(model)
            self._latest = digest(self._weights)
        if self._latest not in (self._at_first, self):
            return (self._latest,)
        return tuple(dict.fromkeys((Digest(self, self._latest.others), self._latest)))

    @property
    def files(self) -> tuple[Path, ...]:
        """Those that the model was read from, while there is a model."""
        return getattr(self._model(), "files", ())

    def _let_go(self) -> None:
        """A state may outlive its model, and must not keep the weights in memory."""
        self._latest, self._weights = digest(self._weights), {}

    def __deepcopy__(self, memo: object) -> "Fingerprint":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        latest = self.now()[0]
        return Digest, (str(latest), latest.others)


def digests_of(stamp: str) -> tuple[Digest, ...]:
    if isinstance(stamp, Fingerprint):
        return stamp.now()
    return (stamp if isinstance(stamp, Digest) else Digest(stamp),)


def mismatch(of_state: Sequence[Digest], of_model: Sequence[Digest]) -> str:
    """Why a state does not belong to a model, or nothing if it does."""
    if any(one.matches(other) for one in of_state for other in of_model):
        return ""
    found, expected = of_state[0], of_model[0]
    if set(of_state).isdisjoint(of_model):
        evidence = f"fingerprint {found}, not {expected}"
    else:
        evidence = "its `.weight` tensors are the same, but some of the rest are not"
    return f"the state is from another model, of the same size but with other weights ({evidence})"
