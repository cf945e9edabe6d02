"""What only tensors on a GPU can show: huge arrays, streams, and indices that live there."""

import numpy as np
import pytest
from harness import MATRIX_OPS, Subject, assert_same_bits

import wkvlab
from wkvlab import _core
from wkvlab.adapters import to_numpy
from wkvlab.core.registry import OPS, KernelRefused

pytestmark = pytest.mark.gpu


def on_each_gpu_kernel(*ops):
    """In bfloat16, which they all take."""
    subjects = [
        Subject(op, kernel, "bfloat16")
        for op in OPS
        if op in ops or not ops
        for kernel in ("auto", *dict(_core.kernels(op)))
        if kernel.startswith(("auto", "gpu."))
    ]
    cases = [pytest.param(s, marks=s.marks, id=f"{s.op}-{s.kernel}") for s in subjects]
    return pytest.mark.parametrize("subject", cases)


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("this build of torch sees no GPU")
    yield module
    module.cuda.empty_cache()


@pytest.fixture
def upload(torch):
    from wkvlab.adapters.torch import from_numpy

    like = torch.empty(0, device="cuda")
    return lambda arrays: {name: from_numpy(np.asarray(x), like) for name, x in arrays.items()}


def tensor_results(subject, tensors, **keywords):
    """Outputs, and gradients where the kernel has them, with each output as its own cotangent."""
    function = getattr(wkvlab, subject.op)
    try:
        outputs, pullback = wkvlab.vjp(
            function, **tensors, **subject.keywords(kernel=subject.kernel, **keywords)
        )
    except KernelRefused:
        outputs, gradients = subject.forward(tensors, **keywords), {}
    else:
        gradients = {f"d{name}": x for name, x in pullback(*outputs).items()}
    return {"y": outputs[0], "state": outputs[1], **gradients}


def download(tensors):
    return {name: to_numpy(x) for name, x in tensors.items()}


def expected_for(subject, inputs, got, **keywords):
    exact = {name: x.astype(float) for name, x in inputs.items()}
    reference = Subject(subject.op, "reference", "float64")
    return reference.results(exact, (got["y"], got["state"]), **keywords)


def require_memory(torch, gib):
    if torch.cuda.mem_get_info()[0] < gib * 2**30:
        pytest.skip(f"needs {gib} GiB of free GPU memory")


@on_each_gpu_kernel()
def test_indices_on_the_gpu(subject, upload):
    inputs = subject.inputs(B=1, T=150, K=64, C=64, S=3)
    indices = {
        "cu_seqlens": np.array([0, 1, 1, 80, 150], "int32"),
        "state_map": np.array([2, 0, 2, 1], "uint8"),
        "mask": np.arange(150)[None] % 5 != 3,
    }
    got = download(tensor_results(subject, upload(inputs), **upload(indices)))
    subject.assert_close(got, expected_for(subject, inputs, got, **indices))
    assert_same_bits(download(tensor_results(subject, upload(inputs), **indices)), got)


@on_each_gpu_kernel()
@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "shifted"])
def test_slots_of_a_fused_buffer(subject, offset, torch, upload):
    inputs = subject.inputs(T=50, H=6, K=64, C=64)
    views = {}
    for name, x in upload(inputs).items():
        size = x.shape[-1]
        fused = x.new_full((*x.shape[:-1], 3 * size), torch.nan)
        views[name] = fused[..., size + offset : 2 * size + offset].copy_(x)
    got = download(tensor_results(subject, views))
    subject.assert_close(got, expected_for(subject, inputs, got))


@on_each_gpu_kernel()
@pytest.mark.parametrize("row", [-1, 4, 2**40])
def test_a_bad_row_gives_nan_and_writes_no_state(subject, row, upload):
    inputs = subject.inputs(B=3, T=20, S=4)
    expected = subject.keywords(state_map=[3, 0, 1], kernel="reference")
    y, state = getattr(wkvlab, subject.op)(**inputs, **expected, out_dtype="float32")

    tensors = upload({**inputs, "state_map": [3, row, 1]})
    got, pool = map(to_numpy, subject.forward(tensors, inplace=True))
    assert np.isnan(got[1].astype(float)).all()
    assert np.array_equal(pool[[0, 2]], inputs["state"][[0, 2]])
    subject.assert_close(
        {"y": got[[0, 2]], "state": pool[[3, 1]]}, {"y": y[[0, 2]], "state": state[[0, 2]]}
    )


