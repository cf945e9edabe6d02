"""Dense heads of 64 and 128 have kernels of their own, which must mind each array's layout."""

import numpy as np
import pytest
from harness import Subject, marks_of

pytestmark = pytest.mark.parametrize(
    "subject",
    [
        pytest.param(
            Subject(op, f"{place}.{rung}", dtype),
            marks=marks_of(f"{place}.{rung}", op),
            id=f"{op}-{place}.{rung}",
        )
        for op in ("wkv6", "wkv7")
        for place in ("gpu", "emulated")
        for rung, dtype in [
            ("registers", "float32"),
            ("chunked", "bfloat16"),
            ("split", "bfloat16"),
        ]
    ],
)


def with_time_first(x):
    return np.ascontiguousarray(x.swapaxes(0, 1)).swapaxes(0, 1)


@pytest.mark.parametrize("odd", ["none", "all", "k", "v", "w", "dy"])
def test_one_step_away_from_dense_arrays(subject, odd):
    inputs = subject.inputs(B=2, T=67, H=2, K=64)
    dy, dstate = subject.cotangents(inputs)
    for name in subject.per_step if odd == "all" else {odd} & set(inputs):
        inputs[name] = with_time_first(inputs[name])
    subject.assert_accurate(inputs, [with_time_first(dy) if odd == "dy" else dy, dstate], scale=0.3)


@pytest.mark.parametrize(("H", "K"), [(2, 64), (1, 128)])
def test_dense_arrays_packed_and_pooled(subject, H, K):
    inputs = subject.inputs(B=1, T=150, H=H, K=K, S=3)
    subject.assert_accurate(inputs, cu_seqlens=[0, 5, 5, 134, 150], state_map=[2, 0, 2, 1])


@pytest.mark.parametrize("like_the_inputs", [False, True])
def test_a_transposed_state(subject, like_the_inputs):
    """Whole tiles of the state are moved with no test of their bounds."""
    inputs = subject.inputs(B=2, T=40, H=1, K=64)
    state = inputs["state"].astype(subject.dtype if like_the_inputs else "float32")
    inputs["state"] = state.swapaxes(2, 3)
    dy, dstate = subject.cotangents(inputs)
    subject.assert_accurate(inputs, [dy, dstate.swapaxes(2, 3)])
