"""`Model.generate`, stop ids and stop strings, hidden states, and bfloat16 without torch."""

import itertools
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from tiny_models import KINDS, TOKENS, VOCAB, plain_logits, random_weights, tuned_state

import wkvlab
from wkvlab.adapters import to_numpy
from wkvlab.bench.random_models import Shape
from wkvlab.bench.random_models import random_weights as large_weights
from wkvlab.models import Generation, Model, Sampler, batches, until

PROMPTS = [TOKENS, [5], TOKENS[:4], [7, 7], TOKENS[::-1]]
WEIGHTS = random_weights("7")


@pytest.fixture(params=["numpy", "torch", pytest.param("cuda", marks=pytest.mark.gpu)])
def placement(request):
    if request.param == "numpy":
        return {}
    pytest.importorskip("torch")
    device = "cuda" if request.param == "cuda" else "cpu"
    return {"dtype": "float32", "framework": "torch", "device": device}


def greedy(kind, weights, prompt, count, presence=0, frequency=0):
    tokens = []
    for _ in range(count):
        counts = np.bincount(tokens, minlength=VOCAB)
        logits = plain_logits(kind, weights, prompt + tokens)[-1]
        tokens.append(int((logits - presence * (counts > 0) - frequency * counts).argmax()))
    return tokens


def cut(tokens, stop):
    return list(itertools.takewhile(lambda token: token not in stop, tokens))


@pytest.mark.parametrize("kind", KINDS)
def test_each_row_of_a_greedy_batch_gives_what_it_gives_alone(kind, placement, monkeypatch):
    monkeypatch.setattr(batches, "prompt_piece", lambda device: 7)  # cuts through prompts
    weights = random_weights(kind) | (tuned_state() if kind == "6" else {})
    model = Model(weights, **placement)
    together = model.generate(PROMPTS, max_tokens=6, temperature=0, batch_size=4)
    assert together[0] == greedy(kind, weights, PROMPTS[0], 6)
    assert together == [model.generate([p], max_tokens=6, temperature=0)[0] for p in PROMPTS]


def test_rows_drop_out_and_the_rest_go_on_unchanged(placement):
    model = Model(WEIGHTS, **placement)
    rules = {"max_tokens": 40, "seed": 1, "top_p": 0.9, "frequency_penalty": 0.3}
    whole = model.generate(PROMPTS, **rules)
    assert {len(row) for row in whole} == {40}
    for stop in (whole[0][0], (whole[1][20], whole[2][3]), np.arange(VOCAB), []):
        expected = [cut(row, np.atleast_1d(stop)) for row in whole]
        assert model.generate(PROMPTS, stop=stop, **rules) == expected
    assert model.generate(PROMPTS, **rules | {"seed": 2}) != whole


def test_penalties_count_each_rows_new_tokens(placement):
    rules = {"temperature": 0, "presence_penalty": 0.8, "frequency_penalty": 0.5}
    got = Model(WEIGHTS, **placement).generate(PROMPTS[:2], max_tokens=12, **rules)
    assert got == [greedy("7", WEIGHTS, prompt, 12, 0.8, 0.5) for prompt in PROMPTS[:2]]
    assert got[0] != greedy("7", WEIGHTS, PROMPTS[0], 12)


def test_a_seed_gives_the_same_tokens_streamed_or_not(placement):
    model = Model(WEIGHTS, **placement)
    rules = {"seed": 3, "top_k": 5, "top_p": 0.9, "presence_penalty": 0.4}
    streamed = Generation(model, TOKENS, Sampler(**rules), max_tokens=20, vocab_size=12)
    assert [list(streamed)] == model.generate([TOKENS], max_tokens=20, vocab_size=12, **rules)


def test_a_seed_draws_as_a_sort_and_numpys_choice_do():
    logits = np.random.default_rng(0).normal(0, 2, 5000)
    order = np.argsort(-logits)
    odds = np.exp(logits[order]) / np.exp(logits).sum()
    kept = odds[: 1 + np.searchsorted(odds.cumsum(), 0.8)]
    random, sampler = np.random.default_rng(5), Sampler(top_p=0.8, seed=5)
    for _ in range(50):
        assert sampler(logits) == order[random.choice(len(kept), p=kept / kept.sum())]


def test_nothing_to_generate():
    assert Model(WEIGHTS).generate([]) == []
    assert Model(WEIGHTS).generate(PROMPTS[:2], max_tokens=0) == [[], []]


