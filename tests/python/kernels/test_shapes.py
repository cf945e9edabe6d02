"""Lengths and sizes that do not fit a tile, a wave or a block's shared memory."""

import numpy as np
import pytest
from harness import DTYPES, MATRIX_OPS, Subject, each_kernel, each_subject

import wkvlab
from wkvlab.core.registry import OPS


@pytest.fixture
def in_each_family(subject):
    """Repeats a loop's body with the lanes and matrix layouts of each emulated family.

    To a kernel without matrix instructions, RDNA's 32 lanes are the same as NVIDIA's.
    """
    families = wkvlab.emulator.families()
    if subject.kernel not in ("emulated.chunked", "emulated.split"):
        families = [name for name in families if name in ("nvidia", "cdna")] or families
    with wkvlab.emulator.using():
        yield map(wkvlab.emulator.set_family, families) if subject.is_emulated else [None]


@each_subject(costly=True)
def test_lengths_in_one_process(subject):
    longest = [1025] if subject.is_emulated else [1025, 16385]
    for T in [0, 1, 15, 16, 17, 33, 63, 64, 65, 129, *longest]:
        inputs = subject.inputs(B=1, T=T, H=1, K=8, V=16, C=16, seed=T)
        if subject.table.takes_decay and "w" not in subject.per_step:
            inputs["w"] = inputs["w"].astype("float32")  # its gradient sums all steps
        subject.assert_accurate(inputs)


@each_subject(*MATRIX_OPS, costly=True)
@pytest.mark.parametrize(
    ("K", "V"), [(1, 1), (3, 3), (48, 48), (80, 80), (1, 80), (48, 3), (64, 128), (130, 20)]
)
def test_head_sizes(subject, K, V):
    B, T = (1, 19) if subject.is_emulated and K * V > 100 else (2, 70)
    subject.assert_accurate(subject.inputs(B=B, T=T, H=B, K=K, V=V))


@each_subject("wkv6", "wkv7", dtypes=["bfloat16"])
def test_heads_just_past_a_power_of_two(subject):
    for K, V in [(17, 129), (33, 65), (65, 33), (129, 17)]:
        subject.assert_accurate(subject.inputs(B=1, T=3, H=1, K=K, V=V))


@each_subject(*MATRIX_OPS, dtypes=DTYPES, costly=True)
@pytest.mark.parametrize(("K", "V"), [(128, 128), (256, 256), (256, 5), (5, 256), (255, 129)])
def test_states_larger_than_shared_memory(subject, K, V):
    T = 9 if subject.is_emulated else 70
    subject.assert_accurate(subject.inputs(B=1, T=T, H=1, K=K, V=V))


@each_subject(*(op for op in OPS if op not in MATRIX_OPS))
@pytest.mark.parametrize("C", [1, 7, 64, 300])
def test_channel_counts(subject, C):
    subject.assert_accurate(subject.inputs(B=3, T=21, C=C))


@each_subject(*MATRIX_OPS, costly=True)
@pytest.mark.parametrize("size", [16, 32, 64, 128])
def test_heads_of_different_magnitudes_each_by_itself(subject, size, in_each_family):
    H = 2 if subject.is_emulated else 4
    lengths = [{16: 192, 32: 128, 64: 65, 128: 17}[size]] if H == 2 else [128, 192, 256]
    if size == 128 and H == 4:
        lengths = [192]  # the reference is slow here
    for _ in in_each_family:
        for T in lengths:
            inputs = subject.inputs(B=1, T=T, H=H, K=size)
            magnitudes = np.logspace(-2, 1, H)
            inputs["v"][:] = inputs["v"] * magnitudes[:, None]
            inputs["state"][:] *= magnitudes[:, None, None]
            if subject.op == "wkv5":  # its dw is a sum over time, and outgrows float16's range
                inputs["w"] = inputs["w"].astype(np.float32)
            got, expected = subject.beside_reference(inputs)
            for h in range(H):
                subject.assert_close(one_head(got, h), one_head(expected, h))


def one_head(results, h):
    def of_head(name, x):
        if name.endswith("state"):
            return x[:, h]
        return x[..., h] if name.endswith("beta") else x[..., h, :]  # β has no channels

    return {name: of_head(name, x) for name, x in results.items()}


@each_subject()
@pytest.mark.parametrize("sizes", [{"B": 0}, {"T": 0}, {"H": 0, "C": 0}], ids=str)
def test_no_work(subject, sizes):
    subject.assert_accurate(subject.inputs(**sizes))


@each_subject("wkv5", "wkv6", reference=True)
def test_each_batch_row_reads_its_own_state(subject):
    inputs = subject.inputs(B=3, T=1, H=1, K=64)
    inputs["r"][:], inputs["k"][:], inputs["v"][:] = 1, 0, 0
    inputs["state"][:] = np.arange(1, 4).reshape(3, 1, 1, 1)
    y, _ = subject.forward(inputs)
    assert y.reshape(3, 64).tolist() == [[64 * (i + 1)] * 64 for i in range(3)]


@each_kernel()
def test_what_a_kernel_may_refuse(op, kernel):
    """The other tests skip a refused call, so this one pins down which calls those are."""
    rung = kernel.rpartition(".")[2]
    function = getattr(wkvlab, op)
    for dtype in DTYPES[2:] if rung in ("plain", "chunked", "split") else DTYPES:
        subject = Subject(op, kernel, dtype)
        size = 64 if rung in ("plain", "split") else 256
        size = 128 if op in ("delta_rule", "gla") and rung == "chunked" else size
        inputs = {**subject.inputs(B=0, K=size), **subject.keywords(kernel=kernel)}
        if rung in ("plain", "step"):
            with pytest.raises(RuntimeError, match=f"kernel '{kernel}' cannot run: .*gradient"):
                wkvlab.vjp(function, **inputs)
            y, _ = function(**inputs)
        else:
            (y, _), _ = wkvlab.vjp(function, **inputs)
        assert y.dtype == dtype
