"""A wrong argument gets an error that names the op and the argument, and nothing is written."""

import itertools
import re

import numpy as np
import pytest
from harness import DECAYING_OPS, MATRIX_OPS, Subject, assert_same_bits, each_kernel
from relative_problems import RELATIVES, typical

import wkvlab
from wkvlab.core.planning import HOST, Described, plan
from wkvlab.core.registry import ALL_OPS, OPS
from wkvlab.core.request import arguments_of, request_of

each_op = pytest.mark.parametrize("op", OPS)
each_input = pytest.mark.parametrize(
    ("op", "field"),
    [pytest.param(op, f, id=f"{op}-{f.name}") for op in OPS for f in OPS[op].inputs],
)


def valid(op, dtype="float32", **sizes):
    """The arguments of a call that would write to its state."""
    subject = Subject(op, "auto", dtype)
    inputs = subject.inputs(**{"B": 2, "T": 6, "H": 4, "K": 5, "V": 7, "C": 9, **sizes})
    return subject.keywords(**inputs, inplace=True)


def assert_refused(op, arguments, error, pattern):
    arrays = {name: x for name, x in arguments.items() if isinstance(x, np.ndarray)}
    before = {name: x.copy() for name, x in arrays.items()}
    with pytest.raises(error, match=f"^{op}: .*{pattern}"):
        getattr(wkvlab, op)(**arguments)
    assert_same_bits(arrays, before)


@each_op
def test_the_call_that_the_others_spoil_is_valid(op):
    arguments = valid(op)
    before = arguments["state"].copy()
    getattr(wkvlab, op)(**arguments)
    assert not np.array_equal(arguments["state"], before)


@each_input
def test_wrong_rank(op, field):
    arguments = valid(op)
    x = arguments[field.name]
    for wrong in (x[0, ...], x[None], x[None, None, None, None]):
        pattern = rf"{field.name} must have .*got .*\[{', '.join(map(str, wrong.shape))}\]"
        assert_refused(op, {**arguments, field.name: wrong}, ValueError, pattern)


@each_input
def test_wrong_size_on_each_axis(op, field):
    arguments = valid(op)
    x = arguments[field.name]
    for axis, size in enumerate(x.shape):
        if field.axes[axis] == "T" and len(Subject(op, "auto", "float32").per_step) == 1:
            continue  # no other array has a length to disagree with
        for wrong_size in (1, size + 1):  # nothing is broadcast unasked
            wrong = x.take([0] * wrong_size, axis)
            # The first array with an axis sets its size, so a later one may get the blame.
            pattern = rf"must (have shape|be a multiple) .*\b{wrong_size}\b"
            assert_refused(op, {**arguments, field.name: wrong}, ValueError, pattern)


@each_input
@pytest.mark.parametrize("dtype", ["int32", "bool", "complex64", "object"])
def test_not_floating(op, field, dtype):
    arguments = valid(op)
    arguments[field.name] = arguments[field.name].astype(dtype)
    assert_refused(op, arguments, TypeError, f"{field.name} .*{dtype}")


@each_input
@pytest.mark.parametrize(
    ("dtype", "other"), [("float32", "float64"), ("float64", "float32"), ("bfloat16", "float16")]
)
def test_mixed_dtypes(op, field, dtype, other):
    arguments = {**valid(op, dtype), "inplace": False}
    arguments["state"] = arguments["state"].astype(dtype)
    arguments[field.name] = arguments[field.name].astype(other)
    assert_refused(
        op, arguments, TypeError, f"must be ({dtype} .*got {other}|{other} .*got {dtype})"
    )


@each_input
def test_not_an_array(op, field):
    arguments = valid(op)
    for wrong in (arguments[field.name].tolist(), 1.0, *([] if field.optional else [None])):
        assert_refused(op, {**arguments, field.name: wrong}, TypeError, f"{field.name} must be")


@each_input
def test_mixed_kinds_of_array(op, field):
    torch = pytest.importorskip("torch")
    arguments = valid(op)
    arguments[field.name] = torch.from_numpy(arguments[field.name])
    assert_refused(op, arguments, TypeError, "(NumPy.*torch|torch.*NumPy)")


