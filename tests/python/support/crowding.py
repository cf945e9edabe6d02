"""Some kernels take a call only if it gives each multiprocessor enough blocks, or few enough."""

import contextlib

import pytest

from wkvlab import emulator


@contextlib.contextmanager
def heads_that_fill(kernel):
    """Yields the H at which each sequence gives every multiprocessor one head."""
    if kernel.startswith("gpu."):
        yield pytest.importorskip("torch").cuda.get_device_properties(0).multi_processor_count
    else:
        with emulator.using(card=emulator.Card(multiprocessors=1)):
            yield 1
