"""Continues many prompts at once. Prompt i has slot i of a pool."""

from collections.abc import Callable, Iterator, Sequence, Sized
from typing import TypeAlias

import numpy as np

from wkvlab.adapters import to_numpy
from wkvlab.core.request import Array
from wkvlab.models import maths
from wkvlab.models.indices import checked_indices
from wkvlab.models.sampling import Sampler, checked_token

# Long enough for efficient matrix products, and short enough to bound memory and show progress.
PROMPT_PIECE_ON_CPU = 256
PROMPT_PIECE_ON_GPU = 4096
# The steps that a GPU takes before the host looks at their tokens. A row that has stopped may run
# on for this long, to no effect.
STEPS_UNWATCHED = 16

Ids: TypeAlias = Sequence[int] | Array


def prompt_piece(device: str) -> int:
    return PROMPT_PIECE_ON_CPU if device == "cpu" else PROMPT_PIECE_ON_GPU


def checked_prompts(prompts: Sequence[Ids], vocab_size: int) -> list[Array]:
    if isinstance(prompts, str | bytes) or not all(map(_has_an_axis, rows := list(prompts))):
        raise TypeError("prompts must be a list of lists of token ids, even if there is only one")
    for i, prompt in enumerate(rows):
        try:
            rows[i] = checked_indices(prompt, "token", vocab_size)
        except (TypeError, ValueError) as error:
            raise type(error)(f"prompt {i}: {error}") from None
        if not len(rows[i]):
            raise ValueError(f"prompt {i} is empty: a model needs a token to predict the next")
    return rows


def _has_an_axis(prompt: object) -> bool:
    return isinstance(prompt, Sized) and getattr(prompt, "ndim", 1) > 0


def read_prompts(
    prompts: Sequence[Ids], read: Callable[[list[Ids], list[int]], Array], piece: int
) -> Array:
    """The logits after each prompt. `read(sequences, slots)` gives those after each sequence."""
    last: dict[int, Array] = {}
    for parts in _packed(prompts, piece):
        last.update(zip(parts, read(list(parts.values()), list(parts)), strict=True))
    return maths.stack(list(last.values()))


def _packed(prompts: Sequence[Ids], piece: int) -> Iterator[dict[int, Ids]]:
    """Parts of the prompts by slot, `piece` tokens at a time."""
    parts: dict[int, Ids] = {}
    room = piece
    for slot, rest in enumerate(prompts):
        while len(rest):
            parts[slot], rest = rest[:room], rest[room:]
            if not (room := room - len(parts[slot])):
                yield parts
                parts, room = {}, piece
    if parts:
        yield parts


def decode(
    logits: Array,
    step: Callable[[Array, Array], Array],
    sampler: Sampler,
    max_tokens: int,
    stop: frozenset[int],
) -> list[list[int]]:
    """The tokens that follow these logits [B,N]. `step(tokens, slots)` gives the next logits."""
    results: list[list[int]] = [[] for _ in range(len(logits))]
    live = np.arange(len(results))
    counts, tokens = sampler.new_counts(logits), None
    burst = STEPS_UNWATCHED if getattr(logits, "is_cuda", False) else 1
    for done in range(0, max_tokens, burst):
        # Every row has its own random numbers, whichever others have stopped.
        uniforms = sampler.uniforms(min(burst, max_tokens - done), len(results))[:, live]
        slots, drawn = maths.moved(live, logits), []
        for row in maths.moved(uniforms, logits):
            if tokens is not None:
                logits = step(tokens, slots)
            drawn.append(tokens := sampler.draw(logits, row, counts))

        rows = to_numpy(maths.stack(drawn)).T.tolist()
        going = [i for i, ids in enumerate(rows) if _extend(results[live[i]], ids, stop)]
        if not going:
            break
        if len(going) < len(live):
            live, tokens = live[going], drawn[-1][going]
            counts = None if counts is None else counts[going]
    return results


def _extend(result: list[int], ids: list[int], stop: frozenset[int]) -> bool:
    """Whether the row goes on."""
    for token in ids:
        if checked_token(token) in stop:
            return False
        result.append(token)
    return True