@each_op
@pytest.mark.parametrize(
    ("keywords", "error", "pattern"),
    [
        ({"state_map": [0, 2]}, ValueError, r"state_map\[1\] .*\[0, 2\), got 2"),
        ({"state_map": [-1, 0]}, ValueError, r"state_map\[0\] .*got -1"),
        ({"state_map": np.array([0, 2**63], "uint64")}, ValueError, f"state_map.*got {2**63}"),
        ({"state_map": [0, 2**32]}, ValueError, f"state_map.*got {2**32}"),
        ({"state_map": [1, 1]}, ValueError, "state_map must not repeat"),
        ({"state_map": [0]}, ValueError, r"state_map must have shape \[S=2\], got \[1\]"),
        ({"state_map": [[0, 1]]}, ValueError, "state_map must have shape"),
        ({"state_map": [[0], [0, 1]]}, ValueError, "state_map must be a rectangular"),
        ({"state_map": [0.0, 1.0]}, TypeError, "state_map must hold integers, got float64"),
        ({"state_map": [False, True]}, TypeError, "state_map must hold integers, got bool"),
        ({"state_map": [0, 1], "state": None, "inplace": False}, ValueError, "state_map needs"),
        ({"cu_seqlens": [0, 3, 6]}, ValueError, "cu_seqlens .*B must be 1, got 2"),
        ({"mask": np.ones((2, 5), bool)}, ValueError, r"mask .*\[B=2, T=6\], got \[2, 5\]"),
        ({"mask": np.ones(6, bool)}, ValueError, "mask must have shape"),
        ({"mask": np.ones((2, 6))}, TypeError, "mask must hold .*got float64"),
        ({"out_dtype": "int32"}, TypeError, "out_dtype must be .*got int32"),
        ({"out_dtype": "half-ish"}, TypeError, "out_dtype must be a dtype"),
        ({"kernel": "fast"}, ValueError, "kernel must be one of auto, reference.*got 'fast'"),
        ({"kernel": None}, ValueError, "kernel must be"),
        ({"inplace": "yes"}, ValueError, "inplace must be"),
        ({"state": None}, ValueError, "inplace=True needs a state"),
    ],
    ids=lambda x: ",".join(x) if isinstance(x, dict) else "",
)
def test_wrong_keyword(op, keywords, error, pattern):
    assert_refused(op, {**valid(op), **keywords}, error, pattern)


@each_op
@pytest.mark.parametrize(
    ("offsets", "error", "pattern"),
    [
        ([1, 3, 6], ValueError, "from 0 to T=6, got 1 to 6"),
        ([0, 3, 5], ValueError, "from 0 to T=6, got 0 to 5"),
        ([0, 3, 7], ValueError, "from 0 to T=6, got 0 to 7"),
        ([0, 9, 6], ValueError, "never fall, got 9 and then 6"),
        ([0, -1, 6], ValueError, "never fall, got 0 and then -1"),
        ([0], ValueError, "must have shape"),
        ([], ValueError, "must have shape"),
        ([[0, 3, 6]], ValueError, "must have shape"),
        ([0.0, 3.0, 6.0], TypeError, "must hold integers"),
    ],
    ids=str,
)
def test_wrong_cu_seqlens(op, offsets, error, pattern):
    arguments = {**valid(op, B=1, S=2), "cu_seqlens": offsets}
    assert_refused(op, arguments, error, f"cu_seqlens .*{pattern}")


@pytest.mark.parametrize("op", DECAYING_OPS)
def test_decay_must_be_named(op):
    arguments = valid(op)
    for wrong in ("exp", None, 0):
        assert_refused(op, {**arguments, "decay": wrong}, ValueError, f"decay .*got {wrong!r}")
    del arguments["decay"]
    with pytest.raises((TypeError, ValueError), match="decay"):
        getattr(wkvlab, op)(**arguments)


@pytest.mark.parametrize("op", MATRIX_OPS)
def test_wrong_scale(op):
    for wrong, error in [(np.nan, ValueError), (np.inf, ValueError), (np.ones(1), TypeError)]:
        assert_refused(op, {**valid(op), "scale": wrong}, error, "scale must be")


@each_op
def test_a_pool_that_cannot_be_written(op):
    arguments = valid(op, "bfloat16")
    pool = arguments["state"]
    frozen = pool.copy()
    frozen.flags.writeable = False
    one_row = np.lib.stride_tricks.as_strided(pool, strides=(0, *pool.strides[1:]))
    for wrong, error, pattern in [
        (frozen, ValueError, "read-only"),
        (one_row, ValueError, "overlap"),
        (pool.astype("bfloat16"), TypeError, "must be float32, got bfloat16"),
    ]:
        assert_refused(op, {**arguments, "state": wrong}, error, f"inplace=True.*{pattern}")


