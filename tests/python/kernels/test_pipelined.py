"""On NVIDIA, wkv7 in bfloat16 has a sweep of its own for few heads. It starts at 192 steps a
sequence, which the other suites seldom reach in the emulator."""

import numpy as np
import pytest
from harness import Problem, Subject, assert_same_bits, marks_of

import wkvlab
from wkvlab import emulator


def subjects(*rungs):
    return pytest.mark.parametrize(
        "subject",
        [
            pytest.param(Subject("wkv7", name, "bfloat16"), marks=marks_of(name), id=name)
            for place in ("gpu", "emulated")
            for name in (f"{place}.{rung}" for rung in rungs)
        ],
    )


def heads_that_fill_the_card(subject):
    """Each then gets one block rather than two."""
    return 3 if subject.is_emulated else 100


@subjects("chunked", "split")
@pytest.mark.parametrize(("K", "V"), [(64, 64), (40, 40), (72, 32), (136, 40)])
def test_packed_masked_and_pooled(subject, K, V):
    """The long sequence goes round the ring three times, and the short ones do not fill it."""
    ends = np.cumsum([0, 37, 0, 541] if K <= 64 else [0, 5, 379])
    inputs = subject.inputs(B=1, T=ends[-1], H=1, K=K, V=V, S=3)
    mask = np.random.default_rng(2).random((1, ends[-1])) < 0.9
    mask[0, 60:95], mask[0, 200:300] = False, True
    for name in subject.per_step:
        inputs[name][~mask] = np.nan
    state_map = [2, 0, 2][: len(ends) - 1]
    got = subject.assert_accurate(
        inputs, cu_seqlens=ends, state_map=state_map, mask=mask, scale=-0.3
    )
    for name in ("y", *(f"d{name}" for name in subject.per_step)):
        assert not got[name][~mask].astype(np.float32).any(), name


@subjects("chunked")
@pytest.mark.parametrize("out_dtype", ["bfloat16", "float32"])
def test_a_float32_w_views_and_a_wide_y(subject, out_dtype):
    H = heads_that_fill_the_card(subject)
    inputs = subject.inputs(B=1, T=195, H=H, K=32, V=40, decay="sigmoid")
    inputs["w"] = inputs["w"].astype(np.float32) * 1.001
    inputs["k"], inputs["r"] = np.moveaxis(np.stack([inputs["k"], inputs["r"]], 2), 2, 0)
    y = subject.assert_accurate(inputs, decay="sigmoid", out_dtype=out_dtype)["y"]
    assert out_dtype == "bfloat16" or np.mean(y == y.astype("bfloat16").astype("float32")) < 0.01


@subjects("chunked", "split")
def test_rows_that_are_not_aligned_go_to_another_sweep(subject):
    inputs = subject.inputs(B=1, T=195, H=1, K=32)
    shifted = np.full((1, 195, 1, 40), np.nan, "bfloat16")[..., 1:33]
    shifted[...] = inputs["b"]
    subject.assert_accurate({**inputs, "b": shifted})


@subjects("chunked", "split")
@pytest.mark.parametrize("mean", [-6, 0, 2])
def test_raw_decay_of_any_strength(subject, mean):
    inputs = subject.inputs(B=1, T=195, H=1, K=64 if mean == 0 else 32, V=32)
    w = np.random.default_rng(3).normal(mean, 1, inputs["w"].shape)
    w[:, [0, 16, 17, 64]] = np.reshape([21, 100, np.inf, -np.inf], (4, 1, 1))
    subject.assert_accurate({**inputs, "w": w.astype("bfloat16")}, decay="raw", scale=0.3)


@subjects("chunked")
@pytest.mark.parametrize("K", [32, 72])
def test_factors_that_are_negative_and_one_of_zero_at_each_step_of_a_chunk(subject, K):
    inputs = subject.inputs(B=1, T=16 * 17, H=1, K=K, V=32, decay="factor")
    inputs["w"][:, ::3] *= -1
    inputs["w"][0, 17 * np.arange(16), 0, K - 1 - 2 * np.arange(16)] = 0
    subject.assert_accurate(inputs, decay="factor")


@subjects("split")
def test_the_maps_of_more_spans_than_the_card_has_room_for(subject):
    """One block then finds both parts of a map."""
    T = 200 if subject.is_emulated else 1000
    inputs = subject.inputs(B=1, T=T, H=heads_that_fill_the_card(subject), K=40, decay="sigmoid")
    inputs["w"] -= 5  # so that the first span still shows in the last
    subject.assert_accurate(inputs, decay="sigmoid")


@subjects("chunked")
@pytest.mark.parametrize("K", [40, 72])
def test_the_time_mix_has_w0_added_as_w_is_read(subject, K):
    inputs = wkvlab.random_inputs("rwkv7_time_mix", B=1, T=195, H=2, K=K, dtype="bfloat16")
    Problem("rwkv7_time_mix", inputs, {}).assert_accurate(subject.kernel, "cpu")


@pytest.mark.parametrize("K", [32, 72])
def test_the_same_bits_in_any_order_of_the_waves(K):
    subject = Subject("wkv7", "emulated.chunked", "bfloat16")
    inputs = subject.inputs(B=1, T=280, H=1, K=K, V=32)
    got = subject.results(inputs)
    for seed in (0, emulator.get_seed() + 1):
        with emulator.using(seed=seed):
            assert_same_bits(subject.results(inputs), got)


@pytest.mark.parametrize(
    ("B", "T", "H", "ends", "rung"),
    [
        (1, 1024, 32, None, "chunked"),
        (1, 32768, 32, None, "split"),
        (2, 32768, 32, None, "chunked"),
        (1, 4096, 12, None, "split"),
        (1, 32768, 32, [0, 30000, 32768], "split"),
    ],
)
def test_auto_splits_only_long_sequences_that_leave_most_of_the_card_idle(B, T, H, ends, rung):
    step = wkvlab.random_inputs("wkv7", B=B, T=1, H=H, K=64, dtype="bfloat16")
    inputs = {name: np.broadcast_to(step[name], (B, T, H, 64)) for name in "rkvwab"}
    with emulator.using("nvidia", card=emulator.Card(multiprocessors=132)):
        plan = Problem("wkv7", inputs, {"decay": "log", "cu_seqlens": ends}).plan("emulated.auto")
    assert plan.kernel == f"emulated.{rung}"
