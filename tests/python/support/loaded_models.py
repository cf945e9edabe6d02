"""What the tests of loading and saving share."""

import numpy as np
from tiny_models import TOKENS, plain_logits

from wkvlab.adapters import to_numpy
from wkvlab.models import Model


def logits_of(model, tokens=TOKENS):
    return to_numpy(model.forward(tokens)[0])


def assert_close(found, expected, atol=2e-5):
    np.testing.assert_allclose(found, expected, rtol=0, atol=atol)


def assert_is(model, kind, weights):
    assert_close(logits_of(model), plain_logits(kind, weights, TOKENS))
    original = Model(weights)
    assert model.fingerprint == original.fingerprint
    assert model.stamp.now()[0].others == original.stamp.now()[0].others


def randomized(module):
    """A torch model in which every parameter matters, as few do when it is first made."""
    import torch

    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            is_gain = parameter.ndim == 1 and name.endswith("weight")
            spread = parameter.shape[-1] ** -0.5 if parameter.ndim == 2 else 0.3
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * spread + is_gain)
    return module.eval()
