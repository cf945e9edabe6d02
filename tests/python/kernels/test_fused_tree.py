"""wkv6's fused kernels, on NVIDIA. Each warp takes one anchor for a chunk in which its channels
decay mildly, and otherwise a tree of them. They are given only calls that fill the card."""

from dataclasses import replace

import numpy as np
import pytest
from crowding import heads_that_fill
from harness import Problem, assert_same_bits, marks_of, random_like
from table_problems import problem_of

from wkvlab import emulator, random_inputs
from wkvlab.ops.correlated_cases import KEYS_NEARLY_ALIKE, ONE_STEP_REPEATED

B, T = 4, 259  # fewer or shorter sequences are not fused in the forward pass


def rungs(*names):
    kernels = [f"{place}.{name}" for place in ("gpu", "emulated") for name in names]
    return pytest.mark.parametrize(
        "kernel", [pytest.param(kernel, marks=marks_of(kernel, "wkv6")) for kernel in kernels]
    )


@pytest.fixture
def H(kernel):
    with heads_that_fill(kernel) as heads:
        yield heads


def problem(H, decay="log", **sizes):
    sizes = {"B": B, "T": T, "H": H, "K": 64} | sizes
    inputs = random_inputs("wkv6", dtype="bfloat16", decay=decay, **sizes)
    return Problem("wkv6", inputs, {"decay": decay})


def test_these_calls_are_not_left_to_the_kernels_of_a_larger_card():
    with heads_that_fill("emulated.chunked") as H:
        fused = problem(H).results("emulated.chunked")
    with emulator.using(card=emulator.Card(multiprocessors=64)):
        staged = problem(H).results("emulated.chunked")
    for name in ("y", "dr"):
        assert (fused[name] != staged[name]).any(), name


STEEP_PLACES = {
    "nowhere": np.s_[:0],
    "everywhere": np.s_[:],
    "in one warp's channels": np.s_[..., 0],
    "in every third chunk": np.s_[:, 5::48],
}


@rungs("chunked")
@pytest.mark.parametrize("where", STEEP_PLACES)
def test_steep_steps(kernel, H, where):
    """One anchor would divide by zero there."""
    call = problem(H)
    w = call.arrays["w"][STEEP_PLACES[where]]
    w[:] = np.random.default_rng(3).choice([-200, -3, -1], w.shape)
    call.assert_accurate(kernel, "cpu")


@rungs("chunked")
@pytest.mark.parametrize("logs", [[-2], [-2.05], [-7.9, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]])
def test_decays_at_the_limit_of_one_anchor(kernel, H, logs):
    call = problem(H)
    call.arrays["w"][:] = np.resize(logs, T)[:, None, None]
    call.assert_accurate(kernel, "cpu")


@rungs("chunked")
@pytest.mark.parametrize("case", [ONE_STEP_REPEATED, KEYS_NEARLY_ALIKE], ids=str)
def test_correlated_steps_need_no_high_precision(kernel, H, case):
    sizes = case.sizes | {"B": B, "H": H}
    case = replace(case, sizes=sizes, keywords={}, decay="log")
    problem_of("wkv6", case, "bfloat16").assert_accurate(kernel, "cpu")


@rungs("chunked", "split")
@pytest.mark.parametrize(("K", "V"), [(64, 64), (56, 32), (40, 32), (72, 104)])
def test_packed_masked_and_pooled(kernel, H, K, V):
    """du is summed over each block's whole walk, and some blocks have no step. Heads of 40 are
    staged in the forward pass, and those of 72 in both."""
    ends = np.cumsum([0, 5, 0, 900, 131])
    call = problem(H, "raw", B=1, T=ends[-1], K=K, V=V, S=3)
    mask = np.random.default_rng(2).random((1, ends[-1])) < 0.8
    mask[0, 37:55] = False
    for name in "rkvw":
        call.arrays[name][~mask] = np.nan
    call = call.having(cu_seqlens=ends, state_map=[2, 0, 2, 1], mask=mask, scale=-0.3)
    got = call.assert_accurate(kernel, "cpu")
    for name in ("y", "dr", "dk", "dv", "dw"):
        assert not got[name][~mask].astype(np.float32).any(), name


@rungs("chunked")
@pytest.mark.parametrize("out_dtype", ["bfloat16", "float16", "float32"])
def test_a_float32_w_views_and_any_out_dtype(kernel, H, out_dtype):
    call = problem(H, "raw")
    k, v = np.moveaxis(np.stack([call.arrays["k"], call.arrays["v"]], 2), 2, 0)
    arrays = {"w": call.arrays["w"].astype(np.float32) * 1.001, "k": k, "v": v}
    call.on(arrays, out_dtype=out_dtype).assert_accurate(kernel, "cpu")


@rungs("chunked")
def test_the_gradient_of_a_sum_is_one_number_spread_out(kernel, H):
    call = problem(H, T=70)
    dy, dstate = random_like(call(kernel=kernel))
    spread = np.broadcast_to(dy[0, 0, 0, 0], dy.shape)
    assert_same_bits(
        call.results(kernel, [spread, dstate]), call.results(kernel, [spread.copy(), dstate])
    )


@rungs("chunked")
@pytest.mark.parametrize("decay", ["log", "factor", "sigmoid"])
@pytest.mark.parametrize("w_dtype", ["bfloat16", "float32"])
def test_a_masked_step_does_not_decay_in_any_form(kernel, H, decay, w_dtype):
    call = problem(H, decay, K=56)
    call = call.on(
        {"w": call.arrays["w"].astype(w_dtype)}, mask=np.arange(B * T).reshape(B, T) % 3 != 1
    )
    call.assert_accurate(kernel, "cpu")
