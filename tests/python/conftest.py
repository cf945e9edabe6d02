import gc
import importlib.util
import os
import sys
from pathlib import Path

import pytest

import wkvlab
from wkvlab import _core

ROOT = Path(__file__).resolve().parents[2]

# Read when JAX starts: host devices to shard over, and a GPU left free for other tests too.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# The folder of a framework's tests must not pass for the framework where that is not installed.
for name in ("jax", "torch"):
    if importlib.util.find_spec(name).origin is None:
        sys.modules[name] = None


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "gpu(op, kernel): needs a GPU, with that rung if one is named"
    )


def pytest_collection_finish():
    """The tests and their imports last to the end, so the collector need not go over them again."""
    gc.freeze()


def pytest_runtest_setup(item):
    for marker in item.iter_markers("gpu"):
        if reason := _core.gpu_unavailable():
            pytest.skip(reason)
        if marker.args:
            op, kernel = marker.args
            if reason := dict(_core.kernels(op))[kernel]:
                pytest.skip(f"{kernel}: {reason}")


@pytest.fixture
def restored_cpu_settings():
    instruction_set = _core.instruction_set()
    yield
    _core.set_instruction_set(instruction_set)
    wkvlab.set_num_threads(None)


@pytest.fixture(scope="session")
def shared_data():
    """Other projects' checkpoints and vectors, which are kept outside the repository."""
    folder = Path(os.environ.get("WKVLAB_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"no test data at {folder}; set WKVLAB_TEST_DATA")
    return folder
