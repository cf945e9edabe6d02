"""The rules by which tokens are drawn from logits."""

import math
import operator

import numpy as np

from wkvlab.adapters import to_numpy
from wkvlab.core.request import Array
from wkvlab.models import maths
from wkvlab.ops.decoding import sample

NOT_FINITE = "the logits are not finite: the weights or the state hold NaN or inf"


def checked_token(token: int) -> int:
    if token < 0:
        raise ValueError(NOT_FINITE)
    return token


class Sampler:
    """Draws a token from logits, on the device that holds them. Temperature 0 takes the likeliest.

    The rules are those of `wkvlab.sample`. The penalties count the tokens that it has drawn.
    """

    def __init__(
        self,
        temperature: float = 1.0,
        top_p: float = 1.0,
        seed: int | None = None,
        *,
        top_k: int | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
    ) -> None:
        penalties = {"presence_penalty": presence_penalty, "frequency_penalty": frequency_penalty}
        for name, value in ({"temperature": temperature, "top_p": top_p} | penalties).items():
            if not hasattr(value, "__float__"):
                raise TypeError(f"{name} must be a number, got {value!r}")
        for name, count in (("seed", seed), ("top_k", top_k)):
            if count is not None and not hasattr(count, "__index__"):
                raise TypeError(f"{name} must be a whole number or None, got {count!r}")
        if not (math.isfinite(temperature) and temperature >= 0):
            raise ValueError(f"temperature must be 0 or more, got {temperature}")
        if not 0 <= top_p <= 1:
            raise ValueError(f"top-p must be between 0 and 1, got {top_p}")
        if seed is not None and seed < 0:
            raise ValueError(f"seed must be 0 or more, got {seed}")
        if top_k is not None and operator.index(top_k) < 1:
            raise ValueError(f"top-k must be 1 or more, got {top_k}")
        for name, penalty in penalties.items():
            if not math.isfinite(penalty):
                raise ValueError(f"the {name.replace('_', ' ')} must be finite, got {penalty}")
        self.temperature, self.top_p = temperature, top_p
        self.top_k = None if top_k is None else operator.index(top_k)
        self.presence_penalty, self.frequency_penalty = map(float, penalties.values())
        self._random = np.random.default_rng(None if seed is None else operator.index(seed))
        self._counts: Array | None = None

    def __call__(self, logits: Array) -> int:
        return checked_token(int(self.draw_one(logits)[0]))

    def draw_one(self, logits: Array) -> Array:
        """The token as an array [1], where the logits lie. It does not wait for a GPU."""
        if getattr(logits, "is_cuda", False):
            logits = logits.detach()
        elif (logits := to_numpy(logits)).dtype != np.float32:
            logits = logits.astype(np.float64)
        row = logits.reshape(1, -1)
        if self._counts is None:
            self._counts = self.new_counts(row)
        return self.draw(row, maths.moved(self.uniforms(1), row), self._counts)

    def forget(self) -> None:
        """Start the penalties afresh."""
        self._counts = None

    def uniforms(self, *shape: int) -> Array:
        return self._random.random(shape)

    def new_counts(self, logits: Array) -> Array | None:
        """What `draw` needs for these logits [B,N], if there is a penalty."""
        if self.presence_penalty or self.frequency_penalty:
            return maths.cast(maths.namespace(logits).zeros_like(logits), "float32")
        return None

    def draw(self, logits: Array, uniforms: Array, counts: Array | None) -> Array:
        """A token for each row, which is added to `counts`. It does not wait for a GPU."""
        tokens = sample(
            logits,
            uniforms,
            counts,
            temperature=float(self.temperature),
            top_p=float(self.top_p),
            top_k=min(self.top_k or 0, logits.shape[1]),
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
        )
        if counts is not None:
            counts[maths.positions(tokens), tokens] += 1
        return tokens
