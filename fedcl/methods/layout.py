"""A network's tensors: their names, their roles and their first values."""

import torch
from torch import Tensor, nn

from fedcl.core.errors import InputError
from fedcl.core.randomness import address
from fedcl.core.seeding import seeded
from fedcl.core.tensors import Tensors
from fedcl.data import Catalog
from fedcl.methods.roles import TensorRoles
from fedcl.models import MaskedLinear, Model
from fedcl.models.binding import Binding, qualified
from fedcl.models.tracing import KERNEL_LAYERS, trace
from fedcl.models.vae import Noise
from fedcl.objectives.base import Objective
from fedcl.objectives.known import choose

RANDOM_LAYERS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, Noise)
"""The layers whose random numbers fedcl draws itself, from each client's key."""


class Layout(TensorRoles):
    """Describes the model's tensors. The server and every client build the same one from the seed.

    Weights are dicts under `state_dict` names, in which a tied tensor has its first name only.
    `initial` is a `state_dict` to start from, in place of weights drawn from the seed. `objective`
    takes the place of the one that follows from the model and the data.
    """

    runnable = True

    def __init__(
        self,
        model: Model,
        catalog: Catalog,
        seed: int,
        device: torch.device,
        dtype: torch.dtype,
        *,
        initial: Tensors | None = None,
        objective: Objective | None = None,
    ) -> None:
        model = model.for_data(catalog)
        chosen = choose(objective, model.objective, catalog.target_kind, model.kind)
        super().__init__(chosen, catalog, seed, device, dtype)
        self.objective.check_data(model.kind)
        self.objective.check_score()
        if objective:
            self.objective.check_shapes()
        model.check_outputs(self.objective.output_shape)
        self.model = model
        with seeded(address(seed, "initial weights")):
            module = model.create(catalog.input_shape, catalog.outputs)
        constants = model.constants(catalog.input_shape, seed, None)
        if constants:
            module.load_state_dict(constants, strict=False)
        module.to(device, dtype)
        if initial is not None:
            try:
                module.load_state_dict(initial)
            except RuntimeError as error:
                cause = " ".join(str(error).split("\n")[1:]).replace("\t", "").strip()
                raise InputError(f"the initial weights do not fit it. {cause}", "model") from None
        self.module = module
        """The untrained network. It is for looking at; `copy` gives one to run."""

        binding = Binding(module)
        extra = {name: value.to(device) for name, value in binding.extra_state().items()}
        self.canonical = binding.canonical | {name: name for name in extra}
        self.saved = (*binding.persistent, *extra)
        self._initial = {
            name: tensor.detach() for name, tensor in binding.tensors().items()
        } | extra
        self.held = tuple(self._initial)
        """The tensors that the module itself holds, each under its first name."""
        spare = self.copy(copied=model.custom).module
        shape = model.trial_shape(catalog.input_shape)
        self.trace = trace(spare, shape, catalog.outputs, model.custom)

        parameters = dict(module.named_parameters())
        self.trainable = tuple(
            name for name, parameter in parameters.items() if parameter.requires_grad
        )
        self.buffers = tuple(
            name
            for name, first in self._initial.items()
            if name in self.saved and name not in self.trainable and name not in constants
            # A frozen parameter or a mask with infinities is constant unless training writes it.
            if name in self.trace.written or (name not in parameters and first.isfinite().all())
        )
        self.fixed = frozenset(self._initial) - {*self.trainable, *self.buffers}
        if not self.trainable:
            raise InputError("the model has no parameter to train", "model")

        weights = {
            self.canonical[name]: layer
            for path in self.trace.layers
            if isinstance(layer := module.get_submodule(path), KERNEL_LAYERS)
            and (name := qualified(path, "weight")) in self.canonical
        }
        self.head = None
        """The weight of the layer that makes a classifier's outputs. A layer that computes its
        weight, such as a pruned one, has none."""
        if self.objective.has_head and self.trace.head is not None:
            self.head = self.canonical.get(qualified(self.trace.head, "weight"))
        self.hidden_weights = tuple(name for name in weights if name != self.head)
        """The weights of the linear and convolution layers in their order of use, frozen ones too,
        without a classifier's head."""
        self.kernels = tuple(name for name in self.hidden_weights if name in self.trainable)
        self.alive = {
            name: layer.mask.bool().any(0)
            for name, layer in weights.items()
            if isinstance(layer, MaskedLinear)
        }
        self.drops = any(isinstance(layer, RANDOM_LAYERS) for layer in module.modules())
        self.drops |= model.custom
        """Whether a pass in training may draw random numbers."""

    def copy(self, tensors: Tensors | None = None, copied: bool = False) -> Binding:
        """A new real module that holds `tensors`, and the initial values of any others. It shares
        their memory unless they are `copied`."""
        model = self.model
        catalog = self.catalog
        with seeded(address(self.seed, "initial weights")):
            module = model.another(self.module, catalog.input_shape, catalog.outputs)
        module.to(self.device, self.dtype)
        binding = Binding(module)
        whole = self._initial | (tensors or {})
        if unknown := set(binding.names) - whole.keys():
            raise InputError(
                f"it is built differently each time: '{min(unknown)}' was not there before", "model"
            )
        binding.adopt({name: tensor.clone() for name, tensor in whole.items()} if copied else whole)
        return binding

    def load(self, tensors: Tensors) -> nn.Module:
        """A new real module with a saved model's `tensors`. Raises KeyError if one is missing."""
        names = [name for name in self.saved if name in tensors or "_extra_state" not in name]
        module = self.copy(
            {name: tensors[name].to(self.device) for name in names}, copied=True
        ).module
        module.train(False)  # noqa: FBT003 (an override may rename `mode`)
        return module

    def variant_of(self, keys: Tensor) -> Tensor | int:
        """Which of the model's sets of masks each client trains with, given its step's key."""
        return keys % self.model.variants if self.model.variants > 1 else 0

    def initial(self, client: int | None = None) -> Tensors:
        """The untrained weights. Like all weights they are shared, and never changed in place."""
        if client is None or not self.model.personal_constants:
            return self._initial
        if client not in self._personal:
            constants = self.model.constants(self.catalog.input_shape, self.seed, client)
            self._personal[client] = self._initial | {
                name: value.to(self._initial[name]) for name, value in constants.items()
            }
        return self._personal[client]
