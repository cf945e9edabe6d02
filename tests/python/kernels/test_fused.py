"""On NVIDIA, the chunked and split rungs have kernels that take a segment of 64 steps at a time and
do the whole backward pass in one launch. wkv7 gets them for the sigmoid form of decay, which the
other suites seldom use, and wkv6 for the raw and log forms."""

import functools

import numpy as np
import pytest
from harness import Problem, Subject, assert_same_bits, marks_of

from wkvlab import emulator

DECAY = {"wkv6": "raw", "wkv7": "sigmoid"}
CHUNKED = ("gpu.chunked", "emulated.chunked")


def subjects(*rungs):
    return pytest.mark.parametrize(
        "subject",
        [
            pytest.param(
                Subject(op, f"{place}.{rung}", dtype),
                marks=marks_of(f"{place}.{rung}", op),
                id=f"{op}-{place}.{rung}-{dtype}",
            )
            for op, dtype in [("wkv6", "bfloat16"), ("wkv7", "bfloat16"), ("wkv7", "float16")]
            for place in ("gpu", "emulated")
            for rung in rungs
        ],
    )


def inputs_of(subject, **sizes):
    return subject.inputs(**{"B": 1, "H": 1} | sizes, decay=DECAY[subject.op])


@subjects("chunked", "split")
@pytest.mark.parametrize(("K", "V"), [(64, 64), (40, 32), (72, 104)])
def test_packed_masked_and_pooled(subject, K, V):
    """The lengths end in each chunk of a segment, and one spans three segments."""
    ends = np.cumsum([0, 5, 0, 131, 20, 40] if K <= 64 else [0, 5, 0, 70, 1, 1])
    inputs = inputs_of(subject, T=ends[-1], K=K, V=V, S=3)
    mask = np.random.default_rng(2).random((1, ends[-1])) < 0.8
    mask[0, 37:55] = False
    for name in subject.per_step:
        inputs[name][~mask] = np.nan
    got = subject.assert_accurate(
        inputs,
        decay=DECAY[subject.op],
        cu_seqlens=ends,
        state_map=[2, 0, 2, 1, 0],
        mask=mask,
        scale=-0.3,
    )
    for name in ("y", *(f"d{name}" for name in subject.per_step)):
        assert not got[name][~mask].astype(np.float32).any(), name


@subjects("chunked")
@pytest.mark.parametrize("out_dtype", ["bfloat16", "float16", "float32"])
def test_a_float32_w_views_and_any_out_dtype(subject, out_dtype):
    inputs = inputs_of(subject, B=2, T=67, H=2, K=32)
    inputs["w"] = inputs["w"].astype(np.float32) * 1.001
    inputs["k"], inputs["v"] = np.moveaxis(np.stack([inputs["k"], inputs["v"]], 2), 2, 0)
    subject.assert_accurate(inputs, decay=DECAY[subject.op], out_dtype=out_dtype)


@subjects("chunked")
def test_the_gradient_of_a_sum_is_one_number_spread_out(subject):
    inputs = inputs_of(subject, T=70, K=32)
    dy, dstate = subject.cotangents(inputs, decay=DECAY[subject.op])
    spread = np.broadcast_to(dy[0, 0, 0, 0], dy.shape)
    assert_same_bits(
        subject.results(inputs, [spread, dstate], decay=DECAY[subject.op]),
        subject.results(inputs, [spread.copy(), dstate], decay=DECAY[subject.op]),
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
def test_heads_with_a_steep_step_are_left_to_other_kernels(kernel, decay, dtype, w_dtype):
    """The anchored kernels would divide by zero there. The other heads must not notice."""
    subject = Subject("wkv7", kernel, dtype)
    T, H = 260, 2 if subject.is_emulated else 400
    inputs = subject.inputs(B=2, T=T, H=H, K=32, decay=decay)
    inputs["w"] = inputs["w"].astype(w_dtype)
    mask = np.arange(T) != np.reshape([7, 9], (2, 1))
    forward = functools.partial(subject.forward, decay=decay, mask=mask)
    mild, _ = forward(inputs)

    inputs["w"][1, T - 2, 0, 31] = inputs["w"][0, 7, 1, 0] = 9 if decay == "raw" else -200
    problem = Problem("wkv7", inputs, {"decay": decay, "mask": mask})
    y = problem.assert_accurate(kernel, "cpu")["y"]
    assert_same_bits({"0": y[0], "1": y[1, :, 1:]}, {"0": mild[0], "1": mild[1, :, 1:]})
    if kernel.endswith("chunked"):  # the split rung's forward pass may be the pipelined sweep
        assert (y[1, : T - 16, 0] != mild[1, : T - 16, 0]).any(), "the same kernel took both calls"


@pytest.mark.parametrize("kernel", [pytest.param(x, marks=marks_of(x, "wkv6")) for x in CHUNKED])
@pytest.mark.parametrize("decay", ["log", "factor", "sigmoid"])
@pytest.mark.parametrize("w_dtype", ["bfloat16", "float32"])
def test_a_masked_step_does_not_decay_in_any_form(kernel, decay, w_dtype):
    subject = Subject("wkv6", kernel, "bfloat16")
    inputs = subject.inputs(B=1, T=67, H=1, K=32, decay=decay)
    inputs["w"] = inputs["w"].astype(w_dtype)
    subject.assert_accurate(inputs, decay=decay, mask=np.arange(67)[None] % 3 != 1)