@each_op
def test_inplace_has_no_gradient(op):
    arguments = valid(op)
    before = arguments["state"].copy()
    with pytest.raises(ValueError, match=f"{op}: inplace=True .*no gradient"):
        wkvlab.vjp(getattr(wkvlab, op), **arguments)

    torch = pytest.importorskip("torch")
    for field in OPS[op].inputs:
        arguments[field.name] = torch.from_numpy(arguments[field.name])
    arguments[OPS[op].inputs[0].name].requires_grad_()
    assert_refused(op, arguments, ValueError, "inplace=True .*no gradient")
    assert np.array_equal(arguments["state"], before)


@each_op
def test_wrong_cotangents(op):
    outputs, pullback = wkvlab.vjp(getattr(wkvlab, op), **{**valid(op), "inplace": False})
    for name, x in zip(("dy", "dstate"), outputs, strict=True):
        for wrong, error in [(x[:1], ValueError), (x.astype(int), TypeError), (1.0, TypeError)]:
            with pytest.raises(error, match=f"{op}: {name} must"):
                pullback(**{name: wrong})


@each_op
def test_a_kernel_that_cannot_run_here_says_why(op):
    absent = [kernel for kernel in wkvlab.kernels(op) if not kernel.available]
    if not absent:
        pytest.skip("every kernel can run here")
    for kernel in absent:
        arguments = {**valid(op), "kernel": kernel.name}
        assert_refused(op, arguments, RuntimeError, f"cannot run: {re.escape(kernel.reason)}")


@each_kernel(*MATRIX_OPS)
def test_a_head_over_256_is_right_or_refused(op, kernel):
    subject = Subject(op, kernel, "bfloat16")
    for sizes in ({"K": 257, "V": 2}, {"K": 2, "V": 257}):
        inputs = subject.inputs(B=1, T=3, H=1, **sizes)
        try:
            getattr(wkvlab, op)(**inputs, **subject.keywords(kernel=kernel))
        except RuntimeError as error:
            reason = str(error)
        else:
            subject.assert_accurate(inputs)
            continue
        assert re.search("cannot run: .*257", reason)


@each_op
def test_results_too_large_to_exist(op):
    """Broadcast inputs take no memory, but the result would take 2^60 bytes or more."""
    arguments = {**valid(op, B=1, T=1, H=1, K=4, V=4, C=4), "inplace": False}
    for name in Subject(op, "auto", "float32").per_step:
        x = arguments[name]
        arguments[name] = np.broadcast_to(x, (1, 2**56, *x.shape[2:]))
    with pytest.raises((MemoryError, ValueError)):
        getattr(wkvlab, op)(**arguments)


@pytest.mark.parametrize("op", [*OPS, *(op for op in RELATIVES if op != "im2col1d")])
def test_each_array_on_another_device(op):
    """Descriptions stand in for the arrays, so this needs no GPU."""
    if op in OPS:
        indices = {"cu_seqlens": [0, 2, 6], "state_map": [1, 0], "mask": [[True] * 6]}
        given = valid(op, B=1, S=2) | indices
    else:
        given = typical(op).arrays | typical(op).others
    request = request_of(*arguments_of(ALL_OPS, getattr(wkvlab, op), (), given))
    arrays = [np.asarray(x) for x in (*request.inputs, *request.indices)]
    count = len(request.inputs)
    names = [*(field.name for field in ALL_OPS[op].inputs), *ALL_OPS[op].index_names]
    for usual, odd in itertools.permutations([HOST, 0, 1], 2):
        here, there = ("cpu" if device == HOST else f"gpu:{device}" for device in (usual, odd))
        for i in range(1, count if odd == HOST else len(arrays)):  # host indices go with any data
            described = [Described(x.shape, x.dtype.name, usual) for x in arrays]
            described[i] = described[i]._replace(device=odd)
            inputs, indices = tuple(described[:count]), tuple(described[count:])
            moved = request._replace(inputs=inputs, indices=indices)
            message = f"^{op}: {names[i]} is on {there} but {names[0]} is on {here}$"
            with pytest.raises(ValueError, match=message):
                plan(moved, False)
