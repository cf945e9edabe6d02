"""Replays a model's kernels from graphs, since calling them takes longer than running them.

A graph holds the addresses of the weights and of the pool, and never a copy. So it sees any change
to their values, and is good for as long as the same arrays lie at the same addresses, which is what
its key says.
"""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from wkvlab.core.request import Array
from wkvlab.models import maths
from wkvlab.models.placement import Placement
from wkvlab.models.recorders import CudaRecorder, HostRecorder, Recorder
from wkvlab.models.state import State
from wkvlab.models.storage import Storage

MOST_GRAPHS = 48
# Recording costs as much as a few calls. So that calls of ever new shapes do not pay that again and
# again, one has to be seen this often before it pushes another's graph out.
CALLS_TO_DISPLACE = 8
MOST_REMEMBERED = 1024  # keys that have been seen, and have no graph
MOST_STATE_BYTES = 1 << 30  # of the spare pool that is kept from call to call


def parts_of(state: State) -> list[Array]:
    return [getattr(state, part) for part in State.PARTS]


def is_small(state: State) -> bool:
    return bool(state.wkv.nbytes <= MOST_STATE_BYTES)


class _Graph(NamedTuple):
    inputs: list[Array]
    replay: Callable[[], Array]


class Graphs:
    """One model's. A call runs as it is the first time that it is seen, and is then recorded."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self.recorder = Recorder()
        if placement.framework == "numpy":
            self.recorder = HostRecorder()
        elif placement.device != "cpu":
            self.recorder = CudaRecorder(placement.device)
        self._lock = threading.RLock()
        self._graphs: OrderedDict[Hashable, _Graph] = OrderedDict()
        self._seen: OrderedDict[Hashable, int] = OrderedDict()
        self._weights: Hashable = None
        self._spare: State | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Graphs, (self._placement,)  # a copy of the model has its weights elsewhere

    def __len__(self) -> int:
        return len(self._graphs)

    def suit(
        self, storage: Storage, state: State, rows: int, steps: int, is_only_ops: bool
    ) -> bool:
        """Whether a call may be replayed. If so, the graphs are now those of these weights."""
        weights = list(storage.arrays.values()) if storage.is_lent else []  # else none can change
        arrays = [*weights, *parts_of(state)]
        if rows * steps == 0 or not self.recorder.takes(rows, steps, is_only_ops, arrays):
            return False
        found = (tuple(storage.arrays), self.recorder.addresses(weights)) if weights else None
        with self._lock:
            if found != self._weights:
                self._graphs.clear()
                self._seen.clear()
                self._weights = found
        return True

    def advance(
        self,
        run: Callable[..., Array],
        key: Hashable,
        pool: State,
        x: Array,
        slots: Array,
        *bounds: Array,
    ) -> Array:
        """`run(x, slots, *bounds)`, which advances those slots of the pool in place.

        The key must tell all that it depends on besides its arguments, the pool and the weights.
        """
        inputs, parts = [*self.recorder.padded(x, slots), *bounds], parts_of(pool)
        shapes = [each.shape for each in inputs]  # ids of any integer type share a graph
        key = (key, self.recorder.settings(), self.recorder.addresses(parts), *shapes)
        with self._turn():
            calls = self._seen.get(key, 0)
            needed = 1 if len(self._graphs) < MOST_GRAPHS else CALLS_TO_DISPLACE
            if key not in self._graphs and calls < needed:
                result = run(*inputs)  # which also loads its kernels, as recording cannot
                _remember(self._seen, key, calls + 1, MOST_REMEMBERED)
                return result[: len(x)]
            if (graph := self._graphs.get(key)) is None:
                with self.recorder.lasting():
                    kept = [maths.dense_copy(each) for each in inputs]
                graph = _Graph(kept, self.recorder.record(lambda: run(*kept)))
                del self._seen[key]
            _remember(self._graphs, key, graph, MOST_GRAPHS)
            for own, given in zip(graph.inputs, inputs, strict=True):
                own[...] = given
            try:
                return maths.dense_copy(graph.replay()[: len(x)])
            finally:  # afterwards, so that a GPU does not wait for it
                self.recorder.note_writes([*parts, *graph.inputs])

    @contextmanager
    def pool_of(self, state: State, slots: int) -> Iterator[State]:
        """A pool at addresses that graphs already know. Its first slots are copies of `state`."""
        with self._turn():
            pool, self._spare = self._spare, None
        if pool is None or len(pool) < slots:
            with self.recorder.lasting():
                pool = self._new_pool(state, slots)
        for own, given in zip(parts_of(pool), parts_of(state), strict=True):
            own[:, :slots] = given
        pool.fingerprint = state.fingerprint
        yield pool
        with self._turn():
            self.recorder.note_writes(parts_of(pool))
            self._spare = pool if is_small(pool) else None

    def _new_pool(self, like: State, slots: int) -> State:
        """In one piece: one too large to keep then tends to get its address, and graphs, back."""
        shapes = [(len(part), slots, *part.shape[2:]) for part in parts_of(like)]
        rest, parts = self._placement.zeros(sum(map(math.prod, shapes))), {}
        for name, shape in zip(State.PARTS, shapes, strict=True):
            size = math.prod(shape)
            parts[name], rest = rest[:size].reshape(shape), rest[size:]
        return replace(like, **parts, interrupted=set())

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Graphs share their memory, so threads and streams use them one at a time."""
        with self._lock:
            self.recorder.take_turn()
            yield


def _remember(recent: "OrderedDict[Hashable, Any]", key: Hashable, value: Any, most: int) -> None:
    recent[key] = value
    recent.move_to_end(key)
    if len(recent) > most:
        recent.popitem(last=False)
