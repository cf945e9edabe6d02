"""The two kinds of graph: the GPU's own, and a list of planned calls for NumPy."""

import importlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from wkvlab.adapters.numpy import record
from wkvlab.core.request import Array
from wkvlab.models.products import FEW_ROWS_ON_CPU, needs_gradient

# A larger call keeps the GPU busy while the host launches its kernels.
MOST_TOKENS = 4096


def rounded_rows(rows: int) -> int:
    """Steps of decoding share graphs: each serves any number of sequences up to its own."""
    return 1 << (rows - 1).bit_length() if rows <= 64 else -(-rows // 64) * 64


class Recorder:
    """What `Graphs` asks of a framework. This one records nothing."""

    def takes(self, rows: int, steps: int, is_only_ops: bool, arrays: Sequence[Array]) -> bool:
        """Whether a call on these weights and states may be replayed."""
        return False

    def addresses(self, arrays: Iterable[Array]) -> Hashable:
        """What a graph knows of the arrays that it was recorded with."""
        raise NotImplementedError

    def record(self, function: Callable[[], Array]) -> Callable[[], Array]:
        """Runs nothing. Each replay returns the same array, with new contents."""
        raise NotImplementedError

    def settings(self) -> Hashable:
        """Those of the framework that a graph would freeze."""
        return None

    def padded(self, x: Array, slots: Array) -> tuple[Array, Array]:
        return x, slots

    def lasting(self) -> AbstractContextManager[Any]:
        """For making arrays that later calls write to."""
        return nullcontext()

    def take_turn(self) -> None:
        """Orders the caller's work after that of whoever used the graphs last."""

    def note_writes(self, arrays: Sequence[Array]) -> None:
        """Tells the framework what is written in this turn."""


class HostRecorder(Recorder):
    """For NumPy. It saves the interpreter's share of a step, and can record nothing but ops."""

    def takes(self, rows: int, steps: int, is_only_ops: bool, arrays: Sequence[Array]) -> bool:
        return is_only_ops and steps == 1 and rows <= FEW_ROWS_ON_CPU

    def addresses(self, arrays: Iterable[Array]) -> Hashable:
        return tuple([(x.__array_interface__["data"], x.shape, x.strides, x.dtype) for x in arrays])

    def record(self, function: Callable[[], Array]) -> Callable[[], Array]:
        return record(function)


class CudaRecorder(Recorder):
    def __init__(self, device: str) -> None:
        self._torch: Any = importlib.import_module("torch")
        self._private = importlib.import_module("wkvlab.adapters.torch.private")
        self._device, self._cuda = device, self._torch.cuda
        self._last = self._cuda.current_stream(device)
        self._side = self._cuda.Stream(device)
        self._memory = self._cuda.graph_pool_handle()  # replays take turns, so they can share it
        self._first: Any = None

    def takes(self, rows: int, steps: int, is_only_ops: bool, arrays: Sequence[Array]) -> bool:
        if rows * steps > MOST_TOKENS or needs_gradient(arrays):
            return False
        return not (self._private.is_autocasting() or self._cuda.is_current_stream_capturing())

    def addresses(self, arrays: Iterable[Array]) -> Hashable:
        return tuple([(x.data_ptr(), x.shape, x.stride(), x.dtype) for x in arrays])

    def settings(self) -> Hashable:
        matmul = self._torch.backends.cuda.matmul
        return str(getattr(matmul, "fp32_precision", None) or matmul.allow_tf32)

    def padded(self, x: Array, slots: Array) -> tuple[Array, Array]:
        """Of tokens [B,T]. On a GPU, a row whose slot is −1 writes nothing."""
        if x.shape[1] > 1 or not (extra := rounded_rows(len(x)) - len(x)):
            return x, slots
        pad = self._torch.nn.functional.pad
        return pad(x, (0, 0, 0, extra)), pad(slots, (0, extra), value=-1)

    def lasting(self) -> AbstractContextManager[Any]:
        context: AbstractContextManager[Any] = self._torch.inference_mode(False)
        return context

    def take_turn(self) -> None:
        if (stream := self._cuda.current_stream(self._device)) != self._last:
            stream.wait_stream(self._last)
            self._last = stream

    def record(self, function: Callable[[], Array]) -> Callable[[], Array]:
        graph = self._cuda.CUDAGraph()
        # torch.cuda.graph would also wait for the GPU, and empty the allocator's cache.
        with self._cuda.stream(self._side):
            # This thread's first matrix product would set up the library, which cannot be captured.
            self._cuda.current_blas_handle()
            with self.lasting():  # for the random generator's tensors
                graph.capture_begin(self._memory, capture_error_mode="thread_local")
            try:
                result = function()
            finally:
                graph.capture_end()
        self._first = self._first or graph  # torch cannot reuse a pool whose graphs have all gone

        def replay() -> Array:
            graph.replay()
            return result

        return replay

    def note_writes(self, arrays: Sequence[Array]) -> None:
        for x in arrays:
            self._torch.autograd.graph.increment_version(x)
            x.record_stream(self._last)  # so that it is not freed under that stream
