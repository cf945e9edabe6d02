"""Sound inputs for the fused block ops, and the calls on which their kernels are checked."""

import numpy as np

from wkvlab.core.cases import Case, Cases, Draw
from wkvlab.core.registry import Named


def draw_norm_blend(inputs: Named, sizes: Named, rng: np.random.Generator) -> Named:
    """M mixes between 0 and 1."""
    mixes = [rng.random(sizes["C"]) for _ in range(sizes["M"])]
    return {"mixes": mixes} | {name: None for name in inputs if name.startswith("mix")}


def draw_time_mix(inputs: Named, sizes: Named, rng: np.random.Generator) -> Named:
    """Weights near a trained model's. A small r_k keeps the bonus from hiding the recurrence."""
    near_one = {name: 1 + 0.2 * inputs[name] for name in ("k_k", "k_a", "norm_weight")}
    return near_one | {"w0": inputs["w0"] - 1, "r_k": 0.1 * inputs["r_k"]}


def draw_targets(inputs: Named, sizes: Named, rng: np.random.Generator) -> Named:
    """Every third row is ignored."""
    targets = rng.integers(int(sizes["C"]), size=(int(sizes["B"]),))
    targets[2::3] = -100
    return {"targets": targets}


def draw_ids(inputs: Named, sizes: Named, rng: np.random.Generator) -> Named:
    """As in a text, a few are frequent and many do not occur."""
    return {"ids": (rng.zipf(1.3, sizes["L"]) + 1) % sizes["N"]}


def _without(*names: str) -> Draw:
    return lambda inputs, sizes, rng: dict.fromkeys(names)


_PACKED = {"cu_seqlens": [0, 17, 17, 40], "state_map": [1, 0, 1], "mask": [np.arange(40) % 7 != 3]}
_FIRST_LAYER = _without("v_first", "v_gate", "v0")

NORM_BLEND = Cases(
    quick=(
        Case("six blends", {"B": 1, "T": 11, "C": 32, "M": 6}),
        Case("one step", {"B": 2, "T": 1, "C": 16, "M": 1}),
    ),
    awkward=(
        Case("packed and masked", {"B": 1, "S": 2, "T": 40, "C": 7, "M": 3}, _PACKED),
        Case("the norm alone", {"B": 2, "T": 3, "C": 8, "M": 0}, change=_without("residual")),
        Case("no norm", {"B": 1, "T": 10, "C": 8, "M": 2}, change=_without("weight", "bias")),
    ),
    large=(
        Case("a model's width", {"B": 2, "T": 70, "C": 2048, "M": 6}),
        Case("wider than a block", {"B": 1, "T": 20, "C": 2560, "M": 6}),
        Case("wide and odd", {"B": 1, "T": 20, "C": 1031, "M": 1}),
        Case("long", {"B": 3, "T": 2049, "C": 64, "M": 1}),
    ),
)

TIME_MIX = Cases(
    quick=(
        Case("one step", {"B": 2, "T": 1, "H": 1, "K": 64}),
        Case("two chunks", {"B": 1, "T": 20, "H": 2, "K": 32}),
    ),
    awkward=(
        Case("the first layer", {"B": 1, "T": 18, "H": 1, "K": 64}, change=_FIRST_LAYER),
        Case("packed and masked", {"B": 1, "S": 2, "T": 40, "H": 1, "K": 24, "V": 40}, _PACKED),
    ),
    large=(
        Case("many heads", {"B": 8, "T": 48, "H": 12, "K": 64}),
        Case("long", {"B": 1, "T": 1025, "H": 2, "K": 64}),
        Case("head 128", {"B": 2, "T": 65, "H": 2, "K": 128}),
        Case("odd sizes", {"B": 3, "T": 70, "H": 3, "K": 7, "V": 5}),
    ),
)

SQUARED_RELU = Cases(
    quick=(Case("packs", {"B": 2, "T": 3, "C": 16}),),
    awkward=(Case("odd sizes", {"B": 3, "T": 5, "C": 7}),),
    large=(Case("a model's width", {"B": 2, "T": 33, "C": 8192}),),
)

CROSS_ENTROPY = Cases(
    quick=(Case("bytes", {"B": 4, "C": 256}),),
    awkward=(Case("odd sizes", {"B": 5, "C": 7}),),
    large=(
        Case("the World vocabulary", {"B": 7, "C": 65536}),
        Case("the Pile's vocabulary", {"B": 4, "C": 50277}),
    ),
)

SEGMENT_SUM = Cases(
    quick=(Case("packs", {"L": 9, "C": 16, "N": 12}, {"segments": 12}),),
    awkward=(Case("frequent ids", {"L": 300, "C": 3, "N": 5}, {"segments": 7}),),
    large=(
        Case("bytes", {"L": 5000, "C": 64, "N": 256}, {"segments": 256}),
        Case("the World vocabulary", {"L": 2048, "C": 8, "N": 65536}, {"segments": 65536}),
    ),
)
