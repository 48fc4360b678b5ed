"""Draws from a saved VAE, whichever learner trained it."""

import torch
from torch import Tensor

from fedcl.core.tensors import Tensors
from fedcl.learners.unsupervised.curl import CURL
from fedcl.learners.unsupervised.functional import decode, latents
from fedcl.learners.unsupervised.vase import VASE
from fedcl.methods import Draws


def sample_prior(weights: Tensors, count: int) -> Tensor:
    """The decoder's logits for `count` draws from the prior, always from the same noise."""
    random = Draws(torch.zeros((), dtype=torch.int32), weights["decoder.fc1.bias"].dtype)
    if "component.prior" in weights:
        return CURL().sample_prior(weights, random, count)
    if "environment.shift" in weights:
        return VASE().sample_prior(weights, random, count)
    return decode(weights, random.normal(count, latents(weights)))
