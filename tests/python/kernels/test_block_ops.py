"""What is particular to the fused block ops. test_every_op.py has the rest."""

import ml_dtypes
import numpy as np
import pytest
from blend_problems import NormBlend, flattened_mixes
from harness import Problem, assert_same_bits, each_kernel, is_taken, present

import wkvlab
from wkvlab.accuracy import relative_error

BFLOAT16 = ml_dtypes.bfloat16
# Left padding that spans several segments, a hole, right padding, and a row with no active step.
STEPS = np.arange(90)
MASK = np.stack([STEPS >= 75, (STEPS < 3) | (STEPS > 80), STEPS < 9, STEPS < 0])


def blend_problem(dtype="float32", others=None, **sizes):
    inputs = wkvlab.random_inputs("norm_blend", dtype=dtype, **sizes)
    return NormBlend("norm_blend", flattened_mixes(inputs), others or {})


def problem_for(op, kernel, others, **sizes):
    """In float32, or else in bfloat16."""
    for dtype in ("float32", "bfloat16"):
        if op == "norm_blend":
            problem = blend_problem(dtype, others, **sizes)
        else:
            problem = Problem(op, wkvlab.random_inputs(op, dtype=dtype, H=1, K=32, **sizes), others)
        if is_taken(kernel, problem):
            return problem
    pytest.skip(f"{kernel} does not take this call")


def standardize(x, eps):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def test_norm_blend_is_its_equations():
    x = wkvlab.random_inputs("norm_blend", M=6)
    h = standardize(x["x"] + x["residual"], 0.01) * x["weight"] + x["bias"]
    previous, state = wkvlab.token_shift(h, state=x["state"])
    blends, total, final = wkvlab.norm_blend(**x, eps=0.01, kernel="reference")
    np.testing.assert_allclose(blends, [h + mix * (previous - h) for mix in x["mixes"]])
    np.testing.assert_allclose(total, x["x"] + x["residual"])
    np.testing.assert_allclose(final, state)


def test_the_time_mix_is_its_equations():
    x = wkvlab.random_inputs("rwkv7_time_mix", K=4, V=6)
    eta, kappa = sigmoid(x["a"] + x["a0"]), x["k"] * x["k_k"]
    kappa /= np.linalg.norm(kappa, axis=-1, keepdims=True)
    k = x["k"] * (1 + (eta - 1) * x["k_a"])
    v = x["v"] + sigmoid(x["v_gate"] + x["v0"]) * (x["v_first"] - x["v"])
    y, state = wkvlab.wkv7(
        x["r"], k, v, x["w"] + x["w0"], -kappa, kappa * eta, decay="sigmoid", state=x["state"]
    )
    bonus = (x["r"] * k * x["r_k"]).sum(-1, keepdims=True) * v
    y = (standardize(y, 0.01) * x["norm_weight"] + x["norm_bias"] + bonus) * x["g"]
    got = wkvlab.rwkv7_time_mix(**x, eps=0.01, kernel="reference")
    np.testing.assert_allclose(got[0], y)
    np.testing.assert_allclose(got[1], state)


@pytest.mark.parametrize("op", ["norm_blend", "rwkv7_time_mix", "squared_relu", "cross_entropy"])
def test_every_gradient_equals_finite_differences(op):
    inputs = wkvlab.random_inputs(op, B=3, T=4, H=1, K=3, C=5)
    assert wkvlab.gradcheck(getattr(wkvlab, op), **inputs).ok


@each_kernel("norm_blend", "rwkv7_time_mix")
def test_padding_is_skipped_whatever_it_holds(op, kernel):
    steps = slice(None) if op == "norm_blend" else slice(70, None)  # the emulator is slow
    mask = MASK[:, steps]
    problem = problem_for(op, kernel, {"mask": mask}, B=4, T=mask.shape[1])
    clean = problem.assert_accurate(kernel)
    spoiled = {name: x.copy() for name, x in problem.arrays.items() if x.shape[:2] == mask.shape}
    for x in spoiled.values():
        x[~mask] = np.nan
    assert_same_bits(problem.on(spoiled).results(kernel), clean)


