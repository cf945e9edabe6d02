"""What is particular to the ops and the rungs for decoding."""

import ml_dtypes
import numpy as np
import pytest
from harness import each_kernel, is_taken, kernel_names, named
from table_problems import problem_of

import wkvlab
from wkvlab import _core
from wkvlab.adapters import to_numpy
from wkvlab.core.cases import Case
from wkvlab.core.registry import ALL_OPS

RNG = np.random.default_rng(0)
ODDS = np.array([0.1, 0.5, 0.0, 0.15, 0.25])
each_sampler = each_kernel("sample", reference=True)


def where_it_runs(kernel, array):
    """A host array that is sent to a GPU kernel arrives by rows, whatever its layout."""
    if not kernel.startswith("gpu."):
        return array
    pytest.importorskip("torch")
    from wkvlab.adapters.torch.arrays import host_tensor

    by_rows = array.flags.c_contiguous
    return host_tensor(array).cuda() if by_rows else host_tensor(array.T).cuda().T


def test_the_references_are_the_equations():
    p = wkvlab.random_inputs("rwkv7_projections", B=2, T=3, K=5, V=4)
    expected = [
        p["xr"] @ p["receptance"].T,
        p["xk"] @ p["key"].T,
        p["xv"] @ p["value"].T,
        np.tanh(p["xw"] @ p["w1"]) @ p["w2"],
        p["xa"] @ p["a1"] @ p["a2"],
        p["xv"] @ p["v1"] @ p["v2"],
        1 / (1 + np.exp(-p["xg"] @ p["g1"])) @ p["g2"],
    ]
    for got, want in zip(wkvlab.rwkv7_projections(**p, kernel="reference"), expected, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-12)
    got = wkvlab.linear(p["xk"], p["key"], activation="squared_relu", kernel="reference")
    np.testing.assert_allclose(got, np.maximum(expected[1], 0) ** 2, atol=1e-12)
    with pytest.raises(ValueError, match="v1 and v2 go together"):
        wkvlab.rwkv7_projections(**p | {"v1": None})


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("rows", [1, 3, 17])
def test_bfloat16_weights_lose_nothing_beside_float32_rows(restored_cpu_settings, order, rows):
    x = np.maximum(RNG.standard_normal((rows, 1, 592), np.float32), 0)
    weight = np.array(RNG.standard_normal((496, 592)), ml_dtypes.bfloat16, order=order)
    expected = x.astype(float) @ weight.astype(float).T
    for instruction_set in _core.instruction_sets():
        _core.set_instruction_set(instruction_set)
        np.testing.assert_allclose(wkvlab.linear(x, weight), expected, atol=2e-4)


@pytest.mark.parametrize("order", ["C", "F"])
def test_threads_do_not_change_a_product(restored_cpu_settings, order):
    x = RNG.standard_normal((2, 1, 1024), np.float32)
    weight = np.array(RNG.standard_normal((512, 1024), np.float32), order=order)
    wkvlab.set_num_threads(1)
    alone = wkvlab.linear(x, weight)
    wkvlab.set_num_threads(3)
    assert np.array_equal(wkvlab.linear(x, weight), alone)


@pytest.mark.parametrize(
    "kernel", ["cpu", "emulated.stream", pytest.param("gpu.stream", marks=pytest.mark.gpu)]
)
def test_an_idle_units_weights_are_not_read(kernel):
    if kernel not in kernel_names("linear"):
        pytest.skip("this build has no emulator")
    x = np.maximum(RNG.standard_normal((1, 1, 64), np.float32), 0)
    weight = np.asfortranarray(RNG.standard_normal((16, 64), np.float32))
    expected = x @ weight.T
    weight[:, x[0, 0] == 0] = np.nan
    got = wkvlab.linear(where_it_runs(kernel, x), where_it_runs(kernel, weight), kernel=kernel)
    np.testing.assert_allclose(to_numpy(got), expected, atol=1e-5)


@each_kernel("linear", "rwkv7_projections", starting="gpu.")
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_large_products_in_either_layout(op, kernel, dtype, order):
    for case in ALL_OPS[op].cases.large:
        problem = problem_of(op, case, dtype)
        problem = problem.mapped(lambda x: np.array(x, order=order if x.ndim == 2 else "C"))
        if is_taken(kernel, problem):
            got = problem.mapped(lambda x: where_it_runs(kernel, x))(kernel=kernel)
            problem.assert_close(named(op, got, {}), problem.exact_results([], judge="cpu"))


