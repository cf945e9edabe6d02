"""How a model makes states, takes them over, and checks those that it is given."""

import operator
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from wkvlab.adapters import to_numpy
from wkvlab.core.request import Array
from wkvlab.models.fingerprint import mismatch
from wkvlab.models.formats.common import FileFormatError
from wkvlab.models.indices import checked_indices
from wkvlab.models.model.weights import ModelWeights
from wkvlab.models.state import State, read_state

EMPTY_WKV4_EXPONENT = -1e38


class ModelStates(ModelWeights):
    def new_state(self, sequences: int = 1) -> State:
        """The state before any token, for this many sequences: a pool with that many slots."""
        if (sequences := operator.index(sequences)) < 1:
            raise ValueError(f"a state needs at least one sequence, got {sequences}")
        state = self._state_of(self.placement.zeros(*s) for s in self._state_shapes(sequences))
        if self.version == "4":
            state.wkv[:, :, 2] = EMPTY_WKV4_EXPONENT
        if self._is_state_tuned:
            for i in range(self.architecture.layers):  # stored as [H,V,K]
                state.wkv[i] = self._storage.arrays[f"blocks.{i}.att.time_state"].swapaxes(-1, -2)
        return state

    def reset(self, pool: State, slots: Any) -> None:
        """Make these slots ready for new sequences."""
        rows = checked_indices(slots, "slot", len(pool))
        if len(rows):
            pool.put(rows, self.new_state(len(rows)))

    def adopt(self, state: State) -> State:
        """A copy, for this model, of a state from any device or any weights of its architecture."""
        if state.model != str(self.architecture):
            raise ValueError(
                f"the state is from another model: {state.model}, not {self.architecture}"
            )
        state.require_whole(range(len(state)))
        parts = {
            part: self.placement.put(to_numpy(getattr(state, part)), self.placement.sum_dtype)
            for part in State.PARTS
        }
        adopted = replace(state, **parts, fingerprint=self.stamp, interrupted=set())
        self._check_state(adopted)
        return adopted

    def load_state(self, path: str | os.PathLike[str], *, any_weights: bool = False) -> State:
        """Read what `State.save` wrote. `any_weights` accepts, say, a fine-tune's base's state."""
        saved, digests = read_state(Path(path))
        try:
            state = self.adopt(saved)
        except ValueError as error:
            raise FileFormatError(f"{path}: {error}") from None
        if not any_weights and (reason := mismatch(digests, self.stamp.now())):
            raise FileFormatError(f"{path}: {reason}")
        return state

    @property
    def _is_state_tuned(self) -> bool:
        return self.has("blocks.0.att.time_state")

    def _state_of(self, parts: Iterable[Array]) -> State:
        time_shift, wkv, channel_shift = parts
        return State(time_shift, wkv, channel_shift, str(self.architecture), self.stamp)

    def _starting_state(self, state: State | None, sequences: int) -> State:
        if state is None:
            return self.new_state(sequences)
        self._check_state(state)
        if len(state) != sequences:
            raise ValueError(
                f"the state holds {len(state)} sequences and the tokens {sequences}; "
                "state.take(slots) picks or repeats rows"
            )
        state.require_whole(range(sequences))
        return state

    def _state_shapes(self, sequences: int) -> list[tuple[int, ...]]:
        a = self.architecture
        shift = (a.layers, sequences, a.width)
        return [shift, (a.layers, sequences, *a.wkv_state_shape), shift]

    def _check_state(self, state: object) -> None:
        if not isinstance(state, State):
            raise TypeError(
                f"expected a State, as forward or new_state gives, got {type(state).__name__}"
            )
        state.require_match(str(self.architecture), self.stamp, self.placement.describe_sums())
        for part, expected in zip(State.PARTS, self._state_shapes(len(state)), strict=True):
            if (shape := tuple(getattr(state, part).shape)) != expected:
                raise ValueError(
                    f"the state's {part} has shape {list(shape)}, expected {list(expected)}"
                )