@each_kernel("norm_blend", "rwkv7_time_mix", reference=True)
def test_a_pool_in_place_gets_the_states_of_a_plain_call(op, kernel):
    offsets = [0, 80, 80, 81] if op == "norm_blend" else [0, 17, 17, 18]
    others = {"cu_seqlens": offsets, "state_map": [3, 0, 1]}
    problem = problem_for(op, kernel, others, B=1, T=offsets[-1], S=4)
    *expected, states = present(problem.forward(kernel))
    pool = problem.arrays["state"].copy()
    *got, _ = present(problem.on({"state": pool}, inplace=True).forward(kernel))
    assert all(x.tobytes() == y.tobytes() for x, y in zip(got, expected, strict=True))
    np.testing.assert_array_equal(pool[[3, 0, 1]], states)
    np.testing.assert_array_equal(pool[2], problem.arrays["state"][2])


@each_kernel("norm_blend", "rwkv7_time_mix", reference=True)
def test_no_steps_pass_the_state_on(op, kernel):
    results = problem_for(op, kernel, {}, T=0).assert_accurate(kernel)
    assert results["state"].any()


@each_kernel("norm_blend")
@pytest.mark.parametrize("blends", [1, 6])
def test_a_float32_stream_beside_16_bit_branches(op, kernel, blends):
    wide = blend_problem("float32", M=blends, T=6, C=24)
    results = wide.on({"x": wide.arrays["x"].astype(BFLOAT16)}).assert_accurate(kernel)
    assert (results["y0"].dtype, results["residual"].dtype) == (BFLOAT16, np.float32)
    first = {name: x for name, x in wide.arrays.items() if name != "residual"}
    NormBlend(op, first, {"out_dtype": "bfloat16"}).assert_accurate(kernel)


@each_kernel("norm_blend")
def test_a_row_wider_than_a_block(op, kernel):
    blend_problem("bfloat16", {"mask": [[1, 0, 1]]}, B=1, T=3, C=2056).assert_accurate(kernel)


@each_kernel("norm_blend")
def test_the_norm_of_a_row_far_from_zero(op, kernel):
    problem = blend_problem(T=2, C=64)
    problem.on({"x": problem.arrays["x"] + np.float32(50)}).assert_accurate(kernel)


@each_kernel("norm_blend")
def test_a_broadcast_cotangent(op, kernel):
    problem = blend_problem("bfloat16", T=3, C=16, M=1)
    cotangents = problem.cotangents()
    cotangents[0] = np.broadcast_to(BFLOAT16(1), cotangents[0].shape)
    problem.assert_accurate(kernel, cotangents=cotangents)


@each_kernel("rwkv7_time_mix")
def test_a_key_of_zeros_erases_nothing(op, kernel):
    problem = problem_for(op, kernel, {}, B=1, T=3)
    problem.arrays["k"][:, 1] = 0
    got, expected = problem.beside_reference(kernel)
    assert all(np.isfinite(x.astype(float)).all() for x in got.values())
    problem.assert_close({name: got[name] for name in ("y", "state")}, expected)


@each_kernel("rwkv7_time_mix", starting=("emulated.fused", "gpu.fused"))
@pytest.mark.parametrize("precision", ["default", "high"])
def test_the_fused_kernel_on_a_models_head(op, kernel, precision):
    """It is large enough for operands in one piece, and has a model's float32 weights."""
    sizes = {"B": 1, "T": 70, "H": 1, "K": 64}
    narrow, wide = (wkvlab.random_inputs(op, dtype=d, **sizes) for d in ("bfloat16", "float32"))
    arrays = {name: wide[name] if x.ndim == 2 else x for name, x in narrow.items()}
    Problem(op, arrays, {"precision": precision}).assert_accurate(kernel)


