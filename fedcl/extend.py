"""What the author of a learner, strategy, codec or sampler imports. See `docs/extending.md`.

These names are kept compatible. The modules that they come from may move.
"""

from fedcl.core.errors import InputError
from fedcl.core.tensors import Sparse, Tensors, nest, unnest
from fedcl.methods.fitting import Sample, fit
from fedcl.methods.layout import Layout
from fedcl.methods.method import Client, Learner, dense
from fedcl.methods.passes import Passes
from fedcl.methods.penalty import Penalty
from fedcl.methods.server import Server, Update, Visit, average, mix
from fedcl.methods.settings import Training
from fedcl.methods.step import Step
from fedcl.network import WEIGHTS, Codec, Levels, Payload, Sparsifier
from fedcl.schedule import Candidates, Sampler
from fedcl.strategies import FedAvg, Strategy

__all__ = [
    "WEIGHTS",
    "Candidates",
    "Client",
    "Codec",
    "FedAvg",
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
