"""GLFC's gradient encoder: a labelled input travels as its gradient in a small random network,
and the server finds it again by matching that gradient (Zhu et al. 2019)."""

import math

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from fedcl.core.randomness import generator
from fedcl.core.tensors import Tensors
from fedcl.methods import Layout
from fedcl.methods.eager import LBFGS, gradient
from fedcl.objectives.classification import cross_entropies

_CHANNELS = 12
_UNITS = 32


class Encoder:
    """The same on the server and on every client, from the seed. It is never trained."""

    def __init__(self, layout: Layout) -> None:
        self._shape = layout.catalog.input_shape
        draw = generator(layout.seed, "gradient encoder")
        with torch.device("meta"):
            self._module = _network(self._shape, layout.catalog.outputs)
        self.weights: Tensors = {}
        for name, tensor in self._module.named_parameters():
            # Dense layers have many inputs, and at the convolutions' scale they would saturate.
            bound = tensor.shape[1] ** -0.5 if tensor.ndim == 2 else 0.5
            drawn = torch.from_numpy(draw.uniform(-bound, bound, tuple(tensor.shape)))
            self.weights[name] = drawn.to(layout.device, layout.dtype)

    def encode(self, x: Tensor, y: Tensor) -> Tensors:
        """Each row's gradient of its cross-entropy, along a leading axis."""

        def of_one_row(row: Tensor, label: Tensor) -> Tensors:
            def loss(weights: Tensors) -> Tensor:
                outputs = functional_call(self._module, weights, row[None])
                return cross_entropies(outputs, label[None]).sum()

            return gradient(loss, self.weights)

        gradients: Tensors = vmap(of_one_row)(x, y)
        return gradients

    @torch.enable_grad()
    def decode(self, gradients: Tensors, iterations: int) -> tuple[Tensor, Tensor]:
        """Inputs whose gradients match, and their labels."""
        bias = gradients[list(self.weights)[-1]]
        y = bias.argmin(1)  # softmax - one-hot is below 0 at the label alone
        x = bias.new_zeros(len(y), *self._shape, requires_grad=True)
        search = LBFGS([x], max_iter=iterations, history_size=10, line_search_fn="strong_wolfe")

        def mismatch() -> Tensor:
            guessed = self.encode(x, y)
            errors = [(guessed[name] - sent).square().sum() for name, sent in gradients.items()]
            total = torch.stack(errors).sum()
            (x.grad,) = torch.autograd.grad(total, x)
            x.grad = x.grad.contiguous()
            return total.detach()

        search.step(mismatch)  # type: ignore[no-untyped-call]
        return x.detach(), y


def _network(shape: tuple[int, ...], outputs: int) -> nn.Sequential:
    """A LeNet with sigmoids for images, and one hidden layer for other inputs."""
    if len(shape) != 3:
        first = nn.Flatten(), nn.Linear(math.prod(shape), _UNITS), nn.Sigmoid()
        return nn.Sequential(*first, nn.Linear(_UNITS, outputs))
    layers = nn.Sequential()
    for channels, stride in ((shape[0], 2), (_CHANNELS, 2), (_CHANNELS, 1)):
        convolution = nn.Conv2d(channels, _CHANNELS, kernel_size=5, stride=stride, padding=2)
        layers.extend([convolution, nn.Sigmoid()])
    size = _CHANNELS * math.prod(math.ceil(side / 4) for side in shape[1:])
    return layers.extend([nn.Flatten(), nn.Linear(size, outputs)])
