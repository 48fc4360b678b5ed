"""Progressive neural networks (Rusu et al. 2016). Task k has a column of its own, whose layer i is

    h_i^k = f(W_i h_{i-1}^k + U_i relu(V_i (alpha_i h_{i-1}^{<k})))

The first column is the model. A later one's tensors have names that begin with `column<k>/`.
"""

from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from fedcl.core.randomness import generator
from fedcl.core.tensors import Tensors, nest, unnest
from fedcl.learners.growth.base import DenseGrowth
from fedcl.learners.growth.chain import affine, random_units
from fedcl.methods import Client, Frozen, Layout, Passes
from fedcl.methods.growth import Bounds


class PNN(DenseGrowth):
    """A new network for each task, which also reads the frozen networks of the tasks before."""

    privacy_units: ClassVar[tuple[str, ...]] = ()
    stores: ClassVar[str] = "a network for each task"
    needs_task_labels: ClassVar[bool] = True

    def bounds(self, layout: Layout) -> Bounds:
        shapes = {name: tuple(first.shape) for name, first in layout.initial().items()}
        for position in range(1, layout.positions):
            shapes |= {
                f"column{position}/{name}": shape
                for name, shape in self._shapes(layout, position).items()
            }
        return shapes

    def common(self, client: Client) -> Tensors:
        return _column(client.weights, max(client.position, 0))

    def widths(self, client: Client) -> list[int]:
        """The width of each hidden layer, summed over the client's columns."""
        return [width * (client.position + 1) for width in super().widths(client)]

    def start_task(self, client: Client) -> Client:
        position = client.position
        like = next(iter(client.weights.values()))
        shapes = self._shapes(client.layout, position) if position else {}
        # Every client draws the same column, so that averaging it makes sense.
        draw = generator(client.context.seed, "new column", position)
        column: Tensors = {}
        for name, shape in shapes.items():
            if name.endswith(".weight"):
                units = random_units(shape[0], shape[1], draw, like)
                column |= {name.removesuffix("weight") + part: t for part, t in units.items()}
            elif name.endswith(".alpha"):
                column[name] = like.new_full(shape, 0.1)
        column = {name: column[name] for name in shapes}
        return self.record(client.with_weights(nest(f"column{position}", column)))

    def end_task(self, client: Client) -> Client:
        return client.remember(ended=client.position + 1)

    def frozen(self, client: Client) -> Frozen:
        ended = range(client.state.get("ended", 0))
        return {name: True for k in ended for name in _column(client.weights, k)}

    def forward(self, net: Passes, weights: Tensors, x: Tensor) -> Tensor:
        chain = self.chain(net.layout)
        columns = [weights]
        while column := unnest(f"column{len(columns)}", weights):
            if not len(column[f"{chain.head}.bias"]):
                break
            columns.append(column)
        below = [x.flatten(1)] * len(columns)
        last = len(columns) - 1

        def sums(layer: str, k: int) -> Tensor:
            column = columns[k]
            z = affine(column, layer, below[k])
            if k == 0 or layer == chain.layers[0]:
                return z
            earlier = torch.stack(below[:k], 1) * column[f"{layer}.alpha"][:, None]
            adapted = affine(column, f"{layer}.V", earlier.flatten(1)).relu()
            return z + functional.linear(adapted, column[f"{layer}.U.weight"])

        for layer in chain.hidden:
            below = [
                chain.activate(column, layer, sums(layer, k), net if k == last else None)
                for k, column in enumerate(columns)
            ]
        outputs = sums(chain.head, last)
        # A run that was extended has more outputs than the columns that it had by then.
        return functional.pad(outputs, (0, net.layout.catalog.outputs - outputs.shape[1]))

    def task_weights(self, client: Client, position: int) -> Tensors | None:
        if position > client.position:
            return None
        later = range(position + 1, client.position + 1)
        # `forward` ends before the first column that is empty.
        emptied = {}
        for later_position in later:
            for name, tensor in _column(client.weights, later_position).items():
                emptied[name] = tensor.new_zeros(0)
        return emptied

    def _shapes(self, layout: Layout, k: int) -> dict[str, tuple[int, ...]]:
        shapes = {name: tuple(first.shape) for name, first in layout.initial().items()}
        for layer in self.chain(layout).layers[1:]:
            units, inputs = shapes[f"{layer}.weight"]
            shapes |= {
                f"{layer}.alpha": (k,),
                f"{layer}.V.weight": (inputs, k * inputs),
                f"{layer}.V.bias": (inputs,),
                f"{layer}.U.weight": (units, inputs),
            }
        return shapes


def _column(weights: Tensors, position: int) -> Tensors:
    prefix = f"column{position}" if position else ""
    return {name: t for name, t in weights.items() if name.rpartition("/")[0] == prefix}
