"""Real checkpoints give the results that their makers published."""

import numpy as np
import pytest

import wkvlab
from wkvlab.adapters import to_numpy
from wkvlab.models import Generation, Sampler, tokenizer_for

PROMPT = list(b'"in')
# name: (version, head-norm eps, largest error allowed in a logit)
CHECKPOINTS = {
    "4v0-660K-FP32": ("4", None, 2e-5),
    "5v1-730K-FP32": ("5.1", 1e-5, 2e-5),
    "5v2-730K-FP32": ("5.2", 1e-5, 2e-5),
    "6v0-1m-FP32": ("6", None, 2e-5),
    "7v0-834K-FP32": ("7", None, 5e-6),
    "7v0-834K-FP16": ("7", None, 5e-6),
}
PI = "314159265358979323846264338327950288419716939937510582097494"
COMMA, END = 10, 11


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def on_tensor_cores(*values):
    return pytest.param(*values, marks=pytest.mark.gpu("wkv7", "gpu.chunked"))


def load(shared_data, name, **options):
    if options.get("framework") == "torch":
        pytest.importorskip("torch")
    if name == "reverser":
        return wkvlab.load(shared_data / "checkpoints/260123_reverse_L2_only_rwkv7.pth", **options)
    path = shared_data / f"checkpoints/tiny-rwkv-{name}.bin"
    return wkvlab.load(path, group_norm_eps=CHECKPOINTS[name][1], **options)


def published_logits(shared_data, name):
    return np.fromfile(shared_data / f"checkpoints/expected-logits-{name[:-5]}.bin", "<f4")


@pytest.mark.parametrize("name", CHECKPOINTS)
@pytest.mark.parametrize(
    ("framework", "device", "kernel"),
    [
        ("numpy", "cpu", "auto"),
        ("numpy", "cpu", "reference"),
        ("torch", "cpu", "auto"),
        on_gpu("torch", "cuda", "auto"),
        on_gpu("torch", "cuda", "gpu.naive"),
        on_gpu("numpy", "cpu", "gpu.naive"),
    ],
)
def test_logits_whole_and_token_by_token(
    shared_data, record_property, name, framework, device, kernel
):
    version, _, pass_mark = CHECKPOINTS[name]
    model = load(shared_data, name, framework=framework, device=device, dtype="float32")
    assert model.version == version

    whole, _ = model.forward(PROMPT, kernel=kernel)
    assert tuple(whole.shape) == (3, 256)
    state = None
    for token in PROMPT:
        stepped, state = model.forward([token], state, kernel)

    expected = published_logits(shared_data, name)
    errors = [float(np.abs(to_numpy(each[-1]) - expected).max()) for each in (whole, stepped)]
    record_property("errors", errors)
    assert all(error <= pass_mark for error in errors), errors


@pytest.mark.parametrize("name", CHECKPOINTS)
@pytest.mark.parametrize(("device", "dtype"), [("cpu", "bfloat16"), on_gpu("cuda", None)])
def test_bfloat16_stays_close(shared_data, name, device, dtype):
    model = load(shared_data, name, framework="torch", device=device, dtype=dtype)
    assert str(model.weights["head.weight"].dtype) == "torch.bfloat16"
    logits, state = model.forward(PROMPT, last_only=True)
    assert str(logits.dtype) == str(state.wkv.dtype) == "torch.float32"
    expected = published_logits(shared_data, name)
    # Twelve layers, each rounding its residual stream to 8 bits.
    assert np.linalg.norm(to_numpy(logits) - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("name", "continuation"),
    [
        ("4v0-660K-FP32", "s the the the the the th"),
        ("5v2-730K-FP32", 'put": "",\n        "outpu'),
        ("6v0-1m-FP32", "".join("\0" + c for c in "other the co")),
        ("7v0-834K-FP16", " the" * 6),
    ],
)
def test_greedy_continuation(shared_data, name, continuation):
    model = load(shared_data, name)
    tokens = Generation(model, PROMPT, Sampler(temperature=0), max_tokens=24)
    assert tokenizer_for(model).decode(tokens) == continuation


def test_digit_reverser_logits(shared_data):
    logits, _ = load(shared_data, "reverser").forward([1, 2, 3, 4, 5, COMMA])
    expected = [-12.2414, -11.7693, -13.9798, -16.6696, -17.0638, 1.1482]
    expected += [-18.4745, -16.5318, -15.9483, -14.0619, -19.6576, -13.3630]
    np.testing.assert_allclose(logits[-1], expected, atol=1e-3, rtol=0)


def reversal_score(model, lengths, **options):
    """Every prefix of π, followed by its answer, packed into one call."""
    numbers = [[int(digit) for digit in PI[:n]] for n in lengths]
    sequences = [[*digits, COMMA, *digits[::-1]] for digits in numbers]
    pool = model.new_state(len(numbers))
    logits = model.forward_packed(sequences, pool, range(len(numbers)), **options)
    return sum(
        to_numpy(each)[len(digits) :].argmax(-1).tolist() == [*digits[::-1], END]
        for each, digits in zip(logits, numbers, strict=True)
    )


@pytest.mark.parametrize(
    ("placement", "options"),
    [
        ({}, {}),
        ({}, {"wkv_dtype": "bfloat16"}),
        ({"framework": "torch", "dtype": "bfloat16"}, {}),
        on_tensor_cores({}, {"kernel": "gpu.chunked"}),
        on_tensor_cores({"device": "cuda"}, {"kernel": "gpu.chunked"}),
        on_tensor_cores({"device": "cuda", "dtype": "float32"}, {"kernel": "gpu.chunked"}),
        on_gpu({"device": "cuda"}, {}),
    ],
    ids=lambda value: "-".join(value.values()) or "default",
)
def test_digit_reverser_scores_60_of_60(shared_data, placement, options):
    model = load(shared_data, "reverser", **placement)
    assert reversal_score(model, range(1, 61), **options) == 60


@pytest.mark.parametrize("placement", [{}, {"framework": "torch", "dtype": "bfloat16"}])
def test_digit_reverser_through_the_emulated_matrix_cores(shared_data, placement):
    """Its heads are too small for the fused time mix on that kernel."""
    if placement:
        pytest.importorskip("torch")
    if not any(k.name == "emulated.chunked" and k.available for k in wkvlab.kernels("wkv7")):
        pytest.skip("this build has no emulated.chunked kernel")
    model = load(shared_data, "reverser", **placement)
    assert reversal_score(model, [1, 8, 33, 60], kernel="emulated.chunked") == 4


@pytest.mark.parametrize(
    ("device", "kernel"), [("cpu", "auto"), on_tensor_cores("cuda", "gpu.chunked")]
)
def test_digit_reverser_fed_its_own_output(shared_data, device, kernel):
    model = load(shared_data, "reverser", device=device)
    tokenizer = tokenizer_for(model)
    prompt = tokenizer.encode(PI + ",")
    answer = Generation(model, prompt, Sampler(0), max_tokens=70, stop=END, kernel=kernel)
    assert tokenizer.decode(answer) == PI[::-1]
