"""On NVIDIA, the chunked and split rungs have kernels that take a segment of 64 steps at a time and
do the whole backward pass in one launch. wkv7 gets them for the sigmoid form of decay, which the
other suites seldom use. wkv6's are in test_fused_tree.py."""

import functools

import numpy as np
import pytest
from crowding import heads_that_fill
from harness import Problem, Subject, assert_same_bits, marks_of

from wkvlab import emulator


def subjects(*rungs):
    return pytest.mark.parametrize(
        "subject",
        [
            pytest.param(
                Subject("wkv7", f"{place}.{rung}", dtype),
                marks=marks_of(f"{place}.{rung}"),
                id=f"{place}.{rung}-{dtype}",
            )
            for dtype in ("bfloat16", "float16")
            for place in ("gpu", "emulated")
            for rung in rungs
        ],
    )


def inputs_of(subject, **sizes):
    return subject.inputs(**{"B": 1, "H": 1} | sizes, decay="sigmoid")


@pytest.fixture(params=["alone", "crowded"])
def H(request, subject):
    """Blocks that have to share a multiprocessor are made smaller."""
    if request.param == "crowded":
        with heads_that_fill(subject.kernel) as heads:
            yield heads
    else:
        with emulator.using(card=emulator.Card(multiprocessors=64)):
            yield 1


@subjects("chunked", "split")
@pytest.mark.parametrize(("K", "V"), [(64, 64), (40, 32), (72, 104)])
def test_packed_masked_and_pooled(subject, H, K, V):
    """The lengths end in each chunk of a segment, and one spans three segments."""
    ends = np.cumsum([0, 5, 0, 131, 20, 40] if K <= 64 else [0, 5, 0, 131, 24, 1])
    inputs = inputs_of(subject, T=ends[-1], H=H, K=K, V=V, S=3)
    mask = np.random.default_rng(2).random((1, ends[-1])) < 0.8
    mask[0, 37:55] = False
    for name in subject.per_step:
        inputs[name][~mask] = np.nan
    others = {"cu_seqlens": ends, "state_map": [2, 0, 2, 1, 0], "mask": mask, "scale": -0.3}
    problem = Problem("wkv7", inputs, {"decay": "sigmoid", **others})
    got = problem.assert_accurate(subject.kernel, "cpu")
    for name in ("y", *(f"d{name}" for name in subject.per_step)):
        assert not got[name][~mask].astype(np.float32).any(), name


@subjects("chunked")
@pytest.mark.parametrize("out_dtype", ["bfloat16", "float16", "float32"])
def test_a_float32_w_views_and_any_out_dtype(subject, out_dtype):
    inputs = inputs_of(subject, B=2, T=67, H=2, K=32)
    inputs["w"] = inputs["w"].astype(np.float32) * 1.001
    inputs["k"], inputs["v"] = np.moveaxis(np.stack([inputs["k"], inputs["v"]], 2), 2, 0)
    subject.assert_accurate(inputs, decay="sigmoid", out_dtype=out_dtype)


@subjects("chunked")
def test_the_gradient_of_a_sum_is_one_number_spread_out(subject):
    inputs = inputs_of(subject, T=70, K=32)
    dy, dstate = subject.cotangents(inputs, decay="sigmoid")
    spread = np.broadcast_to(dy[0, 0, 0, 0], dy.shape)
    assert_same_bits(
        subject.results(inputs, [spread, dstate], decay="sigmoid"),
        subject.results(inputs, [spread.copy(), dstate], decay="sigmoid"),
    )


@pytest.mark.parametrize(("dtype", "K"), [("float16", 32), ("bfloat16", 72)])
@pytest.mark.parametrize("kibibytes", [99, 163])
def test_a_card_with_less_shared_memory_takes_other_kernels(dtype, K, kibibytes):
    """With 163 KiB, the forward pass is fused and the backward pass is not."""
    subject = Subject("wkv7", "emulated.chunked", dtype)
    with emulator.using(card=emulator.Card(shared_bytes=kibibytes * 1024)):
        subject.assert_accurate(inputs_of(subject, T=70, K=K), decay="sigmoid")


@pytest.fixture
def one_multiprocessor():
    """wkv7's w is scanned for steep steps only in a call that is large for its card."""
    with emulator.using(card=emulator.Card(multiprocessors=1)):
        yield


@pytest.mark.usefixtures("one_multiprocessor")
@pytest.mark.parametrize(
    "kernel",
    [
        pytest.param(name, marks=marks_of(name))
        for name in ("gpu.chunked", "gpu.split", "emulated.chunked")
    ],
)
@pytest.mark.parametrize(
    ("decay", "dtype", "w_dtype"),
    [
        ("raw", "bfloat16", "bfloat16"),
        ("log", "bfloat16", "float32"),
        ("raw", "float16", "float16"),
    ],
)
@pytest.mark.parametrize("step", [3, 258], ids=["at first glance", "by the whole scan"])
def test_heads_with_a_steep_step_are_left_to_other_kernels(kernel, decay, dtype, w_dtype, step):
    """The anchored kernels would divide by zero there. The other heads must not notice."""
    subject = Subject("wkv7", kernel, dtype)
    T, H = 260, 2 if subject.is_emulated else 400
    inputs = subject.inputs(B=2, T=T, H=H, K=32, decay=decay)
    inputs["w"] = inputs["w"].astype(w_dtype)
    mask = np.arange(T) != np.reshape([7, 9], (2, 1))
    forward = functools.partial(subject.forward, decay=decay, mask=mask)
    mild, _ = forward(inputs)

    inputs["w"][1, step, 0, 31] = inputs["w"][0, 7, 1, 0] = 9 if decay == "raw" else -200
    problem = Problem("wkv7", inputs, {"decay": decay, "mask": mask})
    y = problem.assert_accurate(kernel, "cpu")["y"]
    assert_same_bits({"0": y[0], "1": y[1, :, 1:]}, {"0": mild[0], "1": mild[1, :, 1:]})
    if kernel.endswith("chunked"):  # the split rung's forward pass may be the pipelined sweep
        far = slice(0, 240) if step > 240 else slice(240, None)  # it changes nothing there
        assert (y[1, far, 0] != mild[1, far, 0]).any(), "the same kernel took both calls"
