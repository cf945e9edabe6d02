"""Runs both passes of every GPU kernel on small, awkward calls, for a sanitizer to watch.

    compute-sanitizer --tool memcheck --error-exitcode 1 python scripts/sanitize_gpu.py

The arrays are NumPy's, so each gets a device allocation of exactly its size. A framework's caching
allocator would hide an access just past the end.
"""

import argparse
import sys
import time

import numpy as np

import wkvlab
from wkvlab.accuracy import LIMITS
from wkvlab.checking.kernel_check import both_passes
from wkvlab.checking.samples import case_arguments
from wkvlab.core.cases import Case
from wkvlab.core.registry import ALL_OPS, KernelRefused

_MATRIX_STATES = [
    Case("two checkpoints", {"B": 1, "T": 67, "H": 1, "K": 64}),
    Case(
        "strong decay in an unusual call",
        {"B": 1, "T": 67, "H": 1, "K": 48},
        {"mask": [np.arange(67) % 7 != 3]},
        log_decays=np.array([-20, -1]),
    ),
    Case("head 128", {"B": 1, "T": 65, "H": 1, "K": 128}),
    Case("head 256", {"B": 1, "T": 2, "H": 1, "K": 256}),
    Case("odd sizes", {"B": 2, "T": 3, "H": 1, "K": 7, "V": 5}),
]
_CONVOLUTIONS = [Case("two blocks", {"B": 1, "C": 16, "O": 136, "T": 9, "W": 2})]
FURTHER_CASES = {
    "wkv4": [Case("several spans", {"B": 1, "T": 300, "H": 1, "K": 37})],
    "wkv6": _MATRIX_STATES,
    "wkv7": [
        *_MATRIX_STATES,
        *(Case("mild", {"B": 1, "T": 67, "H": 1, "K": K}, decay="sigmoid") for K in (64, 128)),
    ],
    "delta_rule": _MATRIX_STATES,
    "gla": _MATRIX_STATES,
    "conv1d": _CONVOLUTIONS,
    "conv_transpose1d": _CONVOLUTIONS,
    "lstm": [
        Case("hidden 40", {"B": 17, "T": 2, "I": 8, "H": 40, "N": 1}, {"allow_tf32": True}),
        Case("hidden 128", {"B": 1, "T": 2, "I": 8, "H": 128, "N": 1}),
    ],
}
"""They reach the kernels' other instantiations. wkv5 runs wkv6's."""

_SELDOM_STEEP = np.array([-20] + [-0.1] * 8000)
TENSOR_CORE_CASES = {
    "wkv6": [Case("fused", {"B": 4, "T": 259, "H": 132, "K": 64}, log_decays=_SELDOM_STEEP[:300])],
    "wkv7": [
        *(Case("pipelined", {"B": 1, "T": 195, "H": 1, "K": K}) for K in (64, 128, 256)),
        Case("pipelined, mild", {"B": 1, "T": 195, "H": 1, "K": 64}, decay="sigmoid"),
        Case("crowded", {"B": 1, "T": 35, "H": 265, "K": 64}, decay="sigmoid"),
        Case("crowded", {"B": 1, "T": 35, "H": 133, "K": 128}, decay="sigmoid"),
        Case("scanned", {"B": 1, "T": 259, "H": 522, "K": 32}, log_decays=_SELDOM_STEEP),
    ],
}
"""Some of the chunked kernels take only long sequences, or calls that fill 132 multiprocessors."""


def exercise(op: str, kernel: str, dtypes: list[str]) -> int:
    """Returns how many calls the kernel took."""
    cases = [*ALL_OPS[op].cases.small, *FURTHER_CASES.get(op, [])]
    taken = 0
    for dtype in dtypes:
        is_chunked = kernel.endswith(("chunked", "split")) and dtype.endswith("16")
        for case in cases + (TENSOR_CORE_CASES.get(op, []) if is_chunked else []):
            inputs, keywords = case_arguments(op, case, dtype)
            try:
                results = both_passes(op, inputs | keywords | {"kernel": kernel}, lambda x: x)
            except KernelRefused:
                continue
            if any(np.isnan(x).any() for x in results.values()):
                sys.exit(f"{op} on {kernel} gave NaN in {dtype} for {case}")
            taken += 1
    return taken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--op", action="append", choices=list(ALL_OPS))
    parser.add_argument("--dtype", action="append", choices=list(LIMITS))
    parser.add_argument("--kernel", default="gpu", help="a kernel's name, or the start of it")
    args = parser.parse_args()
    for op in args.op or ALL_OPS:
        for kernel in wkvlab.kernels(op):
            if not kernel.name.startswith(args.kernel):
                continue
            if not kernel.available:
                sys.exit(f"{kernel.name} cannot run: {kernel.reason}")
            start = time.monotonic()
            taken = exercise(op, kernel.name, args.dtype or list(LIMITS))
            seconds = time.monotonic() - start
            print(f"{op:<18}{kernel.name:<21}{taken:>3} calls{seconds:>7.1f} s", flush=True)


if __name__ == "__main__":
    main()
