"""What test_under_load.py runs, each in a process of its own: `load_scenarios.py NAME ...`."""

import ctypes
import faulthandler
import functools
import gc
import hashlib
import itertools
import os
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import wkvlab
from wkvlab import _core, recall
from wkvlab.accuracy import relative_error
from wkvlab.adapters import to_numpy
from wkvlab.adapters.numpy import prepare
from wkvlab.checking.kernel_check import both_passes
from wkvlab.checking.samples import case_arguments, mapped
from wkvlab.core.cases import Case
from wkvlab.core.planning import HOST, Described, plan
from wkvlab.core.registry import ALL_OPS, OPS
from wkvlab.core.request import arguments_of, request_of

MATRIX_OPS = [name for name, op in OPS.items() if op.transition != "none"]

THREADED_SIZES = {
    **{op: {"B": 2, "T": 110, "H": 32, "K": 64} for op in ("wkv4", "token_shift", "channel_mix")},
    **{op: {"B": 1, "T": 130, "H": 4, "K": 64} for op in MATRIX_OPS},
    **{
        op: {"B": 2, "C": 48, "O": 48, "T": 1000, "W": 3}
        for op in ("im2col1d", "conv1d", "conv_transpose1d")
    },
    "rope": {"B": 2, "H": 8, "G": 2, "T": 128, "D": 128, "P": 128, "N": 64},
    "lstm": {"B": 16, "T": 8, "I": 128, "H": 128, "N": 1},
}
"""Enough work for these ops' "cpu" kernels to wake the pool."""


@dataclass
class Call:
    op: str
    kernel: str
    inputs: dict
    keywords: dict

    def __str__(self):
        return f"{self.op} on {self.kernel}"

    def results(self):
        """Each output is its own cotangent."""
        arguments = self.inputs | self.keywords | {"kernel": self.kernel}
        return both_passes(self.op, arguments, lambda x: x)

    def is_taken(self):
        """Some rungs take only narrow calls. This runs nothing, so that it starts no thread."""
        arguments = self.inputs | self.keywords | {"kernel": self.kernel}
        request = prepare(
            request_of(*arguments_of(ALL_OPS, ALL_OPS[self.op].function, (), arguments))
        )
        inputs = tuple(
            x if x is None else Described(x.shape, x.dtype.name, HOST) for x in request.inputs
        )
        try:
            plan(request._replace(inputs=inputs), False)
        except wkvlab.KernelRefused:
            return False
        return True

    def digest(self):
        return digest_of(self.results())

    def in_torch(self, device):
        import torch

        from wkvlab.adapters.torch import from_numpy

        like = torch.empty(0, device=device)
        inputs = mapped(lambda x: from_numpy(x, like), self.inputs)
        return Call(self.op, self.kernel, inputs, self.keywords)


def digest_of(results):
    return hashlib.sha1(b"".join(to_numpy(x).tobytes() for x in results.values())).hexdigest()


def calls_on(*kinds, seed=0):
    """A call for each op's kernels of these kinds. The slow kinds get tiny ones."""
    calls = []
    for op in ALL_OPS:
        typical = ALL_OPS[op].cases.quick[-1]
        for kernel, _ in _core.kernels(op):
            kind = kernel.partition(".")[0]
            if kind not in kinds:
                continue
            tiny = {"B": 1, "T": 3, "H": 1, "K": 8} if op in OPS else typical.sizes
            sizes = THREADED_SIZES.get(op, typical.sizes) if kind in ("cpu", "gpu") else tiny
            dtype = "float32" if kind == "cpu" else "bfloat16"
            arguments = case_arguments(op, replace(typical, sizes=sizes), dtype, seed)
            calls.append(Call(op, kernel, *arguments))
    return [call for call in calls if call.is_taken()]


def with_serial_digests(calls):
    wkvlab.set_num_threads(1)
    known = [(call, call.digest()) for call in calls]
    wkvlab.set_num_threads(3)
    return known


def verify(known):
    for call, expected in known:
        assert call.digest() == expected, f"{call} differs from its serial result"


def keep_calling(*functions):
    """Starts a daemon thread for each, which repeats it. Once each has been through, returns a
    function that ends them."""
    started, ending = threading.Barrier(len(functions) + 1), threading.Event()

    def repeat(function):
        function()
        started.wait()
        while not ending.is_set():
            function()

    def end():
        ending.set()
        for thread in threads:
            thread.join()

    threads = [threading.Thread(target=repeat, args=(f,), daemon=True) for f in functions]
    for thread in threads:
        thread.start()
    started.wait()
    return end