@pytest.mark.parametrize(
    ("prompts", "options", "error", "message"),
    [
        (TOKENS, {}, TypeError, "a list of lists"),
        (["text"], {}, TypeError, "prompt 0: .*got text"),
        ([[1], []], {}, ValueError, "prompt 1 is empty"),
        ([[1], [VOCAB]], {}, ValueError, f"prompt 1: token {VOCAB}"),
        ([[1]], {"max_tokens": -1}, ValueError, "max_tokens must be 0 or more"),
        ([[1]], {"top_k": 0}, ValueError, "top-k must be 1 or more"),
        ([[1]], {"presence_penalty": np.inf}, ValueError, "presence penalty must be finite"),
        ([[1]], {"stop": "\n"}, TypeError, "stop must be a token id or a collection"),
        ([[1]], {"stop": [[1, 2]]}, TypeError, "stop must be a token id or a collection"),
        ([[1]], {"stop": VOCAB}, ValueError, f"stop id {VOCAB} is out of range"),
        ([[1]], {"top_p": None}, TypeError, "top_p must be a number, got None"),
        ([[1]], {"seed": 1.5}, TypeError, "seed must be a whole number or None"),
        ([[1]], {"precision": "best"}, ValueError, "precision must be 'default' or 'high'"),
    ],
)
def test_bad_arguments(prompts, options, error, message):
    with pytest.raises(error, match=message):
        Model(WEIGHTS).generate(prompts, **options)


def test_counts_may_be_narrow_integers():
    model, rules = Model(WEIGHTS), {"max_tokens": 1, "batch_size": 100, "top_k": 9, "seed": 1}
    narrow = {name: np.int8(count) for name, count in rules.items()}
    assert model.generate([[3]] * 130, **narrow) == model.generate([[3]] * 130, **rules)


@pytest.mark.parametrize("never", [-1, np.int64(-1), np.array(-1), -1.0, np.uint16(60000)])
def test_a_generation_takes_numbers_of_any_type(never):
    for limit in (3, 3.0, np.int8(3), np.float32(3), np.array(3)):
        assert len(list(Generation(Model(WEIGHTS), [3], max_tokens=limit, stop=never))) == 3


def test_a_generation_may_be_endless():
    endless = Generation(Model(WEIGHTS), [3], max_tokens=float("inf"))
    assert len(list(itertools.islice(endless, 201))) == 201


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        *(
            ({"max_tokens": limit}, TypeError, "max_tokens must be a whole number")
            for limit in (2.5, None, "3", float("nan"))
        ),
        ({"max_tokens": -1}, ValueError, "max_tokens must be 0 or more"),
        ({"vocab_size": 0}, ValueError, "vocab_size must be 1 or more"),
        ({"vocab_size": 2.5}, TypeError, "vocab_size must be a whole number"),
        ({"sampler": 0.7}, TypeError, "sampler must be a Sampler"),
    ],
)
def test_a_generation_refuses_bad_arguments_at_once(options, error, message):
    with pytest.raises(error, match=message):
        Generation(Model(WEIGHTS), [3], **options)


def test_nan_weights_are_reported(placement):
    model = Model(WEIGHTS | {"ln_out.bias": np.full(16, np.nan)}, **placement)
    with pytest.raises(ValueError, match="not finite"):
        model.generate(PROMPTS, max_tokens=3)
    with pytest.raises(ValueError, match="not finite"):
        list(Generation(model, TOKENS))


def test_a_generation_stops_at_any_of_its_ids(shared_data):
    model = wkvlab.load(shared_data / "checkpoints/tiny-rwkv-7v0-834K-FP32.bin")
    for stop in ([0, 104], {104}, np.array([104]), np.int64(104), 104):
        assert bytes(Generation(model, b'"in', Sampler(0), stop=stop)) == b" t"
    for stop in (" ", b" ", ["h"], 1.5):
        with pytest.raises(TypeError, match="stop must be a token id"):
            Generation(model, b'"in', stop=stop)


def test_a_stopped_generation_has_the_state_before_its_stop_token(placement):
    model = Model(WEIGHTS, **placement)
    tokens = list(Generation(model, TOKENS, Sampler(seed=0), max_tokens=6))
    stopped = Generation(model, TOKENS, Sampler(seed=0), stop=tokens[-1])
    kept = list(stopped)
    assert kept == cut(tokens, tokens[-1:])
    expected = model.forward(TOKENS + kept)[1]
    np.testing.assert_allclose(to_numpy(stopped.state.wkv), to_numpy(expected.wkv), atol=1e-4)


