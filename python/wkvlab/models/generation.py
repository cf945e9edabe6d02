"""Reads a prompt, and streams the tokens that follow it."""

import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

from wkvlab.core.request import Array
from wkvlab.models import maths
from wkvlab.models.batches import prompt_piece
from wkvlab.models.formats.common import Progress, no_progress
from wkvlab.models.indices import checked_count, checked_indices
from wkvlab.models.model import Model
from wkvlab.models.sampling import Sampler, checked_token
from wkvlab.models.state import State
from wkvlab.models.stopping import stop_ids


def _as_integer(value: Any) -> Any:
    """A number such as 1e3, or an array or a tensor of one, as an int. Anything else as it is."""
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    return int(number) if isinstance(number, float) and number.is_integer() else number


def checked_limit(max_tokens: Any) -> float:
    """A stream may be endless, so `math.inf` is one too."""
    limit = _as_integer(max_tokens)
    is_endless = isinstance(limit, float) and limit == math.inf
    return limit if is_endless else checked_count("max_tokens", limit, 0)


class Generation:
    """Reads the prompt at once; iterating then yields the tokens that follow it.

    `state` covers the prompt and every token yielded. `stop` is an id or a collection of ids: any
    of them ends the iteration, and is not yielded. Only ids below `vocab_size` are drawn, since
    models pad their vocabularies. `max_tokens` is a whole number, or `math.inf`. Nothing is
    recorded for a gradient.
    """

    def __init__(
        self,
        model: Model,
        prompt: Any,
        sampler: Callable[[Array], int] | None = None,
        *,
        max_tokens: float = 200,
        stop: int | Collection[int] | None = None,
        vocab_size: int | None = None,
        state: State | None = None,
        kernel: str = "auto",
        progress: Progress = no_progress,
    ) -> None:
        ids = checked_indices(prompt, "token", model.vocab_size)
        if not len(ids):
            raise ValueError("the prompt is empty: a model needs a token to predict the next")
        if sampler is not None and not callable(sampler):
            raise TypeError(f"sampler must be a Sampler or a function of logits, got {sampler!r}")
        if vocab_size is not None:
            vocab_size = checked_count("vocab_size", vocab_size, 1)
        self._model, self._kernel = model, kernel
        self._sampler = sampler or Sampler()
        self.count = 0  # tokens yielded so far
        self._max_tokens, self._vocab_size = checked_limit(max_tokens), vocab_size
        # A single id that no token has, such as -1, is a way to say "never".
        one = _as_integer(stop)
        self._stop = {one} if isinstance(one, int) else stop_ids(stop, model.vocab_size)
        self.state = model.new_state() if state is None else state

        piece = prompt_piece(model.placement.device)
        for start in range(0, len(ids), piece):
            self._logits, self.state = self._after(ids[start : start + piece])
            progress("reading the prompt", min(start + piece, len(ids)), len(ids))

    def __iter__(self) -> Iterator[int]:
        while self.count < self._max_tokens:
            token, ahead = self._draw(self._logits[: self._vocab_size])
            if int(token) in self._stop:
                self._max_tokens = self.count
                return
            self.count += 1
            self._logits, self.state = ahead or self._after([token])
            yield token

    def _draw(self, logits: Array) -> tuple[int, tuple[Array, State] | None]:
        """A token, and perhaps the logits and the state after it.

        A GPU is given the next step before the host sees the token, so that it never stands idle.
        """
        model, sampler = self._model, self._sampler
        if type(sampler) is not Sampler or model.placement.device == "cpu":
            return sampler(logits), None
        drawn = sampler.draw_one(logits)
        fetch = maths.start_fetching(drawn)
        with model.placement.no_gradients():
            layer = model._cursor(model._starting_state(self.state, 1), self._kernel)
            logits, state = model._continue(drawn[None], layer, last_only=True)
        return checked_token(int(fetch())), (logits[0], state)

    def _after(self, tokens: Any) -> tuple[Array, State]:
        with self._model.placement.no_gradients():
            return self._model.forward(tokens, self.state, self._kernel, last_only=True)
