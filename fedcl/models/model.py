"""What a scenario's `model` is."""

from abc import abstractmethod
from copy import deepcopy
from functools import partial
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, PrivateAttr
from torch import nn

from fedcl.core.errors import InputError
from fedcl.core.options import Component, declared
from fedcl.core.tensors import Tensors
from fedcl.data import Catalog
from fedcl.data.record import FirstSizes
from fedcl.models.freezing import freeze
from fedcl.models.memory import build_if_it_fits
from fedcl.models.tracing import trace
from fedcl.models.weights import WeightsSource, load_weights, stored_shapes
from fedcl.models.widening import start_from
from fedcl.objectives.base import Objective
from fedcl.objectives.classification import Classification

Shape = tuple[int, ...]
Dropout = Annotated[float, Field(ge=0, lt=1)]


def _listed(given: Any) -> Any:
    return (given,) if isinstance(given, str) else given


Patterns = Annotated[
    tuple[str, ...], BeforeValidator(_listed, json_schema_input_type=str | tuple[str, ...])
]


class Model(Component):
    """A recipe for a network."""

    standard_layers: ClassVar[bool] = False
    """Whether the network is known to have only layers that can be batched and copied as they are,
    with no hooks and no state outside its `state_dict`. It is not inherited."""
    inputs_reach_head: ClassVar[bool] = False
    """Whether the head takes the inputs too, after its other features."""
    batchable: ClassVar[bool] = True
    """Whether a network of `standard_layers` may run several clients in one pass."""
    rows_at_once: ClassVar[int] = 4096
    """The most rows that a trained model is given in one pass."""

    weights: WeightsSource | None = None
    """Initial weights: a `.safetensors` file, or a name on the Hugging Face hub such as
    `timm/resnet18.a1_in1k`. A head of another size starts fresh."""
    freeze: Patterns = ()
    """The layers or tensors that are neither trained nor sent, such as `[conv1, "layer[12]"]`.
    A pattern that starts with `!` takes back earlier ones."""

    _saved_shapes: dict[str, Shape] = PrivateAttr({})
    _first: FirstSizes | None = PrivateAttr(None)

    def settled(self) -> Self:
        """The recipe with the defaults filled in that follow from the files of `weights`."""
        return self

    def for_data(self, catalog: Catalog) -> Self:
        """The recipe for this data, where `build` needs more of it than its shape."""
        first = catalog.record["model"].get("first") if "model" in catalog.record else None
        if first is None or self.weights is not None or self.freeze:
            return self
        recipe = self.model_copy()
        recipe._first = first
        return recipe

    def for_saved(self, shapes: dict[str, Shape]) -> Self:
        """The recipe for a run's saved model with these `shapes`. It does not read `weights`,
        whose file may be gone by now."""
        recipe = self.model_copy(update={"weights": None})
        recipe._saved_shapes = shapes
        return recipe

    def given_shapes(self) -> dict[str, Shape]:
        """The shapes of the tensors in `weights`, for a network whose form follows from them."""
        return self._saved_shapes if self.weights is None else stored_shapes(self.weights)

    @abstractmethod
    def build(self, input_shape: Shape, outputs: int) -> nn.Module:
        """A new network. The caller seeds torch's generator."""

    def create(self, input_shape: Shape, outputs: int) -> nn.Module:
        """The network that a run starts from.

        Its weights are drawn for the first task's inputs and outputs, as if no other were to come.
        """
        narrower = None
        if first := self._first:
            shape = (first["inputs"], *input_shape[1:])
            build = partial(self.build, shape, first["outputs"])
            narrower = build_if_it_fits(build, not self.freeze)
        module = build_if_it_fits(lambda: self.build(input_shape, outputs), not self.freeze)
        if any(map(nn.parameter.is_lazy, module.parameters())):
            raise InputError("a lazy layer has no size yet. Give it one from input_shape.", "model")
        if narrower is not None:
            start_from(module, narrower)
        if self.weights is not None:
            head = None
            if self.objective.has_head:
                spare = self.another(module, input_shape, outputs)
                head = trace(spare, input_shape, outputs, custom=False).head
            load_weights(module, self.weights, head, outputs)
        if self.freeze:
            freeze(module, self.freeze)
        return module

    def another(self, module: nn.Module, input_shape: Shape, outputs: int) -> nn.Module:
        """Another network like the one that `create` gave. Its tensors are new objects, which may
        share their memory with those of `module`."""
        if self.custom:
            # A deep copy would lose the hooks on its parameters, would leave its closures pointing
            # at the original, and fails on a pruned or weight-normalised layer.
            module = self.build(input_shape, outputs)
            if self.freeze:
                freeze(module, self.freeze)
            return module
        shared: dict[int, Any] = {id(buffer): buffer.detach() for buffer in module.buffers()}
        shared |= {id(p): nn.Parameter(p.detach(), p.requires_grad) for p in module.parameters()}
        return deepcopy(module, shared)

    def trial_shape(self, input_shape: Shape) -> Shape:
        """The shape of the made-up inputs on which the network is examined. One that takes
        inputs of any length may ask for short ones."""
        return input_shape

    @property
    def tokeniser(self) -> str | None:
        """The pretrained model whose tokens are the inputs, if they are."""
        return None

    def constants(self, input_shape: Shape, seed: int, client: int | None) -> Tensors:
        """Buffers that follow from the seed, and so never travel. Only a model with
        `personal_constants` is asked for a client's own."""
        return {}

    @property
    def custom(self) -> bool:
        """Whether the network may run any code. It is then examined before clients are batched."""
        return not declared(self, "standard_layers")

    @property
    def objective(self) -> Objective:
        """What the model learns from data that has no other targets than a label."""
        return Classification(kind="classification")

    def check_outputs(self, shape: Shape) -> None:
        """Raise InputError if the network is known not to give each row outputs of this shape."""
        if len(shape) > 1 and not self.custom:
            raise InputError(
                f"'{self.kind}' gives one line of outputs for each row, and these targets need an "
                f"array of the shape {shape}. Use 'unet' for masks, or a model of your own.",
                "model",
            )

    @property
    def personal_constants(self) -> bool:
        """Whether clients differ in tensors that are never trained, such as MADE's masks."""
        return False

    @property
    def variants(self) -> int:
        """How many sets of constants the steps of training take turns with."""
        return 1


def image_shape(input_shape: Shape, kind: str) -> tuple[int, int, int]:
    """Returns channels, height and width, or refuses inputs that are not images."""
    if len(input_shape) != 3:
        raise InputError(
            f"'{kind}' needs images (channels, height, width), and these examples have the shape "
            f"{input_shape}. Use 'mlp'.",
            "model",
        )
    return input_shape[0], input_shape[1], input_shape[2]
