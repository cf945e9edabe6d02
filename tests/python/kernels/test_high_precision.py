"""precision="high" holds the matrix cores to the table on inputs that are not independent, and
keeps what is not finite from earlier outputs."""

from dataclasses import replace

import numpy as np
import pytest
from harness import Problem, Subject, marks_of
from table_problems import problem_of

import wkvlab
from wkvlab.checking.samples import cast_floats
from wkvlab.ops.correlated_cases import KEYS_NEARLY_ALIKE, ONE_STEP_REPEATED, REFLECTIONS

each_rung = pytest.mark.parametrize(
    "kernel",
    [
        pytest.param(name, marks=marks_of(name))
        for name in ("gpu.chunked", "gpu.split", "emulated.chunked", "emulated.split")
    ],
)


@each_rung
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("op", "case"),
    [
        ("wkv6", ONE_STEP_REPEATED),
        ("wkv7", ONE_STEP_REPEATED),
        ("wkv7", KEYS_NEARLY_ALIKE),
        ("wkv7", REFLECTIONS),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_correlated_steps(op, case, dtype, kernel):
    if kernel.startswith("gpu."):
        case = replace(case, sizes=case.sizes | {"T": 4096, "H": 4})
    elif (dtype, kernel) == ("float16", "emulated.split"):
        case = replace(case, sizes=case.sizes | {"T": 130})
    problem = problem_of(op, case, dtype)
    # Small, so that no gradient overflows float16.
    cotangents = [(x / 64).astype(x.dtype) for x in problem.cotangents()]
    problem.assert_accurate(kernel, "cpu", cotangents)


def test_the_default_is_the_fast_one():
    """If this fails, the cases above have become easy, or the default has become slow."""
    problem = problem_of("wkv7", ONE_STEP_REPEATED, "bfloat16").having(precision="default")
    with pytest.raises(AssertionError, match="'db'"):
        problem.assert_accurate("emulated.chunked", "cpu")


@each_rung
@pytest.mark.parametrize("token", [b" ", b"a"])
def test_a_trained_model_on_a_run_of_one_token(shared_data, token, kernel):
    model = wkvlab.load(shared_data / "checkpoints/tiny-rwkv-7v0-834K-FP32.bin")
    on_gpu = kernel.startswith("gpu.")
    tokens = list(token * (1024 if on_gpu else 256))
    for layer in range(12) if on_gpu else [11]:
        call = model.wkv_inputs(tokens, layer)
        arrays = cast_floats(call.inputs, "bfloat16") | {"w": call.inputs["w"]}
        problem = Problem("wkv7", arrays, call.options | {"precision": "high"})
        problem.assert_accurate(kernel, "cpu")


@each_rung
@pytest.mark.parametrize(("op", "decay"), [("wkv6", "log"), ("wkv7", "log"), ("wkv7", "sigmoid")])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_reaches_only_later_outputs(op, decay, kernel, bad):
    subject = Subject(op, kernel, "bfloat16")
    names = subject.per_step
    inputs = subject.inputs(B=len(names), T=34, H=1, K=32, decay=decay)
    for row, name in enumerate(names):
        inputs[name][row, 29, 0, 5] = bad
    got, _ = subject.forward(inputs, decay=decay, precision="high")
    with np.errstate(all="ignore"):
        expected, _ = Subject(op, "reference", "bfloat16").forward(inputs, decay=decay)
    subject.assert_close({"y": got[:, :29]}, {"y": expected[:, :29]})
    finite = [np.isfinite(y[:, 30:].astype(np.float32)) for y in (got, expected)]
    np.testing.assert_array_equal(*finite)