def in_a_fork(function):
    if (child := os.fork()) == 0:
        status = 1
        try:
            function()
            status = 0
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def many_threads(*kinds):
    """Callers with different data run each kernel at the same moment, and then different ones."""
    known = [with_serial_digests(calls_on(*kinds, seed=seed)) for seed in range(3)]
    together, counts = threading.Barrier(len(known)), itertools.cycle([1, 4, 2, None, 7])

    def work(i):
        try:
            for pair in known[i]:
                together.wait()
                verify([pair])
        except BaseException:
            os.write(2, traceback.format_exc().encode())
            together.abort()
            raise
        start = i * len(known[i]) // len(known)
        verify(known[i][start:] + known[i][:start])

    sys.setswitchinterval(1e-4)
    keep_calling(lambda: (wkvlab.set_num_threads(next(counts)), time.sleep(1e-3)))
    with ThreadPoolExecutor(len(known)) as executor:
        list(executor.map(work, range(len(known))))


def fork_with_the_pool_started():
    known = with_serial_digests(calls_on("cpu"))
    verify(known)

    def child(pair):
        verify([pair])
        if pair[0].op in THREADED_SIZES and sys.platform == "linux":
            assert len(os.listdir("/proc/self/task")) > 1, f"{pair[0]} started no threads"

    for pair in known:
        in_a_fork(functools.partial(child, pair))
    verify(known)


def busy_calls():
    """One call that holds the pool, one that holds the emulator, and one on the reference."""
    calls = calls_on("cpu", "emulated", "reference")
    return [c for c in calls if c.op == "wkv7" and c.kernel.endswith(("cpu", "naive", "reference"))]


def fork_in_the_middle_of_calls():
    known = with_serial_digests(busy_calls())
    keep_calling(*(call.results for call, _ in known))
    for _ in range(20):
        in_a_fork(lambda: verify(known))
    verify(known)


def exit_in_the_middle_of_calls():
    class SlowExit:
        def __del__(self, sleep=time.sleep):
            sleep(0.2)  # so that each kernel ends, and asks to come back to a Python that is gone

    keep_calling(*(call.results for call in busy_calls()))
    sys.modules["slow_exit"] = SlowExit()


def data_loader():
    """The workers are forked from a process that has run the same kernels, and still runs one."""
    import torch

    calls = [call.in_torch("cpu") for call in calls_on("cpu")]
    known = with_serial_digests(calls)
    end_calling = keep_calling(calls[0].results)

    class Digests(torch.utils.data.Dataset):
        def __len__(self):
            return len(calls)

        def __getitem__(self, i):
            return calls[i].digest()

    loader = torch.utils.data.DataLoader(
        Digests(), batch_size=None, num_workers=2, multiprocessing_context="fork"
    )
    assert list(loader) == [expected for _, expected in known]
    end_calling()  # torch aborts the process if Python exits while a thread is in one of its ops


def separate_streams():
    """Each thread's inputs arrive late on its own stream, so a launch on another would read NaN."""
    import torch

    known = [
        with_serial_digests([call.in_torch("cuda") for call in calls_on("gpu", seed=seed)])
        for seed in range(3)
    ]
    torch.cuda.synchronize()
    together = threading.Barrier(len(known))

    def late_copy(x):
        copy = torch.full_like(x, torch.nan if x.is_floating_point() else 0)
        torch.cuda._sleep(500_000)
        return copy.copy_(x)

    def work(pairs):
        with torch.cuda.stream(torch.cuda.Stream()):
            together.wait()
            found = [
                Call(call.op, call.kernel, mapped(late_copy, call.inputs), call.keywords).results()
                for call, _ in pairs
            ]
            for results, (call, expected) in zip(found, pairs, strict=True):
                assert digest_of(results) == expected, f"{call} differs from its serial result"

    with ThreadPoolExecutor(len(known)) as executor:
        for _ in range(2):
            list(executor.map(work, known))


