"""The halves of the model `vae` as functions of its weights, for learners that go between them."""

from torch import Tensor
from torch.nn.functional import linear

from fedcl.core.tensors import Tensors
from fedcl.methods import Passes, Step
from fedcl.methods.draws import normal, row_keys


def dense(weights: Tensors, layer: str, x: Tensor) -> Tensor:
    """Applies the dense layer of that name."""
    return linear(x, weights[f"{layer}.weight"], weights[f"{layer}.bias"])


def encode(weights: Tensors, x: Tensor) -> Tensor:
    """The last hidden layer of flat rows."""
    for layer in _layers(weights, "encoder"):
        x = dense(weights, layer, x).relu()
    return x


def decode(weights: Tensors, z: Tensor, shift: Tensor | float = 0.0) -> Tensor:
    """The logits of flat rows. `shift` is added to the first layer's outputs."""
    first, *others = _layers(weights, "decoder")
    x = dense(weights, first, z) + shift
    for layer in others:
        x = dense(weights, layer, x.relu())
    return x


def latents(weights: Tensors) -> int:
    """How many latent variables the autoencoder has."""
    return weights["decoder.fc1.weight"].shape[1]


def noise(net: Passes, weights: Tensors, x: Tensor) -> Tensor:
    """By row and latent. Outside training it follows from the row, as the model's own does."""
    if net.training:
        return net.random.normal(len(x), latents(weights))
    return normal(row_keys(x), latents(weights), x.dtype)


def generated_rows(step: Step, logits: Tensor) -> Tensor:
    """Rows to train on, from the decoder's logits: its means, or draws if the data is binary."""
    x = logits.sigmoid()
    return (step.random.uniform(*x.shape) < x).to(x.dtype) if step.net.layout.catalog.binary else x


def _layers(weights: Tensors, part: str) -> list[str]:
    count = sum(name.startswith(f"{part}.") for name in weights) // 2
    return [f"{part}.fc{n}" for n in range(1, count + 1)]
