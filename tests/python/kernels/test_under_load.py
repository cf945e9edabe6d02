"""Threads, streams, forks and long runs give the serial result, and neither hang nor leak."""

import ctypes
import importlib.util
from pathlib import Path

import pytest
from children import finish, python_child

SCENARIOS = Path(__file__).parents[1] / "support" / "load_scenarios.py"

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")


def run(*scenario, **environment):
    with python_child(SCENARIOS, *scenario, **environment) as child:
        status, errors = finish(child)
    assert status == 0, errors


def require_torch_on_a_gpu():
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("this build of torch sees no GPU")


def test_many_threads_while_another_sets_the_number_of_threads():
    run("many_threads", "reference", "cpu", "emulated")


@pytest.mark.gpu
def test_many_threads_that_copy_to_the_gpu():
    run("many_threads", "gpu")


@pytest.mark.gpu
def test_threads_on_separate_streams():
    require_torch_on_a_gpu()
    run("separate_streams")


@pytest.mark.gpu
def test_a_call_on_the_second_card_leaves_the_first_alone():
    torch = pytest.importorskip("torch")
    if torch.version.cuda is None or torch.cuda.device_count() < 2:
        pytest.skip("needs two NVIDIA cards")
    run("second_card")


@pytest.mark.parametrize(
    "scenario",
    [
        "fork_with_the_pool_started",
        "fork_in_the_middle_of_calls",
        "exit_in_the_middle_of_calls",
        pytest.param("data_loader", marks=needs_torch),
    ],
)
def test_a_process_with_threads_at_work(scenario):
    run(scenario)


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
@pytest.mark.parametrize(
    "place",
    ["numpy", pytest.param("cpu", marks=needs_torch), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_decoding_leaks_nothing(place):
    if place == "cuda":
        require_torch_on_a_gpu()
    # Blocks in malloc's own caches would count as in use.
    run("decoding", place, PYTHONMALLOC="malloc", GLIBC_TUNABLES="glibc.malloc.tcache_count=0")