def second_card():
    """A call on cuda:1 is right, and makes no context on card 0, which is the current one."""
    import torch

    call = Call("wkv7", "auto", *case_arguments("wkv7", ALL_OPS["wkv7"].cases.quick[-1], "float32"))
    got, expected = call.in_torch("cuda:1").results(), call.results()
    for name, x in got.items():
        assert x.device == torch.device("cuda:1")
        assert relative_error(to_numpy(x), expected[name]) < 1e-4, name

    def has_context(ordinal):
        driver = ctypes.CDLL("libcuda.so.1")
        device, flags, is_active = (ctypes.c_int() for _ in range(3))
        assert driver.cuDeviceGet(ctypes.byref(device), ordinal) == 0
        state = ctypes.byref(flags), ctypes.byref(is_active)
        assert driver.cuDevicePrimaryCtxGetState(device, *state) == 0
        return bool(is_active.value)

    assert (has_context(0), has_context(1)) == (False, True)


class _MallocInfo(ctypes.Structure):
    _fields_ = [(f"field{i}", ctypes.c_size_t) for i in range(10)]


LIBC = ctypes.CDLL(None)
MOST_GROWTH = 1024
"""In bytes, however many steps. The measuring itself takes about 100."""


def bytes_in_use():
    """All that malloc has handed out, which with PYTHONMALLOC=malloc includes Python's objects."""
    sys._clear_type_cache()  # it keeps up to 4,096 names alive
    gc.collect()
    LIBC.mallinfo2.restype = _MallocInfo
    info = LIBC.mallinfo2()
    mapped_bytes, heap_bytes = info.field4, info.field7
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is None or not cuda.is_initialized():
        return mapped_bytes + heap_bytes
    cuda.synchronize()
    return mapped_bytes + heap_bytes + cuda.memory_allocated()


def growth(step, count):
    """A cache, such as a GPU driver's queue, may grow for a run or two. A leak grows in each."""
    step()
    for _ in range(3):
        before = bytes_in_use()
        for _ in range(count):
            step()
        if (grown := bytes_in_use() - before) <= MOST_GROWTH:
            break
    return grown


def decoding(place):
    """The short runs pass new array objects, so that a reference that is never dropped shows."""

    def placed(op, **sizes):
        case = Case("", sizes) if sizes else ALL_OPS[op].cases.quick[0]
        call = Call(op, "auto", *case_arguments(op, case, "float32"))
        return call if place == "numpy" else call.in_torch(place)

    def stepper(call, function=None):
        function = function or getattr(wkvlab, call.op)
        return lambda: function(**mapped(lambda x: x[:], call.inputs), **call.keywords)

    def train(**arguments):
        if place == "numpy":
            return both_passes("wkv7", arguments, lambda x: x)
        arguments["r"].requires_grad_()
        return wkvlab.wkv7(**arguments)[0].sum().backward()

    def refused(**arguments):
        try:
            wkvlab.wkv7(**arguments, state_map=[3])
        except ValueError:
            return
        raise AssertionError("row 3 is outside the pool")

    token = {"B": 1, "T": 1, "H": 1, "K": 8, "S": 2}
    served = placed("wkv7", **token)
    serving = served.inputs | served.keywords | {"state_map": [1], "inplace": True}
    steps = {"a pool": (lambda: wkvlab.wkv7(**serving), 100_000)}
    for op in ALL_OPS:
        steps[op] = stepper(placed(op, **token | {"S": 1}) if op in OPS else placed(op)), 300
    steps["gradients"] = stepper(placed("wkv7", **token | {"S": 1}), train), 300
    steps["refusals"] = stepper(placed("wkv7", **token), refused), 300
    if place != "cpu":
        model = wkvlab.load(recall.WEIGHTS, device="cpu" if place == "numpy" else place)
        state = model.forward([0])[1]
        steps["a model"] = lambda: model.forward([1], state), 300

    gc.freeze()  # or each collection would take longer than the steps
    grown = {name: growth(*step) for name, step in steps.items()}
    assert max(grown.values()) <= MOST_GROWTH, grown

    # The smallest leaks that there are, over the shortest of those runs.
    assert growth(lambda: LIBC.malloc(1), 300) > MOST_GROWTH
    assert growth(lambda: ctypes.pythonapi.Py_IncRef(ctypes.py_object(object())), 300) > MOST_GROWTH


if __name__ == "__main__":
    faulthandler.register(signal.SIGTERM, chain=True)  # after a hang, shows where each thread is
    globals()[sys.argv[1]](*sys.argv[2:])
