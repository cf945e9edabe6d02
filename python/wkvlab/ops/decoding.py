"""The ops that generating text needs besides the blocks' own. None of them has a gradient."""

from typing import Literal

import numpy as np

from wkvlab.adapters import apply
from wkvlab.core.cases import Arguments, Case, Cases
from wkvlab.core.registry import implements
from wkvlab.core.request import Array, Request, plain_options

Activation = Literal["none", "squared_relu", "tanh", "sigmoid"]


def _unit_results(inputs: Arguments, *_: object) -> Arguments:
    """Weights that keep the results about as large as the inputs."""
    return {
        name: x / np.sqrt(max(x.shape[0 if name[-1].isdigit() else 1], 1))
        for name, x in inputs.items()
        if x.ndim == 2
    }


def _feed_forward(inputs: Arguments, *_: object) -> Arguments:
    return {"x": np.maximum(inputs["x"] - 1, 0), "weight": np.asfortranarray(inputs["weight"])}


def _only_low_ranks(*_: object) -> Arguments:
    return dict.fromkeys(["v1", "v2", "receptance", "key", "value"])


_LINEAR = Cases(
    quick=(Case("one row", {"B": 1, "T": 1, "C": 64, "N": 24}, {"activation": "squared_relu"}),),
    awkward=(
        Case("odd sizes", {"B": 2, "T": 3, "C": 13, "N": 5}, {"activation": "tanh"}),
        Case("idle units", {"B": 2, "T": 1, "C": 560, "N": 48}, change=_feed_forward),
        Case("many rows", {"B": 5, "T": 7, "C": 72, "N": 67}, {"activation": "sigmoid"}),
        Case("more rows", {"B": 1, "T": 67, "C": 200, "N": 136}, change=_feed_forward),
    ),
    large=(
        Case("deep", {"B": 1, "T": 2, "C": 4104, "N": 136}),
        Case("deep, by columns", {"B": 3, "T": 1, "C": 8464, "N": 80}, change=_feed_forward),
        Case("wide", {"B": 33, "T": 1, "C": 136, "N": 2056}, change=_feed_forward),
        Case("a prompt", {"B": 2, "T": 65, "C": 200, "N": 4232}),
    ),
)


@implements(cases=_LINEAR, draw=_unit_results, sample_sizes={"N": 8})
def linear(
    x: Array, weight: Array, *, activation: Activation = "none", kernel: str = "auto"
) -> Array:
    """y = f(x Wᵀ), for a few rows, where the time goes on reading the weights.

    Args:
        x: [B,T,C].
        weight: [N,C], in any floating-point dtype. If it is stored column by column, the weights
            that meet a zero of `x` need not be read, and a NaN among them may go unseen.
        activation: f.

    Returns:
        y [B,T,N], in the dtype of `x`.
    """
    return apply(Request("linear", (x, weight), (), plain_options("linear", kernel, activation)))[0]


_RANKS = {"D": 16, "I": 8, "L": 8, "G": 32}

_PROJECTIONS = Cases(
    quick=(Case("one row", {"B": 1, "T": 1, "C": 32, "K": 16, "V": 24, **_RANKS}),),
    awkward=(
        Case("odd sizes", {"B": 2, "T": 1, "C": 7, "K": 5, "V": 3, "D": 1, "I": 2, "L": 4, "G": 6}),
        Case("low ranks", {"B": 6, "T": 6, "C": 40, "K": 24, **_RANKS}, change=_only_low_ranks),
    ),
    large=(
        Case("0.1B", {"B": 4, "T": 1, "C": 768, "K": 768, "D": 64, "I": 64, "L": 32, "G": 128}),
    ),
)


@implements(cases=_PROJECTIONS, draw=_unit_results, sample_sizes=_RANKS)
def rwkv7_projections(
    xr: Array,
    xw: Array,
    xk: Array,
    xv: Array,
    xa: Array,
    xg: Array,
    w1: Array,
    w2: Array,
    a1: Array,
    a2: Array,
    g1: Array,
    g2: Array,
    v1: Array | None = None,
    v2: Array | None = None,
    receptance: Array | None = None,
    key: Array | None = None,
    value: Array | None = None,
    *,
    kernel: str = "auto",
) -> tuple[Array, ...]:
    """RWKV-7's eleven products before its recurrence, in two launches on a GPU.

    The six blends are [B,T,C]. The matrices have a checkpoint's names and shapes, and any
    floating-point dtype.

    Returns:
        r = xr receptanceᵀ, k = xk keyᵀ, v = xv valueᵀ, w = tanh(xw w1) w2, a = xa a1 a2,
        v_gate = xv v1 v2 and g = σ(xg g1) g2. Each is None where its matrices are.
    """
    inputs = (xr, xw, xk, xv, xa, xg, w1, w2, a1, a2, g1, g2, v1, v2, receptance, key, value)
    return apply(
        Request("rwkv7_projections", inputs, (), plain_options("rwkv7_projections", kernel))
    )


def _draws_and_counts(
    inputs: Arguments, sizes: dict[str, int], rng: np.random.Generator
) -> Arguments:
    return {
        "logits": 2 * inputs["logits"],
        "uniform": rng.uniform(0, 0.98, sizes["B"]),
        "counts": rng.poisson(0.3, inputs["counts"].shape).astype(np.float64),
    }


def _ties(inputs: Arguments, *_: object) -> Arguments:
    return {"logits": np.round(inputs["logits"] / 4), "counts": None}


_PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.25}

_SAMPLE = Cases(
    quick=(Case("top-p", {"B": 1, "N": 50}, {"top_p": 0.7}),),
    awkward=(
        Case("every token", {"B": 2, "N": 33}, {"temperature": 1.5}),
        Case("greedy", {"B": 1, "N": 70}, {"temperature": 0.0, **_PENALTIES}),
        Case("ties", {"B": 1, "N": 2500}, {"top_k": 1501, "top_p": 0.9}, change=_ties),
    ),
    large=(Case("a vocabulary", {"B": 3, "N": 65536}, {"temperature": 0.5, "top_p": 0.5}),),
)


@implements(cases=_SAMPLE, draw=_draws_and_counts, sample_sizes={"N": 32})
def sample(
    logits: Array,
    uniform: Array,
    counts: Array | None = None,
    *,
    temperature: float = 1.0,
    top_p: float = 1.0,
    top_k: int = 0,
    presence_penalty: float = 0.0,
    frequency_penalty: float = 0.0,
    kernel: str = "auto",
) -> Array:
    """Draws a token for each row, where the logits lie.

    The penalties apply first, then the temperature, then `top_k`, and then `top_p` to what is left.

    Args:
        logits: [B,N].
        uniform: [B] random numbers in [0, 1). The op has no randomness of its own.
        counts: [B,N], in a floating-point dtype: how often each token has occurred.
        temperature: 0 takes the likeliest token.
        top_p: Keeps the fewest likeliest tokens that have this share of the probability.
        top_k: Keeps this many of the likeliest tokens; 0 keeps all.
        presence_penalty: Is taken off the logit of each token that has occurred.
        frequency_penalty: Is taken off for each time that it has.

    Returns:
        [B] ids; −1 for a row that has a NaN, or whose largest logit is infinite.
    """
    settings = (temperature, top_p, top_k, presence_penalty, frequency_penalty)
    options = plain_options("sample", kernel, *settings)
    return apply(Request("sample", (logits, uniform, counts), (), options))[0]
