"""A saved model as a module that answers as its method does."""

import copy
from collections.abc import Sequence

from torch import Tensor, nn

from fedcl.client.cohort.single import Single
from fedcl.client.layout import Layout
from fedcl.client.method import Method, predictor
from fedcl.client.passes import Passes
from fedcl.core.tensors import Tensors


class Predictor(nn.Module):
    """`tensors` are those of one file in a run folder. `network` is the model with its weights."""

    def __init__(self, layout: Layout, methods: Sequence[Method], tensors: Tensors) -> None:
        super().__init__()
        self.network = copy.deepcopy(layout.module)
        own = self.network.state_dict(keep_vars=True)
        for name, tensor in own.items():
            tensor.data = tensors[name].to(layout.device)  # a layer may have grown
        self._names = [name for name in tensors if name not in own]
        for number, name in enumerate(self._names):
            self.register_buffer(f"added{number}", tensors[name].to(layout.device))
        self._predict, self._layout = predictor(methods), layout
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        if self._predict is None:
            outputs: Tensor = self.network(x)
            return outputs
        added = {name: self.get_buffer(f"added{n}") for n, name in enumerate(self._names)}
        weights = dict(self.network.state_dict(keep_vars=True)) | added
        return self._predict(Passes.of(Single(self._layout)), weights, x)