@on_each_gpu_kernel()
@pytest.mark.parametrize("offsets", [[0, 2**40, 20], [0, -5, 20], [1, 9, 20], [0, 9, 19]], ids=str)
def test_bad_offsets_give_nan_and_write_no_state(subject, offsets, upload):
    inputs = subject.inputs(B=1, T=20, S=2)
    y, pool = subject.forward(upload({**inputs, "cu_seqlens": offsets}), inplace=True)
    assert y.isnan().all()
    assert np.array_equal(to_numpy(pool), inputs["state"])


@on_each_gpu_kernel()
def test_a_graph_captured_on_a_side_stream_follows_its_inputs(subject, torch, upload):
    def arguments(seed, cut, rows):
        inputs = subject.inputs(B=1, T=100, K=64, C=64, S=2, seed=seed)
        return upload({**inputs, "cu_seqlens": [0, cut, 100], "state_map": rows})

    captured, fresh = arguments(0, 30, [0, 1]), arguments(1, 70, [1, 1])
    eager = download(tensor_results(subject, fresh))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        replayed = tensor_results(subject, captured)
    for name, x in captured.items():
        x.copy_(fresh[name])
    graph.replay()
    assert_same_bits(download(replayed), eager)


@on_each_gpu_kernel()
def test_more_sequences_than_a_grid_has_rows(subject, upload):
    count = 70_000
    inputs = subject.inputs(B=1, T=count, H=1, K=4, C=4, S=count)
    offsets = {"cu_seqlens": np.arange(count + 1)}
    got = download(tensor_results(subject, upload(inputs), **upload(offsets)))
    subject.assert_close(got, expected_for(subject, inputs, got, **offsets))


def assert_last_row_is_as_if_alone(subject, rows, upload, gradients=True, **sizes):
    inputs = subject.inputs(B=2, **sizes)
    tensors = upload(inputs)
    batched = [*subject.per_step, "state"]
    for name in batched:
        pair = tensors[name]
        tensors[name] = pair[:1].expand(rows, *pair.shape[1:]).contiguous()
        tensors[name][-1] = pair[1]
        inputs[name] = inputs[name][1:]
    if gradients:
        found = tensor_results(subject, tensors)
    else:
        found = dict(zip(("y", "state"), subject.forward(tensors), strict=True))
    got = download({n: x[-1:] for n, x in found.items() if n[0] != "d" or n[1:] in batched})
    subject.assert_close(got, expected_for(subject, inputs, got))


@on_each_gpu_kernel(*MATRIX_OPS)
def test_states_of_over_2_to_the_31_elements(subject, torch, upload):
    require_memory(torch, 68)
    assert_last_row_is_as_if_alone(subject, 8193, upload, T=1, H=64, K=64)


@on_each_gpu_kernel("wkv4", "token_shift", "channel_mix", "wkv7")
def test_activations_of_over_2_to_the_31_elements(subject, torch, upload):
    require_memory(torch, 50)
    fits = subject.op not in MATRIX_OPS  # wkv7's gradients would fill any card
    assert_last_row_is_as_if_alone(subject, 8193, upload, fits, T=64, H=64, K=64, C=4096)


@on_each_gpu_kernel()
def test_steps_that_lie_over_2_to_the_31_elements_apart(subject, torch, upload):
    require_memory(torch, 6)
    inputs = subject.inputs(B=1, T=18, H=1, K=64, C=64)
    tensors = upload(inputs)
    rows = torch.empty(1, 18, 2**27, dtype=torch.bfloat16, device="cuda")
    for i, name in enumerate(subject.per_step):
        x = tensors[name]
        tensors[name] = rows[..., 64 * i : 64 * i + x.shape[-1]].view(x.shape).copy_(x)
    got = download(tensor_results(subject, tensors))
    subject.assert_close(got, expected_for(subject, inputs, got))


@on_each_gpu_kernel("token_shift")
def test_one_sequence_of_over_2_to_the_31_elements(subject, torch):
    require_memory(torch, 20)
    x = torch.randn(1, 524_289, 4096, dtype=torch.bfloat16, device="cuda")
    previous, state = subject.forward({"x": x})
    assert torch.equal(previous[:, 1:], x[:, :-1])
    assert torch.equal(state, x[:, -1].float())


@pytest.mark.parametrize("op", OPS)
def test_arrays_on_different_devices(op, torch, upload):
    subject = Subject(op, "auto", "float32")
    tensors = upload(subject.inputs())
    for name, x in tensors.items():
        with pytest.raises(ValueError, match=rf"{op}: .*(cpu.*gpu:0|gpu:0.*cpu)"):
            subject.forward({**tensors, name: x.cpu()})
    with pytest.raises(RuntimeError, match=r"'reference' cannot run: .*cpu.*gpu:0"):
        getattr(wkvlab, op)(**tensors, **subject.keywords(kernel="reference"))
