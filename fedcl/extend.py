"""What the author of a learner, strategy, codec or sampler imports. See `docs/extending.md`.

These names are kept compatible. The modules that they come from may move.
"""

from fedcl.core.errors import InputError
from fedcl.core.tensors import Sparse, Tensors, nest, unnest
from fedcl.methods import (
    Client,
    Layout,
    Learner,
    Passes,
    Penalty,
    Sample,
    Server,
    Step,
    Training,
    Update,
    Visit,
    fit,
)
from fedcl.methods.averaging import average, mix
from fedcl.network import WEIGHTS, Codec, Levels, Payload, Sparsifier, dense
from fedcl.network.bits.forms import Approximate, Importance, Significant
from fedcl.schedule import Candidates, Sampler
from fedcl.strategies import FedAvg, Strategy

__all__ = [
    "WEIGHTS",
    "Approximate",
    "Candidates",
    "Client",
    "Codec",
    "FedAvg",
    "Importance",
    "InputError",
    "Layout",
    "Learner",
    "Levels",
    "Passes",
    "Payload",
    "Penalty",
    "Sample",
    "Sampler",
    "Server",
    "Significant",
    "Sparse",
    "Sparsifier",
    "Step",
    "Strategy",
    "Tensors",
    "Training",
    "Update",
    "Visit",
    "average",
    "dense",
    "fit",
    "mix",
    "nest",
    "unnest",
]
