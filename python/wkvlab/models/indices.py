"""Token ids, pool slots and counts as users pass them: in Python's types, NumPy's or torch's."""

import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wkvlab.adapters import to_numpy


def checked_indices(
    values: Any, noun: str, limit: int, ranks: tuple[int, ...] = (1,)
) -> NDArray[np.int64]:
    """`values` as an array of integers in [0, limit). `noun` is "token" or "slot"."""
    if isinstance(values, str):
        raise TypeError(
            f"{noun}s must be integers, got text; a tokenizer's encode() makes token ids"
        )
    try:
        array = to_numpy(list(values) if isinstance(values, bytes) else values)
    except ValueError:
        raise ValueError(
            f"the rows of {noun}s differ in length; forward_packed takes such sequences"
        ) from None
    huge = array.dtype == object and all(isinstance(each, int) for each in array.flat)
    if array.size and array.dtype.kind not in "iu" and not huge:
        raise TypeError(f"{noun}s must be integers, got {array.dtype}")
    if array.ndim not in ranks:
        expected = "a list, or a list of equally long lists" if 2 in ranks else "a list"
        raise ValueError(f"{noun}s must be {expected}, got shape {list(array.shape)}")
    outside = np.argwhere((array < 0) | (array >= limit))
    if len(outside):
        where = tuple(outside[0])
        raise ValueError(
            f"{noun} {array[where]} at position {', '.join(map(str, where))} is out of range: "
            f"there are {limit} {noun}s, 0 to {limit - 1}"
        )
    return np.array(array, dtype=np.int64)


def checked_count(name: str, value: Any, least: int) -> int:
    """As Python's own integer, since arithmetic on NumPy's narrow ones overflows."""
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, got {value!r}") from None
    if count < least:
        raise ValueError(f"{name} must be {least} or more, got {count}")
    return count


def distinct_slots(slots: Any, pool_size: int, count: int) -> list[int]:
    """`count` rows of a pool that are about to be written."""
    rows: list[int] = checked_indices(slots, "slot", pool_size).tolist()
    if len(rows) != count:
        raise ValueError(f"expected {count} slots, one for each sequence, got {len(rows)}")
    if len(set(rows)) != count:
        repeated = int(np.bincount(rows).argmax())
        raise ValueError(f"slot {repeated} is given twice; each sequence needs its own")
    return rows
