"""Wraps a saved model so that it predicts as its method does, which may be more than a forward
pass.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from fedcl.core.tensors import Tensors
from fedcl.methods import Layout, Method, Passes
from fedcl.methods.capabilities import predictor
from fedcl.models.binding import Binding
from fedcl.training.single import FunctionalModel, functional_model


class Predictor(nn.Module):
    """A saved model with its method's way of predicting. It takes scaled inputs.

    `tensors` are those of one file in a run folder. `network` is the model with its weights.
    """

    def __init__(self, layout: Layout, methods: Sequence[Method], tensors: Tensors) -> None:
        super().__init__()
        self.network = layout.load(tensors)
        self._names = [name for name in tensors if name not in layout.saved]
        for number, name in enumerate(self._names):
            self.register_buffer(f"added{number}", tensors[name].to(layout.device))
        self._predict = predictor(methods)
        self._layout = layout
        self._functional: FunctionalModel | None = None
        if self._predict is None and layout.trace.random_in_scoring:
            self._predict = Passes.__call__  # which draws for each row as scoring did
        self.eval()

    def prepare_for_tracing(self) -> None:
        """Build the network that a method's `predict` runs, since none can be built in a trace."""
        if self._predict is not None:
            self._functional = functional_model(self._layout).prepared()
            self._functional.binding(training=False)  # which a user's model builds only on demand

    def forward(self, x: Tensor) -> Tensor:
        """The model's outputs for a batch, of shape (rows, outputs)."""
        if self._predict is None:
            outputs: Tensor = self.network(x)
            return outputs if outputs.ndim > 1 else outputs.view(len(x), -1)
        added = {name: self.get_buffer(f"added{n}") for n, name in enumerate(self._names)}
        binding = Binding(self.network)
        weights = binding.tensors() | binding.extra_state() | added
        functional = self._functional or functional_model(self._layout)
        return self._predict(Passes.of(functional), weights, x)
