"""Every op on a card without matrix cores and with 64 KiB of shared memory, such as a T4, and
within a gaming card's 99 KiB. The emulator stands in for them."""

import contextlib
import re

import pytest
from harness import DTYPES, Problem, flat_outputs, is_taken, kernel_names
from table_problems import each_table, problem_of

import wkvlab
from wkvlab import _core, emulator
from wkvlab.cli import check, info, main
from wkvlab.core.cases import Case
from wkvlab.core.registry import ALL_OPS

pytestmark = pytest.mark.skipif(not emulator.families(), reason="this build has no emulator")

GAMING_CARD = emulator.Card(shared_bytes=99 * 1024, multiprocessors=28)

HEADS = [(K, K) for K in (8, 16, 32, 64, 128, 256)] + [(16, 256), (256, 16)]

# Sizes that pick a kernel's variants, where the cases in the op's table leave some out.
MORE_CASES = {
    "lstm": [Case("128 units", {"B": 2, "T": 2, "I": 8, "H": 128, "N": 1})],
    "norm_blend": [Case("widest", {"B": 1, "T": T, "C": 8192, "M": 6}) for T in (1, 2)],
    "im2col1d": [Case("many taps", {"B": 1, "C": 8, "T": 100}, {"kernel_size": 32})],
}


@pytest.fixture(autouse=True)
def t4():
    with emulator.using(card=emulator.T4):
        yield


def check_launches(problem, kernel):
    """Holds the launches of both passes against the card's limits, and runs none."""
    _core.set_emulated_card(*emulator.get_card(), runs_kernels=False)
    problem(kernel=kernel)
    with contextlib.suppress(wkvlab.KernelRefused):  # some have no backward pass
        arguments = problem.arguments(problem.arrays) | problem.others
        outputs, pullback = wkvlab.vjp(problem.function, **arguments, kernel=kernel)
        problem.pull(pullback, flat_outputs(outputs))


def cases_of(op):
    table = ALL_OPS[op]
    cases = [*table.cases.all, *MORE_CASES.get(op, [])]
    if table.transition != "none" or op == "rwkv7_time_mix":
        sizes = [{"B": 1, "T": T, "H": 1, "K": K, "V": V} for T in (1, 2) for K, V in HEADS]
        # Only the head's size changes what these kernels ask for.
        cases = [*table.cases.small, *(Case("a head", x) for x in sizes)]
    return cases


@each_table
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_automatic_choice_is_right(op, dtype):
    for case in ALL_OPS[op].cases.small:
        problem_of(op, case, dtype).assert_accurate("emulated.auto", judge="cpu")


@each_table
@pytest.mark.parametrize("card", [emulator.T4, GAMING_CARD], ids=["T4", "RTX 3060"])
def test_every_call_has_a_rung_and_every_rung_fits(op, card):
    emulator.set_card(card)
    for case in cases_of(op):
        for dtype in DTYPES:
            problem = problem_of(op, case, dtype)
            problem.plan("emulated.auto", saving=ALL_OPS[op].has_gradient)
            for kernel in kernel_names(op, "emulated."):
                if is_taken(kernel, problem):
                    check_launches(problem, kernel)


def chunked_wkv7():
    inputs = wkvlab.random_inputs("wkv7", B=1, T=64, H=1, K=64, dtype="bfloat16")
    return Problem("wkv7", inputs, {"decay": "log"})


def test_a_missing_rung_says_why_and_auto_takes_another():
    reason = "it needs matrix cores, and the emulated card has none"
    assert wkvlab.Kernel("emulated.chunked", False, reason) in wkvlab.kernels("wkv7")
    problem = chunked_wkv7()
    with pytest.raises(wkvlab.KernelRefused, match=reason):
        problem(kernel="emulated.chunked")
    assert problem.plan("emulated.auto").kernel == "emulated.registers"
    emulator.set_card(emulator.T4._replace(matrix_cores=True))
    assert problem.plan("emulated.auto").kernel == "emulated.chunked"


@pytest.mark.parametrize("call", [check_launches, Problem.results])
def test_a_launch_beyond_the_limit_fails(call):
    emulator.set_card(emulator.Card(shared_bytes=1000))
    with pytest.raises(RuntimeError, match=r"asks for \d+ bytes of shared memory, .* has 1000"):
        call(chunked_wkv7(), "emulated.registers")


def test_check_passes_over_a_rung_that_only_some_ops_lack(capsys, monkeypatch):
    """lstm's "tiled" needs matrix cores, and conv1d's does not."""
    monkeypatch.setattr(check, "ALL_OPS", {op: ALL_OPS[op] for op in ("lstm", "conv1d")})
    assert main(["check", "--kernel", "emulated.tiled", "--dtype", "bfloat16"]) == 0
    report = capsys.readouterr().out
    assert re.search("^lstm +emulated.tiled +not checked: .*needs matrix cores", report, re.M)
    assert re.search("^conv1d +emulated.tiled .* ok$", report, re.M)


def test_info_says_why_a_card_lacks_rungs(monkeypatch):
    listed = _core.kernels

    def as_on_a_card(op):
        emulated = [(name, why) for name, why in listed(op) if name.startswith("emulated.")]
        return [(name.replace("emulated.", "gpu."), why) for name, why in emulated]

    monkeypatch.setattr(_core, "gpu_unavailable", lambda: "")
    monkeypatch.setattr(_core, "kernels", as_on_a_card)
    assert re.search(
        r"gpu rungs +\d+ missing, such as wkv5's gpu.chunked: it needs matrix", info.report()
    )