@pytest.mark.parametrize(("B", "C", "N"), [(0, 8, 8), (1, 8, 0), (2, 0, 8)])
def test_empty_products(B, C, N):
    assert np.array_equal(wkvlab.linear(np.ones((B, 1, C)), np.ones((N, C))), np.zeros((B, 1, N)))


@each_sampler
@pytest.mark.parametrize(
    ("rules", "uniforms", "expected"),
    [
        ({}, [0, 0.59, 0.61, 1], [0, 1, 3, 4]),
        ({"top_p": 0.7}, [0.66, 0.67, 1], [1, 4, 4]),
        ({"top_p": 0}, [0.99], [1]),
        ({"top_k": 3, "top_p": 0.8}, [0.999], [4]),  # 0.75 of 0.9 is enough
        ({"top_k": 4, "temperature": 1e9}, [0.3, 0.99], [4, 0]),
        ({"temperature": 1e-320}, [0.99], [1]),
    ],
)
def test_a_token_lies_where_its_share_does(op, kernel, rules, uniforms, expected):
    logits = np.log(ODDS, out=np.full(5, -np.inf), where=ODDS > 0) + 10
    rows = np.tile(logits, (len(uniforms), 1))
    got = wkvlab.sample(rows, np.array(uniforms, float), **rules, kernel=kernel)
    assert got.tolist() == expected


@each_sampler
def test_penalties_and_rows_that_are_not_finite(op, kernel):
    logits = np.array([[3, 2, 1], [3, 2, 1], [0, np.nan, 1], [np.inf, 0, 0], 3 * [-np.inf]], "f")
    counts = np.array([[1, 0, 0], [2, 1, 0], *3 * [[0, 0, 0]]], "f")
    rules = {"temperature": 0, "presence_penalty": 0.7, "frequency_penalty": 0.4}
    got = wkvlab.sample(logits, np.zeros(5), counts, **rules, kernel=kernel)
    assert got.tolist() == [1, 0, -1, -1, -1]


@each_sampler
def test_ties_go_by_id(op, kernel):
    got = wkvlab.sample(np.zeros((1, 4096), "f"), np.array([0.7501]), top_p=0.5, kernel=kernel)
    assert got.tolist() == [1536]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"temperature": -1}, "temperature must be 0 or more"),
        ({"top_p": np.nan}, "top_p must be between 0 and 1"),
        ({"top_k": -1}, "top_k must be 0 or more"),
        ({"presence_penalty": 1}, "a penalty needs counts"),
    ],
)
def test_bad_rules(rules, message):
    with pytest.raises(ValueError, match=message):
        wkvlab.sample(np.zeros((1, 4)), np.zeros(1), **rules)


@pytest.mark.parametrize("where", ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    ("op", "rung", "sizes", "absent"),
    [
        ("norm_blend", "step", {"C": 776, "M": 6}, []),
        ("norm_blend", "step", {"C": 8, "M": 0}, ["residual"]),
        ("norm_blend", "step", {"C": 24, "M": 1}, ["weight", "bias"]),
        ("norm_blend", "step", {"T": 9, "C": 264, "M": 6}, []),
        ("norm_blend", "step", {"T": 2, "C": 8, "M": 1}, ["residual"]),
        ("rwkv7_time_mix", "fused_step", {"H": 2, "K": 24, "V": 40}, ["v_first", "v_gate", "v0"]),
        ("rwkv7_time_mix", "fused_step", {"H": 1, "K": 128, "V": 72}, []),
    ],
)
def test_a_block_ops_step_updates_its_slots_in_place(where, dtype, op, rung, sizes, absent):
    kernel = f"{where}.{rung}"
    if kernel not in kernel_names(op):
        pytest.skip("this build has no emulator")
    if "T" in sizes and dtype == "float32":
        pytest.skip("in float32 the rung takes one token")
    sizes = {"B": 2, "T": 1, "S": 3} | sizes
    case = Case("a step", sizes, {"state_map": [2, 0]}, change=lambda *_: dict.fromkeys(absent))
    problem = problem_of(op, case, dtype)
    final = problem.assert_accurate(kernel)["state"]
    pool = problem.arrays["state"].copy()
    problem.on({"state": pool}, inplace=True).forward(kernel)
    assert np.array_equal(pool, [final[1], problem.arrays["state"][1], final[0]])