@each_kernel("cross_entropy", reference=True)
def test_cross_entropy_of_extreme_and_equal_logits(op, kernel):
    logits = np.full((3, 300), -np.inf, np.float32)
    logits[0, [5, 290]] = 1e4
    logits[1] = 0
    logits[2] = np.nan
    (loss, peak), pullback = wkvlab.vjp(wkvlab.cross_entropy, logits, [290, 7, -100], kernel=kernel)
    np.testing.assert_allclose(loss, [np.log(2), np.log(300), 0], rtol=1e-6)
    assert peak.tolist() == [1e4, 0, 0]
    assert np.argwhere(pullback(None, np.ones_like(peak))["logits"]).tolist() == [[0, 5], [1, 0]]
    d_logits = pullback(np.ones_like(loss))["logits"]
    assert relative_error(d_logits[0], (np.eye(300)[5] - np.eye(300)[290]) / 2) < 1e-6


@each_kernel("segment_sum", reference=True)
def test_segment_sum_counts_each_row_once(op, kernel):
    ids = np.random.default_rng(0).permutation(np.repeat([0, 2, 3, 6], [32, 1, 1000, 70]))
    x = np.float32([np.ones(len(ids)), np.arange(len(ids))]).T
    expected = [np.bincount(ids, column, 8) for column in x.T]
    np.testing.assert_array_equal(wkvlab.segment_sum(x, ids, 8, kernel=kernel).T, expected)
    np.testing.assert_array_equal(wkvlab.segment_sum(x[:0], [], 2, kernel=kernel), [[0, 0]] * 2)


@pytest.mark.parametrize(
    ("ids", "segments", "message"),
    [
        ([0, 3], 3, r"ids\[1\] must be in \[0, 3\), got 3"),
        ([-1, 0], 3, r"ids\[0\] must be in \[0, 3\), got -1"),
        ([0], 3, "ids must have shape"),
        ([0, 0], 0, "segments must be at least 1"),
    ],
)
def test_segment_sum_refuses(ids, segments, message):
    with pytest.raises(ValueError, match=message):
        wkvlab.segment_sum(np.ones((2, 4)), ids, segments)


@each_kernel("squared_relu", reference=True)
def test_the_squared_relu_keeps_a_nan(op, kernel):
    y = wkvlab.squared_relu(np.float32([[[-np.inf, -2, 3, np.nan]]]), kernel=kernel)
    np.testing.assert_array_equal(y, [[[0, 0, 9, np.nan]]])


@pytest.mark.parametrize(
    ("op", "changes", "error", "message"),
    [
        ("norm_blend", {"mixes": [np.ones(8)] * 7}, ValueError, "at most 6 mixes, got 7"),
        ("norm_blend", {"mixes": np.ones((2, 8))}, TypeError, "mixes must be a list"),
        ("norm_blend", {"mixes": [None]}, TypeError, r"mixes\[0\] must be an array"),
        ("norm_blend", {"weight": None}, ValueError, "none without a weight"),
        ("norm_blend", {"eps": 0}, ValueError, "eps must be positive"),
        ("rwkv7_time_mix", {"eps": np.nan}, ValueError, "eps must be positive"),
        ("rwkv7_time_mix", {"v_gate": None}, ValueError, "v_first was given without v_gate"),
        ("cross_entropy", {"targets": [0, 8]}, ValueError, r"targets\[1\] must be in \[0, 8\)"),
        ("cross_entropy", {"targets": [-1, 0]}, ValueError, "or -100 to be ignored, got -1"),
        ("cross_entropy", {"targets": [0.0, 1.0]}, TypeError, "must hold integers"),
        ("cross_entropy", {"logits": np.ones((2, 0))}, ValueError, "at least one column"),
    ],
)
def test_bad_arguments(op, changes, error, message):
    with pytest.raises(error, match=message):
        getattr(wkvlab, op)(**wkvlab.random_inputs(op) | changes)
