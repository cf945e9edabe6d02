"""Where generated text ends: at a token, or at a string."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any


def stop_ids(stop: Any, vocab_size: int) -> frozenset[int]:
    """From None, an id, or any collection of ids."""
    if stop is None:
        return frozenset()
    is_one = isinstance(stop, str | bytes) or not isinstance(stop, Iterable)
    ids = [stop] if is_one or getattr(stop, "ndim", 1) == 0 else list(stop)
    try:
        ids = [operator.index(token) for token in ids]
    except TypeError:
        raise TypeError(
            f"stop must be a token id or a collection of ids, got {stop!r}; "
            "wkvlab.models.until ends a stream of text at a string"
        ) from None
    if outside := [token for token in ids if not 0 <= token < vocab_size]:
        raise ValueError(
            f"stop id {outside[0]} is out of range: there are {vocab_size} tokens. "
            "With stop=None, no id ends a sequence"
        )
    return frozenset(ids)


def stop_strings(stops: Any) -> list[str]:
    """From a string, or any collection of them."""
    is_one = isinstance(stops, str | bytes) or not isinstance(stops, Iterable)
    strings = [stops] if is_one else list(stops)
    for stop in strings:
        if not isinstance(stop, str):
            raise TypeError(f"a stop string must be text, got {stop!r}")
        if not stop:
            raise ValueError("a stop string must not be empty")
    return strings


def until(pieces: Iterable[str], stops: str | Iterable[str]) -> Iterator[str]:
    """The text of `pieces`, up to the first of the stop strings to be complete.

    The result does not depend on where the pieces are cut. Text that may turn out to begin a stop
    string is held back, and no piece is taken after the one that ends it.
    """
    return _until(pieces, stop_strings(stops))


def _until(pieces: Iterable[str], stops: list[str]) -> Iterator[str]:
    held = ""
    for piece in pieces:
        held += piece
        if found := [(at + len(stop), at) for stop in stops if (at := held.find(stop)) >= 0]:
            held = held[: min(found)[1]]
            break
        starts = (at for at in range(len(held)) if any(s.startswith(held[at:]) for s in stops))
        if safe := next(starts, len(held)):
            yield held[:safe]
            held = held[safe:]
    if held:
        yield held
