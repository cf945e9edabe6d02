"""Replayed calls give what plain ones do, whatever has changed in between."""

import copy
import threading
import weakref

import numpy as np
import pytest
from tiny_models import KINDS, TOKENS, random_weights

from wkvlab.adapters import to_numpy
from wkvlab.bench.random_models import Shape
from wkvlab.bench.random_models import random_weights as large_weights
from wkvlab.models import Generation, Model, Sampler, State, graphs, recorders
from wkvlab.models.products import needs_gradient

torch = pytest.importorskip("torch")


class StandIn(recorders.Recorder):
    """For torch on the CPU. As on a GPU, a replay keeps to the weights that were recorded."""

    addresses = recorders.CudaRecorder.addresses

    def __init__(self, model):
        self.storage = model._storage

    def takes(self, rows, steps, is_only_ops, arrays):
        return not needs_gradient(arrays)

    def lasting(self):
        return torch.inference_mode(False)

    def record(self, function):
        recorded = {name: weight.detach() for name, weight in self.storage.arrays.items()}

        def replay():
            current, self.storage.arrays = self.storage.arrays, recorded
            result = function()
            self.storage.arrays = current
            return result

        return replay


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def replaying(request):
    def make(weights):
        model = Model(weights, framework="torch", dtype="float32", device=request.param)
        if request.param == "cpu":
            model._graphs.recorder = StandIn(model)
        return model

    return make


def unrecorded(weights, **options):
    model = Model(weights, **options)
    model._graphs.recorder = recorders.Recorder()
    return model


def count(model):
    return len(model._graphs)


