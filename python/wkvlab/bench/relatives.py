"""rope, im2col1d and the convolutions, beside torch on the GPU and on the CPU."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import wkvlab
from wkvlab import _core
from wkvlab.accuracy import limits
from wkvlab.bench.table import pair, table, verdict
from wkvlab.bench.timing import copy_rate, least_ms_in_turns, median_ms, threads_alike
from wkvlab.bench.torch_relatives import IN_TORCH

Row = dict[str, Any]

LEAST_SHARE = 0.85
"""Of the copy rate, for the ops that only move bytes."""

MOST_TIME = {("cuda", "conv_transpose1d"): 1.1} | {("cpu", op): 1.5 for op in IN_TORCH}
"""As a multiple of torch's, forward+backward."""


@dataclass(frozen=True)
class Workload:
    op: str
    shapes: dict[str, tuple[int, ...]]
    settings: dict[str, Any]


def _workloads(B: int, T: int, quick: bool) -> list[Workload]:
    """The first is a vocoder's upsampling layer, and the next a speech encoder's second layer."""
    heads: dict[str, tuple[int, ...]] = {"q": (B, 32, 2 * T, 128), "k": (B, 8, 2 * T, 128)}
    tables = dict.fromkeys(("cos", "sin"), (2 * T, 64))
    upsampling = {"stride": 8, "padding": 4}
    workloads = [
        Workload("conv_transpose1d", {"x": (B, 512, T), "weight": (512, 256, 16)}, upsampling),
        Workload(
            "conv1d", {"x": (B, 512, 4 * T), "weight": (512, 512, 3)}, {"stride": 2, "padding": 1}
        ),
        Workload("rope", heads | tables, {"style": "neox"}),
        Workload("im2col1d", {"x": (2 * B, 512, 4 * T)}, {"kernel_size": 3, "padding": 1}),
    ]
    more = [
        Workload("rope", heads | tables, {"style": "interleaved"}),
        Workload("im2col1d", {"x": (4 * B, 256, 8 * T)}, {"kernel_size": 16, **upsampling}),
    ]
    return workloads if quick else workloads + more


def _tupled(outputs: Any) -> tuple[Tensor, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)


class Case:
    """A workload's arrays. rope's tables are float32 and get no gradient, as in a model."""

    def __init__(self, workload: Workload, device: str, dtype: torch.dtype) -> None:
        self.workload, self.device, self.dtype = workload, device, dtype
        normal = functools.partial(
            torch.randn, device=device, generator=torch.Generator(device).manual_seed(0)
        )
        self.inputs = {
            name: normal(shape)
            if name in ("cos", "sin")
            else normal(shape, dtype=dtype, requires_grad=True)
            for name, shape in workload.shapes.items()
        }
        self.ours, self.theirs = getattr(wkvlab, workload.op), IN_TORCH[workload.op]
        self.cotangents = [normal(y.shape, dtype=dtype) for y in self.forward(self.ours)]

    def forward(self, function: Callable[..., Any]) -> tuple[Tensor, ...]:
        with torch.no_grad():
            return _tupled(function(**self.inputs, **self.workload.settings))

    def both(self, function: Callable[..., Any], exactly: bool = False) -> tuple[Tensor, ...]:
        """The outputs, and then the gradients."""
        inputs = {name: x.double() for name, x in self.inputs.items()} if exactly else self.inputs
        outputs = _tupled(function(**inputs, **self.workload.settings))
        trained = [x for x in inputs.values() if x.requires_grad]
        cotangents = [x.double() for x in self.cotangents] if exactly else self.cotangents
        return (*outputs, *torch.autograd.grad(outputs, trained, cotangents))

    def check(self) -> float:
        """The worst error against torch in float64, at full size. Raises if over a limit."""
        limit, worst = limits(self.dtype), 0.0
        pairs = zip(self.both(self.ours), self.both(self.theirs, exactly=True), strict=True)
        for i, (got, expected) in enumerate(pairs):
            error = float(((got - expected).norm() / expected.norm()).detach())
            if not error <= (limit.outputs if i < len(self.cotangents) else limit.gradients):
                raise AssertionError(
                    f"{self.workload} on {self.device}: result {i} is wrong by {error:.2g}"
                )
            worst = max(worst, error)
        return worst

    def measure(self) -> Row:
        row: Row = {
            "op": self.workload.op,
            "shape": list(next(iter(self.workload.shapes.values()))),
            "settings": self.workload.settings,
            "device": self.device,
            "dtype": str(self.dtype).removeprefix("torch."),
            "error": self.check(),
        }
        calls: dict[str, Callable[[], object]] = {
            "forward_ms": lambda: self.forward(self.ours),
            "torch_forward_ms": lambda: self.forward(self.theirs),
            "both_ms": lambda: self.both(self.ours),
            "torch_both_ms": lambda: self.both(self.theirs),
        }
        if self.device == "cpu":
            return row | least_ms_in_turns(calls) | {"threads": torch.get_num_threads()}
        row |= {name: median_ms(call, 50) for name, call in calls.items()}
        if "weight" not in self.inputs:
            floor = sum(x.nbytes for x in (*self.inputs.values(), *self.cotangents)) / copy_rate()
            row |= {"forward_floor_ms": floor, "both_floor_ms": 2 * floor}
        return row


def run(quick: bool) -> list[Row]:
    rows = []
    if not _core.gpu_unavailable() and torch.cuda.is_available():
        rows += [Case(w, "cuda", torch.bfloat16).measure() for w in _workloads(8, 2048, quick)]
        torch.cuda.empty_cache()
    with threads_alike():
        return rows + [Case(w, "cpu", torch.float32).measure() for w in _workloads(2, 256, quick)]


def _cells(row: Row) -> list[object]:
    ratio = row["both_ms"] / row["torch_both_ms"]
    shares, target = "", ""
    if "both_floor_ms" in row:
        forward, both = (
            row[f"{part}_floor_ms"] / row[f"{part}_ms"] for part in ("forward", "both")
        )
        shares, target = (
            pair(forward, both, ".0%"),
            f"{LEAST_SHARE:.0%} {verdict(both >= LEAST_SHARE)}",
        )
    elif most := MOST_TIME.get((row["device"], row["op"])):
        target = f"{most}× {verdict(ratio <= most)}"
    place = "gpu" if row["device"] == "cuda" else f"cpu ×{row['threads']}"
    return [
        row["op"],
        f"{place}, {row['dtype']}",
        f"({','.join(map(str, row['shape']))})",
        " ".join(f"{name}={value}" for name, value in row["settings"].items()),
        pair(row["forward_ms"], row["both_ms"]),
        pair(row["torch_forward_ms"], row["torch_both_ms"]),
        f"{ratio:.2f}×",
        shares,
        target,
    ]


def render(rows: list[Row]) -> str:
    times = ["ms: forward / +backward", "torch", "of torch's", "of the copy rate", "target"]
    return table(["op", "on", "input", "settings", *times], map(_cells, rows))
