"""Whatever a file holds, it loads or gets a FileFormatError, in bounded time and memory.

The run is seeded. WKVLAB_FUZZ_ROUNDS makes it longer.
"""

import json
import os
import random
import re
import struct
import time
import tracemalloc

import numpy as np
import pytest
from model_files import (
    fla_names,
    pth_bytes,
    pth_pickle,
    rwkv_cpp_bytes,
    safetensors_bytes,
    world_vocabulary,
    write_shards,
    written,
)
from tiny_models import KINDS, TOKENS, random_weights

import wkvlab
from wkvlab.models import FileFormatError, Model, load_tokenizer

ROUNDS = int(os.environ.get("WKVLAB_FUZZ_ROUNDS", "60"))
MEMORY_LIMIT = 8 << 20  # the files are under 100 KB
SECONDS_LIMIT = 10  # of processor time, where a sound file takes milliseconds
INTEGERS = [0, 1, -1, 5, 255, 2**31 - 1, -(2**31)]
JSON_VALUES = [None, True, -1, 2**64, 1.5, "", "F16", "\0", "\ud800", "x" * 300, [], {}, [0], [[1]]]
JSON_VALUES += [[2**62] * 3, [1] * 70, [0, 2**62], {"a": 1}]


def mutate_bytes(data, rng):
    """A few edits, most of them beside text, which is where these formats keep their structure."""
    landmarks = [match.start() for match in re.finditer(rb"[a-z.]{4,}|PK", data)]
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.choice(
            [rng.choice(landmarks) + rng.randint(-24, 40), rng.randrange(len(data) + 1)]
        )
        at = max(at, 0) if rng.random() < 0.9 else rng.randrange(32)
        other = rng.choice(landmarks)
        size, replacement = rng.choice(
            [
                (1, rng.randbytes(1)),
                (1, bytes([rng.choice(b"0123456789-'\"\\()[]{}.\n")])),
                (4, struct.pack("<i", rng.choice(INTEGERS))),
                (8, rng.randbytes(8)),
                (rng.randrange(1, 40), b""),
                (0, data[other : other + rng.randrange(40)]),
                (len(data), b""),
            ]
        )
        data[at : at + size] = replacement
    return bytes(data)


def mutate_json(value, rng):
    """Replace or drop one node, in place."""
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if isinstance(value[key], (dict, list)) and value[key] and rng.random() < 0.8:
        mutate_json(value[key], rng)
    elif rng.random() < 0.2:
        del value[key]
    else:
        value[key] = rng.choice(JSON_VALUES)


def mutate_header(data, rng):
    end = 8 + struct.unpack("<Q", data[:8])[0]
    header = json.loads(data[8:end])
    mutate_json(header, rng)
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data[end:]


def mutate_tensors(tensors, rng):
    """A sound container around a wrong tensor."""
    name = rng.choice(list(tensors))
    t = tensors[name]
    wrong = [t.T, t.ravel(), t[..., None], t[None], t.ravel()[0], t[:1], t[..., 1:], -t, t[:0]]
    return tensors | {name: rng.choice([*wrong, rng.choice(list(tensors.values()))])}


def fuzz(path, make_input, read, use=lambda loaded: None):
    rng, refused = random.Random(0), 0
    for _ in range(ROUNDS):
        written(path, make_input(rng))  # a failing input stays there
        tracemalloc.start()
        start = time.thread_time()
        try:
            loaded = read(path)
        except FileFormatError:
            loaded = None
            refused += 1
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert peak < MEMORY_LIMIT
        assert time.thread_time() - start < SECONDS_LIMIT
        if loaded is not None:
            use(loaded)
    assert refused > ROUNDS // 10, "the mutations are too gentle to test anything"


def run_model(model):
    assert model.forward([0, 0])[0].shape == (2, model.vocab_size)


WEIGHTS = {kind: random_weights(kind) for kind in KINDS}
V7 = WEIGHTS["7"]
PTH, PICKLE, SAFETENSORS = pth_bytes(V7), pth_pickle(V7), safetensors_bytes(V7)
RWKV_CPP = [rwkv_cpp_bytes(kind, WEIGHTS[kind]) for kind in KINDS]
NAMED = [*WEIGHTS.values(), fla_names("6", WEIGHTS["6"]), fla_names("7", V7, stacked_shifts=True)]
CHECKPOINTS = {
    "zip": lambda rng: mutate_bytes(PTH, rng),
    "pickle": lambda rng: pth_bytes(V7, mutate_bytes(PICKLE, rng)),
    "safetensors": lambda rng: mutate_bytes(SAFETENSORS, rng),
    "safetensors header": lambda rng: mutate_header(SAFETENSORS, rng),
    "rwkv.cpp": lambda rng: mutate_bytes(rng.choice(RWKV_CPP), rng),
    "tensors": lambda rng: safetensors_bytes(mutate_tensors(rng.choice(NAMED), rng)),
}


# Damaged weights may be huge or NaN, and NumPy says so when the model runs.
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("target", CHECKPOINTS)
def test_checkpoints(tmp_path, target):
    fuzz(tmp_path / "model", CHECKPOINTS[target], wkvlab.load, run_model)


def test_shard_index(tmp_path):
    index = write_shards(tmp_path, V7)
    text = index.read_text()

    def make_input(rng):
        mutate_json(content := json.loads(text), rng)
        return rng.choice([json.dumps(content).encode(), mutate_bytes(text.encode(), rng)])

    fuzz(index, make_input, wkvlab.load, run_model)


@pytest.mark.parametrize("mutate", [mutate_bytes, mutate_header])
def test_states(tmp_path, mutate):
    model, path = Model(V7), tmp_path / "state"
    _, state = model.forward(TOKENS)
    state.save(path)
    data = path.read_bytes()

    def is_unharmed(loaded):
        assert (model.forward([1], loaded)[0] == model.forward([1], state)[0]).all()

    fuzz(path, lambda rng: mutate(data, rng), model.load_state, is_unharmed)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("mutate", [mutate_bytes, mutate_header])
def test_tuned_states(tmp_path, mutate):
    weights, architecture = tmp_path / "model", Model(V7).architecture
    written(weights, SAFETENSORS)
    state = np.ones(architecture.wkv_state_shape, "float32")
    names = [f"blocks.{i}.att.time_state" for i in range(architecture.layers)]
    data = safetensors_bytes(dict.fromkeys(names, state))

    def load(path):
        return wkvlab.load(weights, state_tuning=path)

    run_model(load(written(tmp_path / "state", data)))
    fuzz(tmp_path / "state", lambda rng: mutate(data, rng), load, run_model)


def test_vocabularies(tmp_path):
    data = world_vocabulary().encode()

    def round_trips(tokenizer):
        assert tokenizer.decode(tokenizer.encode("\0")) == "\0"

    fuzz(tmp_path / "vocab.txt", lambda rng: mutate_bytes(data, rng), load_tokenizer, round_trips)