def assert_close(got, expected):
    np.testing.assert_allclose(to_numpy(got), to_numpy(expected), atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_replayed_steps_leave_earlier_results_alone(replaying, kind):
    weights = random_weights(kind)
    model, plain = replaying(weights), unrecorded(weights)
    rows = np.array([TOKENS, TOKENS[::-1], TOKENS[1:] + TOKENS[:1]])[:, :5]
    results = [(None, None)]
    for t in range(5):
        results.append(model.forward(rows[:, t : t + 1], results[-1][1]))
    assert count(model) == 1
    for t, (logits, state) in enumerate(results[1:], 1):
        expected, final = plain.forward(rows[:, :t])
        assert_close(logits, expected[:, -1:])
        for part in State.PARTS:
            assert_close(getattr(state, part), getattr(final, part))


@pytest.mark.parametrize("kind", ["4", "6", "7"])
@pytest.mark.parametrize("lengths", [(1, 1, 1), (3, 0, 1)])
def test_a_replay_writes_only_its_slots_of_the_pool_that_it_is_given(replaying, kind, lengths):
    weights = random_weights(kind)
    model, plain = replaying(weights), unrecorded(weights)
    pools = [(model.new_state(5), plain.new_state(5)) for _ in range(2)]
    random = np.random.default_rng(0)
    for turn in range(7):
        pool, twin = pools[turn % 2]
        if turn == 6:
            pool.wkv = pool.wkv.clone()
        sequences = [random.integers(20, size=n) for n in random.permutation(lengths)]
        slots = random.permutation(5)[:3]
        got = model.forward_packed(sequences, pool, slots)
        assert_close(torch.cat(got), np.concatenate(plain.forward_packed(sequences, twin, slots)))
    assert count(model) == 2
    for pool, twin in pools:
        for part in State.PARTS:
            assert_close(getattr(pool, part), getattr(twin, part))


NAME = "blocks.0.ffn.value.weight"
SQUARE = "blocks.1.att.output.weight"
CHANGES = {
    "in place": lambda m, w: w[NAME].data.mul_(2),
    "new tensor": lambda m, w: w.update({NAME: 2 * w[NAME]}),
    "new data": lambda m, w: setattr(w[NAME], "data", 2 * w[NAME]),
    "transposed": lambda m, w: w.update({SQUARE: w[SQUARE].T}),
    "new mapping": lambda m, w: setattr(m, "weights", w | {NAME: 2 * w[NAME]}),
    "epsilon": lambda m, w: setattr(m, "group_norm_eps", 1.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_graph_is_never_stale(replaying, change):
    model = replaying(random_weights("7"))
    for _ in range(2):  # before the weights have been lent, and after
        before = [model.forward([3])[0] for _ in range(3)]
        assert count(model) > 0
        weights = model.weights
    CHANGES[change](model, weights)
    expected = unrecorded(model.weights, group_norm_eps=model.group_norm_eps).forward([3])[0]
    assert not np.allclose(to_numpy(before[-1]), expected, atol=1e-3)
    for _ in range(3):
        assert_close(model.forward([3])[0], expected)


def test_gradients_flow_after_graphs_were_made(replaying):
    model = replaying(random_weights("7"))
    weight = model.weights[NAME]
    with torch.inference_mode():
        expected = [model.forward([3])[0] for _ in range(3)][-1]
    assert_close(model.forward([3])[0], expected)
    state = model.new_state()
    state.wkv.requires_grad_()
    model.forward([3], state)[0].sum().backward()
    weight.requires_grad_()
    model.forward([3])[0].sum().backward()
    assert state.wkv.grad.any()
    assert weight.grad.any()


def test_generation_replays_and_reuses_its_graphs(replaying):
    weights = random_weights("7")
    model, plain = replaying(weights), unrecorded(weights)
    for prompts in ([[1, 2], [3], [4]], [[5], [6, 7], [8]], [[9], [1], [2, 3]]):
        options = {"max_tokens": 5, "temperature": 0}
        assert model.generate(prompts, **options) == plain.generate(prompts, **options)
    assert count(model) == 2  # the prompts and the steps
    tokens = [list(Generation(m, [1], Sampler(0), max_tokens=5)) for m in (model, plain)]
    assert tokens[0] == tokens[1]


def test_only_so_many_graphs_are_kept(replaying, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_GRAPHS", 2)
    monkeypatch.setattr(graphs, "CALLS_TO_DISPLACE", 2)
    weights = random_weights("4")
    model, plain = replaying(weights), unrecorded(weights)
    for length in (1, 1, 2, 2, 3, 3, 3, 1, 2):
        assert_close(model.forward(TOKENS[:length])[0], plain.forward(TOKENS[:length])[0])
    assert count(model) == 2


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_numpy_replays_give_the_same_bits_and_follow_every_change(dtype):
    weights = random_weights("7")
    models = Model(weights, dtype=dtype), unrecorded(weights, dtype=dtype)
    pools = [model.new_state(3) for model in models]
    changes = {
        3: lambda model, pool: model.weights[NAME].fill(0.5),
        6: lambda model, pool: model.weights.update({SQUARE: model.weights[SQUARE].T}),
        9: lambda model, pool: setattr(pool, "wkv", pool.wkv.copy()),
        12: lambda model, pool: setattr(model, "norm_eps", 0.1),
    }
    for turn in range(15):
        results = []
        for model, pool in zip(models, pools, strict=True):
            changes.get(turn, lambda *_: None)(model, pool)
            slots = [turn % 3, (turn + 1) % 3]
            logits = model.forward_packed([[turn], [1]], pool, slots, last_only=True)
            results.append((logits, pool.wkv, model.forward([turn], pool.take([0]))[0]))
        assert all(map(np.array_equal, *results))
        assert count(models[0]) > 0 or turn % 3 == 0
    address = weakref.ref(pools[0].wkv)
    del pools, pool, results
    assert address() is None


def test_a_numpy_model_replays_its_head_too_and_follows_every_change():
    weights = random_weights("7")
    models = Model(weights), unrecorded(weights)
    changes = [
        lambda model: None,
        lambda model: model.weights.update({"head.weight": -model.weights["head.weight"]}),
        lambda model: model.weights["ln_out.weight"].__imul__(-1),
        lambda model: setattr(model, "output_norm_eps", 1e4),
    ]
    before = None
    for change in changes:
        results = []
        for model in models:
            change(model)
            results.append(model.generate([[1, 2], [3]], max_tokens=12, seed=0))
        assert results[0] == results[1] != before
        assert count(models[0]) > 0
        before = results[0]


def test_batches_share_a_few_sizes():
    assert [recorders.rounded_rows(n) for n in (1, 2, 3, 33, 64, 65, 200)] == [
        1,
        2,
        4,
        64,
        64,
        128,
        256,
    ]


@pytest.mark.gpu
def test_threads_streams_and_copies_do_not_mix():
    weights = random_weights("7")
    model, plain = Model(weights, device="cuda", dtype="float32"), unrecorded(weights)
    results = {}

    def work(token):
        with torch.cuda.stream(torch.cuda.Stream()):
            results[token] = to_numpy(torch.cat([model.forward([token])[0] for _ in range(20)]))

    threads = [threading.Thread(target=work, args=(token,)) for token in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for token in range(3):
        assert_close(results[token], plain.forward([[token]] * 20)[0][:, 0])
    twin = copy.deepcopy(model)
    twin.weights[NAME].zero_()
    assert not torch.allclose(twin.forward([1])[0], model.forward([1])[0])


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 2, 5, 32, 70])
def test_bfloat16_decoding_follows_a_float32_prompt(rows):
    shape = Shape(layers=3, width=512, ranks=(32, 32, 32, 64), vocabulary=1000)
    weights = large_weights(
        shape, 0.2, lambda *size: torch.randn(size, device="cuda"), torch.Tensor.bfloat16
    )
    model = Model(weights, device="cuda")
    tokens = np.random.default_rng(0).integers(1000, size=(rows, 6))
    expected, _ = Model(weights, device="cuda", dtype="float32").forward(tokens)
    pool = model.new_state(rows + 1)
    for t in range(6):
        got = model.forward_packed(tokens[:, t : t + 1], pool, range(rows), last_only=True)
        assert (got - expected[:, t]).norm() < 0.02 * expected[:, t].norm()
    assert count(model) == 1
    assert not pool.wkv[:, -1].any()
