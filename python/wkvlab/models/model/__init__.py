"""An RWKV language model of any version, on NumPy or torch.

This file has the ways to run one. It builds on `weights`, `states` and `network` beside it.
"""

import operator
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import numpy as np

from wkvlab.core.request import Array, Precision
from wkvlab.models import batches, maths
from wkvlab.models.graphs import is_small, parts_of
from wkvlab.models.indices import checked_count, checked_indices, distinct_slots
from wkvlab.models.layer import Layer, WkvCall
from wkvlab.models.model.network import Network
from wkvlab.models.model.states import ModelStates
from wkvlab.models.sampling import Sampler
from wkvlab.models.state import State
from wkvlab.models.stopping import stop_ids


class Model(ModelStates, Network):
    """Made by `wkvlab.load`, or from a mapping of official names to arrays, which it copies."""

    def forward(
        self,
        tokens: Any,
        state: State | None = None,
        kernel: str = "auto",
        *,
        last_only: bool = False,
        wkv_dtype: object = None,
        precision: Precision | None = None,
    ) -> tuple[Array, State]:
        """Logits [T, vocab] for T token ids, or [B, T, vocab] for B rows, and the new state.

        The state passed in is left as it was. `kernel` names the WKV kernel, and `wkv_dtype` is
        what its activations are rounded to. `last_only` drops the T axis and keeps the last step.
        """
        ids = checked_indices(tokens, "token", self.vocab_size, ranks=(1, 2))
        rows = self.placement.indices(np.atleast_2d(ids))
        if last_only and rows.shape[1] == 0:
            raise ValueError("last_only needs at least one token")
        layer = self._cursor(self._starting_state(state, len(rows)), kernel, wkv_dtype, precision)
        logits, final = self._continue(rows, layer, last_only)
        return (logits[0] if ids.ndim == 1 else logits), final

    def _continue(self, rows: Array, layer: Layer, last_only: bool) -> tuple[Array, State]:
        """`forward` for ids [B,T] that are on the device, and need no checking."""
        state = layer.state
        if is_small(state) and self._may_replay(layer, *rows.shape):
            with self._graphs.pool_of(state, len(rows)) as layer.state:
                x = self._advance(layer, rows, maths.positions(rows), replays=True)
                parts = [maths.dense_copy(part[:, : len(rows)]) for part in parts_of(layer.state)]
        else:
            x = self._run_blocks(rows, layer, self.architecture.layers)
            parts = [maths.stack(layer.final[part]) for part in State.PARTS]
        return self.unembed(x[:, -1] if last_only else x), self._state_of(parts)

    def forward_packed(
        self,
        sequences: Sequence[Any],
        pool: State,
        slots: Any,
        kernel: str = "auto",
        *,
        last_only: bool = False,
        wkv_dtype: object = None,
        precision: Precision | None = None,
    ) -> Any:
        """Continue slot `slots[i]` of `pool` with `sequences[i]`, in place and in one pass.

        The sequences may have any lengths, so prompts and one-token steps can share a call.
        Returns a list of logits [T_i, vocab], or one array [S, vocab] with `last_only`.
        """
        self._check_state(pool)
        pieces = [checked_indices(each, "token", self.vocab_size) for each in sequences]
        rows = distinct_slots(slots, len(pool), len(pieces))
        pool.require_whole(rows)
        lengths = [len(piece) for piece in pieces]
        if not pieces:
            return self.placement.zeros(0, self.vocab_size) if last_only else []
        if last_only and 0 in lengths:
            raise ValueError(f"last_only needs tokens, and sequence {lengths.index(0)} has none")
        bounds, ids, put = np.cumsum([0, *lengths]), np.concatenate(pieces), self.placement.indices

        layer, places = self._cursor(pool, kernel, wkv_dtype, precision), put(rows)
        is_batch = min(lengths) == max(lengths) > 0  # which needs no boundaries
        tokens = put(ids.reshape(len(rows), -1) if is_batch else ids[None])
        advance = partial(self._advance, layer, replays=self._may_replay(layer, *tokens.shape))
        first_write = pool.time_shift[0, places]
        try:
            if is_batch:
                x = advance(tokens, places)
                x = x[:, -1] if last_only else x.reshape(len(ids), -1)
            else:
                x = advance(tokens, places, put(bounds))[0]
                x = x[put(bounds[1:] - 1)] if last_only else x
            logits = self.unembed(x)
        except BaseException as error:
            was_refused = layer.slots is not None and not layer.has_run_wkv
            if was_refused and isinstance(error, (ValueError, TypeError, RuntimeError)):
                pool.time_shift[0, places] = first_write  # the first WKV kernel wrote nothing
            else:
                pool.interrupted.update(rows)
            raise
        if last_only:
            return logits
        return [logits[bounds[i] : bounds[i + 1]] for i in range(len(pieces))]

    def generate(
        self,
        prompts: Sequence[Any],
        *,
        max_tokens: int = 200,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        stop: int | Collection[int] | None = None,
        seed: int | None = None,
        vocab_size: int | None = None,
        batch_size: int = 256,
        kernel: str = "auto",
        precision: Precision | None = None,
    ) -> list[list[int]]:
        """The new token ids for each prompt. The prompts are lists of ids, of any lengths.

        Tokens are drawn by the rules of `wkvlab.sample`, and the penalties count only new ones. Any
        id in `stop` ends its sequence, and is left out. Only ids below `vocab_size` are drawn.
        `batch_size` sequences run together, and each needs the memory of a state.
        """
        rows = batches.checked_prompts(prompts, self.vocab_size)
        max_tokens = checked_count("max_tokens", max_tokens, 0)
        batch_size = checked_count("batch_size", batch_size, 1)
        if vocab_size is not None:
            vocab_size = checked_count("vocab_size", vocab_size, 1)
        stops = stop_ids(stop, self.vocab_size)
        sampler = Sampler(
            temperature,
            top_p,
            seed,
            top_k=top_k,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
        )

        def read(pool: State, sequences: list[Any], slots: list[int]) -> Array:
            options: dict[str, Any] = {"last_only": True, "precision": precision}
            return self.forward_packed(sequences, pool, slots, kernel, **options)[:, :vocab_size]

        def step(pool: State, replays: bool, tokens: Array, slots: Array) -> Array:
            layer = self._cursor(pool, kernel, None, precision)
            return self._step(layer, tokens[:, None], slots, replays)[:, 0, :vocab_size]

        results: list[list[int]] = []
        piece = batches.prompt_piece(self.placement.device)
        for start in range(0, len(rows), batch_size):
            batch = rows[start : start + batch_size]
            with (
                self.placement.no_gradients(),
                self._graphs.pool_of(self.new_state(), len(batch)) as pool,
            ):
                logits = batches.read_prompts(batch, partial(read, pool), piece)
                replays = self._may_replay(self._cursor(pool, kernel), len(batch), 1)
                stepper = partial(step, pool, replays)
                results += batches.decode(logits, stepper, sampler, max_tokens, stops)
        return results

    def hidden_states(
        self, tokens: Any, state: State | None = None, kernel: str = "auto"
    ) -> tuple[Array, State]:
        """The residual stream before the first block and after each, and the new state.

        It is [layers + 1, T, width] for T token ids, or [layers + 1, B, T, width] for B rows.
        """
        ids = checked_indices(tokens, "token", self.vocab_size, ranks=(1, 2))
        rows = self.placement.indices(np.atleast_2d(ids))
        layer = self._cursor(self._starting_state(state, len(rows)), kernel)
        layer.streams = streams = []
        streams.append(self._run_blocks(rows, layer, self.architecture.layers))
        final = self._state_of(maths.stack(layer.final[part]) for part in State.PARTS)
        return maths.stack([x[0] if ids.ndim == 1 else x for x in streams]), final

    def wkv_inputs(
        self, tokens: Any, layer: int, state: State | None = None, kernel: str = "auto"
    ) -> WkvCall:
        """What layer `layer` (negative counts from the top) hands to its WKV for these tokens."""
        layers = self.architecture.layers
        if not -layers <= (layer := operator.index(layer)) < layers:
            raise ValueError(f"layer {layer} is out of range: the model has {layers} layers")
        rows = np.atleast_2d(checked_indices(tokens, "token", self.vocab_size, ranks=(1, 2)))
        cursor = self._cursor(self._starting_state(state, len(rows)), kernel)
        cursor.plainly = True
        self._run_blocks(self.placement.indices(rows), cursor, layer % layers + 1)
        assert cursor.last_wkv is not None
        if state is not None or self._is_state_tuned:
            cursor.last_wkv.options["state"] = cursor.state.wkv[layer]
        return cursor.last_wkv