def test_generating_keeps_no_autograd_graph():
    torch = pytest.importorskip("torch")
    model = Model(WEIGHTS, framework="torch")
    for weight in model.weights.values():
        weight.requires_grad_()
    generation = Generation(model, TOKENS, max_tokens=2)
    for _ in generation:
        assert not generation.state.wkv.requires_grad
        assert torch.is_grad_enabled()
    assert len(model.generate([TOKENS], max_tokens=2)[0]) == 2


@pytest.mark.parametrize(
    ("stops", "expected"),
    [
        (["\n\n"], "aab\nabcd"),
        (["ab\nx"], "aab\nabcd\n\nz"),
        (["ab"], "a"),
        (["abcd", "bc"], "aab\na"),
        (["cd", "bcd"], "aab\na"),
        (["z!"], "aab\nabcd\n\nz"),
        ([], "aab\nabcd\n\nz"),
    ],
)
def test_stop_strings_do_not_depend_on_the_pieces(stops, expected):
    text = "aab\nabcd\n\nz"
    for size in range(1, len(text) + 1):
        pieces = (text[at : at + size] for at in range(0, len(text), size))
        assert "".join(until(pieces, stops)) == expected


def test_text_is_held_back_no_longer_than_it_must_be():
    pieces = iter(["one <", "b> two <", "/b", "> three", "never taken"])
    assert list(until(pieces, "</b>")) == ["one ", "<b> two "]
    assert list(pieces) == ["never taken"]
    with pytest.raises(ValueError, match="must not be empty"):
        until([], "")


@pytest.mark.parametrize("kind", ["4", "7"])
def test_hidden_states_are_those_of_the_model_cut_short(kind, placement):
    weights = random_weights(kind)
    model = Model(weights, **placement)
    streams, state = model.hidden_states(TOKENS)
    assert tuple(streams.shape) == (3, len(TOKENS), 16)
    lens = to_numpy(model.unembed(streams))
    for layers in range(3):
        silenced = {
            f"blocks.{i}.{name}.weight": 0 * weights[f"blocks.{i}.{name}.weight"]
            for i in range(layers, 2)
            for name in ("att.output", "ffn.value")
        }
        expected = plain_logits(kind, weights | silenced, TOKENS)
        np.testing.assert_allclose(lens[layers], expected, atol=1e-4)
    more, _ = model.hidden_states([[1]], state)
    expected = plain_logits(kind, weights, [*TOKENS, 1])[-1]
    np.testing.assert_allclose(to_numpy(model.unembed(more[-1, 0, 0])), expected, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_bfloat16_without_torch_rounds_only_the_weights(kind):
    weights = {n: w.astype(ml_dtypes.bfloat16) for n, w in random_weights(kind).items()}
    model, tokens = Model(weights, dtype="bfloat16"), 2 * TOKENS
    prompt, state = model.forward(tokens[:-1])
    step, _ = model.forward(tokens[-1:], state)
    assert step.dtype == state.wkv.dtype == np.float32
    expected = plain_logits(kind, weights, tokens)
    np.testing.assert_allclose(np.concatenate([prompt, step]), expected, atol=1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
def test_matrices_stored_by_columns_keep_their_values(tmp_path, device, suffix):
    name, model = "blocks.1.ffn.value.weight", Model(WEIGHTS, dtype="bfloat16", device=device)
    model.save(tmp_path / f"model{suffix}")
    loaded = wkvlab.load(tmp_path / f"model{suffix}")
    assert loaded.fingerprint in model.stamp.now()
    for weight in (loaded.weights[name], model.weights[name]):
        assert np.array_equal(to_numpy(weight), WEIGHTS[name].astype(ml_dtypes.bfloat16))
    assert device == "cpu" or model.weights[name].is_contiguous()


PEAK = """
import re, sys
sys.modules["torch"] = None
import wkvlab
kilobytes = lambda name: int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
before = kilobytes("VmRSS")
wkvlab.load(sys.argv[1], dtype="bfloat16").generate([[1, 2]], max_tokens=2)
print(1024 * (kilobytes("VmHWM") - before))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
def test_loading_bfloat16_takes_two_bytes_a_parameter(tmp_path, suffix):
    def filled(*shape):
        return np.broadcast_to(np.float32(0.5), shape)

    shape = Shape(layers=12, width=512, ranks=(16, 16, 16, 16), vocabulary=256)
    weights = large_weights(shape, 0.5, filled, lambda x: x)
    wkvlab.models.saving.save(tmp_path / f"model{suffix}", weights, dtype="bfloat16")
    command = [sys.executable, "-c", PEAK, tmp_path / f"model{suffix}"]
    peak = int(subprocess.run(command, capture_output=True, check=True).stdout)
    assert peak < 2.6 * sum(w.size for w in weights.values())
