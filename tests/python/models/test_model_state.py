"""Saving, loading and moving states."""

import copy
import gc
import os
import pickle
import weakref

import numpy as np
import pytest
from model_files import pth_bytes, safetensors_bytes, written
from safetensors import safe_open
from tiny_models import KINDS, TOKENS, random_weights, tuned_state

import wkvlab
from wkvlab.models import FileFormatError, Model


@pytest.fixture
def model():
    return Model(random_weights("7"))


@pytest.fixture
def saved(model, tmp_path):
    model.forward(TOKENS)[1].save(tmp_path / "state")
    return tmp_path / "state"


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_state_carries_on_with_the_same_bits(kind, tmp_path):
    weights = random_weights(kind)
    model = Model(weights)
    _, state = model.forward(TOKENS)
    state.save(tmp_path / "state")
    later = wkvlab.load(written(tmp_path / "model.pth", pth_bytes(weights)))
    resumed, _ = later.forward([1, 2], later.load_state(tmp_path / "state"))
    assert np.array_equal(resumed, model.forward([1, 2], state)[0])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_state_moves_between_numpy_and_torch(model, saved, device):
    pytest.importorskip("torch")
    other = Model(random_weights("7"), framework="torch", device=device, dtype="float32")
    with pytest.raises(TypeError, match=r"numpy float32 on cpu, expected torch.*adopt"):
        other.forward([1], model.load_state(saved))
    other.forward([1], other.load_state(saved))[1].save(saved)
    logits, _ = model.forward([2], model.load_state(saved))
    np.testing.assert_allclose(logits[0], model.forward([*TOKENS, 1, 2])[0][-1], atol=2e-5)


def test_the_safetensors_library_reads_it(model, saved):
    with safe_open(saved, "numpy") as file:
        assert file.metadata()["format_version"] == "1"
        assert np.array_equal(file.get_tensor("wkv"), model.forward(TOKENS)[1].wkv)


def test_a_state_never_replaces_its_own_checkpoint(tmp_path):
    path = written(tmp_path / "model.pth", data := pth_bytes(random_weights("7")))
    model = wkvlab.load(path)
    with pytest.raises(ValueError, match="would overwrite the input"):
        model.new_state().save(path)
    assert path.read_bytes() == data


def test_take_forks_and_put_restores(model):
    _, state = model.forward(TOKENS)
    pool = model.new_state(3)
    pool.put([2, 0], state.take([0, 0]))
    logits = model.forward_packed([[4], [5]], pool, [0, 2], last_only=True)
    for row, token in zip(logits, (4, 5), strict=True):
        np.testing.assert_allclose(row, model.forward([token], state)[0][0], atol=1e-5)
    with pytest.raises(ValueError, match="holds 3 sequences and the tokens 1"):
        model.forward([1], pool)


@pytest.mark.parametrize(
    ("kind", "seed", "message"),
    [("6", 0, r"another model: RWKV-7 .* not RWKV-6"), ("7", 1, r"another model.* other weights")],
)
def test_a_state_from_another_model(model, saved, kind, seed, message):
    other, state = Model(random_weights(kind, seed)), model.load_state(saved)
    with pytest.raises(FileFormatError, match=message):
        other.load_state(saved)
    with pytest.raises(ValueError, match=message):
        other.forward([1], state)
    with pytest.raises(ValueError, match=message):
        other.new_state().put([0], state)


def train_a_step(model):
    for weight in model.weights.values():
        weight *= 1.01


def test_a_saved_state_follows_the_training_of_its_model(model, tmp_path):
    base, (_, state) = Model(random_weights("7")), model.forward(TOKENS)
    forked = copy.deepcopy(state)
    train_a_step(model)
    model.forward([1], forked)  # a state in memory survives the step
    _, state = model.forward([1], state)
    state.save(tmp_path / "state")

    tuned = Model(model.weights)
    assert tuned.fingerprint == model.fingerprint != base.fingerprint
    for same in (tuned.load_state(tmp_path / "state"), state, pickle.loads(pickle.dumps(state))):
        assert np.array_equal(tuned.forward([2], same)[0], model.forward([2], state)[0])
    with pytest.raises(FileFormatError, match="other weights"):
        base.load_state(tmp_path / "state")
    with pytest.raises(ValueError, match="other weights"):
        base.forward([2], state)


@pytest.mark.parametrize("name", ["blocks.1.att.w0", "blocks.0.att.g2", "blocks.0.ln1.bias"])
def test_a_fine_tune_of_any_tensor_has_its_own_states(model, saved, tmp_path, name):
    tuned = copy.deepcopy(model)
    tuned.weights[name] *= 1.01
    state = tuned.forward(TOKENS)[1]
    state.save(tmp_path / "tuned")
    assert len(Model(tuned.weights).load_state(tmp_path / "tuned")) == 1
    for other, path in ((model, tmp_path / "tuned"), (tuned, saved)):
        with pytest.raises(FileFormatError, match="some of the rest are not"):
            other.load_state(path)
    for same in (state, pickle.loads(pickle.dumps(state))):
        with pytest.raises(ValueError, match="other weights"):
            model.forward([2], same)


def test_a_state_outlives_its_model_and_does_not_hold_the_weights(tmp_path):
    model = Model(random_weights("7"))
    train_a_step(model)
    state, tuned = model.forward(TOKENS)[1], Model(model.weights)
    weight = weakref.ref(model.weights["emb.weight"])
    del model
    gc.collect()
    assert weight() is None
    state.save(tmp_path / "state")
    assert np.array_equal(tuned.load_state(tmp_path / "state").wkv, state.wkv)


def test_a_copy_of_a_model_is_trained_apart(model):
    twin, before = copy.deepcopy(model), model.fingerprint
    train_a_step(twin)
    assert model.fingerprint == before != twin.fingerprint


def test_rounded_weights_answer_to_their_file_and_to_themselves(model, tmp_path):
    pytest.importorskip("torch")
    rounded = Model(random_weights("7"), framework="torch", dtype="bfloat16")
    assert rounded.fingerprint == model.fingerprint
    rounded.new_state().save(tmp_path / "state")
    for owner in (model, Model(rounded.weights)):
        assert len(owner.load_state(tmp_path / "state")) == 1


def test_other_weights_can_be_accepted(model, saved):
    other = Model(random_weights("7", seed=1))
    state = other.load_state(saved, any_weights=True)
    assert np.array_equal(state.wkv, model.load_state(saved).wkv)
    assert other.forward([1], state)[0].shape == (1, other.vocab_size)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-4], "truncated"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "fails its checksum"),
        (lambda data: data.replace(b'version":"1"', b'version":"2"'), "format version '2'"),
        (lambda data: safetensors_bytes(random_weights("7")), "not a saved state"),
        (lambda data: pth_bytes(tuned_state()), "state_tuning="),
    ],
)
def test_bad_state_files(model, saved, damage, message):
    with pytest.raises(FileFormatError, match=message):
        model.load_state(written(saved, damage(saved.read_bytes())))


@pytest.mark.parametrize("failure", [OSError("disk full"), KeyboardInterrupt()])
def test_a_failed_save_keeps_the_old_file(model, saved, monkeypatch, failure):
    def fail(descriptor):
        raise failure

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        model.new_state().save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]
