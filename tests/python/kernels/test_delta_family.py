"""What is particular to delta_rule and gla: their equations, groups of heads and kinds of decay."""

import numpy as np
import pytest
from harness import Problem, Subject, assert_same_bits, each_subject

import wkvlab
from wkvlab.accuracy import relative_error

FAMILY = ("delta_rule", "gla")
each_kind_of_decay = pytest.mark.parametrize("decays", ["none", "head", "channel"])


def with_decays(inputs, decays):
    w = inputs["w"]
    return inputs | {"w": {"none": None, "head": w[..., 0], "channel": w}[decays]}


def normalizing(op):
    return {"normalize": True} if op == "delta_rule" else {}


def through_wkv7(q, k, v, w, state, beta=None):
    """wkv7's arguments: a = λ ⊙ k and b = −β k, or no rank-one term at all."""
    q, k = (x.repeat(v.shape[2] // k.shape[2], 2) for x in (q, k))
    log = np.zeros(k.shape) + (0 if w is None else w if w.ndim == 4 else w[..., None])
    if beta is None:
        return q, k, v, log, 0 * k, 0 * k
    return q, beta[..., None] * k, v, log, np.exp(log) * k, -beta[..., None] * k


@pytest.mark.parametrize("op", FAMILY)
@each_kind_of_decay
def test_the_reference_is_a_special_case_of_wkv7_and_has_its_gradient(op, decays):
    inputs = with_decays(wkvlab.random_inputs(op, T=7, K=4, V=3, G=6), decays)
    function, keywords = getattr(wkvlab, op), {"decay": "log", "scale": 0.3, "kernel": "reference"}
    given = inputs | keywords | normalizing(op)
    if normalizing(op):
        given["k"] = inputs["k"] / 500  # so short that the 1e-6 counts
        inputs |= {
            n: given[n] / np.sqrt((given[n] ** 2).sum(-1, keepdims=True) + 1e-6) for n in "qk"
        }
    expected = wkvlab.wkv7(*through_wkv7(**inputs), state=inputs["state"], **keywords)
    for got in (function(**given), wkvlab.chunked_form(function, **given, chunk_size=3)):
        assert max(map(relative_error, got, expected)) < 1e-12
    report = wkvlab.gradcheck(
        function, **given | {"k": inputs["k"] * 2 if normalizing(op) else inputs["k"]}
    )
    assert report.ok, report


def test_beta_overwrites_at_one_and_reflects_at_two():
    key = np.array([0.6, 0.8])
    k = np.broadcast_to(key, (1, 3, 1, 2))
    v = np.array([5.0, 7.0, 0.0]).reshape(1, 3, 1, 1)
    y, _ = wkvlab.delta_rule(k, k, v, np.array([1.0, 1.0, 2.0]).reshape(1, 3, 1))
    np.testing.assert_allclose(y.ravel(), [5, 7, -7])


@each_subject(*FAMILY, dtypes=["float32", "bfloat16"])
@pytest.mark.parametrize(("decays", "group"), [("head", 1), ("head", 3), ("channel", 2)])
def test_groups_of_heads_packed_and_with_nan_in_the_masked_steps(subject, decays, group):
    inputs = subject.inputs(B=1, T=70, H=2, G=2 * group, K=40, V=8, S=2, decay="raw")
    mask = np.arange(70)[None] % 6 != 1
    keywords = {"decay": "raw", "cu_seqlens": [0, 3, 70], "mask": mask} | normalizing(subject.op)
    problem = Problem(subject.op, with_decays(inputs, decays), keywords)
    cotangents = problem.cotangents()
    clean = problem.assert_accurate(subject.kernel, cotangents=cotangents)
    for name in subject.per_step:
        inputs[name][~mask] = np.nan
    assert_same_bits(problem.results(subject.kernel, cotangents), clean)


@each_subject("delta_rule", dtypes=["float32", "bfloat16"])
def test_normalizing_long_short_and_zero_rows(subject):
    inputs = subject.inputs(B=1, T=70, H=1, K=128, V=32)
    for name in "qk":
        inputs[name][:, 5::7] *= np.array(300, subject.dtype)
        inputs[name][:, 1::3] /= np.array(3000, subject.dtype)
    subject.assert_accurate(inputs, normalize=True)
    inputs["q"][:, ::2] = inputs["k"][:, ::3] = 0
    subject.assert_accurate(inputs, normalize=True)


@each_subject("delta_rule", dtypes=["bfloat16"])
def test_high_precision_on_a_repeated_token(subject):
    inputs = subject.inputs(B=1, T=256, H=1, K=32)
    for name in subject.per_step:
        inputs[name][:] = inputs[name][:, :1]
    inputs["w"] = np.full((1, 256, 1), -0.0015, "float32")
    subject.assert_accurate(inputs, normalize=True, precision="high")


@pytest.mark.skipif(not wkvlab.emulator.families(), reason="this build has no emulator")
@pytest.mark.parametrize("op", FAMILY)
@pytest.mark.parametrize("saving", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize(
    ("dtype", "precision", "T", "rung"),
    [
        ("bfloat16", "default", 64, "factored"),
        ("bfloat16", "high", 64, "chunked"),
        ("float16", "default", 64, "chunked"),
        ("bfloat16", "default", 4096, "split"),
        ("float16", "default", 4096, "split"),
        ("float32", "default", 64, "registers"),
    ],
)
def test_the_automatic_choice(op, saving, dtype, precision, T, rung):
    inputs = wkvlab.random_inputs(op, dtype=dtype, B=1, T=T, H=1, K=32)
    problem = Problem(op, inputs, {"decay": "log", "precision": precision})
    with wkvlab.emulator.using(card=wkvlab.emulator.get_card()._replace(multiprocessors=132)):
        assert problem.plan("emulated.auto", saving=saving).kernel == f"emulated.{rung}"


@pytest.mark.parametrize("op", FAMILY)
@pytest.mark.usefixtures("restored_cpu_settings")
def test_groups_give_the_same_bits_on_any_number_of_threads(op):
    subject = Subject(op, "cpu", "float32")
    inputs = with_decays(subject.inputs(B=1, T=400, H=2, G=6, K=32), "head")
    wkvlab.set_num_threads(1)
    alone = subject.results(inputs)
    wkvlab.set_num_threads(16)
    assert_same_bits(subject.results(inputs), alone)


@pytest.mark.parametrize("op", FAMILY)
@pytest.mark.parametrize(("H", "G"), [(2, 3), (4, 2), (0, 1), (1, 0)])
def test_value_heads_must_fall_into_groups(op, H, G):
    with pytest.raises(
        ValueError, match=f"{op}: the heads of v must be a multiple .*G={G} and H={H}"
    ):
        getattr(wkvlab, op)(**wkvlab.random_inputs(op, H=H, G=G), decay="log")


@pytest.mark.parametrize("wrong", [2, "yes", None])
def test_normalize_must_be_a_truth_value(wrong):
    with pytest.raises(ValueError, match="delta_rule: normalize must be"):
        wkvlab.delta_rule(**wkvlab.random_inputs("delta_rule"), decay="log", normalize=wrong)
