"""The trainable model, and its parts."""

import copy
import gc
import io
import pickle
import weakref

import numpy as np
import pytest
import tiny_models
from framework_checks import DEVICES
from torch_checks import torch
from trainable import RANKS, assert_alike, batch, gradients, plain_logits, small_model

import wkvlab
from wkvlab.accuracy import relative_error
from wkvlab.torch import RWKV7, RWKV7ChannelMix, RWKV7TimeMix, by_hand, head_loss, losses

F = torch.nn.functional


def mean_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


@pytest.mark.parametrize("way", ["by hand", "recomputing", "op by op"])
def test_the_fused_model_is_the_plain_equations(monkeypatch, way):
    if way == "op by op":
        monkeypatch.setattr(by_hand, "is_eager_training", lambda _: False)
    if way == "recomputing":
        monkeypatch.setattr(by_hand, "_LEAST_BYTES_TO_RECOMPUTE", 0)
    model, (tokens, targets) = small_model(), batch()
    targets[0, 2] = -100
    expected = tiny_models.plain_logits("7", tiny_models.random_weights("7"), tokens[1].tolist())
    assert relative_error(model(tokens)[0][1], expected) < 1e-12
    loss, plain = model.loss(tokens, targets)[0], mean_loss(plain_logits(model, tokens), targets)
    assert loss.item() == pytest.approx(plain.item(), rel=1e-12)
    found = gradients(model, loss)
    assert found.keys() == {name for name, x in model.named_parameters() if x.requires_grad}
    assert_alike(found, gradients(model, plain))


