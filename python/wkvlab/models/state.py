"""What a model remembers of its sequences, in memory and on disk."""

import os
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from wkvlab.adapters import to_numpy
from wkvlab.core.request import Array
from wkvlab.models import maths
from wkvlab.models.fingerprint import Digest, Fingerprint, digests_of, mismatch
from wkvlab.models.formats import safetensors
from wkvlab.models.formats.atomic import require_writable
from wkvlab.models.formats.common import FileFormatError, Tensors, map_file, naming
from wkvlab.models.indices import checked_indices, distinct_slots
from wkvlab.models.placement import describe

FORMAT = "wkvlab-state"
FORMAT_VERSION = "1"


@dataclass(eq=False, repr=False)
class State:
    """The states of S sequences in L layers. With many rows, it serves as a pool of slots."""

    PARTS: ClassVar[tuple[str, ...]] = ("time_shift", "wkv", "channel_shift")

    time_shift: Array  # [L,S,C]: the time mix's last input
    wkv: Array  # [L,S,H,K,V], or [L,S,3,C] in RWKV-4
    channel_shift: Array  # [L,S,C]: the channel mix's last input
    model: str  # the architecture, in words
    fingerprint: str  # the model's stamp: see fingerprint.py
    interrupted: set[int] = field(default_factory=set)  # slots left half updated

    def __len__(self) -> int:
        return int(self.wkv.shape[1])

    def __repr__(self) -> str:
        return f"<State of {len(self)} sequences of {self.model}, {describe(self.wkv)}>"

    def detach(self) -> "State":
        """A new State of the same numbers, through which no gradient flows back."""
        parts = {part: getattr(self, part) for part in self.PARTS}
        cut = {part: x.detach() if maths.is_torch(x) else x for part, x in parts.items()}
        return replace(self, **cut, interrupted=set(self.interrupted))

    def take(self, slots: Any) -> "State":
        """A copy of these rows. They may repeat, which forks a sequence."""
        rows = checked_indices(slots, "slot", len(self)).tolist()
        self.require_whole(rows)
        time_shift, wkv, channel_shift = (
            maths.take_rows(getattr(self, p), rows) for p in self.PARTS
        )
        return State(time_shift, wkv, channel_shift, self.model, self.fingerprint)

    def put(self, slots: Any, source: "State") -> None:
        """Overwrite these rows with those of `source`."""
        source.require_match(self.model, self.fingerprint, describe(self.wkv))
        source.require_whole(range(len(source)))
        rows = distinct_slots(slots, len(self), len(source))
        for part in self.PARTS:
            getattr(self, part)[:, rows] = getattr(source, part)
        self.interrupted.difference_update(rows)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file for `Model.load_state`, whole or not at all."""
        self.require_whole(range(len(self)))
        if isinstance(self.fingerprint, Fingerprint):
            require_writable(path, inputs=self.fingerprint.files)
        tensors = {part: to_numpy(getattr(self, part)) for part in self.PARTS}
        digests = digests_of(self.fingerprint)
        metadata = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "model": self.model,
            "fingerprint": str(digests[0]),
            "rounded_fingerprint": str(digests[-1]),
            "crc32": _checksum(tensors),
        }
        if digests[0].others:
            metadata["others_fingerprint"] = digests[0].others
        safetensors.write(path, tensors, metadata)

    def require_match(self, model: str, fingerprint: str, arrays: str) -> None:
        if self.model != model:
            raise ValueError(f"the state is from another model: {self.model}, not {model}")
        if self.fingerprint is not fingerprint and (
            reason := mismatch(digests_of(self.fingerprint), digests_of(fingerprint))
        ):
            raise ValueError(f"{reason}; model.adopt(state) takes it over regardless")
        for part in self.PARTS:
            if (found := describe(getattr(self, part))) != arrays:
                raise TypeError(
                    f"the state's {part} is {found}, expected {arrays}; "
                    "model.adopt(state) converts it"
                )

    def require_whole(self, rows: Iterable[int]) -> None:
        if broken := self.interrupted.intersection(rows):
            raise ValueError(
                f"slot {min(broken)} was left half updated by an interrupted call; "
                "reset it, or put a saved state there"
            )


def read_state(path: Path) -> tuple[State, list[Digest]]:
    """A saved state, and the digests of the weights that it belongs to."""
    with naming(path):
        data = map_file(path)
        if len(data) > 8 and not safetensors.recognises(data):
            raise FileFormatError(
                "not a saved state, which is a safetensors file; "
                "a state-tuning .pth goes in state_tuning= (--state-tuning)"
            )
        tensors, metadata = safetensors.read(path)
        if metadata.get("format") != FORMAT:
            raise FileFormatError(f"not a saved state: its metadata lacks format={FORMAT!r}")
        if (version := metadata.get("format_version")) != FORMAT_VERSION:
            raise FileFormatError(
                f"state format version {version!r}; this wkvlab reads version {FORMAT_VERSION!r}"
            )
        if tensors.keys() != set(State.PARTS) or any(t.ndim < 3 for t in tensors.values()):
            raise FileFormatError(f"damaged: a state holds the arrays {', '.join(State.PARTS)}")
        if any(t.dtype.kind != "f" for t in tensors.values()):
            raise FileFormatError("damaged: a state holds floating-point numbers")
        if metadata.get("crc32") != _checksum(tensors):
            raise FileFormatError("damaged: the state fails its checksum")
    time_shift, wkv, channel_shift = (tensors[part] for part in State.PARTS)
    model, fingerprint = str(metadata.get("model")), str(metadata.get("fingerprint"))
    rounded = str(metadata.get("rounded_fingerprint", fingerprint))
    others = str(metadata.get("others_fingerprint", ""))
    digests = [Digest(each, others) for each in (fingerprint, rounded)]
    return State(time_shift, wkv, channel_shift, model, fingerprint), digests


def _checksum(tensors: Tensors) -> str:
    crc = 0
    for part in State.PARTS:
        crc = zlib.crc32(tensors[part].tobytes(), crc)
    return f"{crc:08x}"