def test_a_block_keeps_one_copy_of_each_large_activation(monkeypatch):
    monkeypatch.setattr(by_hand, "_LEAST_BYTES_TO_RECOMPUTE", 0)
    block = RWKV7(4, 64, 2, low_ranks=dict.fromkeys("wavg", 1)).blocks[1]
    x, residual, v_first = (torch.randn(1, 50, 64, requires_grad=True) for _ in range(3))
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        block(x, v_first.view(1, 50, 1, 64), residual=residual, defer=True)
    rows = [t.numel() // x.numel() for t in kept.values() if 50 in t.shape]
    # Two streams, seven blends, r, k, v, v_first, the time mix's output, and the squared ReLU
    assert sum(rows) == 2 + 7 + 4 + 1 + 4


def test_padded_and_packed_batches_are_their_sequences_alone():
    model, (tokens, targets) = small_model(), batch()
    lengths = [9, 4]
    alone = [model.loss(tokens[i, None, -n:], targets[i, None, -n:]) for i, n in enumerate(lengths)]
    expected = gradients(
        model, sum(n * loss for n, (loss, _) in zip(lengths, alone, strict=True)) / 13
    )
    mask = torch.arange(9) >= 9 - torch.tensor(lengths)[:, None]
    packed = tokens[mask][None], targets[mask][None]
    for loss, state in (
        model.loss(tokens, targets, mask=mask),
        model.loss(*packed, cu_seqlens=torch.tensor([0, 9, 13])),
    ):
        assert_alike(gradients(model, loss), expected)
        for part in state.PARTS:
            wanted = torch.cat([getattr(each, part) for _, each in alone], 1)
            assert relative_error(getattr(state, part), wanted) < 1e-12


def test_gradients_cross_a_state_until_it_is_detached():
    model, (tokens, targets) = small_model(), batch()
    whole = gradients(model, mean_loss(model(tokens)[0][:, 4:], targets[:, 4:]))
    _, state = model(tokens[:, :4])
    cut = state.detach()
    assert_alike(gradients(model, model.loss(tokens[:, 4:], targets[:, 4:], state)[0]), whole)
    truncated = gradients(model, model.loss(tokens[:, 4:], targets[:, 4:], cut)[0])
    assert state.wkv.requires_grad
    assert relative_error(truncated["head.weight"], whole["head.weight"]) < 1e-12
    assert relative_error(truncated["emb.weight"], whole["emb.weight"]) > 1e-3


@pytest.mark.parametrize("autocast", [False, True])
def test_by_hand_is_op_by_op_for_a_loss_on_the_state_too(monkeypatch, autocast):
    model, (tokens, _) = small_model(torch.float32), batch()
    model.blocks[1].att.key.requires_grad_(False)
    start = model(tokens)[1].detach()
    model.starts = torch.nn.ParameterList(getattr(start, part) for part in start.PARTS)
    start.time_shift, start.wkv, start.channel_shift = model.starts

    def twice():
        with torch.autocast("cpu", torch.float16, enabled=autocast):
            state = model(tokens, start, tokens > 2)[1]
        loss = sum(getattr(state, part).sin().sum() for part in state.PARTS)
        loss.backward(retain_graph=True)
        return gradients(model, loss)

    got = twice()
    monkeypatch.setattr(by_hand, "suits", lambda *_: False)
    expected = twice()
    assert not any(got.pop(name).any() for name in got.keys() - expected.keys())
    assert_alike(got, expected, 0.01 if autocast else 1e-5)


def test_autocast_around_the_backward_pass_alone_changes_nothing_in_the_blocks():
    model, (tokens, _) = small_model(torch.float32), batch()
    expected = gradients(model, model.hidden(tokens)[0].sin().sum())
    loss = model.hidden(tokens)[0].sin().sum()
    with torch.autocast("cpu", torch.bfloat16):
        assert_alike(gradients(model, loss), expected)


def test_vectors_may_have_gaps_or_be_computed():
    model, (tokens, targets) = small_model(), batch()
    expected = gradients(model, model.loss(tokens, targets)[0])
    att = model.blocks[1].att
    for name in ("x_k", "w0", "r_k"):
        vector = getattr(att, name)
        vector.data = torch.stack([vector.data, -vector.data], -1)[..., 0]
        assert not vector.is_contiguous()
    torch.nn.utils.parametrize.register_parametrization(att, "k_k", torch.nn.Identity())
    found = gradients(model, model.loss(tokens, targets)[0])
    found["blocks.1.att.k_k"] = found.pop("blocks.1.att.parametrizations.k_k.original")
    assert_alike(found, expected)


@pytest.mark.parametrize(
    ("extra", "error", "message"),
    [(1, RuntimeError, "shape .* is invalid"), (tiny_models.H, ValueError, "w0 must have shape")],
)
def test_a_vector_of_the_wrong_size_is_refused(extra, error, message):
    model = small_model()
    w0 = model.blocks[0].att.w0
    w0.data = w0.new_zeros(1, 1, w0.numel() + extra)
    with pytest.raises(error, match=message):
        model(batch()[0])


def test_an_embedding_keeps_its_own_options():
    model, (tokens, targets) = small_model(), batch()
    word = int(tokens[0, 0])
    assert gradients(model, model.loss(tokens, targets)[0])["emb.weight"][word].any()
    model.emb.padding_idx = word
    assert not gradients(model, model.loss(tokens, targets)[0])["emb.weight"][word].any()


def test_zero_grad_reaches_every_parameter():
    model, (tokens, targets) = small_model(), batch()
    model.loss(tokens, targets)[0].backward()
    model.zero_grad(set_to_none=False)
    assert not any(x.grad.any() for x in model.parameters() if x.requires_grad)
    model.zero_grad()
    assert all(x.grad is None for x in model.parameters())


def test_a_hook_on_a_linear_layer_runs():
    model, (tokens, _), seen = small_model(), batch(), []
    for layer in (model.blocks[0].att.output, model.blocks[1].ffn.key):
        layer.register_forward_hook(lambda layer, inputs, y: seen.append(y.shape[2]))
    model(tokens)
    assert seen == [16, tiny_models.F]


def test_checkpointing_changes_no_gradient_and_runs_each_block_twice():
    model, (tokens, targets) = small_model(), batch()
    expected = gradients(model, model.loss(tokens, targets)[0])
    model.checkpointing, calls = True, []
    model.blocks[1].register_forward_pre_hook(lambda *_: calls.append(1))
    assert_alike(gradients(model, model.loss(tokens, targets)[0]), expected, 0)
    assert len(calls) == 2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_autocast_keeps_float32_weights_and_states(device, compiled):
    exact, (tokens, targets) = small_model(), batch()
    expected = gradients(exact, exact.loss(tokens, targets)[0])
    model = small_model(torch.float32).to(device)
    run = torch.compile(model.loss, backend="aot_eager", fullgraph=True) if compiled else model.loss
    with torch.autocast(device, torch.float16):
        loss, state = run(tokens.to(device), targets.to(device))
        assert model(tokens.to(device))[0].dtype == torch.float16
    assert loss.dtype == state.wkv.dtype == state.time_shift.dtype == torch.float32
    assert_alike(gradients(model, loss), expected, 0.05)


def test_it_compiles_whole_with_a_state_a_mask_and_checkpointing():
    model, (tokens, targets) = small_model(checkpointing=True), batch()
    arguments = tokens, targets, model(tokens)[1].detach(), tokens > 2
    expected_loss, expected_state = model.loss(*arguments, l2wrap=True)
    compiled = torch.compile(model.loss, backend="aot_eager", fullgraph=True)
    loss, state = compiled(*arguments, l2wrap=True)
    assert_alike(gradients(model, loss), gradients(model, expected_loss))
    assert torch.equal(state.wkv, expected_state.wkv)
    assert state.fingerprint is expected_state.fingerprint


@pytest.mark.gpu
def test_a_captured_step_gives_the_same_bits():
    model = RWKV7(256, 128, 2).cuda().bfloat16()
    for weight in model.parameters():
        weight.data += 0.02 * torch.randn_like(weight)
    tokens = torch.randint(256, (1, 300), device="cuda")
    offsets = torch.tensor([0, 100, 300], device="cuda")

    def step():
        return gradients(model, model.loss(tokens, tokens, cu_seqlens=offsets)[0])

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    tokens.random_(256)
    offsets[1] = 37
    graph.replay()
    assert_alike(captured, step(), 0)


@pytest.mark.parametrize("head", ["weight", "layer", "hooked"])
@pytest.mark.parametrize("rows", [1, 7, 1000])
def test_the_head_in_chunks_with_l2wrap(monkeypatch, head, rows):
    monkeypatch.setattr(losses, "LOGITS_AT_ONCE", 20 * rows)
    layer, (_, targets) = torch.nn.Linear(6, 20, bias=False).double(), batch()
    targets[1, 3:5] = -100
    if head == "hooked":
        layer.register_forward_hook(lambda module, inputs, logits: 2 * logits)
    x = torch.randn(2, 9, 6, dtype=torch.float64, requires_grad=True)
    loss = head_loss(x, layer.weight if head == "weight" else layer, targets, l2wrap=0.3)
    plain = mean_loss(layer(x), targets)
    assert loss.item() == pytest.approx(plain.item(), rel=1e-12)
    pull = 0.15 * layer(x).amax(-1)[targets >= 0].square().mean()
    got, expected = (torch.autograd.grad(3 * y, (x, layer.weight)) for y in (loss, plain + pull))
    assert_alike(dict(enumerate(got)), dict(enumerate(expected)))


def test_a_batch_with_no_target_has_no_loss():
    model, (tokens, _) = small_model(), batch()
    loss = model.loss(tokens, torch.full_like(tokens, -100))[0]
    assert loss == 0
    assert not any(x.any() for x in gradients(model, loss).values())


def test_the_initial_weights_are_rwkv_lms():
    weights = RWKV7(300, 128, 3).state_dict()
    # What RWKV-LM 524481d gives at channel 40 of layer 1
    figures = {"x_r": 0.14366, "x_w": 0.50237, "x_k": 0.41888, "w0": -4.57859, "a0": -0.24217}
    figures |= {"v0": 0.80402, "k_k": 0.72850, "k_a": 1.02, "r_k": -0.04, "ln_x.weight": 0.75290}
    for name, figure in figures.items():
        assert weights[f"blocks.1.att.{name}"].flatten()[40] == pytest.approx(figure, abs=2e-5), (
            name
        )
    gains = {"head.weight": 0.5 * (300 / 128) ** 0.5, "blocks.2.att.key.weight": 0.1}
    gains |= {"blocks.0.ffn.key.weight": 1, "blocks.1.att.g2": 0.1, "blocks.1.ffn.value.weight": 0}
    for name, gain in gains.items():
        np.testing.assert_allclose(torch.linalg.svdvals(weights[name]), gain, rtol=1e-4)
    assert [weights[f"blocks.0.att.{c}1"].shape[1] for c in "wavg"] == [32, 32, 32, 64]
    assert 0 < weights["emb.weight"].abs().max() <= 1e-4


def test_a_model_made_on_the_meta_device_can_be_initialized_later():
    with torch.device("meta"):
        model = RWKV7(20, 16, 1, 8)
        model.tune_state()
    model = pickle.loads(pickle.dumps(model))  # as for a process that is spawned
    model.to_empty(device="cpu")
    for weight in model.parameters():
        weight.data.fill_(torch.nan)
    model.reset_parameters()
    assert all(weight.isfinite().all() for weight in model.parameters())


def test_parameter_groups():
    model = small_model()
    names = {id(x): name for name, x in model.named_parameters()}
    plain, fast, decayed = model.parameter_groups(weight_decay=0.1, lr=1e-3)
    assert [names[id(x)] for x in fast["params"]] == ["blocks.0.att.w0", "blocks.1.att.w0"]
    assert {names[id(x)].split(".")[-2] for x in decayed["params"]} == {
        *("emb", "head", "receptance", "key", "value", "output")
    }
    assert sum(len(group["params"]) for group in (plain, fast, decayed)) == len(names)
    optimizer = torch.optim.AdamW([plain, fast, decayed])
    settings = [(group["lr"], group["weight_decay"]) for group in optimizer.param_groups]
    assert settings == [(1e-3, 0), (2e-3, 0), (1e-3, 0.1)]


@pytest.mark.parametrize(("name", "names"), [("m.pth", "official"), ("folder", "fla")])
def test_what_it_saves_loads_again(tmp_path, name, names):
    model, (tokens, _) = small_model(torch.float32), batch()
    logits, state = model(tokens)
    model.save(tmp_path / name, names)
    assert relative_error(RWKV7.from_pretrained(tmp_path / name)(tokens)[0], logits) < 1e-5
    loaded = wkvlab.load(tmp_path / name, framework="torch")
    assert relative_error(loaded.forward(tokens)[0], logits) < 1e-5
    if names == "official":  # and the loaded model knows its state
        assert relative_error(loaded.forward(tokens, state)[0], model(tokens, state)[0]) < 1e-5


def test_a_published_checkpoint(shared_data):
    model = RWKV7.from_pretrained(shared_data / "checkpoints" / "tiny-rwkv-7v0-834K-FP32.bin")
    logits = model(torch.tensor([list(b'"in')]))[0][0, -1]
    assert (logits.argmax(), logits.max().item()) == (32, pytest.approx(2.6152, abs=1e-4))
    with pytest.raises(ValueError, match="holds RWKV-6"):
        RWKV7.from_pretrained(shared_data / "checkpoints" / "tiny-rwkv-6v0-1m-FP32.bin")


def test_state_tuning_learns_a_file_for_the_loader(tmp_path):
    model, (tokens, targets) = small_model(torch.float32), batch()
    model.save(tmp_path / "base.pth")
    tuned = model.tune_state()
    optimizer = torch.optim.SGD(tuned.values(), 0.01)
    before = model.loss(tokens, targets)[0]
    assert gradients(model, before).keys() == tuned.keys()
    optimizer.step()
    assert model.loss(tokens, targets)[0] < before
    torch.save(tuned, tmp_path / "state.pth")
    for load in (wkvlab.load, RWKV7.from_pretrained):
        loaded = load(tmp_path / "base.pth", state_tuning=tmp_path / "state.pth")
        assert relative_error(loaded.forward(tokens)[0], model(tokens)[0]) < 1e-5


def test_lora_attaches_and_merges(tmp_path, monkeypatch):
    peft = pytest.importorskip("peft")
    monkeypatch.setattr(losses, "LOGITS_AT_ONCE", 100)
    tokens, targets = batch()
    layers = ["receptance", "key", "value", "output", "head"]
    config = peft.LoraConfig(r=2, target_modules=layers, init_lora_weights=False)
    model = peft.get_peft_model(small_model(torch.float32), config)
    found = gradients(model, model.loss(tokens, targets)[0])
    assert len(found) == 2 * (2 * 6 + 1)
    assert all("lora_" in name and x.any() for name, x in found.items())
    assert_alike(found, gradients(model, mean_loss(model(tokens)[0], targets)), 1e-4)
    with pytest.raises(ValueError, match="merge_and_unload"):
        model.save(tmp_path / "m.pth")
    logits = model(tokens)[0]
    model.merge_and_unload().save(tmp_path / "m.pth")
    assert relative_error(wkvlab.load(tmp_path / "m.pth").forward(tokens)[0], logits) < 1e-4


def test_the_parts_work_alone():
    model, (tokens, _) = small_model(), batch()
    first, second = model.blocks
    att = RWKV7TimeMix(16, 1, 2, 8, low_ranks=RANKS).double()
    ffn = RWKV7ChannelMix(16, ffn_width=tiny_models.F).double()
    att.load_state_dict(second.att.state_dict())
    ffn.load_state_dict(second.ffn.state_dict())
    x, _, v_first, _ = first(model.emb(tokens))
    x = x + att(second.ln1(x), v_first).x
    x = x + ffn(second.ln2(x)).x
    assert relative_error(model.ln_out(x), model.hidden(tokens)[0]) < 1e-12


def test_a_copy_is_a_model_of_its_own_and_a_state_keeps_no_model_alive():
    model, (tokens, _) = small_model(), batch()
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    state, alive = model(tokens)[1].detach(), weakref.ref(model)
    copies = copy.deepcopy(model), torch.load(file, weights_only=False)
    digests = state.fingerprint.now()
    del model
    gc.collect()
    assert alive() is None
    assert all(each(tokens)[1].fingerprint.now() == digests for each in copies)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda m, t: RWKV7(20, 100, 2), ValueError, "multiple of head_size=64"),
        (lambda m, t: RWKV7(20, 64, 0), ValueError, "layers must be at least 1"),
        (lambda m, t: RWKV7(20, 64.0, 1), TypeError, "width must be a whole number"),
        (lambda m, t: RWKV7(20, 64, 1, low_ranks={"k": 3}), ValueError, "got 'k'"),
        (lambda m, t: RWKV7(20, 64, 1, precision="low"), ValueError, "'default' or 'high'"),
        (
            lambda m, t: m.blocks[0].ffn(m.emb(t), norm=torch.nn.RMSNorm(16)),
            TypeError,
            "norm must be a LayerNorm",
        ),
        (lambda m, t: m(t[0]), ValueError, r"tokens must have shape \[B, T\]"),
        (lambda m, t: m(t.tolist()), TypeError, "tensor of int64 or int32, got list"),
        (lambda m, t: m(0 * t - 100), IndexError, r"in \[0, 20\), even at a masked step; got -100"),
        (lambda m, t: RWKV7.from_pretrained("m", dtype="bfloat16"), TypeError, "takes no dtype"),
        (lambda m, t: m(t, t), TypeError, "must be a State"),
        (lambda m, t: m(t, RWKV7(20, 16, 1, 8)(t)[1]), ValueError, "from another model"),
        (lambda m, t: m(t[:1], m(t)[1]), ValueError, "state must have shape"),
        (lambda m, t: m.loss(t, t[:, 1:]), ValueError, r"targets must have shape \[2, 9\]"),
        (lambda m, t: m.loss(t, t + 20), ValueError, r"must be in \[0, 20\)"),
        (lambda m, t: m.loss(t, t, l2wrap=-1), ValueError, "l2wrap must be"),
    ],
)
def test_misuse(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(small_model(), batch()[0])


def test_its_state_is_saved_for_its_weights_and_never_over_them(tmp_path):
    small_model(torch.float32).save(path := tmp_path / "m.pth")
    model, (tokens, _) = RWKV7.from_pretrained(path), batch()
    state = model(tokens)[1]
    state.save(tmp_path / "state")
    np.testing.assert_array_equal(
        wkvlab.load(path).load_state(tmp_path / "state").wkv, state.wkv.detach()
    )
    with pytest.raises(ValueError, match="would overwrite the input"):
        state.save(path)


def test_a_model_whose_blocks_are_compiled_is_saved_under_the_official_names(tmp_path):
    model, (tokens, _) = small_model(torch.float32), batch()
    logits = model(tokens)[0]
    model.blocks[1] = torch.compile(model.blocks[1], backend="eager")
    model.save(tmp_path / "m.pth")
    assert torch.load(tmp_path / "m.pth").keys() == small_model().state_dict().keys()
    assert relative_error(wkvlab.load(tmp_path / "m.pth").forward(tokens)[0], logits) < 1e-5
